"""Watch one call of the denoiser for the functions that do its sequence-parallel attention.

Such a function takes three like tensors and returns one, and is the innermost that holds both a collective and
attention. One around it counts too if it adds collectives, as Ulysses around a ring does.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .handwritten import Found, form_of, module_of
from .objects import live_functions

_NOT_PROGRAM = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[1]) + "/")
_ATTENTION = re.compile(r"attention|attn|softmax|logsumexp|aten::exp")
_COLLECTIVES = {"all_to_all": r"all_?to_?all", "gather": r"all_?gather", "hop": r"send|recv|batch_p2p|broadcast"}
_LAYOUTS = {4: ("bshd", "bhsd", "sbhd"), 3: ("shd", "hsd", "bsc", "sbc")}


@dataclass
class _Open:
    """A running function that was given three like tensors."""

    frame: FrameType
    tensors: dict[str, Tensor]
    settings: dict[str, Any]
    groups: dict[str, Any] = field(default_factory=dict)  # by the kind of collective
    adds: bool = False  # a collective that no site inside it holds
    attended: list[int] | None = None  # the shape of attention's query, or empty if it is written out
    scale: float | None = None


class Search(TorchDispatchMode):
    def __init__(self, named: str | None, before_engine: CodeType) -> None:
        """What `before_engine` calls is an engine's site."""
        super().__init__()
        self.named, self.before_engine = named, before_engine
        self.functions = {id(function.__code__): function for function in live_functions()}
        self.found: dict[CodeType, Found] = {}
        self.saw_collectives = False
        self.returns_more: str | None = None  # a function that would be a site, if it returned one tensor
        self._open: list[_Open] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # from torch 2.6
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(self)
            undo.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._on_event)
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.name()
        if "c10d" in name:
            self._on_collective(name, [*args, *(kwargs or {}).values()])
        elif _ATTENTION.search(name):
            for running in self._open:
                if not running.attended:
                    running.attended = list(args[0].shape) if "att" in name and isinstance(args[0], Tensor) else []
                    running.scale = (kwargs or {}).get("scale")
        return operator(*args, **kwargs or {})

    def _on_collective(self, name: str, args: list[Any]) -> None:
        kind = next((kind for kind, pattern in _COLLECTIVES.items() if re.search(pattern, name)), None)
        if kind is None or (group := _group_in(args)) is None or group.size() == 1:
            return
        splits = [arg for arg in args if isinstance(arg, list) and len(arg) == group.size() and type(arg[0]) is int]
        if kind == "all_to_all" and splits and sum(map(bool, splits[0])) == 1:
            kind = "hop"
        self.saw_collectives = True
        for running in self._open:
            running.groups.setdefault(kind, group)
        if self._open:
            self._open[-1].adds = True

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and (running := _opened(frame)):
            self._open.append(running)
        elif event == "return" and self._open and self._open[-1].frame is frame:
            running = self._open.pop()
            if not self._is_site(running, result) and self._open:
                self._open[-1].adds |= running.adds

    def _is_site(self, running: _Open, result: Any) -> bool:
        code = running.frame.f_code
        if code in self.found or getattr(running.frame.f_back, "f_code", None) is self.before_engine:
            return True
        plausible = running.groups if self.named else running.adds and running.attended is not None
        if plausible and isinstance(result, tuple | list):
            self.returns_more = self.returns_more or code.co_name
        if not plausible or not isinstance(result, Tensor):
            return False
        function = self.functions.get(id(code))
        if function is None or (self.named and not _answers_to(function, self.named)):
            return False
        if found := _described(function, running, result):
            self.found[code] = found
        return found is not None


def _opened(frame: FrameType) -> _Open | None:
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount
    if count < 3 or code.co_flags & inspect.CO_GENERATOR or code.co_filename.startswith(_NOT_PROGRAM):
        return None
    given = {name: frame.f_locals.get(name) for name in code.co_varnames[:count]}
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.is_floating_point()}
    tensors = dict([(name, x) for name, x in tensors.items() if x.ndim in _LAYOUTS][:3])
    if len(tensors) < 3:
        return None
    q, k, v = tensors.values()
    if k.shape != v.shape or q.ndim != k.ndim or sum(a != b for a, b in zip(q.shape, k.shape, strict=True)) > 1:
        return None
    return _Open(frame, tensors, {name: value for name, value in given.items() if isinstance(value, bool | str)})


def _group_in(args: list[Any]) -> Any:
    for arg in reversed(args):
        if isinstance(arg, str):  # a functional collective ends with its group's name
            return dist.distributed_c10d._resolve_process_group(arg)  # type: ignore[arg-type]
        if isinstance(arg, dist.ProcessGroup):
            return arg
        if isinstance(arg, torch.ScriptObject) and arg._type().name() == "ProcessGroup":  # type: ignore[attr-defined]
            return dist.ProcessGroup.unbox(arg)
    return None


def _answers_to(function: FunctionType, name: str) -> bool:
    return f".{module_of(function.__globals__)}.{function.__qualname__}".endswith(f".{name.replace(':', '.')}")


def _described(function: FunctionType, running: _Open, result: Tensor) -> Found | None:
    query, groups = next(iter(running.tensors.values())), running.groups
    ulysses = groups.get("all_to_all")
    ring = groups.get("hop", groups.get("gather"))
    ring = None if ring is ulysses else ring
    tokens = running.attended[-2] if running.attended else 0
    if ring and not ulysses and tokens not in query.shape and tokens / ring.size() in query.shape:
        ulysses, ring = ring, None  # its queries travelled too, so the sends make up an all-to-all
    head_size = running.attended[-1] if running.attended else query.shape[-1]
    layout = _layout(query.shape, head_size, running.attended or [], ulysses.size() if ulysses else 1)
    if layout is None or query.shape[-1] % head_size:
        return None
    sizes = dict(zip(layout, query.shape, strict=True))
    if "c" in sizes:
        sizes |= {"h": sizes["c"] // head_size, "d": head_size}
    sizes = {"b": 1, "c": sizes["h"] * sizes["d"], **sizes}
    forms = [form for form in (layout, *_LAYOUTS[4], *_LAYOUTS[3], "sc") if [sizes[a] for a in form] == [*result.shape]]
    if not forms or math.prod(result.shape) != query.numel():
        return None
    return Found(
        module_of(function.__globals__),
        function.__qualname__,
        list(running.tensors),
        layout,
        forms[0],
        None if result.dtype == query.dtype else str(result.dtype).removeprefix("torch."),
        head_size,
        running.scale,
        ulysses and form_of(ulysses),
        ring and form_of(ring),
        "hop" not in groups and ring is not None,
        running.settings,
    )


def _layout(shape: torch.Size, head_size: int, attended: list[int], ulysses: int) -> str | None:
    """Attention saw this rank's share of the heads. Failing that, the tokens are the longest axis."""

    def likelihood(layout: str) -> tuple[bool, int, int]:
        sizes = dict(zip(layout, shape, strict=True))
        heads = sizes["h"] if "h" in sizes else sizes["c"] // head_size
        fits = len(attended) == 4 and attended[:2] == [sizes.get("b", 1), heads // ulysses]
        return fits, sizes["s"], -sizes.get("b", 1)

    layouts = [layout for layout in _LAYOUTS[len(shape)] if ("c" in layout) == (shape[-1] != head_size)]
    return max(layouts, key=likelihood, default=None)
