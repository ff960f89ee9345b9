"""Charge every instant of a rank's span to exactly one bucket."""

import numpy as np

from spdiag.analyzers.attribution.attention import find_attention
from spdiag.analyzers.attribution.collectives import charge, find_collectives
from spdiag.analyzers.attribution.hosttree import HostTree
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.strategy import name_transfers
from spdiag.analyzers.attribution.syncs import find_syncs
from spdiag.analyzers.attribution.timeline import Bucket, Segments, Syncs, Timeline, Work
from spdiag.analyzers.attribution.work import find_work
from spdiag.analyzers.report import BUCKETS

# Later ones win an overlap.
_PRECEDENCE = (
    Bucket.MEMCPY,
    Bucket.OTHER_COMM,
    Bucket.ALL_GATHER,
    Bucket.RING_P2P,
    Bucket.ALL_TO_ALL,
    Bucket.OTHER_COMPUTE,
    Bucket.LAYOUT,
    Bucket.MATMUL,
    Bucket.ATTENTION,
)


def build_timeline(tree: HostTree, on_device: bool) -> Timeline:
    """One rank on its own clock; `origin` is set once the ranks are aligned."""
    work = find_work(tree, on_device)
    attention = find_attention(tree, work)
    collectives = find_collectives(tree, work)
    name_transfers(tree, work, attention, collectives)
    charge(work, collectives)
    syncs = find_syncs(tree, work)
    compute = work.cover(work.is_compute)
    starts = np.array([call.start for call in collectives], dtype=np.int64)
    ends = np.array([call.end for call in collectives], dtype=np.int64)
    for call, beside in zip(collectives, compute.between(starts, ends).tolist(), strict=True):
        call.overlap_ns = beside
        hidden = call.kind == "ring_p2p" and not work.on_device and 10 * beside > call.end - call.start
        call.transfer_is_timed = bool(call.rows) and not hidden
    return Timeline(tree.trace, work, attention, collectives, syncs, _segments(work, syncs), origin=0)


def _segments(work: Work, syncs: Syncs) -> Segments:
    idled = syncs.idle_ns > 0
    edges = np.unique(np.concatenate([work.start, work.end, syncs.end[idled]]))
    bucket = np.full(max(len(edges) - 1, 0), Bucket.IDLE_OTHER, dtype=np.int8)
    bucket[Cover.of(syncs.end[idled], (syncs.end + syncs.idle_ns)[idled]).holds(edges[:-1])] = Bucket.IDLE_SYNC
    for winner in _PRECEDENCE:
        if (rows := work.bucket == winner).any():
            bucket[work.cover(rows).holds(edges[:-1])] = winner
    return Segments(edges, bucket)


def time_by_bucket(segments: Segments, start: int | None = None, end: int | None = None) -> dict[str, float]:
    """Milliseconds in each bucket, over the whole span or the part of it between two times."""
    edges, bucket = segments.edges, segments.bucket
    if start is not None and end is not None and len(edges):
        first = max(int(np.searchsorted(edges, start, side="right")) - 1, 0)
        last = int(np.searchsorted(edges, end))
        edges = np.clip(edges[first : last + 1], start, max(start, end))
        bucket = bucket[first : first + len(edges) - 1]
    totals = np.bincount(bucket, weights=np.diff(edges), minlength=len(BUCKETS))
    return dict(zip(BUCKETS, (totals / 1e6).tolist(), strict=True))
