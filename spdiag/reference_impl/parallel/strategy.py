"""Compose a workload's self-attention from the strategies."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spdiag.reference_impl.attention import attend_padded
from spdiag.reference_impl.parallel.dsp import temporal_attention
from spdiag.reference_impl.parallel.mesh import Group, Mesh, pad_to_multiple
from spdiag.reference_impl.parallel.ring import ring_attention
from spdiag.reference_impl.parallel.ulysses import ulysses_attention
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
        attend = partial(ring_attention, mesh.ring, workload)
    else:
        attend = partial(gather_kv_attention, mesh.shards if workload.sp == "gather-kv" else Group(), dense)
    # USP is nothing more than Ulysses around a ring.
    return partial(ulysses_attention, mesh.ulysses, fused, attend) if mesh.ulysses.size > 1 else attend


def gather_kv_attention(group: Group, dense: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gather-KV, or "classic SP": local queries attend to everyone's keys. In a group of one, plain attention."""
    return dense(q[None], group.all_gather(k)[None], group.all_gather(v)[None])[0]


def _sparse_attention(sparse: SparseAttention, shards: Group, *tensors: Tensor) -> Tensor:
    """Tiles hold real tokens only, so the sequence's padding is cut off and put back."""
    return pad_to_multiple(sparse(*(x[: sparse.tiling.tokens] for x in tensors)), shards.size)
