"""Profile a user's own program without editing it."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def profile_program(
    command: Sequence[str],
    out: str | Path,
    *,
    module: str | None = None,
    whole: bool = False,
    warmup: int = 2,
    timed_steps: int = 8,
    recorded_steps: int = 2,
    stacks: bool = False,
    save_outputs: bool = False,
    stop_early: bool = False,
    fixes: Sequence[str] = (),
    overwrite: bool = False,
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Path:
    """Run `command` with the agent in every rank, and return the run folder.

    `recorded_steps=0` only times. `save_outputs` keeps the denoiser's first outputs for `output_error`.
    `stop_early` ends the program once all is recorded. `env` adds to this process's environment.
    """
    raise NotImplementedError
