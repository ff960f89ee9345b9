"""Tell the parallel strategy from how collectives sit around attention calls."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from spdiag.analyzers.attribution.hosttree import HostTree
from spdiag.analyzers.attribution.timeline import AttentionCall, Bucket, CollectiveCall, Timeline, Work
from spdiag.analyzers.report import AttentionShape, Parallel
from spdiag.traces.tables import Ints

_UNEVEN_BLOCKS = 0.7


@dataclass(frozen=True)
class Exchange:
    """An attention call with the collectives that no projection separates from it."""

    attention: AttentionCall
    before: list[CollectiveCall]
    after: list[CollectiveCall]
    joined: bool  # to the previous attention call, likewise


def find_projections(tree: HostTree, work: Work) -> Ints:
    """When each was issued, in order."""
    return np.sort(work.issued[(work.bucket == Bucket.MATMUL) & ~tree.within(r"aten::bmm$", work.operator)])


def find_exchanges(
    tree: HostTree, work: Work, calls: list[AttentionCall], collectives: list[CollectiveCall]
) -> list[Exchange]:
    projections = find_projections(tree, work)
    issued = np.array([call.issued for call in calls], dtype=np.int64)
    epoch = np.searchsorted(projections, issued).tolist()
    exchanges = [Exchange(call, [], [], at > 0 and epoch[at] == epoch[at - 1]) for at, call in enumerate(calls)]
    for collective in collectives:
        at, now = int(np.searchsorted(issued, collective.issued)), np.searchsorted(projections, collective.issued)
        if at < len(calls) and epoch[at] == now:
            exchanges[at].before.append(collective)
        if at > 0 and epoch[at - 1] == now:
            exchanges[at - 1].after.append(collective)
    return exchanges


def rounds(exchanges: list[Exchange]) -> list[list[Exchange]]:
    """The calls that make up one attention: a ring's blocks, a pipeline's groups, or a single call."""
    keys = [shape.kv_tokens if (shape := exchange.attention.shape) else 0 for exchange in exchanges]
    for at in range(len(keys) - 2):  # a tapered pipeline takes its first group's keys in two pieces
        if exchanges[at + 1].joined and exchanges[at + 2].joined and keys[at] + keys[at + 1] == keys[at + 2]:
            keys[at] = keys[at + 1] = keys[at + 2]
    found: list[list[Exchange]] = []
    for at, exchange in enumerate(exchanges):
        pair = keys[max(at - 1, 0) : at + 1]  # blocks of keys can differ by their padding
        if exchange.joined and min(pair) >= _UNEVEN_BLOCKS * max(pair):
            found[-1].append(exchange)
        else:
            found.append([exchange])
    return found


def name_transfers(tree: HostTree, work: Work, attention: list[AttentionCall], calls: list[CollectiveCall]) -> None:
    """Settle by their place what sends, receives and peer copies are for.

    Those around attention are all-to-alls, and those between its blocks are a ring's. The others, such as a pipeline's,
    are neither.
    """
    unnamed = {id(call) for call in calls if call.kind == "send_recv"}
    if not attention or not (unnamed or any(call.kind == "ring_p2p" for call in calls)):
        return
    exchanges = find_exchanges(tree, work, attention, calls)
    for lone, *others in rounds(exchanges):
        if not others:
            _name_swaps(lone)
    serving = {call.elements for exchange in exchanges for call in exchange.before if call.kind == "ring_p2p"}
    for call in calls:
        if call.kind == "ring_p2p" and call.elements not in serving:
            call.kind = "send_recv"
    for blocks in rounds(exchanges) if unnamed else ():
        first, last = blocks[0], blocks[-1]
        before, after = ([call for call in side if id(call) in unnamed] for side in (first.before, last.after))
        between = [call for block in blocks[1:] for call in block.before if id(call) in unnamed]
        if len(blocks) > 1:
            streams = {work.lane[call.rows[0]] for call in after}
            between += [call for call in before if work.lane[call.rows[0]] not in streams]
        for call in between:
            call.kind = "ring_p2p"
        shape = first.attention.shape
        for call in (call for call in before + after if call.kind == "send_recv" and before):
            if after:
                call.kind = "all_to_all"
                _size_copies(call, query_elements(shape) if shape else 0)
            elif call.copied and shape and (size := round(shape.kv_tokens / max(shape.q_tokens, 1))) > 1:
                call.kind, call.size = "all_gather", size
                call.bytes, call.elements = call.bytes // (size - 1), call.elements // (size - 1)


def _name_swaps(exchange: Exchange) -> None:
    """An all-to-all written as sends and receives. All but one share of attention's output leaves after it."""
    before, after = ([call for call in side if call.kind == "ring_p2p"] for side in (exchange.before, exchange.after))
    query = query_elements(exchange.attention.shape) if exchange.attention.shape else 0
    kept = query - sum(call.elements for call in after)
    if before and 0 < kept < query and not query % kept:
        for call in before + after:
            call.kind, call.size = "all_to_all", query // kept
            _count_own_share(call)


def _count_own_share(call: CollectiveCall) -> None:
    call.bytes, call.elements = (amount * call.size // (call.size - 1) for amount in (call.bytes, call.elements))


def _size_copies(call: CollectiveCall, query: int) -> None:
    """Peer copies show only what leaves the rank, which is all but one share of some tensors like the query."""
    if not call.copied:
        return
    if not call.size and 0 < call.elements < query:
        call.size = round(query / (query - call.elements))
    if call.size > 1:
        _count_own_share(call)


def is_hop(call: CollectiveCall) -> bool:
    return call.kind == "ring_p2p" or call.permutes


def key_elements(shape: AttentionShape) -> int:
    return shape.batch * shape.heads * shape.kv_tokens * shape.head_size


def query_elements(shape: AttentionShape) -> int:
    return shape.batch * shape.heads * shape.q_tokens * shape.head_size


def recognise(timeline: Timeline, exchanges: list[Exchange], world: int) -> Parallel:
    collectives = [call for call in timeline.collectives if call.kind != "barrier"]
    world = max([world, *(call.size for call in collectives)])
    if not collectives:
        return Parallel("none", world_size=world)

    ulysses = _ulysses_degree(exchanges, world)
    ring, transport = _hop_ring(exchanges, max(world // ulysses, 2))
    gathered, by_ring = _gathered(exchanges)
    if ring == 1 and by_ring:
        ring, transport = gathered, "all_gather"
    if ulysses * ring > world > 1:  # gloo names no groups, so the all-to-all was taken to span the world
        ulysses = max(world // ring, 1)

    degree = ulysses * ring
    if degree > 1:
        strategy = "usp" if min(ulysses, ring) > 1 else "ulysses" if ulysses > 1 else "ring"
    elif gathered > 1:
        strategy, degree = "gather_kv", gathered
    elif (degree := _dsp_degree(timeline, world)) > 1:
        strategy = "dsp"
    else:
        strategy = "other"
    swaps = [call for call in collectives if call.size == 2 and call.kind in ("all_gather", "ring_p2p", "send_recv")]
    occasional = degree > 1 or 2 * len(collectives) <= len(exchanges)
    cfg = 2 if world == 2 * degree and swaps and occasional else 1
    return Parallel(strategy, ulysses, ring, cfg, max(world, degree), degree, transport)


def _commonest(values: list[int]) -> int:
    return Counter(values).most_common(1)[0][0]


def _ulysses_degree(exchanges: list[Exchange], world: int) -> int:
    def swaps(calls: list[CollectiveCall]) -> list[int]:
        return [call.size for call in calls if call.kind == "all_to_all" and not call.permutes]

    sizes = [size for exchange in exchanges for size in swaps(exchange.before)]
    if not sizes or not any(swaps(exchange.after) for exchange in exchanges):
        return 1
    return max(_commonest(sizes) or world, 2)


def _hop_ring(exchanges: list[Exchange], most: int) -> tuple[int, str | None]:
    """A ring of n makes n attention calls for every n - 1 hops."""
    hopping = [exchange for exchange in exchanges if any(map(is_hop, exchange.before))]
    if not hopping or not any(exchange.joined for exchange in exchanges):
        return 1, None
    hop = next(call for call in hopping[0].before if is_hop(call))
    transport = "all_to_all" if hop.permutes else "p2p"
    in_rounds = sum(
        exchange.joined or (at + 1 < len(exchanges) and exchanges[at + 1].joined)
        for at, exchange in enumerate(exchanges)
    )
    laps = in_rounds - len(hopping)
    counted = round(in_rounds / laps) if laps > 0 else 0
    if counted > 1 and most % counted == 0:
        return counted, transport
    return (hop.size if 1 < hop.size <= most else most), transport


def _gathered(exchanges: list[Exchange]) -> tuple[int, bool]:
    """The size of the group that gathers keys and values, and whether attention then takes them block by block."""
    sizes, blockwise = [], []
    for at, exchange in enumerate(exchanges):
        gathers = [call for call in exchange.before if call.kind == "all_gather" and call.size > 1]
        if not gathers:
            continue
        size, shape = gathers[-1].size, exchange.attention.shape
        if shape and gathers[-1].elements:
            # One rank's keys, alone or with its values; weights gathered by FSDP have another size.
            share = gathers[-1].elements / max(query_elements(shape), 1)
            if min(abs(share - 1), abs(share - 2)) > 0.1:
                continue
            blockwise.append(shape.kv_tokens <= shape.q_tokens)
        else:
            following = exchanges[at + 1 : at + size]
            blockwise.append(bool(following) and all(later.joined and not later.before for later in following))
        sizes.append(size)
    return (_commonest(sizes), 2 * sum(blockwise) > len(blockwise)) if sizes else (1, False)


def _dsp_degree(timeline: Timeline, world: int) -> int:
    """DSP re-splits activations around whole temporal blocks, so attention runs along two axes, the other as batch."""
    swaps = [call for call in timeline.collectives if call.kind == "all_to_all"]
    shapes = [call.shape for call in timeline.attention if call.shape]
    if len(swaps) < 2 or not timeline.attention:
        return 1
    # Padded queries may outnumber the keys.
    batched = [s for s in shapes if s.batch > 1 and s.kv_tokens > 1 and 0 <= s.q_tokens - s.kv_tokens < world]
    temporal = len({shape.q_tokens for shape in batched}) > 1 or any(s.batch >= s.q_tokens for s in batched)
    if not (temporal if shapes else all(call.as_list for call in swaps)):
        return 1
    return _commonest([call.size for call in swaps]) or world
