"""Run a large linear layer once for each stretch of equal rows, as when every token embeds the same timestep."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..interpose import Call
from ..patching.base import Patch
from ..patching.conditions import alone, call_differentiated, ordinary, unreadable, versions
from ..patching.layers import around_call, around_forward, has_hooks
from ..patching.readings import stored

_ROW_WISE = (nn.Linear, nn.SiLU, nn.GELU, nn.ReLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Identity, nn.LayerNorm)
_SAVING = 4  # at least so many rows for each that differs
_FEWEST_ROWS = 256
_LEAST_GPU_WORK = 3e10  # rows times weights: about 100 us in 16 bits, below which reading the rows costs more


class DedupeRows(Patch):
    unused = "no large linear layer was given rows that are mostly equal"
    confined = True

    def __init__(self, parameters: dict[str, Any] | None = None) -> None:
        super().__init__(parameters)
        self.varied: WeakSet[nn.Module] = WeakSet()  # their rows differed once, so they are not read again
        self.views = True  # equal rows may share their memory
        self.gave_view = False

    def adopt(self, model: nn.Module, undo: ExitStack) -> None:
        around_call(model, self._denoise, undo)
        for name, layer in model.named_modules():
            if layer not in self.varied and (weights := _weights(layer)):
                own = undo.enter_context(ExitStack())
                around_forward(layer, partial(self._run, layer, name, weights, own), own)

    def _denoise(self, inner: Call, args: Any, kwargs: Any) -> Any:
        self.gave_view, before = False, versions(args, kwargs)
        try:
            return inner(*args, **kwargs)
        except RuntimeError:  # such as a write to rows that share their memory
            if not self.gave_view or versions(args, kwargs) != before:
                raise
        self.views = False
        return inner(*args, **kwargs)

    def _run(
        self, layer: nn.Module, name: str, weights: int, own: ExitStack, forward: Call, args: Any, kwargs: Any
    ) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(x, Tensor) or not _large(x, weights) or call_differentiated(layer, args, kwargs):
            return forward(*args, **kwargs)
        if any(map(has_hooks, layer.children())):
            return forward(x)
        if (found := _stretches(x)) is None:
            self.varied.add(layer)
            own.close()
            return forward(x)
        self.applied(name, name)
        rows, places = found
        output = forward(rows[(None,) * (x.ndim - 2)]).flatten(0, -2)
        if places is None:
            if self.views and alone():
                self.gave_view = True
                return output[0].expand(*x.shape[:-1], -1)
            places = torch.zeros(x.shape[:-1].numel(), dtype=torch.long, device=x.device)
        return output.index_select(0, places).view(*x.shape[:-1], -1)


def _weights(layer: nn.Module) -> int:
    """How many it has, if it is a linear layer or a chain that treats each row alone."""
    parts = list(layer) if type(layer) is nn.Sequential else [layer]
    if not all(type(part) in _ROW_WISE and len(getattr(part, "normalized_shape", "-")) == 1 for part in parts):
        return 0
    if getattr(parts[0], "inplace", False) if parts else True:
        return 0
    return sum(part.in_features * part.out_features for part in parts if isinstance(part, nn.Linear))


def _large(x: Tensor, weights: int) -> bool:
    rows = x.shape[:-1].numel()
    return (
        rows >= _FEWEST_ROWS and ordinary(x) and (x.is_cpu or rows * weights >= _LEAST_GPU_WORK) and not unreadable(x)
    )


@torch.compiler.disable
def _stretches(x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The first row of each stretch and, unless there is one alone, the stretch of every row."""
    if stored(x).shape[:-1].numel() == 1:
        return x[(0,) * (x.ndim - 1)][None].clone(), None
    rows = x.flatten(0, -2)
    starts = nn.functional.pad((rows[1:] != rows[:-1]).any(1), (1, 0), value=True)
    firsts = starts.nonzero().flatten()
    if len(firsts) * _SAVING > len(rows):
        return None
    return rows.index_select(0, firsts), None if len(firsts) == 1 else starts.cumsum(0) - 1


PATCH = DedupeRows
