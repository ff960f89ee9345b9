"""Communication that no compute hides takes a large share of the time.

**Pattern.** Exposed communication is at least 15% of the wall time (25% on a CPU), or will be once a patch has fused a
program's hand-written attention. The evidence splits it by kind into transfer and waiting for the last rank, and gives
the bus bandwidth as nccl-tests defines it.

**Fixes.** `overlap-ulysses` sends and attends a group of heads at a time, so that all but the first and last transfer
hide behind attention; smaller attention calls are slower, so on a fast link it costs time. `replan` is another parallel
layout on the same GPUs, priced by the planner with the bandwidth that this run reached. In a recorded program it is
priced as its patch runs: with the same guidance, and a new Ulysses pipelined. Both are equal within rounding.
`mend-link` is offered when messages of 1 MB or more move at under an eighth of the rate of the GPU's PCIe slot, and
is priced at half of that rate. When most of the time is waiting, look at `straggler` first.

**Limits.** `replan` has no price when the model cannot be told from the trace, or when the run says that its ranks
shared a GPU. It describes another run, so it is left out of "all fixes together". A slow link shows only with the
traces of all ranks of a group. Overlap has not been measured on several GPUs.
"""

from dataclasses import astuple
from functools import partial

from spdiag.analyzers.attribution.context import Context
from spdiag.analyzers.findings.backends import written_out_in_sites
from spdiag.analyzers.findings.base import Diagnosis, Proposal
from spdiag.analyzers.findings.pipelining import WITH_KERNEL, gain_of_groups, overlap_ulysses, slowest_over_mean
from spdiag.analyzers.findings.slow_link import slow_link
from spdiag.analyzers.report import Collective, Finding, Range

ID = "comm-bound"
_LEAST_SHARE = 0.15
_LEAST_SHARE_ON_CPU = 0.25  # gloo's threads wait for a core, and more so under the profiler


def diagnose(context: Context) -> Diagnosis | None:
    report = context.report
    least = _LEAST_SHARE if context.timelines[0].work.on_device else _LEAST_SHARE_ON_CPU
    if not (share := context.share(sum(rank.exposed_comm_ms for rank in report.ranks) * 1e6)):
        return None
    fused = written_out_in_sites(context)
    saved = [context.share(sum(group.ns * (1 - swap.factors[case]) for group, swap in fused)) for case in range(3)]
    if share < least * (1 - max(saved[1], 0)):
        return None
    rank = max(context.ranks, key=lambda rank: report.ranks[rank.index].exposed_comm_ms)
    kinds = report.ranks[rank.index].collectives
    longest = max(rank.timeline.collectives, key=lambda call: call.end - call.start)
    split = [entry for ranked in report.ranks for entry in ranked.collectives if entry.wait_ms is not None]
    waiting = sum(entry.wait_ms or 0 for entry in split) / (sum(entry.ms for entry in split) or 1)
    sentence, mended = slow_link(context) or ("", None)
    finding = Finding(
        ID,
        f"Exposed communication, mostly {kinds[0].kind.replace('_', '-')}, takes {share:.0%} of the time"
        + (f"; {waiting:.0%} of it is waiting for another rank." if split else ".")
        + (sentence and f" {sentence}"),
        [f"Rank {rank.timeline.rank}: {_describe(entry)}" for entry in kinds[:3]],
        fixes=[],
        window=rank.window(longest.start, longest.end),
    )
    proposals = [proposal for proposal in (mended, overlap_ulysses(context, fused)) if proposal]
    if report.parallel.degree < 2:
        return Diagnosis(finding, proposals)
    from spdiag.analyzers.plan.replan import price_replan  # the planner is loaded only by runs that need it

    manifest = context.run.manifest
    of_groups = partial(gain_of_groups, context, fused) if manifest and manifest.command else None
    gain, advice = price_replan(report, manifest, of_groups, slowest_over_mean(context)) or (None, None)
    if gain and fused:
        gain = Range(*(min(end + more, 0.99) for end, more in zip(astuple(gain), saved, strict=True)))
    replan = Proposal("replan", gain=gain, summary=advice, caution=WITH_KERNEL * bool(fused))
    return Diagnosis(finding, [*proposals, replan])


def _describe(entry: Collective) -> str:
    parts = [f"{entry.calls} {entry.kind} calls", f"{entry.bytes / 1e6:,.1f} MB", f"{entry.ms:,.1f} ms"]
    if entry.wait_ms is not None:
        parts.append(f"{entry.transfer_ms:,.1f} transfer + {entry.wait_ms:,.1f} waiting")
    if entry.bus_gbps:
        parts.append(f"{'at least ' if entry.wait_ms is None else ''}{entry.bus_gbps:,.3g} GB/s bus bandwidth")
    return ", ".join([*parts, f"{entry.overlap:.0%} overlapped"])
