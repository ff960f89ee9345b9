"""The part of `comm-bound` that `mend-link` is for: transfers far slower than any link that the GPU has."""

import numpy as np

from spdiag.analyzers.attribution.context import Context
from spdiag.analyzers.findings.base import Proposal, outlook
from spdiag.analyzers.replay.edit import Edit, Scale
from spdiag.specs.hardware import find_gpu

_LEAST_BYTES = 1_000_000  # smaller messages are bound by latency
_FAR_BELOW = 1 / 8  # of PCIe's line rate; a path through host memory still reaches more
_MENDED = (1 / 4, 1 / 2, 4.0)  # likewise: a busy PCIe switch, a good one, NVLink
_OLDEST_PCIE = 3


def slow_link(context: Context) -> tuple[str, Proposal] | None:
    """A sentence about the link, and the price of a healthy one. Only transfers whose waiting is known count."""
    if context.report.basis != "measured" or not context.timelines[0].work.on_device:
        return None
    timed = [
        (rank.index, call)
        for rank in context.ranks
        for call in rank.timeline.collectives
        if call.wait_ns is not None and call.bus_bytes >= _LEAST_BYTES and call.transfer_ns > 0
    ]
    if not timed:
        return None
    gpu = find_gpu(context.report.ranks[0].device)
    generation = gpu.pcie if gpu else _OLDEST_PCIE
    line_gbps = 2.0 ** (generation + 1)
    rates = np.array([call.bus_bytes / call.transfer_ns for _, call in timed])
    moving = np.array([call.transfer_ns for _, call in timed])
    slow = rates < _FAR_BELOW * line_gbps
    if 2 * moving[slow].sum() < moving.sum():
        return None

    def change(case: int) -> Edit:
        left = (rates / (_MENDED[case] * line_gbps)).tolist()
        return Edit([Scale(timed[at][0], np.array(timed[at][1].rows), left[at]) for at in np.flatnonzero(slow)])

    reached = float(np.average(rates[slow], weights=moving[slow]))
    sentence = f"Its {reached:.2g} GB/s are far below any link of this GPU: PCIe {generation} has {line_gbps:.0f}."
    return sentence, Proposal("mend-link", outlook(change))
