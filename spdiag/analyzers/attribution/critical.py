"""The critical path of the run as recorded, followed back from its end.

While a rank's device works, the path is that work, however far behind the host may be. Where the device stands idle it
is the host, or the latency of a launch already made. Where the rank only waits for another, it moves to that one.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

import numpy as np

from spdiag.analyzers.attribution.hosttree import take
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.timeline import Bucket, Timeline
from spdiag.analyzers.report import BUCKETS
from spdiag.traces.tables import Mask

_HOST, _LATENCY = len(BUCKETS), len(BUCKETS) + 1
_PARTS = (*BUCKETS, "host", "latency")


def critical_path(timelines: list[Timeline], wall_ns: int) -> tuple[dict[str, float], dict[str, float], list[Mask]]:
    """Its milliseconds by bucket and by rank, and for each rank the rows on it."""
    parts: Counter[str] = Counter()
    by_rank, rows = {}, []
    for timeline, path in zip(timelines, stretches(timelines, wall_ns), strict=True):
        work, segments = timeline.work, timeline.segments
        part = segments.bucket.astype(np.int64)
        idle = np.flatnonzero(part >= Bucket.IDLE_SYNC)
        ns = np.bincount(part, path.between(segments.edges[:-1], segments.edges[1:]), len(_PARTS))
        if work.on_device and len(idle):
            stops, resumes = segments.edges[idle], segments.edges[idle + 1]
            following = np.minimum(np.searchsorted(work.start, resumes), len(work) - 1)
            launched = take(timeline.trace.host.end, work.host[following], 0).clip(stops, resumes)
            ns[_LATENCY] = path.between(launched, resumes).sum()
        ns[_HOST] = path.length - ns[: Bucket.IDLE_SYNC].sum() - ns[_LATENCY]
        ns[Bucket.IDLE_SYNC : _HOST] = 0
        parts.update(dict(zip(_PARTS, (ns / 1e6).tolist(), strict=True)))
        by_rank[str(timeline.rank)] = path.length / 1e6
        # A row that runs behind another is not what the path follows.
        last = take(segments.bucket, np.searchsorted(segments.edges, work.end) - 1)
        rows.append(path.holds(work.end - 1) & (last == work.bucket))
    return {name: ms for name, ms in parts.items() if ms > 0}, by_rank, rows


def stretches(timelines: list[Timeline], wall_ns: int) -> list[Cover]:
    """When the path is on each rank, by that rank's clock. It may hold a collective's transfer without its wait."""
    found: list[list[tuple[int, int]]] = [[] for _ in timelines]
    for index, start, end in _walk(timelines, wall_ns):
        found[index].append((start, end))
    return [
        Cover.of(*(np.array(own[::-1], dtype=np.int64).reshape(-1, 2) + timeline.origin).T)
        for timeline, own in zip(timelines, found, strict=True)
    ]


def _walk(timelines: list[Timeline], time: int) -> Iterator[tuple[int, int, int]]:
    """Stretches of one rank each, on the common clock, the last first."""
    position = {timeline.rank: index for index, timeline in enumerate(timelines)}
    waits = [sorted(_waits(timeline)) for timeline in timelines]
    ends = [int(line.work.end.max(initial=line.origin)) - line.origin for line in timelines]
    index, passed = int(np.argmax(ends)), set[int]()
    while time > 0:
        if not (at := bisect_left(waits[index], (time,))):
            yield index, 0, time
            return
        start, end, awaited = waits[index][at - 1]
        if end < time:
            yield index, end, time
            time, passed = end, set()
        if index in passed:  # ranks that seem to wait for each other, as their clocks differ a little
            yield index, start, time
            time, passed = start, set()
        else:
            passed.add(index)
            index = position[awaited]


def _waits(timeline: Timeline) -> Iterator[tuple[int, int, int]]:
    """Each stretch in which the rank did nothing but wait in a collective, and for whom."""
    work = timeline.work
    busy = work.cover(work.is_compute)
    for call in timeline.collectives:
        if not call.wait_ns or call.last_rank is None:
            continue
        start, end = call.start, call.start + call.wait_ns
        beside = slice(np.searchsorted(busy.end, start), np.searchsorted(busy.start, end))
        for begins, ends in zip([start, *busy.end[beside].tolist()], [*busy.start[beside].tolist(), end], strict=True):
            if begins < ends:
                yield begins - timeline.origin, ends - timeline.origin, call.last_rank
