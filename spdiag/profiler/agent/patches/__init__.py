"""Fixes applied to a running program. One that is off leaves nothing behind, so the baseline is the program itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from ..messages import PatchUse
from .attention import ATTENTION_FIXES, patch_attention
from .blocks import CompiledBlocks
from .schedulers import patch_schedulers


class Patches:
    def __init__(self, fixes: Sequence[str]) -> None:
        self._uses = {fix: PatchUse() for fix in fixes}
        self._enabled: list[str] = []
        self._undo = ExitStack()
        self._blocks: CompiledBlocks | None = None

    def adopt(self, denoiser: nn.Module, compiled: bool) -> None:
        self.enable([])
        if "compile" in self._uses:
            self._blocks = CompiledBlocks(denoiser, compiled, self._uses["compile"])

    def enable(self, fixes: Sequence[str]) -> None:
        """Turn these fixes on and all others off."""
        if list(fixes) == self._enabled:
            return
        self._undo.close()
        self._enabled = list(fixes)
        if attention := {fix: self._uses[fix] for fix in fixes if fix in ATTENTION_FIXES}:
            patch_attention(attention, self._undo)
        if "remove-sync" in fixes:
            patch_schedulers(self._uses["remove-sync"], self._undo)
        if "compile" in fixes and self._blocks:
            self._blocks.patch(self._undo)

    def uses(self) -> dict[str, PatchUse]:
        return self._uses
