"""Data is rearranged in several slow passes on its way to attention or a collective.

**Pattern.** Scatters, gathers, transposed copies, concatenations and pads next to an attention call or a
collective, which take longer than one pass over the same data would.

**Fix.** `fused-layout`: one kernel that reads each element once and writes it in its final place. It is
priced as one pass at the GPU's copy bandwidth.

**Limits.** Without shapes, and on a device whose copy bandwidth is not in the table, the range is wider. A custom
kernel is taken to be fused already. On a CPU, where Triton does not run, the fix may gain nothing.
"""

from collections import Counter

import numpy as np

from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.hosttree import take
from spdiag.analyzers.attribution.layout import bytes_written
from spdiag.analyzers.findings.backends import written_out_in_sites
from spdiag.analyzers.findings.base import Diagnosis, Proposal, outlook, percent
from spdiag.analyzers.replay.edit import Edit, Scale
from spdiag.analyzers.report import Finding
from spdiag.specs.hardware import find_gpu
from spdiag.traces.tables import Floats, Ints

ID = "layout-copies"
_SHORTEST_PASS_NS = 2_500
_OF_COPY_BANDWIDTH = np.array([0.8, 0.94, 1.0])  # what a fused kernel reaches: at worst, expected, at best
_OF_FASTEST_COPY = np.array([0.4, 0.7, 1.0])  # the same, where only the trace's own copies tell the bandwidth
_OF_LONGEST_STAGE = np.array([1.0, 0.5, 0.3])  # one pass, where sizes are unknown
_GAINED_ON_CPU = np.array([0.0, 0.4, 1.0])  # where there is no Triton, and torch's own gather must do


def diagnose(context: Context) -> Diagnosis | None:
    priced = [(rank, *found) for rank in context.ranks if (found := _one_pass(rank))]
    if not priced:
        return None
    totals = [int(rank.timeline.work.duration[rows].sum()) for rank, rows, _ in priced]
    rank, rows, factors = priced[int(np.argmax(totals))]
    work, tree = rank.timeline.work, rank.tree
    duration = work.duration[rows]
    serving = np.concatenate([chain.rows for chain in rank.chains if chain.serves != "other"])
    named = np.where(work.operator[serving] >= 0, take(tree.host.name, work.operator[serving]), work.name[serving])
    by_operator: Counter[str] = Counter()
    for name, ns in zip(named.tolist(), work.duration[serving].tolist(), strict=True):
        by_operator[tree.trace.names[name]] += ns
    served = [cost for cost in context.report.ranks[rank.index].layout if cost.serves != "other"]
    longest = int(rows[np.argmax(duration)])
    whose = f"Rank {rank.timeline.rank}: " * (len(context.ranks) > 1)
    which = f"For the {len(rows):,} that it shortens, one" if len(rows) < len(serving) else "One"
    evidence = [
        whose + ", ".join(f"{name} {ns / 1e6:,.1f} ms" for name, ns in by_operator.most_common(4)),
        ", ".join(f"{cost.ms:,.1f} ms in {cost.calls} copies serve {cost.serves}" for cost in served),
        f"{which} pass would take about {duration @ factors[:, 1] / 1e6:,.1f} ms, against {max(totals) / 1e6:,.1f}.",
    ]
    if source := tree.source(int(work.host[longest])):
        evidence.append(f"The longest is launched from {source}.")
    share = percent(context.share(sum(totals)))
    finding = Finding(
        ID,
        f"Layout copies around {served[0].serves.replace('_', '-')} take {share} of the time.",
        evidence,
        fixes=[],
        window=rank.window(work.start[longest], work.end[longest]),
    )
    change = outlook(
        lambda case: Edit(scales=[Scale(r.index, at, by[:, case], effect="fusion") for r, at, by in priced])
    )
    caution = "The patch also moves the hand-written attention to a fused kernel, which this price leaves out."
    return Diagnosis(finding, [Proposal("fused-layout", change, caution=caution * bool(written_out_in_sites(context)))])


def _one_pass(rank: TracedRank) -> tuple[Ints, Floats] | None:
    """The rows that fusing would shorten, and the share of its time that each would keep in the three cases."""
    work, tree = rank.timeline.work, rank.tree
    from_torch = take(tree.named(r"aten::"), work.operator, False)
    chains = [chain.rows[from_torch[chain.rows]] for chain in rank.chains if chain.serves != "other"]
    if not (chains := [rows for rows in chains if len(rows)]):
        return None
    rows = np.concatenate(chains)
    chain = np.repeat(np.arange(len(chains)), [len(rows) for rows in chains])
    written, duration = bytes_written(tree, rank.timeline)[rows], np.maximum(work.duration[rows], 1)

    def largest_stage(values: Ints) -> Floats:
        """Each kind of operator in a chain is one pass over the data, so the largest of them is all of it."""
        stages, stage = np.unique(
            chain * len(tree.trace.names) + tree.host.name[work.operator[rows]], return_inverse=True
        )
        largest = np.zeros(len(chains))
        np.maximum.at(largest, stages // len(tree.trace.names), np.bincount(stage, values))
        return largest

    traced = rank.timeline.trace.gpu
    if work.on_device and traced and (gpu := find_gpu(traced.name)):
        bandwidth = gpu.copy_gbps * _OF_COPY_BANDWIDTH
    else:
        copies = tree.named(r"aten::(copy_|cat)$")[work.operator[rows]] & (written > 0)
        rates = 2 * written[copies] / duration[copies]
        bandwidth = (float(np.percentile(rates, 90)) if len(rates) else np.nan) * _OF_FASTEST_COPY
    moved = 2 * largest_stage(written)[:, None]
    sized = (moved > 0) & np.isfinite(bandwidth)
    one_pass = np.where(
        sized, moved / bandwidth + _SHORTEST_PASS_NS, largest_stage(duration)[:, None] * _OF_LONGEST_STAGE
    )
    factors = np.minimum(one_pass / np.bincount(chain, duration)[:, None], 1)[chain]
    if not work.on_device:
        factors = 1 - (1 - factors) * _GAINED_ON_CPU
    shorter = factors[:, 1] < 0.9
    return (rows[shorter], factors[shorter]) if shorter.any() else None
