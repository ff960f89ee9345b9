"""What a patch of a site provides."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch import nn

from ..parallel.mesh import Mesh, Strategy
from ..patching.base import Patch
from ..patching.layers import around_call
from .calls import Agreed, Function
from .race import race
from .site import Site
from .stand_in import STAND_IN

_LARGER = 4  # a call with this many times the work of the raced one is raced anew


class SitePatch(Patch):
    """Its answers must follow from what the ranks have agreed on, so that they are the same on all.

    Its parameter `sites` holds the program's own sites, and `site` the name of one that the user gave.
    """

    unused = (
        "no function was found that has Q, K and V as three parameters, holds both the collectives and attention, "
        "and returns the result; --site names one"
    )
    warm_up_calls = 2  # one may go to the search for a site
    confined = True
    skips_copies = False  # of keys, which every rank holds

    def install(self, undo: ExitStack) -> None:
        STAND_IN.add(self, undo)

    def adopt(self, model: nn.Module, undo: ExitStack) -> None:
        if dist.is_available():
            around_call(model, STAND_IN.around_denoiser, undo)

    def could_change(self, function: Function, mesh: Mesh, heads: int) -> bool:
        """If no patch could, the call is not even probed."""
        return bool(mesh.strategies(heads))

    def true_length(self, agreed: Agreed) -> int | None:
        """To which it cuts the keys."""
        return None

    def choose(self, agreed: Agreed) -> Strategy | None:
        return None


class StrategyPatch(SitePatch):
    """It races its strategies at the first call, unless its parameter `strategy` holds the winner."""

    lacks = ""  # why it has none for a call

    def __init__(self, parameters: dict[str, Any] | None = None) -> None:
        super().__init__(parameters)
        self._raced_work: int | None = None if "strategy" in self.use.parameters else 0
        self._known: dict[Any, list[Strategy]] = {}

    def candidates(self, site: Site, mesh: Mesh, heads: int) -> list[Strategy]:
        raise NotImplementedError

    def could_change(self, function: Function, mesh: Mesh, heads: int) -> bool:
        if (function, mesh, heads) not in self._known:
            self._known[function, mesh, heads] = self.candidates(function.site, mesh, heads)
        if not self._known[function, mesh, heads]:
            self.use.obstacle = self.lacks
        return bool(self._known[function, mesh, heads])

    def choose(self, agreed: Agreed) -> Strategy | None:
        batch, _, heads, _ = agreed.call.q.shape
        if not (candidates := self._known[agreed.function, agreed.mesh, heads]):
            return None
        work = batch * heads * sum(agreed.shares.queries.values()) * sum(agreed.shares.keys.values())
        if self._raced_work is not None and work > _LARGER * self._raced_work:
            if not self._race(candidates, agreed):
                return None
            self._raced_work = work
        winner = Strategy(**self.use.parameters["strategy"])

        def distance(other: Strategy) -> tuple[bool, int, bool]:
            split_differs = (other.ulysses, other.gather) != (winner.ulysses, winner.gather)
            return split_differs, abs(other.groups - winner.groups), other.tapered != winner.tapered

        return min(candidates, key=distance)

    def _race(self, candidates: list[Strategy], agreed: Agreed) -> bool:
        ranks, winner = agreed.mesh.size, candidates[0]
        if len(candidates) > 1:
            if not (times := race(candidates, agreed.run, agreed.call.q.device, agreed.gather)):
                return False
            winner = min(times, key=times.__getitem__)
            self.use.parameters["raced_ms"] = {each.label(ranks): round(ms, 3) for each, ms in times.items()}
        self.use.parameters |= {"strategy": asdict(winner), "label": winner.label(ranks)}
        return True
