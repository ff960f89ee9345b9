"""What `spdiag fix` asks of the thing it tunes: the reference implementation, or a user's program."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Trial:
    """One fix, run against the fixes kept so far. A target reports; `verdicts.judge` decides."""

    # Pair i was timed back to back, unprofiled and synchronised, on the slowest rank, in ms a step.
    # Alternate which side goes first. Six pairs or more give a useful interval.
    baseline_ms: list[float]
    fixed_ms: list[float]
    # |fixed - right| / |right| in the L2 norm, with the same seed, on the worst rank; inf for NaNs or another
    # shape. The right output is the original run's, so that errors cannot add up over several fixes.
    difference: float
    dtype: str  # the precision that the model computes in, such as "bfloat16": it sets the tolerance
    noise: float = 0.0  # the same difference between two runs without the fix
    # For a correctness fix: how far the output was from the right one before it.
    baseline_difference: float | None = None
    outputs_checked: bool = True  # False where outputs mean nothing, as on an emulated rank
    timings_count: bool = True  # False where ranks shared a GPU
    note: str = ""
    identical: bool = False  # the two sides' outputs were equal bit for bit
    amplification: float = 1.0  # widens the tolerance, where the run magnifies rounding more than is usual


@dataclass(frozen=True)
class Skipped:
    """A fix that could not be tried."""

    reason: str  # one sentence, with advice where there is any
    crashed: bool = False


class Target(Protocol):
    """Built from a run's manifest, as `ReferenceTarget(manifest, progress)` or `ProgramTarget(manifest, progress)`,
    where `progress` takes a line of text. Building one runs nothing."""

    def attempt(self, fix: str, kept: Sequence[str]) -> Trial | Skipped:
        """Compare `[*kept, fix]` with `kept`. Raises ProgramError only if the run fails without the fix too."""

    def save(self, kept: Sequence[str], out: Path) -> Path:
        """Record the run with these fixes into the new run folder `out`."""

    def lasting_change(self, kept: Sequence[str]) -> str:
        """What to change for good: the flags, or a few lines to paste."""
