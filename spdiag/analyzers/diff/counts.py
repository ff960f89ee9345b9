"""Count each side's work. Counts do not move with a machine's load, so CI can gate on them where timings are noise.

They are the mean rank's, and cover the whole loop where both sides have a complete request. A kind of step that was not
traced is estimated from a traced one. The text encoder and the VAE count only in a trace that holds them.
"""

from collections import defaultdict
from typing import Literal

import numpy as np

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.attribution.timeline import Bucket
from spdiag.analyzers.diff.conditions import is_damaged
from spdiag.analyzers.diff.loops import loop_size, timed_request, traced_kinds, untraced_share
from spdiag.analyzers.diff.result import Change, CountedWork, Unit
from spdiag.analyzers.diff.steps import Alignment, count_calls

_UNITS: dict[str, Unit] = {
    "denoiser calls": "count",
    "launches": "count",
    "operators": "count",
    "FLOPs": "flops",
    "bytes moved": "bytes",
    "bytes sent": "bytes",
    "host syncs": "count",
}
# Work that moves into a kernel without shapes, or out of one, is neither saved nor new. So FLOPs and bytes are given
# only if such kernels are a minority, and as common on both sides. That goes by number, since time has noise.
_MOST_UNKNOWN, _MOST_UNLIKE = 0.5, 0.05


def count_work(a: Analysis, b: Analysis, alignment: Alignment) -> CountedWork | None:
    """None where a trace is damaged, since what it lacks would count as work saved."""
    if any(is_damaged(part) for side in (a, b) for part in (side, *side.kinds.values())):
        return None
    requests = [request for side in (a, b) if (request := timed_request(side))]
    whole = len(requests) == 2 and all(request.complete for request in requests)
    per: Literal["loop", "step", "run"] = "loop" if whole else alignment.per
    (old, unknown_a), (new, unknown_b) = (
        _count(_parts(side, whole) if len(requests) == 2 else [(side, 1 / extent.in_trace)])
        for side, extent in ((a, alignment.a), (b, alignment.b))
    )
    for name in unknown_a:
        shares = (unknown_a[name], unknown_b[name])
        if max(shares) > _MOST_UNKNOWN or max(shares) - min(shares) > _MOST_UNLIKE:
            del old[name], new[name]
    if per != "step" and a.report.request and b.report.request:
        old["denoiser calls"], new["denoiser calls"] = loop_size(a)[1], loop_size(b)[1]
    counts = [
        Change(name, unit, float(f"{old[name]:.12g}"), float(f"{new[name]:.12g}"))
        for name, unit in _UNITS.items()
        if name in old and name in new and (old[name] or new[name])
    ]
    return CountedWork(per, counts, max(map(untraced_share, requests)) if len(requests) == 2 else 0.0)


def _parts(side: Analysis, whole: bool) -> list[tuple[Analysis, float]]:
    """For the whole loop or, if one was ended early, for its mean step."""
    return [(part, times / (1 if whole else loop_size(side)[0])) for part, times in traced_kinds(side)]


def _count(parts: list[tuple[Analysis, float]]) -> tuple[dict[str, float], dict[str, float]]:
    """The mean rank's work, with each trace taken so many times; and the share of calls that lack FLOPs, and bytes."""
    found, calls, unknown = (defaultdict[str, float](float) for _ in range(3))
    for part, times in parts:
        weight = times / len(part.timelines)
        for rank in part.context.ranks:
            timeline, work = rank.timeline, rank.timeline.work
            found["launches" if work.on_device else "operators"] += weight * count_calls(work.host)
            found["host syncs"] += weight * int(timeline.syncs.counts.sum())
            found["bytes sent"] += weight * sum(call.bytes for call in timeline.collectives)
            heavy = work.bucket <= Bucket.MATMUL
            # An eager operator that has shapes and no figure, such as a view, lacks it on either side.
            eager = rank.demand.where(lambda call: call.name.startswith("aten::")) & bool(timeline.trace.inputs)
            light = ~heavy & ~work.is_comm
            for name, values, rows in (("FLOPs", rank.demand.flops, heavy), ("bytes moved", rank.demand.bytes, light)):
                found[name] += weight * float(np.nansum(values))
                calls[name] += weight * int(rows.sum())
                unknown[name] += weight * int((rows & np.isnan(values) & (heavy | ~eager)).sum())
    return dict(found), {name: unknown[name] / (calls[name] or 1) for name in calls}
