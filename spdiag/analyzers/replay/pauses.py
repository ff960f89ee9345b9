"""Find one-off pauses of the host, such as a garbage collection, that the same place in the loop does not repeat."""

import numpy as np

from spdiag.analyzers.replay.model import Nodes
from spdiag.traces.tables import Floats, Ints

_SHORTEST_NS = 5_000_000
_LONGER_BY = 10  # than at any other pass through the same place
_FEWEST_PASSES = 3
_AROUND = 3  # a place in the loop is known by this many kernels on each side


def one_off_pauses(nodes: Nodes, launches: Ints, kernels: Ints) -> Floats:
    """How much of each node's gap is such a pause. `launches` are host nodes in order, `kernels` what they launched."""
    pauses = np.zeros(len(nodes.gap))
    if len(launches) < 2 * _AROUND:
        return pauses
    places = np.lib.stride_tricks.sliding_window_view(kernels, 2 * _AROUND)
    at, before = (launches[first : first + len(places)] for first in (_AROUND, _AROUND - 1))
    gaps = nodes.gap[at]
    # What follows a sync is the program's own work on the result.
    suspects = np.flatnonzero((gaps >= _SHORTEST_NS) & (at == before + 1))
    for index in suspects[np.argsort(-gaps[suspects])][:20].tolist():
        same = (places == places[index]).all(axis=1)
        same[index] = False
        if same.sum() + 1 >= _FEWEST_PASSES and gaps[index] > _LONGER_BY * gaps[same].max():
            pauses[at[index]] = gaps[index] - np.median(gaps[same])
    return pauses
