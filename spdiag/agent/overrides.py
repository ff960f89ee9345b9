"""Stand in for torch's collective operators, which its functional collectives and compiled graphs call too."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from .interpose import uncompiled

Proceed = Callable[[], Any]
Override = Callable[[dict[str, Any], Proceed], Any]  # given the arguments by name, without those left at their defaults


def override_collectives(overrides: Mapping[str, Override], undo: ExitStack) -> None:
    library = torch.library.Library("c10d", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for name, override in overrides.items():
            operator = getattr(torch.ops.c10d, name).default
            names = [argument.name for argument in operator._schema.arguments]
            for key in ("CPU", "CUDA"):
                kernel = partial(uncompiled, _call, override, names, torch.library.get_kernel(operator, key))
                library.impl(operator, kernel, key, with_keyset=True, allow_override=True)


def _call(override: Override, names: list[str], original: Any, keys: Any, *args: Any) -> Any:
    return override(dict(zip(names, args, strict=False)), partial(original.call_boxed, keys, *args))
