"""Move attention to a faster kernel, and drop masks that hide nothing.

The patches sit in torch's dispatcher. There they catch every spelling of the call, compiled code included, and cost
other operators nothing.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..messages import PatchUse
from ..recognise import frames
from .masks import MaskCheck

ATTENTION_FIXES = ("cudnn", "flash", "drop-mask")
_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_SLOW = (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION)
_REPLACES = {"cudnn": (*_SLOW, SDPBackend.FLASH_ATTENTION), "flash": _SLOW}
_LSE_ALIGNMENT = 32  # the efficient kernel pads its log-sum-exp to a multiple of this, with infinity

aten = torch.ops.aten
_DIRECT = {
    SDPBackend.EFFICIENT_ATTENTION: aten._scaled_dot_product_efficient_attention.default,
    SDPBackend.FLASH_ATTENTION: aten._scaled_dot_product_flash_attention.default,
}
_ROUTES: dict[tuple[Any, ...], str | None] = {}  # outlives a switch of sides, after which only one step settles


def patch_attention(uses: dict[str, PatchUse], undo: ExitStack) -> None:
    router = _Router(uses)
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", router.sdpa, key)
        if not hasattr(torch.library, "get_kernel"):  # older than torch 2.9
            return
        for backend, operator in _DIRECT.items():
            for key in ("CPU", "CUDA"):
                if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
                    kernel = router.direct(backend, torch.library.get_kernel(operator, key))
                    library.impl(operator, kernel, key, with_keyset=True, allow_override=True)


class _Router:
    def __init__(self, uses: dict[str, PatchUse]) -> None:
        self.uses = uses
        self.targets = tuple(fix for fix in _BACKENDS if fix in uses)
        self.masks = MaskCheck()

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        original = aten.scaled_dot_product_attention.default.decompose
        # While torch.compile traces, change nothing: the graph would keep the change when the fix is off.
        if type(query) is not Tensor or torch.compiler.is_compiling() or dropout_p:
            return original(query, key, value, attn_mask, dropout_p, is_causal, **options)
        targets = self.targets
        if attn_mask is not None and "drop-mask" in self.uses:
            if self.masks.hides_nothing(attn_mask):
                attn_mask, targets = None, (*targets, "flash")
                self._note("drop-mask", "mask")
            else:
                self.uses["drop-mask"].obstacle = "the mask hides some tokens, so it is needed"
        arguments = (query, key, value, attn_mask, 0.0, is_causal)
        fix = self._route(targets, None, arguments, options)
        if fix is None:
            return original(*arguments, **options)
        self._note(fix if fix in self.uses else "drop-mask", "sdpa")
        with sdpa_kernel(_BACKENDS[fix]):
            return original(*arguments, **options)

    def direct(self, backend: SDPBackend, original: Any) -> Callable[..., Any]:
        """A kernel for the operators that ring attention calls, because they return the log-sum-exp."""
        names = [argument.name for argument in _DIRECT[backend]._schema.arguments]

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            query, key, value = args[:3]
            causal, scale = given.get("is_causal", False), given.get("scale")
            unusual = given.get("attn_bias") is not None or given.get("dropout_p") or given.get("return_debug_mask")
            # The kernels align a causal mask differently unless it is square.
            fix = None
            if not unusual and not (causal and query.shape[2] != key.shape[2]) and query.shape[-1] % 8 == 0:
                fix = self._route(self.targets, backend, (query, key, value, None, 0.0, causal), {"scale": scale})
            if fix is None:
                return original.call_boxed(keys, *args, **kwargs)
            self._note(fix, backend.name.partition("_")[0].lower())
            output, lse = _attend(fix, query, key, value, causal, scale)
            if backend == SDPBackend.FLASH_ATTENTION:
                return _like_flash(output, lse, query, key)
            return _like_efficient(output, lse, given["compute_log_sumexp"])

        return kernel

    def _route(
        self, targets: tuple[str, ...], current: SDPBackend | None, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> str | None:
        """The first fix whose kernel is better than the present one and can run this call."""
        flags = torch.backends.cuda
        enabled = (flags.flash_sdp_enabled(), flags.cudnn_sdp_enabled(), flags.mem_efficient_sdp_enabled())
        layouts = [(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a for a in arguments]
        case = (targets, current, enabled, *layouts, *options.items())
        if case not in _ROUTES:
            present = _choice(arguments, options) if current is None else current
            _ROUTES[case] = None
            for fix in (fix for fix in targets if present in _REPLACES[fix]):
                with sdpa_kernel([_BACKENDS[fix]]):
                    if _choice(arguments, options) == _BACKENDS[fix]:
                        _ROUTES[case] = fix
                        break
                if fix in self.uses:
                    masked = " with a mask" if arguments[3] is not None else ""
                    call = f"{str(arguments[0].dtype).removeprefix('torch.')} {list(arguments[0].shape)}{masked}"
                    self.uses[fix].obstacle = f"the {fix} kernel cannot run {call} on {arguments[0].device.type}"
        return _ROUTES[case]

    def _note(self, fix: str, kind: str) -> None:
        if kind not in self.uses[fix].sites:
            caller = next(frames(sys._getframe()), None)
            self.uses[fix].sites[kind] = f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else ""


def _choice(arguments: tuple[Any, ...], options: dict[str, Any]) -> SDPBackend | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each kernel's reason for refusing
        try:
            return SDPBackend(torch._fused_sdp_choice(*arguments, **options))
        except RuntimeError:
            return None


def _attend(fix: str, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None) -> list[Tensor]:
    """The output, and the log-sum-exp as [batch, heads, tokens]."""
    if fix == "cudnn":
        result = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, causal, scale=scale)
    elif query.is_cuda:
        result = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)
    else:
        result = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, scale=scale)
    return [result[0], result[1].reshape(query.shape[:3])]


def _like_efficient(output: Tensor, lse: Tensor, wants_lse: bool) -> tuple[Tensor, ...]:
    """Callers and compiled graphs rely on the shapes and strides of the kernel that they called."""
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    if not wants_lse:
        lse = lse.new_empty((*lse.shape[:2], 0))
    elif padding := -lse.shape[2] % _LSE_ALIGNMENT:
        lse = torch.nn.functional.pad(lse, (0, padding), value=float("inf"))
    seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))
    return output, lse.contiguous(), seed, offset


def _like_flash(output: Tensor, lse: Tensor, query: Tensor, key: Tensor) -> tuple[Any, ...]:
    seed, offset = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
    return output, lse.contiguous(), None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)
