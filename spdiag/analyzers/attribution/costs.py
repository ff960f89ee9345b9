"""The report's account of all the device's time and memory: by operator, by module, and against the GPU's limits.

There is no floor on a CPU, on a GPU that is not in the table, when kernels were lost, or when too little of the compute
can be counted. A GB is 10^9 bytes.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.hosttree import shape_of
from spdiag.analyzers.attribution.limits import floor_ns
from spdiag.analyzers.attribution.modules import summarise_modules
from spdiag.analyzers.attribution.timeline import Bucket
from spdiag.analyzers.report import BUCKETS, Floor, Memory, Operator
from spdiag.specs.hardware import find_gpu
from spdiag.specs.kernels import short_kernel_name
from spdiag.traces.tables import Floats, Ints

OperatorKey = tuple[str, str, str | None, str | None]  # name, bucket, shape and type
_LEAST_KNOWN = 0.5  # of the compute time must have a known limit for a floor to mean anything


def with_costs(context: Context) -> Context:
    """With operators, modules, floor and memory in its report. All but the last are the first rank's."""
    rank = context.ranks[0]
    floors = floor_ns(rank.timeline, rank.demand)
    report = replace(
        context.report,
        operators=summarise_operators(rank, floors),
        modules=summarise_modules(rank.tree, rank.timeline),
        memory=find_memory(context),
        floor=_floor(context, floors),
    )
    return replace(context, report=report)


def _entries(rank: TracedRank) -> tuple[dict[OperatorKey, list[int]], Ints, Ints]:
    """Each operator's kinds of call; then for each row of work its operator's place, and which call it is part of."""
    work, demand = rank.timeline.work, rank.demand
    _, first = np.unique(demand.kind, return_index=True)
    attention = {call.rows[0]: call for call in rank.timeline.attention}
    # Math attention is one entry, since only the whole of it has a rate.
    unfused = [call for call in rank.timeline.attention if call.backend == "math"]
    attention |= {row: call for call in unfused for row in call.rows}
    collective = {row: call.kind for call in rank.timeline.collectives for row in call.rows}
    kinds: dict[OperatorKey, list[int]] = defaultdict(list)
    for index, (call, row) in enumerate(zip(demand.kinds, first.tolist(), strict=True)):
        name = collective.get(row) or call.name or short_kernel_name(call.kernel)
        if work.bucket[row] == Bucket.MEMCPY and "DtoD" not in call.kernel:
            name = short_kernel_name(call.kernel)
        if row in attention and attention[row].backend == "math":
            name = attention[row].operator or "hand-written attention"
        attended = attention[row].shape if row in attention else None
        shape = str(attended).removesuffix(", mask").removesuffix(f" {attended.dtype}") if attended else None
        dtype = attended.dtype if attended else call.dtype
        kinds[name, BUCKETS[work.bucket[row]], shape or _shape(rank, row), dtype or None].append(index)
    entry = np.zeros(len(demand.kinds), dtype=np.int64)
    for place, members in enumerate(kinds.values()):
        entry[members] = place
    instance = np.where(demand.owner >= 0, demand.owner, len(rank.tree.host) + np.arange(len(work)))
    for batch in [each.rows for each in rank.timeline.collectives if each.rows] + [each.rows for each in unfused]:
        instance[batch] = instance[batch[0]]
    return kinds, entry[demand.kind], instance


def operator_rows(rank: TracedRank, operator: Operator) -> tuple[Ints, Ints]:
    """The rows of work behind an entry of the report, and for each a number that the rows of one call share."""
    kinds, entry, instance = _entries(rank)
    rows = np.flatnonzero(entry == list(kinds).index((operator.name, operator.bucket, operator.shape, operator.dtype)))
    return rows, instance[rows]


def summarise_operators(rank: TracedRank, floors: Floats) -> list[Operator]:
    demand = rank.demand
    kinds, entry, instance = _entries(rank)
    by_row = (rank.timeline.charged_ns(), demand.flops, demand.bytes, floors)
    ns, flops, moved, floor = (np.bincount(demand.kind, values, len(demand.kinds)) for values in by_row)
    calls = np.bincount(np.unique(instance * len(kinds) + entry) % max(len(kinds), 1))
    operators = []
    for ((name, bucket, shape, dtype), at), count in zip(kinds.items(), calls.tolist(), strict=True):
        time, done, traffic = float(ns[at].sum()), _known(flops[at].sum()), _known(moved[at].sum())
        tflops = done / time / 1e3 if done and time else None
        gbps = traffic / time if traffic and time else None
        figures = (time / 1e6, tflops, gbps, _known(floor[at].sum() / 1e6))
        operators.append(Operator(name, bucket, count, *figures, shape, dtype, done, traffic))
    return sorted(operators, key=lambda operator: -operator.ms)


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _shape(rank: TracedRank, row: int) -> str | None:
    call = rank.demand.of(row)
    if call.rows:
        return f"{call.rows}×{call.inner} by {call.inner}×{call.columns}"
    listed = rank.tree.inputs(int(rank.demand.owner[row])).dims
    tensors = (inner for dims in listed if isinstance(dims, list) for inner in ([dims] if shape_of(dims) else dims))
    shapes = list(dict.fromkeys("×".join(map(str, shape)) for dims in tensors if (shape := shape_of(dims))))
    return ", ".join(shapes[:2]) + ", …" * (len(shapes) > 2) or None


def _floor(context: Context, floors: Floats) -> Floor | None:
    """Each bucket shrinks as its kernels do, so that overlapping streams count once. Communication stays."""
    rank, time = context.ranks[0], context.report.ranks[0].time_ms
    work, known = rank.timeline.work, ~np.isnan(floors)
    computing = int(work.duration[work.is_compute].sum())
    share = int(work.duration[work.is_compute & known].sum()) / computing if computing else 0.0
    if share < _LEAST_KNOWN or len(rank.lost):
        return None
    least = np.bincount(work.bucket, np.where(known, floors, work.duration), len(BUCKETS))
    left = least / np.maximum(np.bincount(work.bucket, work.duration, len(BUCKETS)), 1)
    return Floor(float(left @ [time[bucket] for bucket in BUCKETS]), share)


def find_memory(context: Context) -> Memory:
    manifest, traced = context.run.manifest, context.timelines[0].trace.gpu
    listed = find_gpu(traced.name) if traced else None
    capacity = (traced.memory_bytes / 1e9 or (listed.memory_gb if listed else None)) if traced else None
    if not manifest:
        return Memory(None, None, capacity)
    return Memory(manifest.peak_memory_gb, manifest.program.weights_gb, manifest.capacity_gb or capacity)
