"""The graph of a run while it is being built: nodes with what they stand for, and edges."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike

from spdiag.traces.tables import Floats, Ints, Mask


@dataclass(frozen=True)
class Nodes:
    chain: Ints
    rank: Ints  # position in the run
    gap: Floats
    duration: Floats
    row: Ints  # the Work row whose duration this is, or -1
    on_host: Mask
    at: Floats  # when it was recorded, on the common clock: only to aim a change at a stretch of the run
    gap_events: Floats  # how many events the profiler recorded in the gap, weighted by what each costs it
    overhead: Floats  # the part of the duration that may be the profiler's
    stall: Floats  # and the part that surely is


@dataclass(frozen=True)
class Edges:
    source: Ints
    target: Ints
    lag: Floats
    sync: Mask  # the host waits here for the device, in the middle of the run


class Builder:
    def __init__(self) -> None:
        self._nodes: list[Nodes] = []
        self._edges: list[Edges] = []
        self._size = 0
        self.connect(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def chain(
        self,
        rank: int,
        gap: ArrayLike,
        duration: Floats | Ints,
        at: ArrayLike,
        row: ArrayLike = -1,
        on_host: bool = False,
        gap_events: ArrayLike = 0.0,
        overhead: ArrayLike = 0.0,
        stall: ArrayLike = 0.0,
    ) -> Ints:
        """Add a chain and return its nodes."""
        size = len(duration)
        values = (len(self._nodes), rank, gap, duration, row, on_host, at, gap_events, overhead, stall)
        types = (np.int32, np.int32, float, float, np.int64, bool, float, float, float, float)
        columns = (np.broadcast_to(np.asarray(v, dtype=t), size) for v, t in zip(values, types, strict=True))
        self._nodes.append(Nodes(*columns))
        self._size += size
        return np.arange(self._size - size, self._size)

    def connect(self, source: Ints, target: Ints, lag: ArrayLike = 0.0, sync: ArrayLike = False) -> None:
        lags, syncs = np.asarray(lag, dtype=float), np.asarray(sync, dtype=bool)
        self._edges.append(Edges(source, target, *(np.broadcast_to(v, len(source)) for v in (lags, syncs))))

    def finish(self) -> tuple[Nodes, Edges]:
        nodes = (np.concatenate([getattr(part, f.name) for part in self._nodes]) for f in fields(Nodes))
        edges = (np.concatenate([getattr(part, f.name) for part in self._edges]) for f in fields(Edges))
        return Nodes(*nodes), Edges(*edges)
