"""Each rank's host, compute and communication as lanes, in which every moment is one part or blank.

All times here are milliseconds on the run's common clock.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.attribution.critical import stretches
from spdiag.analyzers.attribution.hosttree import HostTree
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.timeline import Bucket, CollectiveCall, Timeline
from spdiag.analyzers.report import BUCKETS, COMM_BUCKETS, Report
from spdiag.dashboard import text
from spdiag.text import words
from spdiag.traces.tables import Floats, HostKind, Ints, Mask

Span = tuple[float, float]
Intervals = tuple[Ints, Ints]  # starts and ends on a rank's own clock, in any order

WAITING = "_waiting"  # follows the name of a bucket of communication
HOST_PARTS = ("host_other", "host_operators", "host_blocked")
CRITICAL = "critical"


@dataclass(frozen=True)
class Events:
    """What a lane can name. `describe` gives lines of plain text, of which the first is the name."""

    start: Floats
    end: Floats
    describe: Callable[[int], list[str]]


@dataclass(frozen=True)
class Lane:
    """Piece i runs from edges[i] to edges[i + 1]. It is parts[part[i]], or blank where that is -1."""

    parts: tuple[str, ...]
    edges: Floats
    part: Ints
    events: Events | None = None


@dataclass(frozen=True)
class Rank:
    timeline: Timeline
    host: Lane | None  # of the thread that launches most; None on a CPU, whose compute lane is that
    compute: Lane  # as the report charges it, with copies and idle time after a sync
    comm: Lane | None  # hidden behind compute or not
    critical: Lane


def of(analysis: Analysis) -> list[Rank]:
    timelines = analysis.timelines
    paths = stretches(timelines, round(analysis.report.wall_ms * 1e6) if analysis.replay else 0)
    talks = any(line.work.is_comm.any() for line in timelines)
    return [
        Rank(
            rank.timeline,
            _host(rank.tree, rank.timeline),
            _compute(rank.timeline),
            _comm(rank.timeline) if talks else None,
            _tiled(rank.timeline, {CRITICAL: (path.start, path.end)}),
        )
        for rank, path in zip(analysis.context.ranks, paths, strict=True)
    ]


def in_ms(timeline: Timeline, times: Ints) -> Floats:
    return (times - timeline.origin) / 1e6


def _tiled(timeline: Timeline, parts: Mapping[str, Intervals], events: Events | None = None) -> Lane:
    """Later parts win an overlap."""
    edges = np.unique(np.concatenate([times for intervals in parts.values() for times in intervals]))
    part = np.full(max(len(edges) - 1, 0), -1)
    for index, (start, end) in enumerate(parts.values()):
        order = np.argsort(start, kind="stable")
        part[Cover.of(start[order], end[order]).holds(edges[:-1])] = index
    return Lane(tuple(parts), in_ms(timeline, edges), part, events)


def _work(timeline: Timeline, chosen: Mask, more: Callable[[int], list[str]] = lambda _: []) -> Events:
    work, rows, short = timeline.work, np.flatnonzero(chosen), cache(text.short_name)

    def describe(index: int) -> list[str]:
        row = int(rows[index])
        name, facts = timeline.trace.names[work.name[row]], words.duration((work.end[row] - work.start[row]) / 1e6)
        return [short(name), f"{facts} on {timeline.place(row)}", *more(row), *([name] if short(name) != name else [])]

    return Events(in_ms(timeline, work.start[rows]), in_ms(timeline, work.end[rows]), describe)


def _compute(timeline: Timeline) -> Lane:
    segments = timeline.segments
    shown = (segments.bucket <= Bucket.MEMCPY) | (segments.bucket == Bucket.IDLE_SYNC)
    events = _work(timeline, ~timeline.work.is_comm)
    return Lane(BUCKETS, in_ms(timeline, segments.edges), np.where(shown, segments.bucket, -1), events)


def _comm(timeline: Timeline) -> Lane:
    """A call's rows wait until its last rank has arrived, and then transfer."""
    work = timeline.work
    call_of = {row: call for call in timeline.collectives for row in call.rows}
    arrival = work.start.copy()
    arrival[list(call_of)] = [call.start + (call.wait_ns or 0) for call in call_of.values()]
    arrival = arrival.clip(work.start, work.end)
    rows = {name: work.bucket == BUCKETS.index(name) for name in COMM_BUCKETS}
    waits = {name + WAITING: (work.start[own], arrival[own]) for name, own in rows.items()}
    transfers = {name: (arrival[own], work.end[own]) for name, own in rows.items()}
    events = _work(timeline, work.is_comm, lambda row: _about(call_of[row], timeline.rank) if row in call_of else [])
    return _tiled(timeline, waits | transfers, events)


def _about(call: CollectiveCall, rank: int) -> list[str]:
    size = f"{words.size(call.bytes)} from this rank" if call.bytes else "size not recorded"
    what = f"{call.kind.replace('_', '-')}, {size}"
    if call.wait_ns is None:
        return [what, "Its waiting is unknown: it was not matched on all its ranks"]
    waiting = min(max(call.wait_ns, 0), call.end - call.start)
    late = "This rank came last" if call.last_rank == rank else f"Rank {call.last_rank} came last"
    transfer = "transfer" if call.transfer_is_timed else "until the result was asked for"
    times = (words.duration(ns / 1e6) for ns in (waiting, call.end - call.start - waiting))
    return [what, "{} waiting, {} {}".format(*times, transfer), late]


def _host(tree: HostTree, timeline: Timeline) -> Lane | None:
    host, launches = tree.host, timeline.work.host[timeline.work.host >= 0]
    if not (timeline.work.on_device and len(launches)):
        return None
    on_thread = host.thread == np.bincount(host.thread[launches]).argmax()
    own, called = np.flatnonzero(on_thread), on_thread & (tree.is_operator | (host.kind == HostKind.RUNTIME))
    calls = np.flatnonzero(called)
    calls = calls[tree.nearest(called, host.parent[calls]) < 0]
    full = np.flatnonzero(tree.named("Command Buffer Full", HostKind.OVERHEAD))
    blocked = np.concatenate([timeline.syncs.row[on_thread[timeline.syncs.row]], full])
    recorded = (host.start[own].min(keepdims=True), host.end[own].max(keepdims=True))
    parts = (recorded, (host.start[calls], host.end[calls]), (host.start[blocked], host.end[blocked]))
    lane = _tiled(timeline, dict(zip(HOST_PARTS, parts, strict=True)))
    starts = in_ms(timeline, host.start[own])

    def describe(piece: int) -> list[str]:
        """By the innermost span that holds all of the piece."""
        start, end = lane.edges[piece : piece + 2]
        row = int(own[max(np.searchsorted(starts, start, side="right") - 1, 0)])
        while row >= 0 and timeline.ms(host.end[row]) < end:
            row = int(host.parent[row])
        if HOST_PARTS[lane.part[piece]] == "host_other":
            where = f"Inside {tree.name(row)}" if row >= 0 else "Record with stacks to see what it is"
            return ["Python, or other work that is no operator", f"{words.duration(end - start)} on the host", where]
        caller = tree.name(int(tree.outermost(called, np.array([row]))[0]))
        waits = ", waiting for the GPU" * (HOST_PARTS[lane.part[piece]] == "host_blocked")
        return [caller or tree.name(row), f"{words.duration(end - start)} on the host{waits}"]

    return Lane(lane.parts, lane.edges, lane.part, Events(lane.edges[:-1], lane.edges[1:], describe))


def extent(timelines: list[Timeline]) -> Span:
    """From the run's start to the end of its last work."""
    return 0.0, max((line.ms(line.work.end.max()) for line in timelines if len(line.work)), default=0.0) or 1.0


def periods(report: Report, kind: Literal["steps", "stages"]) -> dict[str, Span]:
    """Where each period begins on the first rank to begin it, and ends on the last to end it."""
    found: dict[str, Span] = {}
    for rank in report.ranks:
        seen: Counter[str] = Counter()
        for period in getattr(rank, kind):
            seen[period.name] += 1
            name = period.name if seen[period.name] == 1 else f"{period.name} ({seen[period.name]})"
            end = period.start_ms + period.span_ms
            first, last = found.get(name, (period.start_ms, end))
            found[name] = (min(first, period.start_ms), max(last, end))
    return found


def in_view(timelines: list[Timeline], window: Span) -> tuple[int, float]:
    """How many events touch the window, and the share of it in which a rank runs none, as a mean over the ranks."""
    count, busy = 0, 0.0
    for line in timelines:
        low, high = (np.array([line.origin + round(edge * 1e6)]) for edge in window)
        rows = (line.work.end > low) & (line.work.start < high)
        count += int(rows.sum())
        busy += Cover.of(line.work.start[rows], line.work.end[rows]).between(low, high)[0] / max((high - low)[0], 1)
    return count, 1 - busy / len(timelines)


def sync_marks(timeline: Timeline, window: Span, most: int) -> list[tuple[float, int, float]]:
    """The syncs that return in the window, as (when, how many, idle ms after them). Close ones share a mark."""
    syncs = timeline.syncs
    when = in_ms(timeline, syncs.end[syncs.counts])
    # A copy that does not count gives its idle time to the sync after it.
    idle_ns = np.diff(np.cumsum(syncs.idle_ns * syncs.inside)[syncs.counts], prepend=0)
    rows = np.flatnonzero((when >= window[0]) & (when <= window[1]))
    slot = ((when[rows] - window[0]) / (window[1] - window[0]) * most).astype(int)
    _, first, group, count = np.unique(slot, return_index=True, return_inverse=True, return_counts=True)
    idle = np.bincount(group, idle_ns[rows]) / 1e6
    return list(zip(when[rows][first].tolist(), count.tolist(), idle.tolist(), strict=True))
