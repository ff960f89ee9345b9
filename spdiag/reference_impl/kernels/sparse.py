# mypy: disable-error-code="no-untyped-def"
"""VSA's fine stage: flash attention from one query tile over the key tiles that it kept."""

import math

import triton
import triton.language as tl
from torch import Tensor

LAUNCH = {"num_warps": 4, "num_stages": 3}  # the deepest pipeline with which two programs share a Hopper SM


@triton.jit
def vsa_block_sparse(
    q, k, v, gate, coarse, kept, out, slot_token, tiles, keep,
    SCALE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    # Tiles vary fastest over the grid, so the programs in flight share one head's keys in L2.
    tile, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, column = tl.arange(0, TILE), tl.arange(0, DIM)
    block = row[:, None] * DIM + column[None, :]
    own = head * tiles + tile
    k += head * tiles * TILE * DIM
    v += head * tiles * TILE * DIM
    kept += own * keep

    queries = tl.load(q + own * TILE * DIM + block)
    peak = tl.full([TILE], -float("inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, DIM], tl.float32)
    for i in range(keep):
        # One number, the slot of the tile's last real token, gives both its start and its size.
        last = tl.load(kept + i)
        start = (last // TILE).to(tl.int64) * (TILE * DIM)
        real = row <= last % TILE
        keys = tl.load(k + start + block)  # padded rows too: they are zeros, and masking the loads costs more
        scores = tl.where(real[None, :], tl.dot(queries, tl.trans(keys)), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(v + start + block)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
        peak = new_peak

    gates = tl.load(gate + own * TILE * DIM + block).to(tl.float32)
    result = tl.fma(gates, tl.load(coarse + own * DIM + column)[None, :], mixed / total[:, None])
    if slot_token is None:
        tl.store(out + own * TILE * DIM + block, result)
    else:
        token = tl.load(slot_token + tile * TILE + row).to(tl.int64)[:, None]
        tl.store(out + (token * HEADS + head) * DIM + column[None, :], result, mask=token >= 0)


def attend(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, coarse: Tensor, kept: Tensor, slot_token: Tensor | None, out: Tensor
) -> None:
    """The arguments are those of `spdiag::vsa_block_sparse`, described in vsa.py."""
    heads, tiles, keep = kept.shape
    slots, dim = q.shape[-2:]
    scale = math.log2(math.e) / math.sqrt(dim)  # for exp2
    vsa_block_sparse[(tiles, heads)](
        q, k, v, gate, coarse, kept, out, slot_token, tiles, keep, scale, heads, dim, slots // tiles, **LAUNCH
    )
