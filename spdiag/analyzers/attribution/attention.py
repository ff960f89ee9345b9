"""Find attention calls, their backends and their shapes, hand-written matmul-softmax-matmul included."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from spdiag.analyzers.attribution.demand import SPARSE_BACKENDS
from spdiag.analyzers.attribution.hosttree import HostTree, argument, integers_in, shape_of, take
from spdiag.analyzers.attribution.timeline import AttentionCall, Bucket, Timeline, Work
from spdiag.analyzers.report import Attention, AttentionShape
from spdiag.specs.kernels import (
    ATTENTION_OPERATORS,
    attention_operator,
    attention_traits,
    element_type,
    identify_kernel,
)
from spdiag.traces.tables import NSIGHT, DeviceKind, Inputs

_ANY_OPERATOR = "|".join(row.pattern for row in ATTENTION_OPERATORS)
_BACKEND_OPERATOR = "|".join(row.pattern for row in ATTENTION_OPERATORS if row.backend)
_STEPS_AROUND_SOFTMAX = 24  # scaling, masking, casts and, on a CPU, views
_COARSE = "coarse"  # sparse attention's first stage, until it has joined its call


def find_attention(tree: HostTree, work: Work) -> list[AttentionCall]:
    """The calls in the order issued. Their rows move to the attention bucket."""
    calls = _under_operators(tree, work)
    claimed = np.zeros(len(work), dtype=bool)
    claimed[[row for call in calls for row in call.rows]] = True
    calls += _bare_kernels(tree, work, np.flatnonzero((work.bucket == Bucket.ATTENTION) & ~claimed).tolist())
    work.bucket[claimed] = Bucket.ATTENTION
    calls += _hand_written(tree, work, sparse=any(call.backend == "vsa" for call in calls))
    if tree.trace.recorder == NSIGHT:
        calls = [_typed(call, tree.trace.names[work.name[call.rows[0]]]) for call in calls]
    return _join_coarse_stages(work, sorted(calls, key=lambda call: call.issued))


def _typed(call: AttentionCall, kernel: str) -> AttentionCall:
    """NVTX ranges hold shapes without types."""
    return replace(call, shape=call.shape and replace(call.shape, dtype=attention_traits(kernel, False)[0]))


def _join_coarse_stages(work: Work, calls: list[AttentionCall]) -> list[AttentionCall]:
    joined: list[AttentionCall] = []
    for call in calls:
        if joined and joined[-1].backend == _COARSE and call.backend == "vsa":
            call = _call(work, "vsa", call.shape, joined.pop().rows + call.rows, call.operator)
        joined.append(call)
    return [replace(call, backend="vsa") if call.backend == _COARSE else call for call in joined]


def _call(work: Work, backend: str, shape: AttentionShape | None, rows: list[int], operator: str = "") -> AttentionCall:
    ns = {row: int(work.end[row] - work.start[row]) for row in rows}
    longest_first = sorted(rows, key=lambda row: -ns[row])
    return AttentionCall(backend, shape, longest_first, sum(ns.values()), int(work.issued[min(rows)]), operator)


def _under_operators(tree: HostTree, work: Work) -> list[AttentionCall]:
    operators = tree.named(_ANY_OPERATOR)
    owner = tree.outermost(operators, work.operator)
    inner = np.flatnonzero(tree.named(_BACKEND_OPERATOR))[::-1]
    chosen = dict(zip(tree.outermost(operators, inner).tolist(), inner.tolist(), strict=True))
    computes = work.is_compute & (tree.trace.device.kind == DeviceKind.KERNEL if work.on_device else True)
    members = defaultdict(list)
    for row in np.flatnonzero((owner >= 0) & computes).tolist():
        members[int(owner[row])].append(row)

    calls, shapes = [], {}
    for top, rows in members.items():
        spec = attention_operator(tree.name(chosen.get(top, top)))
        backend = spec.backend if spec and spec.backend else "other"
        if work.on_device and backend not in ("math", "vsa"):
            named = [row for row in rows if work.bucket[row] == Bucket.ATTENTION]
            rows = named or [max(rows, key=lambda row: work.end[row] - work.start[row])]
            if named and (by_kernel := identify_kernel(tree.trace.names[work.name[named[0]]]).detail) != "other":
                backend = by_kernel
        ran = chosen.get(top, top)
        key = (tree.host.name[top], tree.host.inputs[top], tree.host.name[ran], tree.host.inputs[ran])
        if key not in shapes:
            shapes[key] = shape = _operator_shape(tree, top) or _operator_shape(tree, ran)
            # The caller's mask may never reach the kernel, as when `spdiag fix` drops it.
            if shape and (seen := _operator_shape(tree, ran)):
                shapes[key] = replace(shape, masked=shape.masked and seen.masked, causal=shape.causal or seen.causal)
        calls.append(_call(work, backend, shapes[key], rows, tree.name(top)))
    return calls


def _operator_shape(tree: HostTree, row: int) -> AttentionShape | None:
    spec, inputs = attention_operator(tree.name(row)), tree.inputs(row)
    query, key = shape_of(argument(inputs.dims, 0)), shape_of(argument(inputs.dims, 1))
    if not (spec and query and key) or "backward" in tree.name(row) or len(query) != len(key) or len(query) < 3:
        return None
    ragged = False
    if not spec.heads_first:
        if len(query) == 3 and (sequences := _sequences(inputs)):
            ragged = _lengths_differ(inputs, sequences, query[0]) and _lengths_differ(inputs, sequences, key[0])
            query, key = ([sequences, round(dims[0] / sequences), *dims[1:]] for dims in (query, key))
        if len(query) != 4:
            return None
        query, key = ([dims[0], dims[2], dims[1], dims[3]] for dims in (query, key))
    return AttentionShape(
        batch=int(np.prod(query[:-3])),
        heads=query[-3],
        q_tokens=query[-2],
        kv_tokens=key[-2],
        head_size=query[-1],
        dtype=element_type(str(argument(inputs.types, 0)))[0],
        masked=shape_of(argument(inputs.dims, spec.mask)) is not None,
        causal=argument(inputs.values, spec.causal) == "True",
        ragged=ragged,
    )


def _sequences(inputs: Inputs) -> int:
    """How many sequences a variable-length call packs: its first list of integers holds their boundaries."""
    lists = (dims for dims, kind in zip(map(shape_of, inputs.dims), inputs.types, strict=False) if kind == "int")
    return next((max(dims[0] - 1, 0) for dims in lists if dims and len(dims) == 1), 0)


def _lengths_differ(inputs: Inputs, sequences: int, tokens: int) -> bool:
    """The trace holds only the longest length, among the call's scalars."""
    scalars = [number for value in inputs.values for number in integers_in(value)]
    return sequences > 1 and not any(number * sequences == tokens for number in scalars)


def _bare_kernels(tree: HostTree, work: Work, rows: list[int]) -> list[AttentionCall]:
    """Kernels launched outside any known operator: from a CUDA graph, from Triton, or before recording began."""
    kernels = {row: identify_kernel(tree.trace.names[work.name[row]]) for row in rows}
    mains = np.array([row for row in rows if not kernels[row].helper] or rows, dtype=np.int64)
    members = defaultdict(list)
    for row in rows:
        at = int(np.searchsorted(mains, row))
        members[int(min(mains[max(at - 1, 0) : at + 1], key=lambda main: abs(main - row)))].append(row)
    return [_call(work, kernels[main].detail, None, rows) for main, rows in members.items()]


def _hand_written(tree: HostTree, work: Work, sparse: bool) -> list[AttentionCall]:
    """A ring needs the softmax's denominator, so it writes the softmax out too, with `exp`."""
    spelled = tree.nearest(tree.named(r"aten::exp2?_?$"), work.operator)
    whole = tree.within(r"aten::_?(safe_)?softmax$", work.operator)
    softmax = (whole | (spelled >= 0)) & (work.bucket == Bucket.OTHER_COMPUTE)
    if not softmax.any():
        return []
    product = tree.nearest(tree.named(r"aten::(bmm|baddbmm|mm|matmul)$"), work.operator)
    top_k = tree.within(r"aten::topk$", work.operator)
    batched = take(tree.named(r"aten::(bmm|baddbmm)$"), product, False)
    calls = []
    for lane in np.unique(work.lane[softmax]).tolist():
        rows = np.flatnonzero((work.lane == lane) & work.is_compute)
        heavy = np.flatnonzero(work.bucket[rows] <= Bucket.MATMUL)
        for at in np.flatnonzero(softmax[rows]).tolist():
            after = int(np.searchsorted(heavy, at))
            if not 0 < after < len(heavy) or heavy[after] - heavy[after - 1] > _STEPS_AROUND_SOFTMAX:
                continue
            inside = rows[heavy[after - 1] : heavy[after] + 1]
            ends = inside[[0, -1]]
            if (product[ends] < 0).any() or (work.bucket[ends] != Bucket.MATMUL).any():
                continue
            shape = _product_shape(tree, *product[ends].tolist())
            if shape is None and (tree.inputs(product[ends[0]]).dims or not batched[ends].all()):
                continue
            if not whole[rows[at]] and not (batched[ends].all() and _takes_scores(tree, spelled[rows[at]], shape)):
                continue
            work.bucket[inside] = Bucket.ATTENTION
            # Scores that feed a top-k are the coarse stage of sparse attention.
            coarse = sparse and bool(top_k[inside[0] : inside[-1] + _STEPS_AROUND_SOFTMAX].any())
            calls.append(_call(work, _COARSE if coarse else "math", shape, inside.tolist()))
    return calls


def _takes_scores(tree: HostTree, operator: int, shape: AttentionShape | None) -> bool:
    taken = shape_of(argument(tree.inputs(operator).dims, 0)) or []
    return shape is not None and taken[-2:] == [shape.q_tokens, shape.kv_tokens]


def _product_shape(tree: HostTree, scores: int, values: int) -> AttentionShape | None:
    """The shape, if the first product makes a q × kv matrix and the second consumes one."""
    factors = [
        shape_of(argument(tree.inputs(row).dims, position + tree.name(row).endswith("baddbmm")))
        for row in (scores, values)
        for position in (0, 1)
    ]
    query, key, weights, value = factors
    if not (query and key and weights and value) or min(map(len, (query, key, weights, value))) < 2:
        return None
    if weights[-2:] != [query[-2], key[-1]] or value[-2] != key[-1]:
        return None
    dtype = element_type(str(argument(tree.inputs(scores).types, 1)))[0]
    return AttentionShape(1, int(np.prod(query[:-2])), query[-2], key[-1], query[-1], dtype)


def group_calls(timeline: Timeline) -> list[list[AttentionCall]]:
    """The calls by backend and shape, the costliest group first."""
    groups = defaultdict(list)
    for call in timeline.attention:
        groups[call.backend, call.shape].append(call)
    return sorted(groups.values(), key=lambda calls: -sum(call.ns for call in calls))


def kernel_name(timeline: Timeline, call: AttentionCall) -> str:
    return timeline.trace.names[timeline.work.name[call.rows[0]]]


def summarise_attention(timeline: Timeline) -> list[Attention]:
    entries = []
    for calls in group_calls(timeline):
        first, ns = max(calls, key=lambda call: call.ns), sum(call.ns for call in calls)
        count = len(calls)
        dense = first.shape if ns and first.backend not in SPARSE_BACKENDS else None
        tflops = dense.flops * count / ns / 1e3 if dense and not dense.ragged else None
        entries.append(Attention(first.backend, count, ns / 1e6, first.shape, tflops, kernel_name(timeline, first)))
    return entries
