"""Compose a workload's self-attention from the strategies."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spdiag.agent.parallel.gather_kv import gather_kv_attention
from spdiag.agent.parallel.group import Group, pad_to_multiple
from spdiag.agent.parallel.ring import ring_attention
from spdiag.agent.parallel.ulysses import Part, head_spans, pipelined_ulysses, ulysses_attention
from spdiag.reference_impl.attention import attend_padded, attend_with_lse, drop_padding
from spdiag.reference_impl.parallel.dsp import temporal_attention
from spdiag.reference_impl.parallel.mesh import Mesh
from spdiag.reference_impl.vsa import SparseAttention
from spdiag.specs.workload import Workload

Attend = Callable[..., Tensor]


def sharded_attention(workload: Workload, mesh: Mesh, device: torch.device) -> Attend:
    """The one function in a model that looks beyond this rank's tokens."""
    fused = workload.layout == "fused"
    if workload.model == "latte":
        across_frames = partial(attend_padded, workload.attention, workload.padding, workload.grid[0])
        return partial(temporal_attention, mesh.shards, fused, across_frames)

    dense = partial(attend_padded, workload.attention, workload.padding, workload.tokens)
    attend: Attend
    if workload.attention == "vsa":
        attend = partial(
            _sparse_attention, SparseAttention(workload.grid, workload.sparsity, fused, device), mesh.shards
        )
    elif mesh.ring.size > 1:
        attend = partial(ring_attention, mesh.ring, workload.ring_exchange, partial(_attend_block, workload))
    else:
        attend = partial(gather_kv_attention, mesh.shards if workload.sp == "gather-kv" else Group(), dense)
    if workload.head_groups > 1:
        return partial(_pipelined, mesh.ulysses, workload.head_groups, attend)
    # USP is nothing more than Ulysses around a ring.
    return partial(ulysses_attention, mesh.ulysses, fused, attend) if mesh.ulysses.size > 1 else attend


def _pipelined(group: Group, groups: int, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out, spans = q.new_empty(q.shape), head_spans(q.shape[1], group.size, groups)
    pipelined_ulysses(group, [Part([x[:, span] for x in (q, k, v)], attend, out[:, span]) for span in spans])
    return out


def _attend_block(w: Workload, source: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    real = min(k.shape[1], w.tokens - source * k.shape[1])
    return attend_with_lse(w.attention, q, *drop_padding(k, v, real, w.padding))


def _sparse_attention(sparse: SparseAttention, shards: Group, *tensors: Tensor) -> Tensor:
    """Tiles hold real tokens only, so the sequence's padding is cut off and put back."""
    return pad_to_multiple(sparse(*(x[: sparse.tiling.tokens] for x in tensors)), shards.size)
