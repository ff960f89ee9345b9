"""Which host span encloses which."""

import numpy as np

from spdiag.traces.tables import Ints

_VECTOR_ROUNDS = 64


def find_parents(thread: Ints, end: Ints) -> Ints:
    """For spans sorted by thread and start: the nearest earlier row of the thread that ends no sooner, or -1.

    Spans that overlap without nesting, as asynchronous ones do, are not each other's parents.
    """
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    parent[1:][thread[1:] != thread[:-1]] = -1
    # Every row between a span and its candidate ends too soon, so a candidate that fails hands over its own.
    rows = np.flatnonzero(parent >= 0)
    for _ in range(_VECTOR_ROUNDS):
        candidate = parent[rows]
        rows = rows[(candidate >= 0) & (end[candidate] < end[rows])]
        if not len(rows):
            break
        parent[rows] = parent[parent[rows]]
    # What is left climbs out of a very deep stack, which takes linear time only if done in order.
    for row in rows.tolist():
        above = parent[row]
        if row and parent[row - 1] < above and end[row - 1] < end[row]:
            above = parent[row - 1]
        while above >= 0 and end[above] < end[row]:
            above = parent[above]
        parent[row] = above
    return parent
