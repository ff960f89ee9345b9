"""Exchange and attend a group of heads at a time, so that the transfers hide behind attention."""

from __future__ import annotations

from ..parallel.mesh import Mesh, Strategy
from ..sites.patch import StrategyPatch
from ..sites.site import Site


class OverlapUlysses(StrategyPatch):
    lacks = "its attention makes no all-to-all, or leaves a rank no two heads"

    def candidates(self, site: Site, mesh: Mesh, heads: int) -> list[Strategy]:
        return Strategy(mesh.ulysses).in_groups(heads, mesh.size)


PATCH = OverlapUlysses
