"""What `spdiag fix` found."""

from typing import Any

from spdiag.fixes.apply import FixReport, saved_proof
from spdiag.fixes.verdicts import Outcome
from spdiag.specs.fixes import FIXES, patch_named
from spdiag.text import words
from spdiag.text.table import Column, Table

STACKED = "Each gain is on top of the fixes kept before it. Timed ranges are 99% intervals."
RUN_THIS = "From now on, run:"
TONES = {"kept": "good", "slower": "warn", "changed-output": "bad"}
_DRIFT = 0.05  # of a loop's time, by which two launches may differ without a cause


def verdict(outcome: Outcome) -> str:
    return "crashed" if outcome.crashed else outcome.standing


def outcomes(report: FixReport) -> Table:
    columns = [
        Column("fix", "Fix"),
        Column("predicted", "Predicted", lambda gain: f"{gain.expected:.1%}"),
        Column(report.basis, f"{report.basis.capitalize()} gain", words.gain),
        Column("step_before_ms", "Step, ms", words.number),
        Column("step_after_ms", "Fixed", words.number),
        Column("verdict", "Verdict"),
        Column("output_check", "Output check", wide=True),
    ]
    rows = [
        (
            o.id + " (decode)" * (o.stage == "vae"),
            o.predicted,
            o.measured,
            o.baseline_ms,
            o.fixed_ms,
            verdict(o),
            _check(o),
        )
        for o in report.fixes
    ]
    return Table("applied-fixes", columns, rows)


def rounds(report: FixReport) -> list[list[Outcome]]:
    """The outcomes in order, with rivals together where they were tried on top of the same fixes."""
    known = [patch_named(fix.id) if any(o.strategy for o in report.fixes) else fix for fix in FIXES]
    rivals = {fix.id: fix.rivals for fix in known}  # a proof may name a fix that this spdiag does not know

    def raced(one: Outcome, other: Outcome) -> bool:
        replaces = other.id in rivals.get(one.id, ()) or other.id == one.superseded_by
        return replaces and one.on_top_of == other.on_top_of

    found: list[list[Outcome]] = []
    for outcome in report.fixes:
        joined = [group for group in found if any(raced(outcome, o) or raced(o, outcome) for o in group)]
        if not joined:
            found.append([outcome])
            continue
        joined[0] += [*(o for group in joined[1:] for o in group), outcome]
        found = [group for group in found if group not in joined[1:]]
    return found


def rivalry(rivals: list[Outcome]) -> str:
    base = f"on top of {', '.join(rivals[0].on_top_of)}" if rivals[0].on_top_of else "against the unchanged program"
    return f"These replace each other, so at most one is kept. The trials were {base}."


def rival_figures(outcome: Outcome, basis: str) -> list[tuple[str, str]]:
    """The same lines for every rival, so that they can be read across."""
    before, after = outcome.baseline_ms, outcome.fixed_ms
    times = f"{words.number(before)} → {words.ms(after)}" if before and after else words.MISSING
    return [
        (f"{basis.capitalize()} gain", words.gain(outcome.measured) if outcome.measured else words.MISSING),
        ("Predicted", words.gain(outcome.predicted) if outcome.predicted else words.MISSING),
        ("Decode" if outcome.stage == "vae" else "Step", times),
        ("Output", _check(outcome)),
        *[(f"A call by {label}", words.ms(ms)) for label, ms in outcome.raced_ms.items()],
    ]


def races(report: FixReport) -> list[str]:
    """For each fix that had several strategies to choose from."""
    return [
        f"{o.id} raced, in {report.basis} ms an attention call: "
        + "; ".join(f"{label} {words.number(ms)}" for label, ms in sorted(o.raced_ms.items(), key=lambda pair: pair[1]))
        + "."
        for o in report.fixes
        if o.raced_ms
    ]


def total(report: FixReport) -> str:
    if not (report.total and report.total.low > 0):
        return ""
    speed_up = 1 / (1 - report.total.expected)
    return f"Saved in the loop, {report.basis}: {words.gain(report.total)}, a speed-up of {speed_up:.2f}×."


def proof(report: FixReport) -> list[str]:
    """What the run to the program's end showed."""
    if not (shown := report.proof):
        return []
    if shown.difference is None:
        lines = [f"The program ran to its end with the recipe, but its result cannot be checked: {shown.why_not}."]
    elif shown.difference == 0:
        lines = [f"Run to its end with the recipe, the result ({shown.compared}) is bit-exact."]
    else:
        beside = "" if shown.sensitivity is None else f"; rounding alone moves it by {shown.sensitivity:.2g}"
        lines = [
            f"Run to its end with the recipe, the result ({shown.compared}) differs by {shown.difference:.2g}{beside}."
        ]
    if (before := shown.baseline_request_ms) and (after := shown.fixed_request_ms):
        times = f"{before / 1e3:,.2f} s without it and {after / 1e3:,.2f} s with it, {before / after:.2f}× as fast"
        lines.append(f"The whole request took {times} ({report.basis} in one launch each, without warm-up).")
    if report.total and shown.baseline_step_ms and shown.fixed_step_ms:
        saved = 1 - shown.fixed_step_ms / shown.baseline_step_ms
        if not report.total.low - _DRIFT <= saved <= report.total.high + _DRIFT:
            lines.append(
                f"Its loop saved {saved:.1%}, which disagrees with the trials. The machine's load may have changed "
                "between the launches; time the recipe yourself before you quote either figure."
            )
    return lines


def switches(report: FixReport) -> list[str]:
    return [f"The engine's own switch for {o.id}, which was not measured: {o.switch}" for o in report.fixes if o.switch]


def saved_heading(report: FixReport) -> str:
    kept = ", ".join(outcome.id for outcome in report.fixes if outcome.verdict == "kept")
    return f"`spdiag fix` made this run from {report.source}, with {kept}."


def saved_summary(stored: dict[str, Any]) -> list[str]:
    """A fixed run's proof in a few lines, for whoever is handed the run."""
    report = saved_proof(stored)
    run_this = report.change and f"{RUN_THIS} {report.change}"
    return [line for line in (saved_heading(report), total(report), *proof(report), run_this) if line]


def _check(outcome: Outcome) -> str:
    if outcome.identical:
        return "bit-exact"
    if outcome.difference is not None:
        return f"relative error {outcome.difference:.2g}"
    return "failed" if outcome.verdict == "changed-output" else "not checked"
