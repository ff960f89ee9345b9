"""Find the host calls that wait for the device, and the idle time that each leaves behind."""

from collections import defaultdict

import numpy as np

from spdiag.analyzers.attribution.hosttree import HostTree, take
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.timeline import Bucket, Syncs, Timeline, Work
from spdiag.analyzers.report import SyncSite
from spdiag.specs.kernels import SOMETIMES_SYNC_CALLS, SYNC_CALLS
from spdiag.traces.tables import HostKind, Mask


def find_syncs(tree: HostTree, work: Work) -> Syncs:
    host = tree.host
    waits = np.zeros(len(host), dtype=bool)
    busy, explicit = Cover.of(work.start, work.end), tree.named(SYNC_CALLS, HostKind.RUNTIME)
    if work.on_device and len(work):
        waits = explicit.copy()
        frees = np.flatnonzero(tree.named(SOMETIMES_SYNC_CALLS, HostKind.RUNTIME))
        waits[frees[busy.holds(host.start[frees]) & ~busy.holds(host.end[frees])]] = True
        copies = np.flatnonzero((work.bucket == Bucket.MEMCPY) & (work.host >= 0))
        names = {name: tree.trace.names[name] for name in np.unique(work.name[copies]).tolist()}
        # An "async" copy with pageable memory holds the host until it has run.
        pageable = copies[np.isin(work.name[copies], [name for name, text in names.items() if "Pageable" in text])]
        waits[work.host[pageable[host.end[work.host[pageable]] >= work.end[pageable]]]] = True
        on_device = copies[np.isin(work.name[copies], [name for name, text in names.items() if "DtoD" in text])]
        waits[work.host[on_device[host.end[work.host[on_device]] < work.end[on_device]]]] = False

    rows = np.flatnonzero(waits)
    rows = rows[np.argsort(host.end[rows], kind="stable")]
    start, end = host.start[rows], host.end[rows]
    if not len(rows):
        return Syncs(rows, start, end, np.zeros(0, dtype=np.int64), waits[rows], waits[rows])
    following = np.searchsorted(busy.start, end, side="right")
    drained = ~busy.holds(end) & (following > 0) & (following < len(busy.start))
    first_in_gap = np.concatenate([[True], following[1:] != following[:-1]]) | ~np.roll(drained, 1)
    idle = np.where(drained & first_in_gap, busy.start[np.minimum(following, len(busy.start) - 1)] - end, 0)
    inside = (start >= work.issued.min()) & (end <= work.issued.max())
    operator = tree.nearest(tree.is_operator, rows)
    twice = ~explicit[rows] & (operator >= 0) & np.isin(operator, operator[explicit[rows] & inside])
    return Syncs(rows, start, end, idle, inside, inside & ~twice)


def summarise_syncs(tree: HostTree, timeline: Timeline, chosen: Mask | None = None) -> list[SyncSite]:
    """Of the syncs inside the run, by default all."""
    syncs, host = timeline.syncs, tree.host
    chosen = syncs.inside if chosen is None else chosen
    rows = syncs.row[chosen]
    operators = tree.outermost(tree.named(r"aten::"), rows)
    columns = (take(host.name, operators), take(host.name, tree.frames(rows)))
    sites = defaultdict(list)
    for index, site in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        sites[site].append(index)

    names, blocked, idle = tree.trace.names, (syncs.end - syncs.start)[chosen], syncs.idle_ns[chosen]
    counted, entries = syncs.counts[chosen], []
    for (operator, frame), at in sites.items():
        entries.append(
            SyncSite(
                operator=names[operator] if operator >= 0 else "(no operator)",
                call=tree.name(int(rows[at[-1]])),
                source=names[frame] if frame >= 0 else None,
                calls=int(counted[at].sum()),
                blocked_ms=int(blocked[at].sum()) / 1e6,
                idle_ms=int(idle[at].sum()) / 1e6,
            )
        )
    return sorted(entries, key=lambda site: (-site.idle_ms, -site.blocked_ms))
