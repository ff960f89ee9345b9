"""An analysis as tables, for pages and CSV files. A column's name ends in its unit."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from spdiag.analyzers.attribution.context import TracedRank
from spdiag.analyzers.attribution.hosttree import take
from spdiag.analyzers.attribution.timeline import Bucket, CollectiveCall, Timeline
from spdiag.analyzers.report import BUCKETS, Period, Report

NO_SHAPE = "shape not recorded"


def _table(rows: Iterable[tuple[Any, ...]], **columns: type) -> pd.DataFrame:
    """Columns keep their types when there are no rows, or only unknown values."""
    types = {name: object if kind is str else kind for name, kind in columns.items()}
    return pd.DataFrame(list(rows), columns=list(columns)).astype(types)


def _largest_first(table: pd.DataFrame, column: str = "ms") -> pd.DataFrame:
    return table.sort_values(column, ascending=False, kind="stable", ignore_index=True)


def mean_share(report: Report, *buckets: str) -> float:
    """These buckets' share of all ranks' time, as the command line's table and the findings state it."""
    whole = report.ranks_ms
    return sum(rank.time_ms[bucket] for rank in report.ranks for bucket in buckets) / whole if whole else 0.0


def time_by_rank(report: Report) -> pd.DataFrame:
    rows = ((rank.rank, rank.span_ms, *(rank.time_ms[bucket] for bucket in BUCKETS)) for rank in report.ranks)
    return _table(rows, rank=int, span_ms=float, **{f"{bucket}_ms": float for bucket in BUCKETS})


def time_by_period(periods: dict[int, list[Period]]) -> pd.DataFrame:
    """The steps, or the stages, of each rank."""
    rows = (
        (rank, period.name, period.span_ms, *(period.time_ms[bucket] for bucket in BUCKETS))
        for rank, listed in periods.items()
        for period in listed
    )
    return _table(rows, rank=int, name=str, span_ms=float, **{f"{bucket}_ms": float for bucket in BUCKETS})


def mean_by_name(periods: pd.DataFrame) -> pd.DataFrame:
    """Periods of one name added up, as a mean over the ranks."""
    total = periods.drop(columns="rank").groupby("name", sort=False).sum()
    return (total / periods["rank"].nunique()).reset_index()


def fixes(report: Report) -> pd.DataFrame:
    rows = (
        (finding.id, fix.id, *((gain.low, gain.expected, gain.high) if gain else (None,) * 3), fix.exactness)
        for finding in report.findings
        for fix in finding.fixes
        for gain in [fix.gain]
    )
    return _table(rows, finding=str, fix=str, low_share=float, expected_share=float, high_share=float, output=str)


def kernels(timelines: list[Timeline]) -> pd.DataFrame:
    """Calls and time as a mean over the ranks, and the longest call on any."""
    parts = []
    for timeline in timelines:
        work = pd.DataFrame(
            {"kernel": timeline.work.name, "bucket": timeline.work.bucket, "ns": timeline.work.duration}
        )
        own = work.groupby(["kernel", "bucket"]).ns.agg(["size", "sum", "max"]).itertuples(name=None)
        parts += [(timeline.trace.names[name], BUCKETS[bucket], *figures) for (name, bucket), *figures in own]
    table = _table(parts, kernel=str, bucket=str, calls=float, ns=float, longest=float)
    total = table.groupby(["kernel", "bucket"], as_index=False).agg({"calls": "sum", "ns": "sum", "longest": "max"})
    total = total.assign(
        calls=total.calls / len(timelines),
        ms=total.ns / 1e6 / len(timelines),
        mean_us=total.ns / 1e3 / total.calls,
        longest_us=total.longest / 1e3,
    )
    return _largest_first(total.drop(columns=["ns", "longest"]))


def attention(report: Report) -> pd.DataFrame:
    rows = (
        (rank.rank, a.backend, str(a.shape or NO_SHAPE), a.calls, a.ms, a.ms * 1e3 / a.calls, a.tflops, a.kernel)
        for rank in report.ranks
        for a in rank.attention
    )
    columns = {"rank": int, "backend": str, "shape": str, "calls": int, "ms": float, "mean_us": float}
    return _largest_first(_table(rows, **columns, tflops=float, kernel=str))


def attention_by_shape(report: Report) -> pd.DataFrame:
    """Each backend and shape over all ranks; the rate is total work over total time."""
    table = attention(report).assign(work=lambda rows: rows.tflops * rows.ms)
    total = table.groupby(["backend", "shape"])[["ms", "work"]].sum(min_count=1).reset_index()
    total = total.assign(tflops=total.work / total.ms, per_rank_ms=total.ms / len(report.ranks))
    return _largest_first(total.drop(columns=["work", "ms"]), "per_rank_ms")


def collectives(report: Report) -> pd.DataFrame:
    rows = (
        (rank.rank, c.kind, c.calls, c.bytes, c.ms, c.transfer_ms, c.wait_ms, c.bus_gbps, c.overlap)
        for rank in report.ranks
        for c in rank.collectives
    )
    columns = {"rank": int, "kind": str, "calls": int, "bytes": int, "ms": float, "transfer_ms": float}
    return _table(rows, **columns, wait_ms=float, bus_gbps=float, overlap_share=float)


def _ran(timelines: list[Timeline]) -> Iterable[tuple[Timeline, CollectiveCall]]:
    return ((timeline, call) for timeline in timelines for call in timeline.collectives if call.end > call.start)


def bandwidth_by_size(timelines: list[Timeline]) -> pd.DataFrame:
    """Bus bandwidth over the transfer time, or over the whole call where the waiting is unknown."""
    calls = [call for _, call in _ran(timelines) if call.shows_bandwidth]
    matched = {call.kind for call in calls if call.wait_ns is not None}
    rows = (
        (call.kind, call.bytes, 1, call.bus_bytes, call.transfer_ns)
        for call in calls
        if call.wait_ns is not None or call.kind not in matched
    )
    table = _table(rows, kind=str, bytes=int, calls=int, moved=float, ns=float)
    total = table.groupby(["kind", "bytes"], as_index=False).sum().query("ns > 0")
    total = total.assign(mean_transfer_us=total.ns / total.calls / 1e3, bus_gbps=total.moved / total.ns)
    return total.drop(columns=["moved", "ns"])


def late_ranks(timelines: list[Timeline]) -> pd.DataFrame:
    """For each rank: the calls it reached last, how long the others waited in those, and how long it waited."""
    last = {timeline.rank: 0 for timeline in timelines}
    caused, waited = dict(last), dict(last)
    for timeline, call in _ran(timelines):
        if call.wait_ns is not None and call.last_rank in last:
            last[timeline.rank] += call.last_rank == timeline.rank
            caused[call.last_rank] += call.wait_ns
            waited[timeline.rank] += call.wait_ns
    rows = [(rank, last[rank], caused[rank] / 1e6, waited[rank] / 1e6) for rank in last]
    return _table(rows if any(caused.values()) else [], rank=int, last_in=int, others_waited_ms=float, waited_ms=float)


def ring_hops(timelines: list[Timeline], ring: int) -> pd.DataFrame:
    """Each ring transfer, numbered by its place among the `ring - 1` hops of one attention call."""
    rows = []
    for timeline in timelines:
        calls = [call for _, call in _ran([timeline]) if call.kind == "ring_p2p"]
        for index, call in enumerate(calls):
            ns = call.end - call.start
            hop = index % max(ring - 1, 1) + 1
            rows.append(
                (timeline.rank, hop, timeline.ms(call.start), ns / 1e6, call.overlap_ns / 1e6, call.overlap_ns / ns)
            )
    return _table(rows, rank=int, hop=int, start_ms=float, ms=float, hidden_ms=float, overlap_share=float)


def overlap_by_hop(hops: pd.DataFrame) -> pd.DataFrame:
    """Each hop's total, as a mean over the ranks."""
    total = hops.groupby("hop")[["ms", "hidden_ms"]].sum() / hops["rank"].nunique()
    return total.assign(exposed_ms=total.ms - total.hidden_ms).reset_index()


def copies(rank: TracedRank) -> pd.DataFrame:
    """One rank's layout kernels and memcpys, under the names that the finding `layout-copies` gives them."""
    work, tree = rank.timeline.work, rank.tree
    serves = np.where(work.bucket == Bucket.MEMCPY, "memcpy", "").astype(object)
    for chain in rank.chains:
        serves[chain.rows] = chain.serves
    rows = np.flatnonzero(serves != "")
    names, host = np.array([*tree.trace.names, ""], dtype=object), work.host[rows]
    operator, caller, source = (
        names[take(tree.host.name, above)]
        for above in (work.operator[rows], tree.outermost(tree.is_operator, host), tree.frames(host))
    )
    # A memcpy's own name tells its direction, which its operator does not.
    operator = np.where((serves[rows] == "memcpy") | (operator == ""), names[work.name[rows]], operator)
    columns = {"operator": operator, "serves": serves[rows], "source": source, "caller": caller}
    sites = pd.DataFrame(columns | {"ms": work.duration[rows] / 1e6}).groupby(["operator", "serves", "source"])
    listed = (
        (name, use, len(site), site.ms.sum(), ", ".join(sorted({*site.caller} - {name, ""})) or None, line or None)
        for (name, use, line), site in sites
    )
    return _largest_first(_table(listed, operator=str, serves=str, calls=int, ms=float, called_by=str, source=str))


def syncs(report: Report) -> pd.DataFrame:
    rows = (
        (rank.rank, site.operator, site.calls, site.blocked_ms, site.idle_ms, site.call, site.source)
        for rank in report.ranks
        for site in rank.syncs
    )
    table = _table(rows, rank=int, operator=str, calls=int, blocked_ms=float, idle_ms=float, call=str, source=str)
    return _largest_first(table, "idle_ms")
