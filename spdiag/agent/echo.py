"""Fill what an emulated rank receives with numbers like those of a real run.

torch's fake process group leaves a receive as it was allocated, and before torch 2.13 an all-to-all too. Leftover
memory turns every activation into NaN, on which a power-limited GPU clocks higher than on real data. Whether that
happens depends on the allocations, so a fix could seem to gain or lose by it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .overrides import Proceed, override_collectives


def echo(undo: ExitStack) -> None:
    if hasattr(torch.library, "get_kernel"):  # from torch 2.9 on
        older = ("alltoall_base_", "alltoall_") if torch.__version__ < "2.13" else ()
        override_collectives(dict.fromkeys(older, _send_back) | {"recv_": _receive_noise}, undo)


def _send_back(given: dict[str, Any], proceed: Proceed) -> Any:
    pairs = [(given["output"], given["input"])] if "output" in given else []
    for received, sent in pairs or zip(given["output_tensors"], given["input_tensors"], strict=True):
        if received.shape == sent.shape:
            received.detach().copy_(sent.detach())
        else:
            _fill([received])
    return proceed()


def _receive_noise(given: dict[str, Any], proceed: Proceed) -> Any:
    _fill(given["tensors"])
    return proceed()


def _fill(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if x.is_floating_point():
            x.detach().copy_(_noise(x.shape, x.dtype, x.device))


@cache
def _noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device), device=device).to(dtype)
