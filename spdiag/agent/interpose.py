"""Stand between one module and its callers, without a trace in what torch.compile, pickle or the module's hooks see.

`Module.__call__` goes through `_compiled_call_impl` where that is set. Dynamo passes over that attribute when it
traces a parent, and `Module.__getstate__` drops it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

import torch
from torch import nn

Call = Callable[..., Any]
_EVAL_FRAME: Any = torch._C._dynamo.eval_frame


class Depth(IntEnum):
    """Where several stand before one module, from the module outwards."""

    COMPILE = 1
    PATCH = 2
    GRAPH = 3
    WATCH = 4


def interpose(module: nn.Module, depth: Depth, wrap: Callable[[Call], Call], undo: ExitStack) -> None:
    """Calls of `module` go to `wrap(inner)` until `undo` closes. `wrap` runs again whenever the layers change."""
    stacked: Any = getattr(module._compiled_call_impl, "spdiag", (module._compiled_call_impl, []))
    own, layers = stacked
    layer = (depth, wrap)

    def remove() -> None:
        if hasattr(module._compiled_call_impl, "spdiag"):  # or else the program has compiled it since
            layers.remove(layer)
            _stack(module, own, layers)

    layers.append(layer)
    _stack(module, own, layers)
    undo.callback(remove)


def own_compiled_call(module: nn.Module) -> Call | None:
    """What the program's own `module.compile()` put there."""
    call = getattr(module, "_compiled_call_impl", None)
    return getattr(call, "spdiag", (call,))[0]


def is_interposed(module: nn.Module, depth: Depth) -> bool:
    stacked: Any = getattr(getattr(module, "_compiled_call_impl", None), "spdiag", (None, []))
    return any(layer[0] == depth for layer in stacked[1])


def _stack(module: nn.Module, own: Call | None, layers: list[tuple[Depth, Callable[[Call], Call]]]) -> None:
    call: Any = own or module._call_impl
    for _, wrap in sorted(layers, key=lambda layer: layer[0]):
        call = wrap(call)

    def outermost(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    vars(never_compile(outermost))["spdiag"] = (own, layers)
    vars(module)["_compiled_call_impl"] = outermost if layers else own


def never_compile(function: Call) -> Call:
    """Let Dynamo pass through this function's frame as it does through torch's own, and compile what it calls."""
    if hasattr(_EVAL_FRAME, "set_code_exec_strategy"):
        actions = _EVAL_FRAME._FrameAction
        strategy = _EVAL_FRAME._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _EVAL_FRAME.set_code_exec_strategy(function.__code__, strategy)
    else:
        _EVAL_FRAME.skip_code(function.__code__)
    return function


@never_compile
def uncompiled(function: Call, /, *args: Any) -> Any:
    """Keep Dynamo out of this call and all below it. `torch.compiler.disable` would take seconds to import Dynamo."""
    before = _EVAL_FRAME.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _EVAL_FRAME.set_eval_frame(before)
