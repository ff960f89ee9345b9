"""Run another strategy, or another split between Ulysses and the ring, on the same ranks."""

from __future__ import annotations

from ..parallel.mesh import Mesh, Strategy
from ..sites.patch import StrategyPatch
from ..sites.site import Site


class Replan(StrategyPatch):
    lacks = "no other strategy fits its heads and process groups"

    def candidates(self, site: Site, mesh: Mesh, heads: int) -> list[Strategy]:
        others = [other for other in mesh.strategies(heads) if other != Strategy(mesh.ulysses, site.gathers)]
        widest = max(others, key=lambda other: other.ulysses, default=Strategy())
        return others + (widest.in_groups(heads, mesh.size) if widest.ulysses > mesh.ulysses else [])


PATCH = Replan
