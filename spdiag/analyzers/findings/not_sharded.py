"""Several ranks run, but each works on the whole sequence.

**Pattern.** Either of two. There is more than one rank and the model runs attention, yet no collective serves it: no
sequence, tensor or CFG parallelism is on, usually because the degree was left at 1. That is the report's headline. Or
the run is sequence parallel, but some blocks, such as a control branch, attend to far more tokens than a rank owns
and exchange nothing.

**Fix.** `shard`: split the sequence there. Blocks that were left out are priced at their share, plus the exchanges that
the other blocks pay. A run that shards nothing shows no link, so its range is wide; `spdiag plan` narrows it.

**Limits.** If each rank works on a prompt of its own, this is data parallelism and is fine. Training is not flagged.
Blocks that were left out are found only with `record_shapes=True`.
"""

import numpy as np

from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.hosttree import shape_of, take
from spdiag.analyzers.attribution.stages import DENOISER
from spdiag.analyzers.attribution.strategy import rounds
from spdiag.analyzers.attribution.timeline import AttentionCall, Bucket
from spdiag.analyzers.findings.base import Diagnosis, Proposal, outlook, percent, where_from
from spdiag.analyzers.replay.edit import Edit, Scale
from spdiag.analyzers.report import Finding
from spdiag.traces.tables import Ints

ID = "not-sharded"
_SCALING = (0.4, 0.8, 0.95)  # how much of the ideal speed-up a run reaches; assumed, from PCIe to NVLink
_EXCHANGES = (1.5, 1.0, 0.5)  # what a block's exchanges cost, against those of the blocks that have them
_BEYOND_A_SHARE = 1.5
_UNRELATED = ("send_recv", "other", "ring_p2p")  # under a CUDA graph, or between a pipeline's stages


def diagnose(context: Context) -> Diagnosis | None:
    parallel = context.report.parallel
    if parallel.world_size < 2 or context.ranks[0].tree.named(r"autograd::engine").any():
        return None
    if parallel.degree > 1:
        return None if parallel.strategy == "dsp" else _some_blocks(context)
    return None if parallel.cfg > 1 else _nothing(context)


def _in_denoiser(rank: TracedRank, calls: list[AttentionCall]) -> list[AttentionCall]:
    inside = rank.in_stage(DENOISER)
    return [call for call in calls if inside[call.rows[0]]]


def _nothing(context: Context) -> Diagnosis | None:
    rank, world = context.ranks[0], context.report.parallel.world_size
    # Without shapes, attention that is spelt out cannot be told from a text encoder's.
    calls = [call for call in _in_denoiser(rank, rank.timeline.attention) if call.shape or call.backend != "math"]
    kinds = [call.kind for call in rank.timeline.collectives]
    moving = sum(kind in ("all_reduce", "reduce_scatter", "all_to_all") for kind in kinds)
    if not calls or 2 * moving >= len(calls) or any(kind in _UNRELATED for kind in kinds):
        return None
    if 2 * sum(call.kind == "barrier" and bool(call.rows) for call in rank.timeline.collectives) >= max(len(calls), 8):
        return None  # kernels of the program's own move data between these
    if any(exchange.joined and exchange.before for exchange in rank.exchanges):
        return None  # blocks of keys arrive in some other way, such as by broadcast
    shape = max(calls, key=lambda call: call.ns).shape
    finding = Finding(
        ID,
        f"{world} ranks run, but none takes a part of the sequence.",
        [
            f"Rank {rank.timeline.rank} makes {len(calls)} attention calls{f' ({shape})' if shape else ''} "
            "and exchanges nothing for them",
            "This is fine if each rank works on a prompt of its own.",
        ],
        fixes=[],
        headline=True,
    )
    rows = [np.flatnonzero(each.timeline.work.is_compute) for each in context.ranks]
    left = [1 / (1 + (world - 1) * scaling) for scaling in _SCALING]
    change = outlook(lambda case: Edit([Scale(index, at, left[case]) for index, at in enumerate(rows)]))
    return Diagnosis(finding, [Proposal("shard", change, caution="The trace shows no link, so its cost is assumed.")])


def _some_blocks(context: Context) -> Diagnosis | None:
    degree = context.report.parallel.degree
    found = [(rank, *blocks) for rank in context.ranks if (blocks := _whole_blocks(rank, degree))]
    if not found:
        return None

    def change(case: int) -> Edit:
        scales = []
        for rank, calls, rows, exchange_ns in found:
            attention = np.array([row for call in calls for row in call.rows])
            added = _EXCHANGES[case] * exchange_ns * len(calls) / max(sum(call.ns for call in calls), 1)
            scales.append(Scale(rank.index, attention, min(1 / degree + added, 1.0)))
            scales.append(Scale(rank.index, np.setdiff1d(rows, attention), 1 / degree, effect="product"))
        return Edit(scales)

    rank, calls, *_ = found[0]
    work, row = rank.timeline.work, calls[0].rows[0]
    share = context.share(sum(int(each.timeline.work.duration[at].sum()) for each, _, at, _ in found))
    finding = Finding(
        ID,
        f"Some blocks work on the whole sequence in every rank, for {percent(share)} of the time.",
        [f"{len(calls)} attention calls ({calls[0].shape}) exchange nothing{where_from(rank, np.array([row]))}"],
        fixes=[],
        window=rank.window(work.start[row], work.end[row]),
    )
    advice = "Split these blocks' input as the others' is, and give them the same parallel attention."
    return Diagnosis(finding, [Proposal("shard", outlook(change), summary=advice, switch="")])


def _whole_blocks(rank: TracedRank, degree: int) -> tuple[list[AttentionCall], Ints, float] | None:
    """Their attention calls, all their rows, and the time that a sharded block spends on its exchanges."""
    work, timeline, lone, sharded = rank.timeline.work, rank.timeline, [], []
    for blocks in rounds(rank.exchanges):
        if shape := blocks[0].attention.shape:
            if any(block.before or block.after for block in blocks):
                sharded.append(shape.kv_tokens * len(blocks))
            elif shape.q_tokens == shape.kv_tokens and shape.heads > 1:
                lone += [block.attention for block in blocks]
    share = max(sharded, default=np.inf) / degree
    calls = [call for call in _in_denoiser(rank, lone) if call.shape and call.shape.q_tokens > _BEYOND_A_SHARE * share]
    if not calls:
        return None
    tokens = {n for call in calls if call.shape for n in (call.shape.q_tokens, call.shape.batch * call.shape.q_tokens)}
    sizes = ([size for dims in item.dims for size in shape_of(dims) or ()] for item in timeline.trace.inputs)
    whole = take(
        np.array([not tokens.isdisjoint(each) for each in sizes]), take(rank.tree.host.inputs, work.operator), 0
    )
    # After an all-to-all, sharded attention also sees every token, so only the stretches without one count.
    exchanges = [call.issued for call in timeline.collectives]
    beside = np.isin(np.searchsorted(exchanges, work.issued), np.searchsorted(exchanges, [c.issued for c in calls]))
    beside &= work.is_compute & (work.bucket != Bucket.ATTENTION)
    rows = np.union1d(np.flatnonzero(beside & (whole > 0)), [r for call in calls for r in call.rows])
    moving = sum(call.end - call.start - max(call.wait_ns or 0, call.overlap_ns) for call in timeline.collectives)
    copying = sum(int(work.duration[chain.rows].sum()) for chain in rank.chains if chain.serves != "other")
    return calls, rows, (moving + copying) / len(sharded)
