"""Which fixes to try, in which order, and what each is predicted to save on top of the others."""

from collections.abc import Container, Sequence
from dataclasses import astuple

from spdiag.agent.patches import has_patch
from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.report import Finding, Range
from spdiag.fixes.verdicts import Outcome
from spdiag.specs.fixes import FIXES, fix_named, patch_named

_WORTH_TRYING = {False: 0.01, True: 0.02}  # at the best end of its range; more for a fix that has to compile
_LARGE_VAE = 0.05  # of the request


def can_apply(name: str) -> bool:
    """The other fixes are advice only."""
    return has_patch(name) or fix_named(name).reference is not None


def rounds(
    findings: Sequence[Finding], only: Sequence[str] = (), also: Sequence[str] = (), in_program: bool = False
) -> list[list[str]]:
    """The fixes to try: those that build on others last, and else in the findings' order. A round holds rivals.

    In a program, the strategies run on the kernel that has been kept, and are raced on the exchanges that remain.
    """
    offered = [
        offer.id
        for finding in findings
        for offer in sorted(finding.fixes, key=lambda offer: -offer.gain.expected if offer.gain else 1.0)
    ]
    chosen = [name for name in dict.fromkeys([*offered, *also, *only]) if not only or name in only]
    groups: dict[str, list[str]] = {}
    specs = map(patch_named if in_program else fix_named, chosen)
    for spec in sorted(specs, key=lambda spec: (spec.turn, in_program and spec.is_strategy)):
        groups.setdefault(min([spec.id, *spec.rivals]), []).append(spec.id)
    return list(groups.values())


def deserve_another_turn(plan: Sequence[Sequence[str]], outcomes: Sequence[Outcome]) -> list[str]:
    """The strategies, if none has paid and the blocks were then compiled in pieces. Any of them joins the pieces."""
    kept = {outcome.id: outcome for outcome in outcomes if outcome.verdict == "kept"}
    idle = {outcome.id for outcome in outcomes if outcome.verdict in ("no-gain", "slower")}
    for place, names in enumerate(plan):
        if any(fix_named(name).is_strategy and name in idle for name in names) and kept.keys().isdisjoint(names):
            later = [kept[name] for rivals in plan[place + 1 :] for name in rivals if name in kept]
            return [*names] * any(outcome.graph_breaks for outcome in later)
    return []


def hunches(analysis: Analysis) -> list[str]:
    """Fixes that no finding can offer, since the trace lacks the data or the stage that would show the need."""
    manifest, request = analysis.run.manifest, analysis.report.request
    if not manifest or not manifest.command:
        return []
    found = [fix.id for fix in FIXES if has_patch(fix.id) and analysis.predict([fix.id])]
    large = request and request.stages_ms.get("vae", 0.0) >= _LARGE_VAE * sum(request.stages_ms.values())
    if large and not manifest.whole and manifest.devices[:1] != ["cpu"]:
        found += [fix.id for fix in FIXES if has_patch(fix.id) and fix.stage == "vae"]
    return found


def predicted_gain(analysis: Analysis, name: str, kept: Sequence[str]) -> Range | None:
    """What the replay says that a fix saves of its stage's time left after `kept`, which is what a trial measures.

    A fix that the planner prices cannot be replayed with others, so it and they each keep their share.
    """
    stage = "vae" if fix_named(name).stage == "vae" else "denoiser"
    replayed = filter(analysis.replays, kept if analysis.replays(name) else ())
    earlier = [other for other in replayed if (fix_named(other).stage == "vae") == (stage == "vae")]
    request, share = analysis.report.request, 1.0
    if request and request.profiled and request.stages_ms.get(stage):  # gains are then shares of all the stages
        share = request.stages_ms[stage] / sum(request.stages_ms.values())
    alone, before, after = (
        gain and Range(*(min(end / share, 1.0) for end in astuple(gain)))
        for gain in map(analysis.predict, ([name], earlier, [*earlier, name]))
    )
    if alone is None or before is None or not can_apply(name):
        return alone
    if after is None:
        return None
    ends = zip(astuple(before), astuple(after), strict=True)
    low, expected, high = (1 - (1 - a) / (1 - b) if b < 1 else 1.0 for b, a in ends)  # a widened range can reach 1
    lowest = max(min(low, expected, high), min(alone.low, expected, 0.0))  # below that is the ranges' rounding
    return Range(lowest, expected, max(low, expected, high))


def worthless(analysis: Analysis, plan: Sequence[Sequence[str]], failed: Container[str]) -> dict[str, Range]:
    """The fixes that cannot pay, if the best of each round before them does, apart from those that `failed`."""
    found, earlier = dict[str, Range](), list[str]()
    for names in plan:
        gains = {name: predicted_gain(analysis, name, earlier) for name in names if can_apply(name)}
        found |= {
            name: gain for name, gain in gains.items() if gain and gain.high < _WORTH_TRYING[fix_named(name).turn > 0]
        }
        earlier += [name for name in gains if name not in found and name not in failed][:1]
    return found
