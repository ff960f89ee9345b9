"""Compile one forward for all the blocks that share it, and settle for less where that fails.

First whole, with small host tensors of sizes as constants, if it takes any. Then piece by piece, leaving eager what
Dynamo cannot trace. At last not at all.
"""

from __future__ import annotations

import logging
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import CodeType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..interpose import Call, never_compile
from ..values import tensors
from .conditions import brief, versions
from .graph_edits import edit, fold_integers

_MOST_SIZES = 64  # in one tensor that is taken as a constant
_MOST_VARIANTS = 8  # of those constants: each costs a compilation
_LOGS = [logging.getLogger(f"torch._dynamo.{name}") for name in ("convert_frame", "variables.tensor")]
Constants = tuple[tuple[Any, Any, torch.dtype], ...]  # the argument's position or name, and its values


class Compiler:
    def __init__(self, function: Call, limit: int) -> None:
        self.function, self.limit = function, limit
        self.graphs, self.seconds, self.failure = 0, 0.0, ""
        self.left_eager: list[str] = []
        self.breaks = 0  # graphs that end where Dynamo could not go on
        self._attempts = 0
        self._variants: dict[Any, Constants] | None = {}  # by the shapes of the other inputs
        self._pieces = torch.compile(function, backend=self._backend)
        self._whole = torch.compile(_with_constants, backend=self._folding_backend, fullgraph=True, dynamic=False)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start, attempts = time.perf_counter(), self._attempts
        try:
            return self._first_that_works(args, kwargs)
        finally:
            if self._attempts != attempts:
                self.seconds += time.perf_counter() - start

    def _first_that_works(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before, skipped = versions(args, kwargs), set()
        while not self.failure:
            constants = self._constants(args, kwargs)
            try:
                with _settings(self.limit, bool(constants)):
                    if not constants:
                        return self._pieces(*args, **kwargs)
                    places = {place for place, _, _ in constants}
                    rest = [None if place in places else value for place, value in enumerate(args)]
                    return self._whole(
                        self.function, constants, rest, {k: v for k, v in kwargs.items() if k not in places}
                    )
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:
                if versions(args, kwargs) != before:
                    self.failure = brief(error)
                    raise
                self._attempts += 1
                if constants:
                    self._variants = None
                elif (code := _culprit(error)) and code not in skipped:
                    skipped.add(code)
                    self._leave_eager(code)
                else:
                    self.failure = brief(error)
        return self.function(*args, **kwargs)

    def _constants(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Constants:
        if self._variants is None:
            return ()
        given = (*enumerate(args), *kwargs.items())
        constants = tuple((place, value.tolist(), value.dtype) for place, value in given if _holds_sizes(value))
        if constants:
            shapes = tuple(tensor.shape for tensor in tensors((args, kwargs)))
            # What changes while the shapes stay is a step or a counter, and no size.
            if self._variants.setdefault(shapes, constants) != constants or len(self._variants) > _MOST_VARIANTS:
                self._variants = None
                return ()
        return constants

    def _leave_eager(self, code: CodeType) -> None:
        torch._dynamo.eval_frame.reset_code(code)
        function: Any = SimpleNamespace(__code__=code)
        never_compile(function)
        self.left_eager.append(f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})")

    def _backend(self, graph: Any, inputs: Any) -> Call:
        if self.failure:
            return graph.forward
        try:
            return self._compile(graph, inputs)
        except torch._dynamo.exc.RestartAnalysis:
            raise
        except Exception as error:
            self.failure = brief(error)
            raise

    def _folding_backend(self, graph: Any, inputs: Any) -> Call:
        fold_integers(graph)
        return self._compile(graph, inputs)

    def _compile(self, graph: Any, inputs: Any) -> Call:
        self._attempts += 1
        edit(graph)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice for one who called torch.compile, which the program did not
            compiled = lower(graph, inputs)
        self.graphs += 1
        self.breaks += graph.compile_subgraph_reason.graph_break
        return compiled


def lower(graph: Any, inputs: Any) -> Call:
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def unbound(forward: Call) -> tuple[Call, tuple[Any, ...]]:
    return (forward.__func__, (forward.__self__,)) if isinstance(forward, MethodType) else (forward, ())


def _holds_sizes(value: Any) -> bool:
    small = type(value) is Tensor and value.is_cpu and 0 < value.numel() <= _MOST_SIZES
    return small and value.dtype in (torch.int32, torch.int64)


def _with_constants(function: Call, constants: Constants, args: list[Any], kwargs: dict[str, Any]) -> Any:
    made = {place: torch.tensor(values, dtype=dtype, device="cpu") for place, values, dtype in constants}
    named = {place: tensor for place, tensor in made.items() if isinstance(place, str)}
    return function(*[made.get(place, value) for place, value in enumerate(args)], **kwargs, **named)


@contextmanager
def _settings(limit: int, constants: bool) -> Iterator[None]:
    """They hold for the length of a block's call, so that what the program compiles itself is compiled as before."""
    config = torch._dynamo.config
    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    changes = {name: limit, f"accumulated_{name}": max(limit, 256), "suppress_errors": not constants}
    if torch.__version__ < "2.5":  # or each block is compiled on its own
        changes["inline_inbuilt_nn_modules"] = True
    with ExitStack() as undo:
        if constants:  # Dynamo then knows what `tolist` and `item` return
            changes["capture_scalar_outputs"] = True
            fake: Any = import_module("torch._subclasses.fake_tensor")
            undo.callback(setattr, fake, "CONSTANT_NUMEL_LIMIT", fake.CONSTANT_NUMEL_LIMIT)
            fake.CONSTANT_NUMEL_LIMIT = 2 * _MOST_SIZES
        undo.enter_context(config.patch(changes))
        for log in _LOGS:
            log.addFilter(_quiet)
            undo.callback(log.removeFilter, _quiet)
        yield


def _quiet(record: logging.LogRecord) -> bool:
    return not any(text in str(record.msg) for text in ("WON'T CONVERT", "Graph break from"))


def _culprit(error: BaseException) -> CodeType | None:
    """The innermost function that was running on Dynamo's bytecode. That can be wrong, and fail only as it runs."""
    originals = torch._dynamo.utils.orig_code_map
    resumed = import_module("torch._dynamo.resume_execution").ContinueExecutionCache.generated_code_metadata
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code in originals]
    if not codes:
        return None
    code = originals[codes[-1]]
    while code in resumed:
        code = resumed[code].code
    return code
