"""Ulysses: trade a share of the tokens for a share of the heads, attend as on one device, and trade back."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .group import Group, Wait
from .triton_support import triton_runs_on


class Part(NamedTuple):
    """Some heads of one sequence. Each tensor is [local tokens, heads, head_dim]."""

    inputs: Sequence[Tensor]  # Q, K and V, or those that no earlier part has brought
    attend: Callable[..., Any]
    out: Tensor | None = None  # None where a later part finishes its work


def ulysses_attention(group: Group, fused: bool, attend: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`tensors` are Q, K, V and perhaps VSA's gate, each [local tokens, heads, head_dim]."""
    return gather_heads(group, fused, attend(*scatter_heads(group, fused, tensors)))


def pipelined_ulysses(group: Group, parts: Sequence[Part]) -> None:
    """Fill each part's `out`. While one part attends, the next one's inputs and then the last one's output travel.

    A GPU's attention takes every multiprocessor that is free, and a transfer needs some too. So the packing and
    unpacking come between starting the transfers and attending, which lets the transfers get there first.
    """
    packed = ([pack([*alike], group.size) for _, alike in groupby(part.inputs, len)] for part in parts)
    arriving, ready = [*map(group.start_all_to_all, next(packed))], next(packed, [])
    finished: list[tuple[Tensor, Tensor]] = []
    leaving: deque[tuple[Tensor, Tensor, Wait]] = deque()

    def send_back(under_way: int) -> None:
        while finished:
            out, result = finished.pop()
            leaving.append((out, *group.start_all_to_all(result.contiguous().unflatten(0, (group.size, -1)))))
        while len(leaving) > under_way:
            out, received, wait = leaving.popleft()
            wait()
            unpack(received, out)

    for part in parts:
        for _, wait in arriving:
            wait()
        tensors = [x for received, _ in arriving for x in received.flatten(0, 1).unbind(1)]
        arriving = [*map(group.start_all_to_all, ready)]
        send_back(under_way=2)  # older ones left before these inputs did, so they have arrived
        ready = next(packed, [])
        result = part.attend(*tensors)
        if part.out is not None:
            finished.append((part.out, result))
    send_back(under_way=0)


def head_spans(heads: int, ranks: int, groups: int) -> list[slice]:
    """At most that many groups of heads, as equal as they can be when each is shared evenly between the ranks."""
    share = heads // ranks
    edges = sorted({share * group // groups * ranks for group in range(groups + 1)})
    return [slice(start, stop) for start, stop in pairwise(edges)]


def scatter_heads(group: Group, fused: bool, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each [tokens / ranks, heads, dim] -> [tokens, heads / ranks, dim]."""
    if not fused:  # a transposed copy and an all-to-all for each tensor
        by_rank = (x.unflatten(1, (group.size, -1)).transpose(0, 1).contiguous() for x in tensors)
        return [group.all_to_all(x).flatten(0, 1) for x in by_rank]
    # With ranks and tokens outermost, what arrives is already in sequence order, and attention reads views of it.
    return group.all_to_all(pack(tensors, group.size)).flatten(0, 1).unbind(1)


def gather_heads(group: Group, fused: bool, x: Tensor) -> Tensor:
    """[tokens, heads / ranks, dim] -> [tokens / ranks, heads, dim]."""
    received = group.all_to_all(x.contiguous().unflatten(0, (group.size, -1)))
    if fused and triton_runs_on(x.device):
        from . import layout_kernels as layout

        return layout.unpack(received)
    return received.transpose(0, 1).flatten(1, 2)


def pack(tensors: Sequence[Tensor], ranks: int) -> Tensor:
    """n x [tokens, heads, dim] -> [ranks, tokens, n, heads / ranks, dim]."""
    if triton_runs_on(tensors[0].device):
        from . import layout_kernels as layout

        return layout.pack(tensors, ranks)
    return torch.stack([x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in tensors], 2)


def unpack(packed: Tensor, out: Tensor) -> None:
    """[ranks, tokens, heads / ranks, dim] -> `out`, which is [tokens, heads, dim]."""
    if triton_runs_on(packed.device):
        from . import layout_kernels as layout

        layout.unpack(packed, out)
    else:
        out.unflatten(1, (len(packed), -1)).copy_(packed.transpose(0, 1))
