# mypy: disable-error-code="no-untyped-def"
"""The elementwise work between matrix products, one token a program, each in one read and one write."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def norm_modulate(x, out, scale, shift, EPS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)
    inside = column < DIM
    at = tl.program_id(0).to(tl.int64) * DIM + column
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / DIM, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / DIM + EPS)
    tl.store(
        out + at, normed * tl.load(scale + column, mask=inside) + tl.load(shift + column, mask=inside), mask=inside
    )


@triton.jit
def rms_norm_rope(
    x, out, weight, rotation,
    EPS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    channel, inside = head * DIM + column, head < HEADS
    values = tl.load(x + token * HEADS * DIM + channel, mask=inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / (HEADS * DIM) + EPS) * tl.load(weight + channel, mask=inside)
    if rotation is not None:
        cos, sin = tl.split(tl.load(rotation + token * 2 * DIM + column + 0 * head).reshape(ROWS, DIM // 2, 2))
        real, imaginary = tl.split(values.reshape(ROWS, DIM // 2, 2))
        values = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos).reshape(ROWS, DIM)
    tl.store(out + token * HEADS * DIM + channel, values, mask=inside)


@triton.jit
def gated_residual(x, update, gate, out, DIM: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)
    inside = column < DIM
    at = tl.program_id(0).to(tl.int64) * DIM + column
    gated = tl.load(update + at, mask=inside).to(tl.float32) * tl.load(gate + column, mask=inside)
    tl.store(out + at, tl.load(x + at, mask=inside) + gated, mask=inside)


def modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    out, dim = torch.empty_like(x), x.shape[-1]
    norm_modulate[(x.numel() // dim,)](x, out, scale, shift, eps, dim, _columns(dim), num_warps=_warps(dim))
    return out


def norm_rotate(x: Tensor, weight: Tensor, rotation: Tensor | None, eps: float) -> Tensor:
    x = x.contiguous()
    out, (tokens, heads, dim) = torch.empty_like(x), x.shape
    rms_norm_rope[(tokens,)](x, out, weight, rotation, eps, heads, dim, _columns(heads), num_warps=_warps(heads * dim))
    return out


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Overwrites x, which its block's caller would otherwise keep alive. The compiler plans its own buffers."""
    x = x.contiguous()
    out, dim = torch.empty_like(x) if torch.compiler.is_compiling() else x, x.shape[-1]
    gated_residual[(x.numel() // dim,)](x, update.contiguous(), gate, out, dim, _columns(dim), num_warps=_warps(dim))
    return out


def _columns(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _warps(dim: int) -> int:
    return 4 if dim <= 2048 else 8
