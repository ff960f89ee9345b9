"""The ranks as a cfg x ring x ulysses mesh, and the few collectives that the strategies need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from spdiag.errors import SpdiagError
from spdiag.specs.layouts import Layout

Wait = Callable[[], Any]


def pad_to_multiple(x: Tensor, multiple: int, axis: int = 0) -> Tensor:
    missing = -x.shape[axis] % multiple
    return F.pad(x, (0, 0) * (x.dim() - axis - 1) + (0, missing)) if missing else x


class Group:
    """The ranks along one axis of the mesh. Collectives split and join the first dimension of a tensor."""

    def __init__(self, members: Sequence[int] = (0,), rank: int = 0, handle: Any = None) -> None:
        self.members, self.size, self.rank, self.handle = members, len(members), rank, handle
        self._emulated = self.size > 1 and dist.get_backend(handle) == "fake"
        self._noise: dict[tuple[int, ...], Tensor] = {}

    def split(self, x: Tensor) -> Tensor:
        """This rank's shard, after padding with zeros so that all shards are equal."""
        return pad_to_multiple(x, self.size).chunk(self.size)[self.rank]

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send x[i] to rank i; entry i of the result came from rank i."""
        received = self._inbox(x, x.shape)
        dist.all_to_all_single(received, x, group=self.handle)
        return received

    def all_gather(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        gathered, wait = self.start_all_gather(x)
        wait()
        return gathered

    def start_all_gather(self, x: Tensor) -> tuple[Tensor, Wait]:
        gathered = self._inbox(x, (self.size * len(x), *x.shape[1:]))
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after torch 2.11
        return gathered, gather(gathered, x.contiguous(), group=self.handle, async_op=True).wait

    def start_shift(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Wait]:
        """Send to the next rank and receive from the previous one. The results hold data only after the wait."""
        received = [self._inbox(x, x.shape) for x in tensors]
        following, previous = self.members[(self.rank + 1) % self.size], self.members[self.rank - 1]
        sends = [dist.P2POp(dist.isend, x.contiguous(), following, self.handle) for x in tensors]
        requests = dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, x, previous, self.handle) for x in received])
        return received, lambda: [request.wait() for request in requests]

    def _inbox(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        if not self._emulated:
            return like.new_empty(shape)
        # Nothing arrives at an emulated rank. Leftover memory would soon turn every activation into NaN, on which a
        # power-limited GPU clocks higher than on real data, so it receives noise that is drawn once.
        if tuple(shape) not in self._noise:
            self._noise[tuple(shape)] = torch.randn(shape, dtype=like.dtype, device=like.device)
        return self._noise[tuple(shape)]


class Mesh:
    """Every rank must build the same meshes in the same order, as creating a process group is collective."""

    def __init__(self, layout: Layout) -> None:
        world = dist.get_world_size() if dist.is_initialized() else 1
        if layout.ranks not in (1, world):
            raise SpdiagError(f"--ranks is {layout.ranks}, but the process group has {world}")
        self.layout = layout
        self.cfg = self._axis("cfg", layout.cfg, stride=layout.shards)
        self.shards = self._axis("sequence", layout.shards, stride=1)
        self.ulysses = self.shards if layout.ulysses == layout.shards else self._axis("ulysses", layout.ulysses, 1)
        self.ring = self.shards if layout.ring == layout.shards else self._axis("ring", layout.ring, layout.ulysses)

    def _axis(self, name: str, size: int, stride: int) -> Group:
        if size == 1:
            return Group()
        world, rank = self.layout.ranks, dist.get_rank()
        if size == world:
            return Group(range(world), rank)
        starts = [start for start in range(world) if start // stride % size == 0]
        lines = [list(range(start, start + size * stride, stride)) for start in starts]
        handle, _ = dist.new_subgroups_by_enumeration(lines, group_desc=name)
        members = next(line for line in lines if rank in line)
        return Group(members, members.index(rank), handle)
