"""Errors that reach the user as one line and an exit code."""


class SpdiagError(Exception):
    """Bad input: the message names the cause and, where it can, what to do."""

    exit_code = 2


class ProgramError(SpdiagError):
    """The profiled program failed."""

    exit_code = 3
