"""What compute can hide of a transfer, and the price of pipelining Ulysses by groups of heads."""

import numpy as np

from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.strategy import Exchange, rounds
from spdiag.analyzers.attribution.timeline import CollectiveCall
from spdiag.analyzers.findings.backends import Fused
from spdiag.analyzers.findings.base import Proposal, outlook
from spdiag.analyzers.replay.edit import Edit, Scale
from spdiag.analyzers.report import Range
from spdiag.traces.tables import Floats

_HIDDEN_ON_GPU = (0.5, 0.85, 1.0)
# Gloo's transfer needs the cores that compute, for as long as it would take on a loopback. The rest is the link's.
_HIDDEN_ON_CPU, _HIDDEN_ON_A_LINK = np.array([0.0, 0.4, 1.0]), np.array([0.6, 1.0, 1.0])
_LOOPBACK_GBPS = 1.0
_MOST_GROUPS = 8
# On an H100, attending to five heads one by one beside their transfers took about 13% longer than all at once.
_SPLITTING_ON_GPU, _SPLITTING_ON_CPU = (0.18, 0.1, 0.03), (0.15, 0.05, 0.0)
WITH_KERNEL = "The patch also moves the hand-written attention to a fused kernel, and the price includes that."


def _moving_ns(calls: list[CollectiveCall]) -> int:
    return sum(call.transfer_ns for call in calls)


def hidden_shares(rank: TracedRank, calls: list[CollectiveCall]) -> tuple[float, ...]:
    """How much of the compute beside these transfers is gained, at worst, as expected and at best."""
    if rank.timeline.work.on_device:
        return _HIDDEN_ON_GPU
    copying = sum(call.bus_bytes for call in calls) / _LOOPBACK_GBPS / max(_moving_ns(calls), 1)
    copying = min(copying, 1.0) or 1.0
    return tuple((copying * _HIDDEN_ON_CPU + (1 - copying) * _HIDDEN_ON_A_LINK).tolist())


def _hidden(cover: Floats, out: float, back: float, groups: int) -> Floats:
    """The first group attends beside the next one's way out, the last beside a way back, and the rest beside both."""
    return (np.minimum(cover, out) + np.minimum(cover, back) + (groups - 2) * np.minimum(cover, out + back)) / groups


def _splitting(rank: TracedRank) -> Floats:
    return np.array(_SPLITTING_ON_GPU if rank.timeline.work.on_device else _SPLITTING_ON_CPU)


def _shares_left(fused: Fused) -> dict[int, float]:
    """Of each call's time, once these groups are on their new kernel."""
    return {id(call): swap.factors[1] for group, swap in fused for call in group.calls}


def _attending_ns(exchanges: list[Exchange], left: dict[int, float]) -> float:
    return sum(exchange.attention.ns * left.get(id(exchange.attention), 1.0) for exchange in exchanges)


def gain_of_groups(context: Context, fused: Fused, transfer_ms: float, heads: int) -> Range:
    """The milliseconds that pipelining would save if this trace's attention were Ulysses, with such transfers in all
    and that many heads a rank."""
    rank = context.ranks[0]
    if (groups := min(heads, _MOST_GROUPS)) < 2:
        return Range(0.0, 0.0, 0.0)
    exchanges = [x for x in rank.exchanges if x.before or x.after or x.joined]
    attending = _attending_ns(exchanges, _shares_left(fused)) / 1e6
    cover = np.array(hidden_shares(rank, [call for x in exchanges for call in (*x.before, *x.after)])) * attending
    saved = _hidden(cover, 0.75 * transfer_ms, 0.25 * transfer_ms, groups) - _splitting(rank) * attending
    return Range(*np.clip(saved, 0, transfer_ms).tolist())


def slowest_over_mean(context: Context) -> float:
    """Of the ranks' transfer times. Gloo can serve a hop's directions in turn, and the later one counts."""
    times = [[call.transfer_ns for call in match.values()] for match in context.matches]
    mean = sum(sum(ranks) / len(ranks) for ranks in times)
    return sum(map(max, times)) / mean if mean > 0 else 1.0


def _all_to_alls(calls: list[CollectiveCall]) -> list[CollectiveCall]:
    return [call for call in calls if call.kind == "all_to_all" and not call.permutes]


def overlap_ulysses(context: Context, fused: Fused) -> Proposal | None:
    if context.report.parallel.ulysses < 2:
        return None
    scales: list[list[Scale]] = [[], [], []]
    left = _shares_left(fused)
    for rank in context.ranks:
        rows, factors = [], []
        for blocks in rounds(rank.exchanges):
            out, back = _all_to_alls(blocks[0].before), _all_to_alls(blocks[-1].after)
            calls = out + back
            shape, moving = blocks[0].attention.shape, _moving_ns(calls)
            groups = min(shape.heads, _MOST_GROUPS) if shape else 2
            if not moving or groups < 2 or 10 * sum(call.overlap_ns for call in calls) > moving:
                continue
            attending = _attending_ns(blocks, left)
            cover = np.array(hidden_shares(rank, calls)) * attending
            hidden = _hidden(cover, _moving_ns(out), _moving_ns(back), groups)
            exchanged = [row for call in calls for row in call.rows]
            attended = [row for block in blocks for row in block.attention.rows]
            rows += exchanged + attended
            factors += [1 - hidden / moving] * len(exchanged) + [1 + _splitting(rank)] * len(attended)
        for case, by in enumerate(np.array(factors).T):
            scales[case].append(Scale(rank.index, np.array(rows), by))
    if not scales[0]:
        return None
    for case, some in enumerate(scales):
        some += [group.scale(swap.factors[case]) for group, swap in fused]
    caution = f"On a fast link this costs time, so measure it. {WITH_KERNEL * bool(fused)}"
    return Proposal("overlap-ulysses", outlook(lambda case: Edit(scales[case])), caution=caution)
