"""Put a comparison together from two analyses."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.diff.causes import find_causes, find_changes
from spdiag.analyzers.diff.conditions import caveat, find_warnings, ranks_of
from spdiag.analyzers.diff.ledger import Ledger, build_ledger, has_shapes
from spdiag.analyzers.diff.result import Diff, FindingChange, Side
from spdiag.analyzers.diff.scaling import itemise
from spdiag.analyzers.diff.steps import align
from spdiag.analyzers.diff.verdict import Judgement, enqueue_only, judge_runs, unprofiled_samples
from spdiag.analyzers.report import BUCKETS, Notice, Report
from spdiag.errors import SpdiagError
from spdiag.traces.load import load_run

Paths = str | Path | Sequence[str | Path]


def diff(a: Paths, b: Paths) -> Diff:
    """Compare B with A. Each is a run folder, a folder of traces, a trace file, or one run's trace files."""
    runs = [load_run([paths] if isinstance(paths, str | Path) else paths) for paths in (a, b)]
    return compare(Analysis(runs[0]), Analysis(runs[1]))


def compare(a: Analysis, b: Analysis, judgement: Judgement | None = None) -> Diff:
    """Compare B with A. `judgement` replaces the runs' own timings with better ones, such as those of repeats."""
    require_work(a)
    require_work(b)
    alignment = align(a, b)
    judgement = judgement or judge_runs(a, b, alignment)
    shapes = has_shapes(a) and has_shapes(b)
    old, new = build_ledger(a, alignment.a, shapes), build_ledger(b, alignment.b, shapes)

    warnings = list(find_warnings(a, b, old, new))
    if alignment.warning:
        warnings.append(alignment.warning)
    if bool(unprofiled_samples(a)) != bool(unprofiled_samples(b)):
        warnings.append(Notice("one-side-timed", "Only one run has unprofiled timings, so they are not used."))
    if judgement.evidence == "unprofiled" and any(side.run.manifest and side.run.manifest.whole for side in (a, b)):
        message = "The verdict times denoising steps only; the causes cover everything that was traced."
        warnings.append(Notice("steps-only", message))

    traced = new.span_ms / old.span_ms - 1
    if judgement.evidence in ("unprofiled", "process") and not judgement.change.low <= traced <= judgement.change.high:
        message = f"The causes explain the traces, in which the change is {traced:+.1%}; the verdict has no profiler."
        warnings.append(Notice("traces-differ", message))

    scaling = None
    if ranks_of(a) < ranks_of(b):
        scaling = itemise(old, ranks_of(a), new, ranks_of(b))
    elif ranks_of(a) > ranks_of(b):
        scaling = itemise(new, ranks_of(b), old, ranks_of(a))

    remarks = [judgement.summary, enqueue_only(a, b, alignment, judgement), caveat(warnings)]
    return replace(
        verdict_only(judgement),
        summary=" ".join(filter(None, remarks)),
        per=alignment.per,
        a=_side(a, old, judgement.a_ms),
        b=_side(b, new, judgement.b_ms),
        time_ms={bucket: new.time_ms[bucket] - old.time_ms[bucket] for bucket in BUCKETS},
        causes=find_causes(old, new),
        changes=find_changes(old, new),
        fixed=_only_in(a.report, b.report),
        introduced=_only_in(b.report, a.report),
        scaling=scaling,
        warnings=warnings,
    )


def verdict_only(judgement: Judgement) -> Diff:
    """All that can be said without traces."""
    a, b = (Side("", "", 1, "measured", 0, 1, ms, 0.0, {}) for ms in (judgement.a_ms, judgement.b_ms))
    headline = (judgement.verdict, judgement.change, judgement.summary, judgement.reason)
    return Diff(*headline, judgement.evidence, judgement.timed, "run", a, b, dict.fromkeys(BUCKETS, 0.0), causes=[])


def require_work(side: Analysis) -> None:
    if side.report.wall_ms <= 0 or not any(rank.span_ms > 0 for rank in side.report.ranks):
        raise SpdiagError(f"{side.report.source} holds no kernels or operators to compare")


def _side(side: Analysis, ledger: Ledger, ms: float) -> Side:
    report = side.report
    device = report.ranks[0].device
    return Side(
        report.source, device, ranks_of(side), report.basis, report.steps, 1, ms, ledger.span_ms, ledger.time_ms
    )


def _only_in(report: Report, other: Report) -> list[FindingChange]:
    """Findings that the other run lacks. One that stays counts only if it went from costly to next to nothing."""
    others = {finding.id: finding for finding in other.findings}
    found = []
    for finding in report.findings:
        twin = others.get(finding.id)
        here, there = finding.best_gain, twin.best_gain if twin else None
        faded = twin and not twin.worth_fixing and here and there and there.expected < here.expected / 4
        if twin is None or (finding.worth_fixing and faded):
            found.append(FindingChange(finding.id, finding.summary, finding.worth_fixing))
    return found
