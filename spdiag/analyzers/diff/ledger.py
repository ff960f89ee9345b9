"""One side's time and counts, by role and shape: for the mean rank, and for one step or run."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.attribution.operators import time_by_operator
from spdiag.analyzers.attribution.timeline import Bucket, Timeline
from spdiag.analyzers.diff.loops import traced_kinds
from spdiag.analyzers.diff.steps import Extent, count_calls
from spdiag.analyzers.report import BUCKETS, RankReport
from spdiag.traces.tables import Mask

WORK_BUCKETS = BUCKETS[: Bucket.MEMCPY + 1]


class Item(NamedTuple):
    """A kind of work. For attention, `kernel` is the backend."""

    bucket: str
    operator: str
    shape: str
    kernel: str


@dataclass
class Cost:
    calls: float = 0.0
    ms: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.calls + other.calls, self.ms + other.ms)


@dataclass
class Traffic:
    calls: float = 0.0
    bytes: float = 0.0
    ms: float = 0.0
    wait_ms: float = 0.0
    overlap_ms: float = 0.0


@dataclass
class Ledger:
    time_ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(BUCKETS, 0.0))
    work: dict[Item, Cost] = field(default_factory=lambda: defaultdict(Cost))  # each bucket's sums to its `time_ms`
    traffic: dict[str, Traffic] = field(default_factory=lambda: defaultdict(Traffic))  # by kind of collective
    launches: float = 0.0
    syncs: float = 0.0
    blocked_ms: float = 0.0
    sync_sites: Counter[str] = field(default_factory=Counter)
    on_device: bool = True

    @property
    def span_ms(self) -> float:
        return sum(self.time_ms.values())

    def work_in(self, *buckets: str) -> dict[Item, Cost]:
        return {item: cost for item, cost in self.work.items() if item.bucket in buckets}

    def traffic_in(self, bucket: str) -> list[Traffic]:
        return [each for kind, each in self.traffic.items() if (kind if kind in BUCKETS else "other_comm") == bucket]

    def waiting_ms(self, bucket: str) -> float:
        """The part of a communication bucket that was spent waiting for the last rank."""
        traffic = self.traffic_in(bucket)
        total = sum(each.ms for each in traffic)
        return self.time_ms[bucket] * min(sum(each.wait_ms for each in traffic) / total, 1.0) if total else 0.0


def sum_by(costs: dict[Item, Cost], key: Callable[[Item], Any]) -> dict[Any, Cost]:
    """The longest first. Work whose key is empty is left out."""
    sums: dict[Any, Cost] = defaultdict(Cost)
    for item, cost in costs.items():
        sums[key(item)] += cost
    return {name: sums[name] for name in sorted(filter(None, sums), key=lambda name: -sums[name].ms)}


def has_shapes(side: Analysis) -> bool:
    return any(inputs.dims for trace in side.run.traces for inputs in trace.inputs)


def build_ledger(side: Analysis, extent: Extent, shapes: bool) -> Ledger:
    ledger = Ledger(on_device=side.timelines[0].work.on_device)
    _add_trace(ledger, side, extent, shapes)
    _fit_to_buckets(ledger)
    return ledger


def build_loop_ledger(side: Analysis, steps: int, shapes: bool) -> Ledger:
    """For the mean step of a request, in which each traced kind counts as often as it ran."""
    ledger = Ledger(on_device=side.timelines[0].work.on_device)
    for part, times in traced_kinds(side):
        _add_trace(ledger, part, Extent(steps / times), shapes)
    _fit_to_buckets(ledger)
    return ledger


def _add_trace(ledger: Ledger, side: Analysis, extent: Extent, shapes: bool) -> None:
    weight = 1 / (extent.units * len(side.timelines))
    for timeline, rank in zip(side.timelines, side.report.ranks, strict=True):
        chosen, time_ms = _select(timeline, rank, extent)
        for bucket, ms in time_ms.items():
            ledger.time_ms[bucket] += ms * weight
        ledger.launches += count_calls(timeline.work.host[chosen]) * weight
        _add_work(ledger, timeline, chosen, shapes, weight)
        _add_traffic(ledger, timeline, chosen, weight)
        _add_syncs(ledger, timeline, chosen, weight)
        ledger.sync_sites.update({site.source or site.operator or site.call: site.calls for site in rank.syncs})


def _select(timeline: Timeline, rank: RankReport, extent: Extent) -> tuple[Mask, dict[str, float]]:
    if not extent.inner:
        return np.ones(len(timeline.work), bool), rank.time_ms
    periods = extent.periods(rank.steps)
    edges = (periods[0].start_ms, periods[-1].start_ms + periods[-1].span_ms)
    first, last = (timeline.origin + round(ms * 1e6) for ms in edges)
    middle = timeline.work.start + timeline.work.duration // 2
    time_ms = {bucket: sum(period.time_ms[bucket] for period in periods) for bucket in BUCKETS}
    return (middle >= first) & (middle < last), time_ms


def _add_work(ledger: Ledger, timeline: Timeline, chosen: Mask, shapes: bool, weight: float) -> None:
    rest = chosen & ~timeline.work.is_comm
    for call in timeline.attention:
        rest[call.rows] = False
        if call.rows and chosen[call.rows[0]]:
            backend, size = call.backend, ""
            if shapes and (shape := call.shape):
                backend += " with a mask" * shape.masked
                size = f"q {shape.q_tokens:,} kv {shape.kv_tokens:,}, {shape.batch * shape.heads}×{shape.head_size}"
            ledger.work[Item("attention", "attention", size, backend)] += Cost(weight, call.ns / 1e6 * weight)

    for row in time_by_operator(timeline, rest):
        item = Item(row.bucket, row.operator, _size(row.dims) if shapes else "", row.kernel)
        ledger.work[item] += Cost(row.calls * weight, row.ms * weight)


def _size(dims: list[Any]) -> str:
    return ", ".join("×".join(map(str, each)) if isinstance(each, list) else str(each) for each in dims if each)


def _add_traffic(ledger: Ledger, timeline: Timeline, chosen: Mask, weight: float) -> None:
    first, last = _issued_between(timeline, chosen)
    for call in timeline.collectives:
        if chosen[call.rows[0]] if call.rows else first <= call.issued < last:
            traffic = ledger.traffic[call.kind]
            traffic.calls += weight
            traffic.bytes += call.bytes * weight
            traffic.ms += (call.end - call.start) / 1e6 * weight
            traffic.wait_ms += (call.wait_ns or 0) / 1e6 * weight
            traffic.overlap_ms += call.overlap_ns / 1e6 * weight


def _add_syncs(ledger: Ledger, timeline: Timeline, chosen: Mask, weight: float) -> None:
    syncs = timeline.syncs
    first, last = _issued_between(timeline, chosen)
    counted = syncs.inside & (syncs.start >= first) & (syncs.start < last)
    ledger.syncs += int((counted & syncs.counts).sum()) * weight
    ledger.blocked_ms += float((syncs.end - syncs.start)[counted].sum()) / 1e6 * weight


def _issued_between(timeline: Timeline, chosen: Mask) -> tuple[float, float]:
    """The host's time from asking for the first chosen work to asking for the first that follows it."""
    rows, issued = np.flatnonzero(chosen), timeline.work.issued
    if len(rows) == len(chosen):
        return -np.inf, np.inf
    if not len(rows):
        return 0, 0
    return int(issued[rows[0]]), int(issued[min(rows[-1] + 1, len(issued) - 1)])


def _fit_to_buckets(ledger: Ledger) -> None:
    """Overlapping work counts once in a bucket, so share the bucket's time in proportion to the durations."""
    for bucket in WORK_BUCKETS:
        costs = ledger.work_in(bucket).values()
        total = sum(cost.ms for cost in costs)
        for cost in costs:
            cost.ms *= ledger.time_ms[bucket] / total if total else 0.0
