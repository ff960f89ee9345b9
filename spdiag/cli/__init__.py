"""The command line: one thin module a command. Each imports its heavy parts only when it runs."""

import sys
from importlib import import_module

import typer

from spdiag import __version__
from spdiag.cli.output import plain
from spdiag.errors import SpdiagError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"spdiag {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Print the version."),
) -> None:
    """Find out why sequence-parallel diffusion inference is slow, what each fix would save, and whether it did."""


for _verb in ("profile", "analyze", "fix", "diff", "plan", "sweep", "calibrate", "dashboard"):
    try:
        app.command()(getattr(import_module(f"spdiag.cli.{_verb}"), _verb))
    except Exception as _error:
        if getattr(_error, "name", "") != f"spdiag.cli.{_verb}":
            print(_verb, repr(_error), file=sys.stderr)


def main() -> None:
    try:
        app(prog_name="spdiag")
    except (SpdiagError, OSError) as error:
        print(f"spdiag: {plain(error)}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", SpdiagError.exit_code))
