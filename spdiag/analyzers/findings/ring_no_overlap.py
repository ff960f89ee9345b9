"""A ring waits for the next keys before it attends to the ones it has.

**Pattern.** The wait for a hop is issued before the attention call that could have hidden it. The order of the two
decides, not the measured overlap, which is also low when the link is slow or the ranks share a GPU.

**Fix.** `overlap-ring`: post the transfer, attend, then wait. Each hop is shortened by up to the length
of its attention call.

**Limits.** A transfer beside a kernel slows both, by an amount that has not been measured on several GPUs; the
range allows for half of the overlap being lost, and on a CPU, whose cores also copy the data, for all of it
unless the link is slow.
"""

import numpy as np

from spdiag.analyzers.attribution.collectives import stream_waits
from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.strategy import is_hop
from spdiag.analyzers.attribution.timeline import AttentionCall, CollectiveCall
from spdiag.analyzers.findings.backends import written_out_in_sites
from spdiag.analyzers.findings.base import Diagnosis, Proposal, outlook
from spdiag.analyzers.findings.pipelining import WITH_KERNEL, hidden_shares
from spdiag.analyzers.replay.edit import Edit, Hide
from spdiag.analyzers.report import Finding

ID = "ring-no-overlap"


def diagnose(context: Context) -> Diagnosis | None:
    if context.report.parallel.ring < 2:
        return None
    by_gather = context.report.parallel.ring_transport == "all_gather"
    hops = [(rank, *hop) for rank in context.ranks for hop in _hops(rank, by_gather)]
    blocking = [(rank, calls, attention) for rank, calls, attention, blocks in hops if blocks]
    if 2 * len(blocking) <= len(hops):
        return None
    rank, (call, *_), attention = blocking[len(blocking) // 2]
    finding = Finding(
        ID,
        "The ring waits for each transfer before it starts the attention call that could hide it.",
        [
            f"{len(blocking)} of {len(hops)} hops are awaited first",
            f"A hop takes a median {np.median([c[-1].end - c[0].start for _, c, _ in blocking]) / 1e6:,.2f} ms, "
            f"and its attention call {np.median([a.ns for _, _, a in blocking]) / 1e6:,.2f} ms",
            *([f"Posted from {source}"] if (source := rank.tree.source(call.host)) else []),
        ],
        fixes=[],
        window=rank.window(call.start, rank.timeline.work.end[attention.rows].max()),
    )
    shares = hidden_shares(rank, [call for _, calls, _ in blocking for call in calls])
    fused = written_out_in_sites(context)

    def change(case: int) -> Edit:
        scales = [group.scale(swap.factors[case]) for group, swap in fused]
        return Edit(scales, [hide for hop in blocking for hide in _hides(*hop, shares[case])])

    return Diagnosis(finding, [Proposal("overlap-ring", outlook(change), caution=WITH_KERNEL * bool(fused))])


def _hides(rank: TracedRank, calls: list[CollectiveCall], attention: AttentionCall, share: float) -> list[Hide]:
    """Keys and values may travel one after the other. They then share the attention call that hides them."""
    times = [max(call.transfer_ns, 1) for call in calls]
    parts = zip(calls, times, strict=True)
    return [Hide(rank.index, _longest(rank, call), attention.rows, share * ns / sum(times)) for call, ns in parts]


def _longest(rank: TracedRank, call: CollectiveCall) -> int:
    work = rank.timeline.work
    return max(call.rows, key=lambda row: work.end[row] - work.start[row]) if call.copied else call.rows[0]


def _hops(rank: TracedRank, by_gather: bool) -> list[tuple[list[CollectiveCall], AttentionCall, bool]]:
    """The transfers of each hop that ran, the attention call after it, and whether that call had to wait for it."""
    work = rank.timeline.work
    rows, enqueueing = stream_waits(rank.tree)
    waits = np.sort(np.concatenate([rank.tree.host.start[rows[~enqueueing]], rank.timeline.syncs.start]))
    hops = []
    for exchange in rank.exchanges:
        posted = [
            call for call in exchange.before if call.rows and (call.kind == "all_gather" if by_gather else is_hop(call))
        ]
        if not posted:
            continue
        call, attention = posted[-1], exchange.attention
        finished_first = call.end <= work.start[attention.rows].min() + 3_000
        same_stream = work.lane[call.rows[0]] == work.lane[attention.rows[0]]
        waited = np.searchsorted(waits, attention.issued) > np.searchsorted(waits, call.issued)
        # Gloo's spans end with the wait itself.
        hops.append((posted, attention, bool(finished_first and (waited or same_stream or not work.on_device))))
    return hops
