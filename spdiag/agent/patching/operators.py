"""Define operators that torch.compile calls without looking inside, so that they decide anew at every call."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..interpose import Call, uncompiled

_NAMESPACE = __name__.rsplit(".", 2)[0].replace(".", "_")  # the agent can be loaded twice, under two names
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")


def opaque(schema: str, run: Call, shape: Call) -> Any:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=[torch.Tag.needs_fixed_stride_order])
    _LIBRARY.impl(name, partial(uncompiled, run), "CompositeExplicitAutograd")
    # A Meta kernel would not do: tracing then refuses a host tensor beside the GPU's, such as Wan's lengths.
    torch.library.register_fake(f"{_NAMESPACE}::{name}", shape, lib=_LIBRARY)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default
