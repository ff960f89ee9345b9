"""Dense attention on one named kernel. Tensors are [batch, tokens, heads, head_dim], and may be strided views."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {
    "math": SDPBackend.MATH,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def attend(backend: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """`mask` is [keys], true where a key is real. Beside VSA, dense attention is on the kernel that torch prefers."""
    mask = None if mask is None else mask.view(1, 1, 1, -1)
    with nullcontext() if backend == "vsa" else sdpa_kernel(BACKENDS[backend]):
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
    return out.transpose(1, 2)


def attend_with_lse(backend: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and each query's log-sum-exp, [batch, tokens, heads, 1], which ring needs to merge blocks.

    Public SDPA does not return it, so each backend has its own private operator. Engines that hard-wire one of
    these lines run ring on a different kernel from everything else.
    """
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    bias = None if mask is None else _bias(mask, q.dtype)
    aten = torch.ops.aten
    if backend == "math":
        out, lse = _math_with_lse(q.float(), k.float(), v.float(), bias)
    elif backend == "efficient":
        bias = None if bias is None else bias.expand(*q.shape[:3], -1)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    elif backend == "cudnn":
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True)
    elif q.is_cuda:
        if mask is not None:
            raise ValueError("the flash kernel takes no mask")
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v)
    else:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    # The efficient kernel pads its log-sum-exp, and cuDNN gives it a fourth axis.
    return out.transpose(1, 2), lse.flatten(2)[..., : q.shape[2], None].transpose(1, 2)


def drop_padding(k: Tensor, v: Tensor, real: int, padding: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Keys, values and the mask to use when only the first `real` tokens are not padding."""
    if padding == "trim":
        return k[:, :real], v[:, :real], None
    if padding == "masked":
        return k, v, torch.arange(k.shape[1], device=k.device) < real
    return k, v, None  # unmasked: padding enters the softmax, and the output is wrong


def attend_padded(backend: str, padding: str, real: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(backend, q, *drop_padding(k, v, real, padding))


def _bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive form of a key mask, in storage rounded up to the 16 elements that the fused kernels align to."""
    bias = torch.full((1, 1, 1, math.ceil(len(mask) / 16) * 16), -math.inf, dtype=dtype, device=mask.device)
    return bias[..., : len(mask)].masked_fill_(mask, 0)


def _math_with_lse(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The math operator returns probabilities. As p = exp(score - lse), each query's likeliest key gives its lse."""
    out, probabilities = torch.ops.aten._scaled_dot_product_attention_math(q, k, v, bias)
    top, index = probabilities.max(-1, keepdim=True)
    score = (q * k.gather(2, index.expand_as(q))).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    return out, score - top.log()
