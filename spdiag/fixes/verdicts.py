"""Turn a trial into a verdict. A fix is kept only if its output is right and its gain is beyond doubt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev
from typing import Literal

from spdiag.agent.messages import SMALLEST_GAIN
from spdiag.agent.rounding import is_right, rounding_limit
from spdiag.analyzers.diff.noise import student
from spdiag.analyzers.report import Range
from spdiag.fixes.trial import Skipped, Trial
from spdiag.specs.fixes import FixSpec, fix_named, patch_named

Verdict = Literal["kept", "no-gain", "slower", "changed-output", "not-applicable"]

_CONFIDENCE = 0.99  # rather than 95%, since one run tries several fixes


@dataclass(frozen=True)
class Outcome:
    """One entry of `fixes[]` in the JSON. Gains are shares of the time with `on_top_of` applied."""

    id: str
    predicted: Range | None
    measured: Range | None  # with its 99% confidence interval
    verdict: Verdict
    reason: str
    on_top_of: tuple[str, ...] = ()
    baseline_ms: float | None = None  # the median step without the fix
    fixed_ms: float | None = None
    pairs: int = 0
    difference: float | None = None  # from the right output, relative L2; None if not compared or not finite
    identical: bool = False
    crashed: bool = False
    superseded_by: str | None = None  # an alternative that gained more
    sensitivity: float | None = None  # how far a rounding error in the input moves the same output
    stage: str = "denoiser"  # whose time the gain is a share of: the loop's, or that of the "vae"'s decode
    setup_s: float = 0.0  # spent once in each process, on compiling ...
    pays_after: int | None = None  # ... which this many requests win back
    switch: str | None = None  # the engine's own way to do the same
    strategy: str | None = None  # that the tuned attention follows ...
    raced_ms: dict[str, float] = field(default_factory=dict)  # ... and one call's time by each that this fix tried
    graph_breaks: int = 0  # at which compiling had to split the blocks

    @property
    def standing(self) -> str:
        """The verdict, or the rival that it lost to."""
        return f"{self.superseded_by} is better" if self.superseded_by else self.verdict


def paired_gain(baseline_ms: Sequence[float], fixed_ms: Sequence[float]) -> Range | None:
    """The share of time saved: Student's interval on the pairs' log ratios, in which slow drift cancels."""
    ratios = [math.log(fixed / base) for base, fixed in zip(baseline_ms, fixed_ms, strict=True)]
    if len(ratios) < 2:
        return None
    centre, margin = fmean(ratios), student(len(ratios) - 1, _CONFIDENCE) * stdev(ratios) / math.sqrt(len(ratios))
    return Range(*(1 - math.exp(ratio) for ratio in (centre + margin, centre, centre - margin)))


def nearly_shown(baseline_ms: Sequence[float], fixed_ms: Sequence[float]) -> bool:
    """Whether these pairs fail to show a gain that twice as many like them would."""
    now, doubled = paired_gain(baseline_ms, fixed_ms), paired_gain([*baseline_ms] * 2, [*fixed_ms] * 2)
    return bool(now and doubled and now.low < SMALLEST_GAIN <= doubled.low)


def judge(fix: str, trial: Trial | Skipped, predicted: Range | None = None, kept: Sequence[str] = ()) -> Outcome:
    outcome = Outcome(fix, predicted, None, "not-applicable", "", tuple(kept))
    outcome = replace(outcome, stage="vae") if fix_named(fix).stage == "vae" else outcome
    if isinstance(trial, Skipped):
        return replace(outcome, reason=trial.reason, crashed=trial.crashed)
    gain = paired_gain(trial.baseline_ms, trial.fixed_ms) if trial.timings_count else None
    verdict, reason = _decide(fix, trial, gain)
    return replace(
        outcome,
        measured=gain,
        verdict=verdict,
        reason=" ".join(filter(None, [trial.strategy and f"It runs {trial.strategy}.", reason, trial.note])),
        baseline_ms=median(trial.baseline_ms) if gain else None,
        fixed_ms=median(trial.fixed_ms) if gain else None,
        pairs=len(trial.fixed_ms) if gain else 0,
        difference=trial.difference if trial.outputs_checked and math.isfinite(trial.difference) else None,
        identical=trial.outputs_checked and _change(trial) == 0,
        sensitivity=trial.sensitivity if trial.outputs_checked else None,
        setup_s=trial.setup_s,
        graph_breaks=trial.graph_breaks,
        strategy=trial.strategy,
        raced_ms=trial.raced_ms if trial.timings_count else {},
    )


def _change(trial: Trial) -> float:
    return trial.difference if trial.change is None else trial.change


def _check(spec: FixSpec, trial: Trial) -> tuple[bool, str]:
    """Whether the output is as exact as the fix claims to be, and the words for that."""
    if not trial.outputs_checked:
        return True, "The output could not be checked."
    if not math.isfinite(trial.difference):
        return False, "The output has NaNs, or another shape."
    if spec.corrects and trial.in_program:  # where no run on one rank gives the right output
        return True, f"It moves the output by {_change(trial):.2g}."
    exactness, change = "rounding" if spec.corrects else spec.exactness, _change(trial)
    limit = rounding_limit(max(trial.sensitivity, trial.noise), trial.dtype)
    beside = f"a rounding error in the input moves it by {trial.sensitivity:.2g}"
    if not is_right(exactness, trial.difference, math.inf if spec.corrects else change, trial.noise, limit):
        if exactness == "bit-exact":
            return False, f"The output should be bit-exact, and is off by {change:.2g}."
        return False, f"The output is off by {trial.difference:.2g}, and {beside}, which allows {limit:.2g}."
    if change == 0:
        return True, "The output is bit-exact."
    if exactness == "bit-exact":
        return True, f"The output differs by {change:.2g}, as the program's does from itself ({trial.noise:.2g})."
    if spec.approximates:
        return True, f"It is approximate: the output is off by {trial.difference:.2g}, and {beside}."
    return True, f"The output is equal within rounding: it differs by {trial.difference:.2g}, and {beside}."


def _decide(fix: str, trial: Trial, gain: Range | None) -> tuple[Verdict, str]:
    right, output = _check((patch_named if trial.in_program else fix_named)(fix), trial)
    if not right:
        return "changed-output", output
    if fix_named(fix).corrects:
        if trial.outputs_checked and trial.baseline_difference is not None:
            output = f"The output's error goes from {trial.baseline_difference:.2g} to {trial.difference:.2g}."
        return "kept", f"A correctness fix, so it needs no gain. {output}"
    if gain is None:
        why = "There were too few timings" if trial.timings_count else "Ranks that share a GPU are too unlike a cluster"
        return "no-gain", f"{output} {why} to show a gain."
    if gain.low >= SMALLEST_GAIN:
        return "kept", output
    if gain.high <= -SMALLEST_GAIN:
        return "slower", output
    return "no-gain", f"{output} The timings do not show a gain of even {SMALLEST_GAIN:.1%}."
