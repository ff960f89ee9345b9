"""The ranks that share a sequence, and the strategies that they can follow without a process group of their own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from .group import Group

_GROUPS = (2, 4, 8)


@dataclass(frozen=True)
class Strategy:
    ulysses: int = 1  # ranks that trade tokens for heads. Between such sets, the keys go round a ring ...
    gather: bool = False  # ... or are gathered
    groups: int = 1  # of heads, which travel while others attend
    tapered: bool = False  # the first group and the last travel in two pieces; without a ring only

    def in_groups(self, heads: int, ranks: int) -> list[Strategy]:
        """The ways to pipeline it."""
        share, rest = divmod(heads, self.ulysses)
        counts = sorted({min(groups, share) for groups in _GROUPS} - {1}) if self.ulysses > 1 and not rest else []
        plain = [replace(self, groups=groups) for groups in counts]
        return plain + [replace(finest, tapered=True) for finest in plain[-1:] if self.ulysses == ranks]

    def label(self, ranks: int) -> str:
        heads = f"ulysses {self.ulysses}" + f" in {self.groups}{' tapered' * self.tapered} groups of heads" * (
            self.groups > 1
        )
        keys = f"{'gather-kv' if self.gather else 'ring'} {ranks // self.ulysses}"
        return " x ".join([heads] * (self.ulysses > 1) + [keys] * (self.ulysses < ranks))


@dataclass(frozen=True)
class Axes:
    heads: Group
    keys: Group
    blocks: list[list[int]]  # for each rank of `keys`, the ranks whose tokens it holds once heads are traded


class Mesh:
    """From the program's own process groups, either of which may be None. The sequence lies in the ranks' order."""

    def __init__(self, ulysses: Any, ring: Any) -> None:
        heads, keys = Group.of(ulysses), Group.of(ring)
        self.rank, self.ulysses = dist.get_rank(), heads.size
        self._axes: dict[int, Axes] = {}
        if heads.size > 1 and {*heads.members} <= {*keys.members}:  # a ring may name its peers in a larger group
            self.members, self.whole = list(keys.members), ring
        else:
            blocks = [[first + rank - self.rank for rank in heads.members] for first in keys.members]
            self._axes[heads.size] = Axes(heads, keys, blocks)
            self.members = sorted(rank for block in blocks for rank in block)
            self.whole = ring if heads.size == 1 else ulysses if keys.size == 1 else group_of(self.members, ring)
        self.size, self.handle = len(self.members), ulysses if heads.size > 1 else ring

    def axes(self, ulysses: int) -> Axes:
        if ulysses not in self._axes:
            blocks = [self.members[start : start + ulysses] for start in range(0, self.size, ulysses)]
            block, place = divmod(self.members.index(self.rank), ulysses)
            keys = Group([ranks[place] for ranks in blocks], block, self.whole)
            self._axes[ulysses] = Axes(Group(blocks[block], place, self.whole), keys, blocks)
        return self._axes[ulysses]

    def strategies(self, heads: int) -> list[Strategy]:
        """Every split for that many heads. Other splits than the program's need a process group of all the ranks."""
        degrees = range(1, self.size + 1) if self.whole else [self.ulysses]
        splits = [Strategy(degree) for degree in degrees if self.size % degree == heads % degree == 0]
        # An all-gather, unlike an all-to-all, cannot leave out some ranks of its process group.
        rings = [(split, self.axes(split.ulysses).keys) for split in splits]
        return splits + [Strategy(split.ulysses, True) for split, keys in rings if 1 < keys.size == keys.handle.size()]


def process_groups() -> dict[Any, list[int]]:
    """Those of this rank, oldest first, with their members."""
    known = dist.distributed_c10d._world.pg_group_ranks
    return {group: list(ranks) for group, ranks in known.items() if isinstance(group, dist.ProcessGroup)}


def group_of(members: list[int], like: Any) -> Any:
    """A process group of just these ranks, on the backend of `like`; or None."""
    alike = (group for group, ranks in process_groups().items() if ranks == members)
    return next((group for group in alike if dist.get_backend(group) == dist.get_backend(like)), None)
