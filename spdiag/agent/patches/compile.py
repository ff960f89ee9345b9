"""Compile the blocks that a denoiser repeats, and the norms around them: one compilation serves all of a kind."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from ..interpose import Call, Depth
from ..patching.base import Patch
from ..patching.compiler import Compiler, unbound
from ..patching.conditions import DIFFERENTIATED, call_differentiated
from ..patching.layers import around_forward, repeated_blocks
from ..patching.package import intercept_package
from ..recognise import is_compiled, unwrap
from ..sites.stand_in import STAND_IN
from ..values import tensors

_VARIANTS = 8  # for each block, since one that reads its own index has a graph of its own
_LARGE = 1 << 23  # elements in the input of a head, from which it pays for its compilation


class Compile(Patch):
    unused = "the denoiser called none of its repeated blocks"
    confined = True

    def __init__(self, parameters: dict[str, Any] | None = None) -> None:
        super().__init__(parameters)
        self.compilers: dict[tuple[Call, bool], Compiler] = {}
        self.limit = _VARIANTS

    def adopt(self, model: nn.Module, undo: ExitStack) -> None:
        blocks = dict(repeated_blocks(model))
        if any(is_compiled(module) for module in model.modules()):
            self.use.obstacle = "the denoiser is compiled already"
        elif not blocks:
            self.use.obstacle = f"{type(model).__name__} has no list of repeated blocks"
        else:
            intercept_package(undo)  # so that the graphs are the same with and without an attention fix
            self.limit = max(self.limit, _VARIANTS * len(blocks))
            lists = " ".join(dict.fromkeys(name.rpartition(".")[0] or "." for name in blocks))
            for block in blocks.values():
                around_forward(block, partial(self._run, block, "blocks", lists), undo, Depth.COMPILE)
            for name, head in _heads(unwrap(model), set(blocks.values())):
                around_forward(head, partial(self._run, head, "head", name), undo, Depth.COMPILE)

    def _run(self, module: nn.Module, kind: str, site: str, forward: Call, args: Any, kwargs: Any) -> Any:
        if call_differentiated(module, args, kwargs):
            self.use.obstacle = DIFFERENTIATED
            return forward(*args, **kwargs)
        if kind == "head" and all(tensor.numel() < _LARGE for tensor in tensors((args, kwargs))):
            return forward(*args, **kwargs)
        function, bound = unbound(forward)
        # A block that had to be split at the program's own exchanges may compile whole around a patched site.
        if (key := (function, bool(STAND_IN.router.patches))) not in self.compilers:
            self.compilers[key] = Compiler(function, self.limit)
        compiler = self.compilers[key]
        compiler.limit, seconds = self.limit, compiler.seconds
        with _as_if_unsharded(module):
            result = compiler((*bound, *args), kwargs)
        if compiler.seconds != seconds:
            self._report(compiler, type(module).__name__)
        if compiler.graphs and not compiler.failure:
            self.applied(kind, site)
        return result

    def _report(self, compiler: Compiler, name: str) -> None:
        self.use.parameters["compile_seconds"] = round(sum(each.seconds for each in self.compilers.values()), 2)
        self.use.parameters["graph_breaks"] = sum(each.breaks for each in self.compilers.values())
        if compiler.failure:
            self.use.obstacle = f"{name} could not be compiled ({compiler.failure})"
        elif compiler.left_eager:
            self.use.obstacle = f"left eager: {', '.join(compiler.left_eager)}"


def _heads(model: nn.Module, blocks: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The model's own parts that normalise and modulate, as its last layer does."""
    for name, child in model.named_children():
        normalises = any(type(part).__name__.endswith("Norm") for part in child.children())
        if normalises and not isinstance(child, nn.ModuleList) and blocks.isdisjoint(child.modules()):
            yield name, child


def _as_if_unsharded(block: nn.Module) -> ExitStack:
    """Dynamo refuses the modules of FSDP 1. Inside FSDP's wrapper their weights are whole, and ordinary tensors."""
    undo = ExitStack()
    if not vars(block).get("_fsdp_use_orig_params", True):
        for part in block.modules():
            if vars(part).pop("_is_fsdp_managed_module", False):
                undo.callback(vars(part).__setitem__, "_is_fsdp_managed_module", True)
    return undo


PATCH = Compile
