"""A comparison as headings and rows of plain text, which the terminal and Markdown both show."""

from dataclasses import dataclass

from spdiag.analyzers.diff.causes import NAMES, count
from spdiag.analyzers.diff.result import Change, Diff, FindingChange, Side
from spdiag.analyzers.diff.scaling import GAP_NAMES
from spdiag.analyzers.diff.verdict import milliseconds


@dataclass(frozen=True)
class Table:
    """The first column is text and the others are figures."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def describe_side(side: Side) -> str:
    if not side.time_ms:
        return side.source
    ranks = f"{side.ranks} ranks" if side.ranks > 1 else "1 rank"
    return f"{side.source} ({side.device}, {ranks}, {side.basis})"


def tables(result: Diff) -> list[Table]:
    a, b = result.a, result.b
    unit = "a step" if result.per == "step" else "whole trace"
    scope = f"{unit}{', mean rank' if max(a.ranks, b.ranks) > 1 else ''}"
    least = 0.001 * max(a.traced_ms, b.traced_ms)
    buckets: list[tuple[str, ...]] = [
        (NAMES[bucket], milliseconds(a.time_ms[bucket]), milliseconds(b.time_ms[bucket]), _signed(ms))
        for bucket, ms in result.time_ms.items()
        if a.time_ms and max(a.time_ms[bucket], b.time_ms[bucket]) > least
    ]
    if buckets:
        buckets.append(
            ("total", milliseconds(a.traced_ms), milliseconds(b.traced_ms), _signed(b.traced_ms - a.traced_ms))
        )
    found = [
        Table((f"Causes ({scope})", "B − A"), [(cause.summary, f"{_signed(cause.ms)} ms") for cause in result.causes]),
        Table((f"Traced ms ({scope})", "A", "B", "B − A"), buckets),
        Table(("Also changed", "A", "B"), [(c.name, _value(c, c.a), _value(c, c.b)) for c in result.changes]),
    ]
    if scaling := result.scaling:
        title = f"From {scaling.few} to {scaling.many} ranks: {scaling.speedup:.2f}×, {scaling.efficiency:.0%} of ideal"
        gap = [(GAP_NAMES[part], _signed(ms)) for part, ms in scaling.gap_ms.items()]
        rows = [("ideal scaling", milliseconds(scaling.ideal_ms)), *gap, ("as traced", milliseconds(scaling.actual_ms))]
        found.append(Table((title, "traced ms"), list(rows)))
    return [table for table in found if table.rows]


def remarks(result: Diff) -> list[tuple[str, str]]:
    """Labelled lines that follow the tables."""
    lines = [("Fixed", _finding(each)) for each in result.fixed]
    lines += [("Introduced", _finding(each)) for each in result.introduced]
    if result.outputs:
        lines.append(("Outputs", f"{result.outputs.status.replace('-', ' ')}: {result.outputs.detail}"))
    return lines + [("Warning", warning.message) for warning in result.warnings]


def describe_gate(result: Diff, percent: float) -> str:
    if result.exceeds(percent):
        return f"Gate failed: B is {result.change.expected:.1%} slower, and the limit is {percent:g}%."
    if result.verdict == "inconclusive" and result.change.high * 100 > percent:
        return f"Gate passed for want of evidence: a slowdown above {percent:g}% is neither shown nor ruled out."
    return f"Gate passed: no slowdown above {percent:g}% was found."


def _finding(finding: FindingChange) -> str:
    return f"{finding.id}{'' if finding.worth_fixing else ' (minor)'}. {finding.summary}"


def _signed(ms: float) -> str:
    return f"{'-' if ms <= -0.005 else '+'}{milliseconds(abs(ms))}"


def _value(change: Change, value: float) -> str:
    if change.unit == "bytes":
        return f"{value / 1e6:,.1f} MB" if value >= 1e5 else f"{value:,.0f} B"
    return {"count": count(value), "ms": f"{milliseconds(value)} ms", "share": f"{value:.0%}"}[change.unit]
