"""Attention over a sequence that several ranks share, by any strategy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .mesh import Axes, Mesh, Strategy
from .ring import ring_attention
from .taper import early_end, early_start
from .ulysses import Part, head_spans, pipelined_ulysses

Text = tuple[Tensor, ...]  # keys and values that every rank holds whole, or nothing


@dataclass(frozen=True)
class Kernel:
    """Attention on one device, for tensors of [batch, tokens, heads, head_dim]."""

    plain: Callable[[Tensor, Tensor, Tensor], Tensor]
    with_lse: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # which is [batch, tokens, heads, 1]


@dataclass(frozen=True)
class Shares:
    """How many tokens each rank holds."""

    queries: Mapping[int, int]
    keys: Mapping[int, int]
    real: Sequence[int] | None = None  # for each batch row, how many keys of the whole sequence are not padding

    def real_keys(self, row: int) -> dict[int, int]:
        left, counts = self.real[row] if self.real else sum(self.keys.values()), {}
        for rank in sorted(self.keys):
            counts[rank] = min(self.keys[rank], left)
            left -= counts[rank]
        return counts


def tuned_attention(
    mesh: Mesh, strategy: Strategy, shares: Shares, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, text: Text = ()
) -> Tensor:
    """Each tensor is [batch, this rank's tokens, heads, head_dim], and so is the result."""
    axes, tokens = mesh.axes(strategy.ulysses), q.shape[1]
    longest = max(shares.keys.values())
    k, v = _lengthened(k, longest), _lengthened(v, longest)

    def keys(row: int, span: slice) -> _Keys:
        own_text = tuple(x[row, None, :, span].chunk(axes.heads.size, 2)[axes.heads.rank] for x in text)
        return _Keys(shares.real_keys(row), longest, own_text)

    attend = partial(_across_keys, axes, strategy.gather, kernel)
    if axes.heads.size == 1:
        rows = [attend(keys(row, slice(None)), q[row], k[row], v[row]) for row in range(len(q))]
        return rows[0][None] if len(rows) == 1 else torch.stack(rows)
    q = _lengthened(q, max(shares.queries.values()))
    out, spans = q.new_empty(q.shape), head_spans(q.shape[2], axes.heads.size, strategy.groups)
    parts = [
        Part([x[row, :, span] for x in (q, k, v)], partial(attend, keys(row, span)), out[row, :, span])
        for row in range(len(q))
        for span in spans
    ]
    if strategy.tapered and axes.keys.size == 1 and len(parts) > 1:
        start = early_start(parts[0], partial(_some_keys, axes.blocks[0], kernel, keys(0, spans[0])))
        parts = [*start, *parts[1:-1], *early_end(parts[-1])]
    pipelined_ulysses(axes.heads, parts)
    return out[:, :tokens]


@dataclass(frozen=True)
class _Keys:
    """Which keys of one batch row count."""

    real: Mapping[int, int]  # by rank
    longest: int  # to which every rank's share is padded
    text: Text

    def of(self, ranks: Sequence[int], with_text: bool, k: Tensor, v: Tensor) -> list[Tensor]:
        """The real keys and values among these ranks' shares, which have a batch of one. A view where they adjoin."""
        runs: list[list[int]] = []
        for place, rank in enumerate(ranks):
            start = place * self.longest
            if runs and runs[-1][1] == start:
                runs[-1][1] += self.real[rank]
            elif self.real[rank] or not runs:
                runs.append([start, start + self.real[rank]])
        pieces = [[x[:, start:stop] for start, stop in runs] for x in (k, v)]
        for some, text in zip(pieces, self.text if with_text else (), strict=False):
            some.append(text)
        return [some[0] if len(some) == 1 else torch.cat(some, 1) for some in pieces]


def _across_keys(axes: Axes, gather: bool, kernel: Kernel, keys: _Keys, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    def attend_block(source: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        k, v = keys.of(axes.blocks[source], source == axes.keys.rank, k, v)
        return kernel.with_lse(q, k, v) if k.shape[1] else None

    if axes.keys.size > 1:
        if not gather:
            return ring_attention(axes.keys, "overlapped", attend_block, q, k, v, fused=True)
        k, v = axes.keys.all_gather(torch.stack([k, v], 1)).unbind(1)
    return kernel.plain(q[None], *keys.of([rank for block in axes.blocks for rank in block], True, k[None], v[None]))[0]


def _some_keys(
    ranks: Sequence[int], kernel: Kernel, keys: _Keys, some: slice, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor] | None:
    real = {rank: len(range(count)[some]) for rank, count in keys.real.items()}
    k, v = _Keys(real, len(k) // len(ranks), keys.text).of(ranks, not some.start, k[None], v[None])
    return kernel.with_lse(q[None], k, v) if k.shape[1] else None


def _lengthened(x: Tensor, tokens: int) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, 0, tokens - x.shape[1])) if x.shape[1] < tokens else x
