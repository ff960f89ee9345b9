"""Stand in for a process's sites while any patch of them is on."""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..interpose import Call, uncompiled
from ..patching.functions import divert, is_diverted
from . import graph
from .calls import Function
from .engines import ENGINE_SITES
from .handwritten import Found, functions_named
from .router import Router
from .search import Search
from .site import Site

if TYPE_CHECKING:
    from .patch import SitePatch


class StandIn:
    def __init__(self) -> None:
        self.router, self._undo = Router(), ExitStack()
        self._found: list[Found] | None = None  # the program's own sites, once they have been looked for
        self._functions: dict[tuple[str, str], list[FunctionType]] = {}
        self._routes: dict[FunctionType, Call] = {}
        self._running = False

    def add(self, patch: SitePatch, undo: ExitStack) -> None:
        self.router.patches.append(patch)
        undo.callback(self._remove, patch)

    def _remove(self, patch: SitePatch) -> None:
        self.router.patches.remove(patch)
        if not self.router.patches:
            self._undo.close()

    def around_denoiser(self, inner: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._running:
            return inner(*args, **kwargs)
        search = self._prepare()
        self._running, self.router.inside = True, search is None
        try:
            if search is None:
                return inner(*args, **kwargs)
            with search.watching():
                result = inner(*args, **kwargs)
            self._take(search)
            return result
        finally:
            self._running = self.router.inside = False

    def _prepare(self) -> Search | None:
        """An engine's site gets one call of the denoiser to show itself, before any other is looked for."""
        router = self.router
        given = {name: value for patch in reversed(router.patches) for name, value in patch.use.parameters.items()}
        engines = [(site, function) for site in ENGINE_SITES if (function := _engine_function(site))]
        if "sites" in given:
            self._found = [Found(**fields) for fields in given["sites"]]
        elif self._found is None and router.reached and "site" not in given:
            self._found = []
        for site, function in (*engines, *self._own_sites()):
            if not is_diverted(function):
                if function not in self._routes:
                    self._routes[function] = _route_of(Function(site, function), router)
                divert(function, self._routes[function], self._undo)
        router.denoiser_call += 1
        if self._found is not None:
            for patch in router.patches:
                patch.use.parameters["sites"] = [asdict(found) for found in self._found]
        elif dist.is_initialized() and (router.denoiser_call > 1 or not engines or "site" in given):
            return Search(given.get("site"), Function.call_own.__code__)
        return None

    def _own_sites(self) -> list[tuple[Site, FunctionType]]:
        for found in self._found or ():
            if (found.module, found.name) not in self._functions:
                self._functions[found.module, found.name] = functions = functions_named(found.module, found.name)
                if not functions:
                    self.router.hindered(f"{found.module} has no function {found.name} any more")
        return [
            (one.site(), function) for one in self._found or () for function in self._functions[one.module, one.name]
        ]

    def _take(self, search: Search) -> None:
        self._found = list(search.found.values())
        if self._found:
            for patch in self.router.patches:
                patch.unused = patch.use.obstacle = f"{self._found[0].name} was found, and its calls not reached"
        elif not search.saw_collectives:
            self.router.hindered("the denoiser exchanges nothing with other ranks")
        elif search.returns_more and not search.named:
            self.router.hindered(
                f"{search.returns_more} returns more than attention's output; call it through a function that takes "
                "Q, K and V and returns only that"
            )
        elif search.named:
            self.router.hindered(
                f"no function {search.named} takes Q, K and V, holds collectives and returns the result"
            )


def _engine_function(site: Site) -> FunctionType | None:
    held: Any = sys.modules.get(site.module)
    for name in site.name.split("."):
        held = getattr(held, name, None)
    return inspect.unwrap(held) if isinstance(held, FunctionType) else None


def _route_of(function: Function, router: Router) -> Call:
    number = len(graph.RUNS)
    graph.RUNS.append(partial(router.route, function))

    def route(*args: Any, **kwargs: Any) -> Any:
        """Dynamo traces this."""
        given = function.bind(args, kwargs)
        if given is None:
            return function.own(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return uncompiled(router.route, function, given)
        out = graph.in_graph(number, function.site, given)
        return function.call_own(given) if out is None else out

    return route


STAND_IN = StandIn()
