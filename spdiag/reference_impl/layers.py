"""Layers that Wan and Latte share. Both run one sample at a time, so tensors have no batch axis."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spdiag.reference_impl.pointwise import EPS, Pointwise
from spdiag.specs.models import PATCH, Grid, Model

TIME_CHANNELS = 256


class Projections(nn.Module):
    """The four matrices around an attention call."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.heads = model.heads
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(model.dim, model.dim) for _ in range(4))

    def qkv(self, x: Tensor, context: Tensor) -> list[Tensor]:
        return [y.unflatten(-1, (self.heads, -1)) for y in (self.to_q(x), self.to_k(context), self.to_v(context))]


class FeedForward(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, ops: Pointwise) -> None:
        super().__init__()
        self.up, self.down, self.ops = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs), ops

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.ops.linear_gelu(x, self.up))


class Stem(nn.Module):
    """All that lies outside the blocks: the patch, time and text embeddings, and the output head."""

    def __init__(self, model: Model, out_channels: int, ops: Pointwise) -> None:
        super().__init__()
        self.ops = ops
        self.patch = nn.Linear(model.channels * PATCH**2, model.dim)  # a convolution whose stride is its size
        self.time_in, self.time_out = nn.Linear(TIME_CHANNELS, model.dim), nn.Linear(model.dim, model.dim)
        self.time_proj = nn.Linear(model.dim, 6 * model.dim)
        self.text = FeedForward(model.text_dim, model.dim, model.dim, ops)
        self.scale_shift_table = nn.Parameter(torch.empty(2, model.dim))
        self.proj_out = nn.Linear(model.dim, PATCH**2 * out_channels)

    def embed_time(self, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """The timestep's embedding, [1, dim], and the six vectors that modulate every block, in float32."""
        half = TIME_CHANNELS // 2
        angles = timestep * torch.exp(-math.log(10000) / half * torch.arange(half, device=timestep.device))
        waves = torch.cat([angles.cos(), angles.sin()]).to(self.time_in.weight.dtype)
        time = self.time_out(F.silu(self.time_in(waves[None])))
        return time.float(), self.time_proj(F.silu(time)).view(6, -1).float()

    def head(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale = self.scale_shift_table + time
        return self.proj_out(self.ops.modulate(x, 1 + scale, shift, EPS))


def patchify(latents: Tensor) -> Tensor:
    """[channels, frames, height, width] -> [frames, positions, channels x PATCH x PATCH]."""
    channels, frames, height, width = latents.shape
    patches = latents.view(channels, frames, height // PATCH, PATCH, width // PATCH, PATCH)
    return patches.permute(1, 2, 4, 0, 3, 5).reshape(frames, -1, channels * PATCH**2)


def unpatchify(x: Tensor, grid: Grid) -> Tensor:
    """Tokens of PATCH x PATCH x channels, in grid order -> [channels, frames, height, width]."""
    frames, rows, columns = grid
    patches = x.reshape(frames, rows, columns, PATCH, PATCH, -1)
    return patches.permute(5, 0, 1, 3, 2, 4).reshape(-1, frames, rows * PATCH, columns * PATCH)


def position_angles(positions: Tensor, channels: int) -> Tensor:
    """[positions, channels / 2] angles in float64, at frequencies falling from 1 to 1 / 10,000."""
    return torch.outer(positions.double(), 10000 ** -(torch.arange(0, channels, 2, dtype=torch.float64) / channels))
