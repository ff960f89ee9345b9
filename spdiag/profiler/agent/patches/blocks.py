"""Compile the blocks that a denoiser repeats: one compilation serves them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import nn

from ..messages import PatchUse
from ..recognise import is_compiled


class CompiledBlocks:
    def __init__(self, denoiser: nn.Module, compiled: bool, use: PatchUse) -> None:
        blocks = dict(_repeated_blocks(denoiser, ""))
        if compiled or any(is_compiled(module) for module in denoiser.modules()):
            blocks, use.obstacle = {}, "the denoiser is compiled already"
        elif not blocks:
            use.obstacle = f"{type(denoiser).__name__} has no list of repeated blocks"
        else:
            lists = dict.fromkeys(name.rpartition(".")[0] for name in blocks)
            use.sites["blocks"] = " ".join(name or "." for name in lists)
        self.calls = {block: torch.compile(block._call_impl) for block in blocks.values()}

    def patch(self, undo: ExitStack) -> None:
        for block, call in self.calls.items():
            block._compiled_call_impl = call  # what `Module.compile` sets
            undo.callback(setattr, block, "_compiled_call_impl", None)


def _repeated_blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if is_list and counts[type(child)] > 1 and child._modules and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _repeated_blocks(child, f"{prefix}{name}.")
