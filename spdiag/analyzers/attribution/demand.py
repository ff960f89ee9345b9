"""Count what each piece of work had to do, in FLOPs and bytes, from its operator's recorded shapes.

A multiply-add is two FLOPs. Bytes are each input read once and the output written once, and an expanded tensor counts
as what it stores. Compiled and custom kernels, gathers, transposed convolutions, sparse attention and packed sequences
of different lengths are not counted, nor is anything inside a CUDA graph, where no kernel has an operator.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spdiag.analyzers.attribution.hosttree import HostTree, argument, integers_in, shape_of, take
from spdiag.analyzers.attribution.timeline import Bucket, Timeline
from spdiag.analyzers.report import AttentionShape
from spdiag.specs.kernels import element_type
from spdiag.specs.operators import EAGER_KERNELS, named_as, operator_role
from spdiag.traces.tables import Floats, Inputs, Ints, Mask

SPARSE_BACKENDS = ("vsa", "sta", "flex")


class Call(NamedTuple):
    """One call of an operator with given inputs. A figure that the trace does not give is 0."""

    role: str  # as in `specs.operators`; "" where unknown
    name: str = ""
    kernel: str = ""
    dtype: str = ""  # of its widest large tensor
    width: int = 0  # bytes in such an element
    flops: float = 0.0  # of a product or a convolution; the others are bound by memory
    bytes: float = 0.0  # each input read once and the output written once
    elements: int = 0  # in its output, or in a reduction's input
    operands: int = 0  # inputs as large as that
    repeats: int = 1  # how often a broadcast makes it write each element of its only input
    rows: int = 0  # a product is rows × inner times inner × columns
    inner: int = 0
    columns: int = 0
    batched: bool = False  # its right side is no single matrix of weights


@dataclass(frozen=True)
class Demand:
    """The work's rows by kind of call. A call of several kernels shares its figures among them by their time."""

    kinds: list[Call]
    calls: Ints  # of each kind
    kind: Ints  # of each row
    owner: Ints  # each row's operator, as a host row, or -1
    flops: Floats  # of each row, attention included; NaN where unknown
    bytes: Floats  # likewise

    def each(self, figure: Callable[[Call], float]) -> Floats:
        return np.array([figure(call) for call in self.kinds], dtype=float)[self.kind]

    def where(self, holds: Callable[[Call], object]) -> Mask:
        return np.array([bool(holds(call)) for call in self.kinds], dtype=bool)[self.kind]

    def of(self, row: int) -> Call:
        return self.kinds[self.kind[row]]


class _Tensor(NamedTuple):
    shape: list[int]
    dtype: str
    width: int
    stored: int  # elements in memory: fewer than in its shape where it was expanded

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def group_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """The first row of each distinct combination of values, and each row's place among those."""
    group: Ints = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        key = group * (int(column.max(initial=0)) + 2) + column + 1
        _, first, group = np.unique(key, return_index=True, return_inverse=True)
    return first, group


def find_demand(tree: HostTree, timeline: Timeline) -> Demand:
    work, host, names = timeline.work, tree.host, tree.trace.names
    owner = _owners(tree, timeline)
    name, inputs = take(host.name, owner), take(host.inputs, owner)
    part_of, shapes = np.full(len(work), -1), dict[AttentionShape | None, int]()
    for attended in (call for call in timeline.attention if call.backend == "math"):
        part_of[attended.rows] = shapes.setdefault(attended.shape, len(shapes))
    first, kind = group_rows(name, inputs, work.name, work.bucket, part_of)
    usual = next((4 if call.shape.dtype == "fp32" else 2 for call in timeline.attention if call.shape), 2)
    kinds = [
        _describe(tree.name(at), tree.inputs(at), names[work.name[row]], Bucket(work.bucket[row]), usual)
        for row, at in zip(first.tolist(), owner[first].tolist(), strict=True)
    ]
    instance = np.where(owner >= 0, owner, len(host) + np.arange(len(work)))
    calls = np.bincount(kind[group_rows(kind, instance)[0]], minlength=len(kinds))

    duration = np.maximum(work.duration, 1)
    counted = np.array([call.bytes > 0 for call in kinds], dtype=bool)[kind]
    share = np.where(counted, duration / np.maximum(np.bincount(instance, duration * counted)[instance], 1), np.nan)
    flops = share * np.array([call.flops or np.nan for call in kinds])[kind]
    moved = share * np.array([call.bytes for call in kinds])[kind]
    if work.on_device:
        copies = np.flatnonzero((work.bucket == Bucket.MEMCPY) & (tree.trace.device.bytes > 0))
        twice = np.array(["DtoD" in call.kernel for call in kinds], dtype=bool)[kind[copies]]
        moved[copies] = tree.trace.device.bytes[copies] * (1.0 + twice)
    for call in timeline.attention:
        if (shape := call.shape) and not shape.ragged and call.backend not in SPARSE_BACKENDS:
            tokens = 2 * shape.batch * shape.heads * (shape.q_tokens + shape.kv_tokens)
            for row in call.rows:
                part = int(duration[row]) / max(call.ns, len(call.rows))
                flops[row] = shape.flops * part
                moved[row] = tokens * shape.head_size * (4 if shape.dtype == "fp32" else 2) * part
    return Demand(kinds, calls, kind, owner, flops, moved)


def _owners(tree: HostTree, timeline: Timeline) -> Ints:
    """The operator whose inputs tell each row's cost."""
    work = timeline.work
    owner = work.operator.astype(np.int64)
    if not work.on_device:  # the outermost operator, unless it only picks a cast or a copy
        tells = "|".join(map(named_as, ("product", "norm", "cat", "reduction", "transcendental", "pointwise")))
        owner = np.where(take(tree.named(tells), work.host, False), work.host, owner)
    heavy = np.flatnonzero(work.bucket == Bucket.MATMUL)
    above = tree.nearest(tree.named(f"{named_as('product')}|{named_as('convolution')}"), owner[heavy])
    owner[heavy] = np.where(above >= 0, above, owner[heavy])
    return owner


def _describe(name: str, inputs: Inputs, kernel: str, bucket: Bucket, usual_width: int) -> Call:
    role = operator_role(name) if name else "pointwise" * bool(re.search(EAGER_KERNELS, kernel[:300]))
    is_heavy = role in ("product", "convolution")
    crosses_link = bucket == Bucket.MEMCPY and "DtoD" not in kernel
    if bucket == Bucket.ATTENTION or bucket > Bucket.MEMCPY or crosses_link or is_heavy != (bucket == Bucket.MATMUL):
        role = ""
    call = Call(role, name, kernel)
    if role == "cat":
        return _cat(call, inputs, usual_width)
    tensors = [tensor for at in range(min(len(inputs.dims), 64)) if (tensor := _tensor(inputs, at))]
    if not tensors:
        return call
    largest = max(tensor.elements for tensor in tensors)
    widest = max((tensor for tensor in tensors if 4 * tensor.elements >= largest), key=lambda tensor: tensor.width)
    call = call._replace(dtype=widest.dtype, width=widest.width)
    if role == "product":
        return _product(call, tensors)
    if role == "convolution":
        return _convolution(call, tensors, inputs)
    return _streaming(call, tensors) if role and role != "view" else call


def _tensor(inputs: Inputs, position: int) -> _Tensor | None:
    shape, (dtype, width) = shape_of(inputs.dims[position]), element_type(str(argument(inputs.types, position)))
    if not (shape and width and 0 < math.prod(shape) < 2**56):
        return None
    strides = shape_of(argument(inputs.strides, position))
    steps = strides if strides and len(strides) == len(shape) else [1] * len(shape)
    return _Tensor(shape, dtype, width, math.prod(size for size, step in zip(shape, steps, strict=True) if step))


def _cat(call: Call, inputs: Inputs, usual_width: int) -> Call:
    """A list's element type is not recorded. Torch's own kernel names its size."""
    listed: Any = argument(inputs.dims, 0)
    elements = sum(math.prod(shape_of(dims) or [0]) for dims in listed) if isinstance(listed, list) else 0
    named = re.search(r"OpaqueType<(\d{1,2})u", call.kernel)
    elements = min(elements, 2**56)
    return call._replace(
        bytes=2.0 * elements * (int(named[1]) if named else usual_width), elements=elements, operands=1
    )


def _product(call: Call, tensors: list[_Tensor]) -> Call:
    has_bias_first = call.name.removeprefix("aten::") in ("addmm", "baddbmm", "_addmm_activation") and len(tensors) > 2
    if len(factors := tensors[has_bias_first : has_bias_first + 2]) < 2 or len(factors[1].shape) < 2:
        return call
    left, right = factors
    inner, columns = right.shape[:-3:-1] if call.name == "aten::linear" else right.shape[-2:]
    if left.shape[-1] != inner:
        return call
    matrices = math.prod(right.shape[:-2])
    rows = max(left.elements // inner, matrices * math.prod(left.shape[-2:-1]))
    return call._replace(
        dtype=left.dtype,
        width=left.width,
        flops=2.0 * rows * inner * columns,
        bytes=float((left.stored + right.stored) * left.width + rows * columns * max(left.width, 2)),
        elements=rows * columns,
        repeats=left.elements // left.stored,
        rows=rows,
        inner=inner,
        columns=columns,
        batched=matrices > 1,
    )


def _convolution(call: Call, tensors: list[_Tensor], inputs: Inputs) -> Call:
    if len(tensors) < 2 or len(tensors[0].shape) != len(tensors[1].shape):
        return call
    image, weight = tensors[:2]
    sizes, kernel = image.shape[2:], weight.shape[2:]
    settings = [integers_in(argument(inputs.values, at)) for at in (3, 4, 5)]
    stride, padding, dilation = (values * len(sizes) if len(values) == 1 else values for values in settings)
    if {len(stride), len(padding), len(dilation)} != {len(sizes)} or min(stride, default=0) < 1:
        return call
    if argument(inputs.values, 6) == "True":  # transposed
        return call
    axes = zip(sizes, kernel, stride, padding, dilation, strict=True)
    places = math.prod(
        max((size + 2 * pad - gap * (taps - 1) - 1) // step + 1, 0) for size, taps, step, pad, gap in axes
    )
    elements = min(image.shape[0] * weight.shape[0] * places, 2**56)
    moved = (image.stored + weight.stored + elements) * image.width
    return call._replace(flops=2.0 * elements * math.prod(weight.shape[1:]), bytes=float(moved), elements=elements)


def _streaming(call: Call, tensors: list[_Tensor]) -> Call:
    largest = max(tensors, key=lambda tensor: tensor.elements)
    overwrites = call.name in ("aten::copy_", "aten::fill_", "aten::zero_")
    read = tensors[overwrites:]
    elements = largest.elements
    if call.role == "pointwise":
        depth = max(len(tensor.shape) for tensor in tensors)
        shapes = ([1] * (depth - len(tensor.shape)) + tensor.shape for tensor in tensors)
        elements = min(math.prod(map(max, zip(*shapes, strict=True))), 2**56)
    in_place = call.name.endswith("_") or call.role != "pointwise"
    width = tensors[0].width if in_place else max(tensor.width for tensor in tensors)
    written = 0 if call.role == "reduction" else elements * width
    return call._replace(
        bytes=float(written + sum(tensor.stored * tensor.width for tensor in read)),
        elements=elements,
        operands=sum(2 * tensor.stored >= elements for tensor in read),
        repeats=elements // read[0].stored if len(read) == 1 else 1,
    )
