"""What `spdiag fix` asks of the thing it tunes: the reference implementation, or a user's program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Trial:
    """One fix, run against the fixes kept so far. A target reports; `verdicts.judge` decides."""

    # Pair i was timed back to back, unprofiled and synchronised, on the slowest rank, in ms a step.
    # Alternate which side goes first. Six pairs or more give a useful interval.
    baseline_ms: list[float]
    fixed_ms: list[float]
    # |fixed - right| / |right| in the L2 norm, from the same input, on the worst rank; inf for NaNs or another
    # shape. The right output is the original run's, so that errors cannot add up over several fixes.
    difference: float
    dtype: str  # the precision that the model computes in, such as "bfloat16"
    noise: float = 0.0  # the same difference between two runs without the fix ...
    sensitivity: float = 0.0  # ... and when one has its input moved by a rounding error
    change: float | None = None  # ... and from the run with the kept fixes alone, where that is another
    # For a correctness fix: how far the output was from the right one before it.
    baseline_difference: float | None = None
    outputs_checked: bool = True  # False where outputs mean nothing, as on an emulated rank
    timings_count: bool = True  # False where ranks shared a GPU
    note: str = ""
    setup_s: float = 0.0  # spent once in each process, as on compiling
    graph_breaks: int = 0
    in_program: bool = False  # a user's, and not the reference implementation
    strategy: str | None = None  # that the tuned attention follows ...
    raced_ms: dict[str, float] = field(default_factory=dict)  # ... and one call's time by each that it tried


@dataclass(frozen=True)
class Skipped:
    """A fix that could not be tried."""

    reason: str  # one sentence, with advice where there is any
    crashed: bool = False


@dataclass(frozen=True)
class Proof:
    """The program run to its end with the kept fixes, against a run without. Each time is from one launch."""

    compared: str | None  # what the final result is; None if there is none to compare
    difference: float | None = None  # relative L2, on the worst rank
    sensitivity: float | None = None  # the same, when every call's input is moved by a rounding error
    why_not: str | None = None  # there is no difference
    baseline_request_ms: float | None = None  # without warm-up; None where ranks shared a GPU
    fixed_request_ms: float | None = None
    baseline_step_ms: float | None = None
    fixed_step_ms: float | None = None


@dataclass(frozen=True)
class Finished:
    change: str  # what to run from now on
    proof: Proof | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Withdrawn:
    """A fix that passed its trial and failed over the whole run."""

    fix: str
    reason: str
    crashed: bool = False
    proof: Proof | None = None


class Target(Protocol):
    """Built from a run's manifest. Building one runs nothing."""

    def prepare(self, rounds: Sequence[Sequence[str]]) -> list[list[str]]:
        """The rounds in the order in which this target will be asked to try them."""

    def attempt(self, fix: str, kept: Sequence[str]) -> Trial | Skipped:
        """Compare `[*kept, fix]` with `kept`. Raises ProgramError only if the run fails without the fix too."""

    def finish(self, kept: Sequence[str], folder: Path, out: Path) -> Finished | Withdrawn:
        """Record the run with these fixes into the empty `folder`, which will be named `out`."""
