"""One rank keeps the others waiting.

**Pattern.** Summed over the collectives that it reaches last, one rank is late by at least 3% of the wall time (15%
on a CPU), by twice as much as the other ranks on average, and by more than their jitter explains. It may be late at
only a few. Time in which the others compute does not count, nor a late start of its recording, nor a delay that it
passes on from another group. The evidence compares what it did before those collectives with what its peers did.

**Fix.** `balance`: give it the same work as its peers. Priced by shortening its kernels and its host work, in those
stretches only, to theirs.

**Limits.** Needs the traces of at least two ranks of a group. Between hosts, lateness is only as good as the
estimated clock offset. If the run's unprofiled steps were faster by about the lateness, the range starts at zero.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from spdiag.analyzers.attribution.buckets import time_by_bucket
from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.timeline import CollectiveCall, Match, Timeline
from spdiag.analyzers.findings.base import Diagnosis, Proposal, outlook
from spdiag.analyzers.replay.edit import Edit, Hurry, Scale
from spdiag.analyzers.report import COMM_BUCKETS, WORTH_FIXING, Finding
from spdiag.traces.tables import HostKind

ID = "straggler"
_LEAST_SHARE_ON_CPU = 0.15  # ranks there compete for cores with everything else
_MOST_PRICED = 400  # the latest arrivals
_EVENED_OUT = (0.7, 1.0, 1.0)
_EVENED_OUT_IF_PASSING = (0.0, 0.5, 1.0)


@dataclass(frozen=True)
class _Stretch:
    """What led up to a collective on one rank, since the one before it."""

    device: tuple[int, int]
    host: tuple[int, int]
    host_ns: float  # not spent waiting


def diagnose(context: Context) -> Diagnosis | None:
    late = _late_arrivals(context)
    totals = {index: sum(ns for ns, _ in arrivals) for index, arrivals in late.items()}
    if not totals:
        return None
    index = max(totals, key=totals.__getitem__)
    others = (sum(totals.values()) - totals[index]) / (len(context.ranks) - 1)
    squares = sum(ns**2 for at, arrivals in late.items() if at != index for ns, _ in arrivals)
    jitter = (2 * squares / (len(context.ranks) - 1)) ** 0.5  # of the difference between two healthy ranks' totals
    rank = context.ranks[index]
    least = WORTH_FIXING if rank.timeline.work.on_device else _LEAST_SHARE_ON_CPU
    if totals[index] < max(least * context.report.wall_ms * 1e6, 2 * others, others + 3 * jitter):
        return None

    arrivals = sorted(late[index], key=lambda arrival: -arrival[0])[:_MOST_PRICED]
    stretches = [_stretches(each) for each in context.ranks]
    excess: Counter[str] = Counter()
    scales, hurries = [], []
    work, origin = rank.timeline.work, rank.timeline.origin
    for _, match in arrivals:
        spans = {at: stretches[at][id(call)] for at, call in match.items()}
        times = {at: time_by_bucket(context.ranks[at].timeline.segments, *span.device) for at, span in spans.items()}
        own, mine = spans.pop(index), times.pop(index)
        usual = {bucket: float(np.mean([time[bucket] for time in times.values()])) for bucket in mine}
        excess.update({bucket: mine[bucket] - usual[bucket] for bucket in mine if bucket not in COMM_BUCKETS})
        busy = [bucket for bucket in mine if bucket not in COMM_BUCKETS and not bucket.startswith("idle")]
        rows = np.arange(*np.searchsorted(work.start, own.device))
        ratio = sum(usual[bucket] for bucket in busy) / (sum(mine[bucket] for bucket in busy) or np.inf)
        scales.append((rows[~work.is_comm[rows]], min(ratio, 1.0) if any(mine[b] for b in busy) else 1.0))
        ratio = float(np.mean([span.host_ns for span in spans.values()])) / max(own.host_ns, 1)
        hurries.append((own.host[0] - origin, own.host[1] - origin, min(ratio, 1.0)))

    report = context.report
    slowed_ms = report.wall_ms - report.step_ms * report.steps if report.step_ms and report.steps else 0.0
    passing = slowed_ms * 1e6 > 0.8 * totals[index]

    def change(case: int) -> Edit:
        by = (_EVENED_OUT_IF_PASSING if passing else _EVENED_OUT)[case]
        return Edit(
            scales=[Scale(index, rows, 1 - by * (1 - factor)) for rows, factor in scales],
            hurries=[Hurry(index, start, end, 1 - by * (1 - factor)) for start, end, factor in hurries],
        )

    worst, cause = stretches[index][id(arrivals[0][1][index])], excess.most_common(1)[0]
    doing = "with its device idle, waiting for its host" if cause[0].startswith("idle") else f"in {cause[0]}"
    doing = doing if work.on_device or not cause[0].startswith("idle") else "outside any operator"
    count = int(np.searchsorted(np.cumsum([ns for ns, _ in arrivals]), 0.9 * totals[index])) + 1
    evidence = [
        f"{min(count, len(arrivals))} of its {len(rank.timeline.collectives)} collectives make up most of that; "
        f"the worst is {arrivals[0][0] / 1e6:,.1f} ms late",
        f"Before them it spends {cause[1]:,.1f} ms more than its peers {doing}",
        *([f"Longest on its host before the worst: {name}"] if (name := _longest_span(rank, *worst.host)) else []),
    ]
    if passing:
        evidence.append(
            f"The unprofiled steps were {slowed_ms:,.1f} ms faster, so it may be late only in this recording"
        )
    summary = f"Rank {rank.timeline.rank} keeps the other ranks waiting for {totals[index] / 1e6:,.1f} ms"
    later = rank.extent[0] - origin - min(each.extent[0] - each.timeline.origin for each in context.ranks)
    summary += f", not counting its {later / 1e6:,.1f} ms later start." if later > 0.1 * totals[index] else "."
    finding = Finding(ID, summary, evidence, fixes=[], rank=rank.timeline.rank, window=rank.window(*worst.device))
    advice = f"Remove or share out rank {rank.timeline.rank}'s extra work."
    return Diagnosis(finding, [Proposal("balance", outlook(change), summary=advice)])


def _late_arrivals(context: Context) -> dict[int, list[tuple[float, Match]]]:
    """By rank, each collective that it reached last and how long the others had waited on average."""
    late = defaultdict(list)
    stood = {call: ns for timeline in context.timelines for call, ns in _standing(timeline).items()}
    elsewhere = _waits_elsewhere(context, stood)
    for match in context.matches:
        first = any(call is context.ranks[at].timeline.collectives[0] for at, call in match.items())
        arrival = {at: call.start - context.ranks[at].timeline.origin for at, call in match.items()}
        last = max(arrival, key=arrival.__getitem__)
        others = match.keys() - {last}
        waited = float(np.mean([stood[id(match[at])] for at in others]))
        if first:
            began = {at: context.ranks[at].extent[0] - context.ranks[at].timeline.origin for at in match}
            waited -= max(began[last] - float(np.mean([began[at] for at in others])), 0)
        # A rank that is late because it was kept waiting in another group only passes that on.
        waited -= max(elsewhere[id(match[last])] - float(np.mean([elsewhere[id(match[at])] for at in others])), 0)
        if waited > 0:
            late[last].append((waited, match))
    return late


def _standing(timeline: Timeline) -> dict[int, int]:
    """For each call, how long its rank waited for the others without computing, or waiting in an earlier call."""
    calls, work = sorted(timeline.collectives, key=lambda call: call.start), timeline.work
    starts = np.array([call.start for call in calls], dtype=np.int64)
    ends = np.maximum.accumulate(starts + np.array([call.wait_ns or 0 for call in calls], dtype=np.int64))
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    computing = work.cover(work.is_compute).between(starts, ends)
    return dict(zip(map(id, calls), (ends - starts - computing).tolist(), strict=True))


def _waits_elsewhere(context: Context, stood: dict[int, int]) -> dict[int, int]:
    """For each call, how long its rank had stood waiting for outsiders since it last met all of this call's ranks."""
    found = {}
    for timeline in context.timelines:
        since: dict[frozenset[int], int] = {frozenset(call.members): 0 for call in timeline.collectives}
        for call in timeline.collectives:
            members = frozenset(call.members)
            found[id(call)] = since[members]
            since = {group: 0 if group <= members else ns + stood[id(call)] for group, ns in since.items()}
    return found


def _stretches(rank: TracedRank) -> dict[int, _Stretch]:
    timeline, work = rank.timeline, rank.timeline.work
    calls: list[CollectiveCall] = timeline.collectives
    if work.on_device:
        order = np.argsort(timeline.syncs.start)
        occupied = Cover.of(timeline.syncs.start[order], timeline.syncs.end[order])
    else:
        occupied = Cover.of(work.start, work.end)
    issued = np.array([rank.extent[0], *(call.issued for call in calls)])
    host = (np.diff(issued) - occupied.between(issued[:-1], issued[1:])).tolist()
    begun = [rank.extent[0], *(call.start for call in calls)]
    return {
        id(call): _Stretch((begun[at], call.start), (int(issued[at]), call.issued), host[at])
        for at, call in enumerate(calls)
    }


def _longest_span(rank: TracedRank, start: int, end: int) -> str | None:
    """The innermost host span that fills much of a stretch."""
    host = rank.tree.host
    inside = (host.start >= start) & (host.end <= end) & (host.kind != HostKind.OVERHEAD)
    inside &= ~rank.tree.named(r"gloo:", HostKind.ANNOTATION)
    rows = np.flatnonzero(inside & (host.end - host.start > 0.3 * (end - start)))
    if not len(rows):
        return None
    row = int(rows[np.argmin((host.end - host.start)[rows])])
    source = rank.tree.source(row)
    return rank.tree.name(row) + (f" in {source}" if source and source != rank.tree.name(row) else "")
