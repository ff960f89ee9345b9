"""Weights cross the host link while the model runs.

**Pattern.** Copies of a megabyte or more from the host, of tensors shaped like weights, in several bursts with matrix
products between them: diffusers' group offloading, accelerate's hooks, or an engine's own. The copies back, and the
syncs and allocations around all of them, belong to this finding and not to `host-sync`. Copies that compute hides are
reported too where they run beside collectives, with which they may share PCIe.

**Fixes.** Both are bit-exact. `resident` keeps the weights on the GPU, and is offered unless they are known not to fit.
`prefetch` pins them, copies the next block's on a second stream and copies nothing back; a step then takes at least as
long as its weights need on the link, at the trace's own pinned rate or else the table's.

**Limits.** The fit is judged from the peak memory and the weights' size in a run folder. A bare trace has neither, so
there only the copied bytes are held against the GPU's memory. Without shapes, large inputs look like weights. How much
of a prefetch stays exposed, and how much a collective gains where none ran undisturbed, are assumed.
"""

from collections import defaultdict

import numpy as np

from spdiag.analyzers.attribution.blocks import model_calls
from spdiag.analyzers.attribution.context import Context
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.limits import limits_of
from spdiag.analyzers.attribution.stages import DENOISER
from spdiag.analyzers.findings.base import THROTTLING, Diagnosis, Proposal, outlook, percent
from spdiag.analyzers.findings.weight_copies import WeightCopies, find_weight_copies
from spdiag.analyzers.replay.edit import Edit, Scale
from spdiag.analyzers.report import Finding
from spdiag.traces.tables import Floats, Ints, Mask

ID = "offload"
_USABLE = 0.92  # of a GPU's memory; the context and the allocator's slack take the rest
# Each triple is at worst, as expected and at best.
_EXPOSED = (0.6, 0.15, 0.0)  # of a prefetch: the first block of each call has nothing to hide behind
_OF_LINK_RATE = (0.7, 0.95, 1.0)
_UNDISTURBED = np.array([1.0, 0.75, 0.5])  # what is left of a collective that shared PCIe with a copy
_UNKNOWN_LINK_GBPS = 26.0


def diagnose(context: Context) -> Diagnosis | None:
    found = [copies for rank in context.ranks if (copies := find_weight_copies(rank))]
    if not found:
        return None
    main = max(found, key=lambda copies: int(copies.rank.timeline.work.duration[copies.rows].sum()))
    rank, work = main.rank, main.rank.timeline.work
    contended = [_beside_collectives(copies) for copies in found]
    evidence = [line for inward in (True, False) if (line := _direction(main, inward))]
    syncs = rank.timeline.syncs
    if (own := main.host.cover.holds(syncs.start - rank.timeline.origin)).any():
        evidence.append(f"They make {own.sum():,} host syncs, and {syncs.idle_ns[own].sum() / 1e6:,.1f} ms idle after.")
    beside = sum(len(rows) for rows, _ in contended) // len(found)
    if beside:
        evidence.append(f"{beside:,} collectives run beside these copies, and may share PCIe with them.")
    fits, why = _fits(context, main)
    evidence.append(why)

    proposals = []
    if fits is not False:
        caution = None if fits else "Only if the weights fit; a trace does not show the memory in use."
        change = outlook(lambda case: _resident(found, contended, case))
        proposals.append(Proposal("resident", change, caution=caution, in_every_stage=True))
    if not all(map(_is_prefetched, found)):
        proposals.append(Proposal("prefetch", outlook(lambda case: _prefetched(found, case)), in_every_stage=True))
    exposed = context.share(sum(_exposed_ns(copies) for copies in found))
    cost = f"nothing computes during these copies for {percent(exposed)} of the time"
    row = main.rows[np.argmax(work.duration[main.rows])]
    finding = Finding(
        ID,
        f"Weights are copied from the host while the model runs, and {cost}"
        f"{'; collectives run beside them' * bool(beside)}.",
        evidence,
        fixes=[],
        window=rank.window(work.start[row], work.end[row]),
    )
    return Diagnosis(finding, proposals)


def _pinned(copies: WeightCopies) -> Mask:
    return copies.rank.demand.where(lambda call: "Pageable" not in call.kernel)[copies.rows]


def _direction(copies: WeightCopies, inward: bool) -> str | None:
    mine = copies.inward == inward
    moved, ns = int(copies.bytes[mine].sum()), int(copies.rank.timeline.work.duration[copies.rows[mine]].sum())
    if not moved:
        return None
    pageable = int(copies.bytes[mine & ~_pinned(copies)].sum()) / moved
    return (
        f"{mine.sum():,} copies {'to the GPU' if inward else 'back to the host'}: {moved / 1e9:,.1f} GB in "
        f"{ns / 1e6:,.1f} ms, {moved / max(ns, 1):,.1f} GB/s, {pageable:.0%} of it pageable"
    )


def _covers(copies: WeightCopies) -> tuple[Cover, Cover]:
    """When the copies ran, and when anything computed."""
    work = copies.rank.timeline.work
    return work.cover(copies.rows), work.cover(work.is_compute)


def _exposed_ns(copies: WeightCopies) -> int:
    copying, computing = _covers(copies)
    return copying.length - int(computing.between(copying.start, copying.end).sum())


def _is_prefetched(copies: WeightCopies) -> bool:
    work = copies.rank.timeline.work
    aside = ~np.isin(work.lane[copies.rows], work.lane[work.is_compute])
    duration = work.duration[copies.rows]
    return bool(duration[copies.inward & aside & _pinned(copies)].sum() > 0.9 * duration.sum())


def _fits(context: Context, copies: WeightCopies) -> tuple[bool | None, str]:
    """Whether the weights would fit beside what the run holds at its peak; None where that cannot be told."""
    memory, manifest, report = context.report.memory, context.run.manifest, context.report
    calls, steps = model_calls(copies.rank), 0 if report.steps_inferred else report.steps
    repeats = np.where(copies.rank.in_stage(DENOISER)[copies.rows], max(calls, steps), 1)
    copied = float((copies.bytes / repeats)[copies.inward].sum()) / 1e9
    if known := manifest.program.denoiser_gb if manifest else None:
        least = most = max(known, copied) if copies.rank.stages.beyond_loop else known
    else:  # a step may call the model twice, and a trace without steps any number of times
        least, most = copied if calls > 1 else copied / 2 if steps else 0.0, copied
    size = f"The weights are {'' if known else 'about ' if calls > 1 else 'at most '}{most:,.1f} GB"
    if not memory.capacity_gb:
        return None, f"{size}; the GPU's memory is not known."
    size += f" and the run's peak is {memory.peak_gb:,.1f}" if memory.peak_gb else ""
    room = _USABLE * memory.capacity_gb - (memory.peak_gb or 0.0)
    if least > room or (most <= room and memory.peak_gb):
        fits = most <= room
        return fits, f"{size}: that {'fits' if fits else 'does not fit'} in the GPU's {memory.capacity_gb:,.1f}."
    return None, f"{size}, and the GPU has {memory.capacity_gb:,.1f}."


def _beside_collectives(copies: WeightCopies) -> tuple[Ints, Floats]:
    """Collectives that mostly overlap the copies, and what each would keep of its transfer without them."""
    calls = [call for call in copies.rank.timeline.collectives if call.rows and call.end > call.start]
    starts, ends = (np.array([getattr(call, edge) for call in calls], dtype=np.int64) for edge in ("start", "end"))
    overlaps = (_covers(copies)[0].between(starts, ends) / (ends - starts)).tolist()
    transfers = [max(call.transfer_ns, 1) for call in calls]
    alone = defaultdict(list)
    for call, overlap, transfer in zip(calls, overlaps, transfers, strict=True):
        if overlap < 0.1:
            alone[call.kind, call.bytes].append(transfer)
    usual = {key: float(np.median(times)) for key, times in alone.items()}
    rows, left = [], []
    for call, overlap, transfer in zip(calls, overlaps, transfers, strict=True):
        if overlap > 0.5:
            rows.append(call.rows[0])
            seen = usual.get((call.kind, call.bytes))
            left.append(np.minimum(seen / transfer * np.array([1.1, 1.0, 0.95]), 1) if seen else _UNDISTURBED)
    return np.array(rows, dtype=np.int64), np.array(left).reshape(-1, 3)


def _resident(found: list[WeightCopies], contended: list[tuple[Ints, Floats]], case: int) -> Edit:
    scales = [Scale(copies.rank.index, copies.rows, 0.0, effect="offload") for copies in found]
    scales += [
        Scale(copies.rank.index, rows, left[:, case]) for copies, (rows, left) in zip(found, contended, strict=True)
    ]
    return Edit(scales, skips=[copies.host for copies in found], throttling=THROTTLING[case])


def _prefetched(found: list[WeightCopies], case: int) -> Edit:
    scales, least = [], 0.0
    for copies in found:
        duration = np.maximum(copies.rank.timeline.work.duration[copies.rows], 1)
        on_link = copies.bytes * copies.inward / (_link_rate(copies) * _OF_LINK_RATE[case])
        scales.append(Scale(copies.rank.index, copies.rows, _EXPOSED[case] * on_link / duration, effect="offload"))
        least = max(least, float(on_link.sum()))
    return Edit(scales, skips=[copies.host for copies in found], throttling=THROTTLING[case], least_ns=least)


def _link_rate(copies: WeightCopies) -> float:
    """Bytes a nanosecond from pinned memory."""
    seen = copies.inward & _pinned(copies) & (copies.bytes > 1e6)
    if ns := int(copies.rank.timeline.work.duration[copies.rows[seen]].sum()):
        return int(copies.bytes[seen].sum()) / ns
    limits = limits_of(copies.rank.timeline)
    return limits.host_link if limits else _UNKNOWN_LINK_GBPS
