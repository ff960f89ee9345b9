"""Everything known about a run before any diagnosis: its ranks attributed, matched and on one clock."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from spdiag.analyzers.attribution.attention import summarise_attention
from spdiag.analyzers.attribution.buckets import build_timeline, time_by_bucket
from spdiag.analyzers.attribution.collectives import summarise_collectives
from spdiag.analyzers.attribution.demand import Demand, find_demand
from spdiag.analyzers.attribution.engine import find_engine
from spdiag.analyzers.attribution.evidence import Damage, common_stretch, cut_to, lost_launches, mend
from spdiag.analyzers.attribution.hosttree import HostTree
from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.attribution.layout import CopyChain, find_chains, summarise_layout
from spdiag.analyzers.attribution.matching import match_collectives, split_waiting
from spdiag.analyzers.attribution.periods import find_steps, stage_periods
from spdiag.analyzers.attribution.stages import Stages, find_stages, marked_rows
from spdiag.analyzers.attribution.strategy import Exchange, find_exchanges, recognise
from spdiag.analyzers.attribution.syncs import summarise_syncs
from spdiag.analyzers.attribution.timeline import Match, Timeline
from spdiag.analyzers.report import COMM_BUCKETS, AttentionShape, Parallel, RankReport, Report, Window
from spdiag.specs.attention_speeds import architecture
from spdiag.specs.engines import Engine
from spdiag.traces.tables import Ints, Mask, Run

# Milliseconds a call, timed on the local device, by shape and backend.
Measurements = dict[tuple[AttentionShape, str], float]


@dataclass(frozen=True)
class TracedRank:
    index: int  # position in the run
    tree: HostTree
    timeline: Timeline
    exchanges: list[Exchange]
    chains: list[CopyChain]
    lost: Ints  # host rows of launches whose kernels the trace lacks
    extent: tuple[int, int]  # the workload's first and last moment
    stages: Stages
    damage: Damage

    def in_stage(self, stage: str) -> Mask:
        """The rows of work that "text_encoder", "denoiser" or "vae" launched. Without stages, the denoiser has all."""
        return self.stages.holds(stage, self.timeline.work.issued)

    @cached_property
    def demand(self) -> Demand:
        return find_demand(self.tree, self.timeline)

    @property
    def architecture(self) -> str:
        gpu = self.timeline.trace.gpu
        if not self.timeline.work.on_device:
            return "cpu"
        return architecture(gpu.name, gpu.capability) if gpu else "unknown"

    @property
    def idle_is_doubtful(self) -> bool:
        """Whether kernels may be missing where the device seems idle. Those lost after the last one hide nothing."""
        lost, work = self.tree.host.start[self.lost], self.timeline.work
        return bool(len(lost)) and bool(((lost > work.issued.min()) & (lost < work.issued.max())).any())

    def window(self, start: int, end: int) -> Window:
        return Window(self.timeline.rank, self.timeline.ms(start), self.timeline.ms(end))


@dataclass(frozen=True)
class Context:
    run: Run
    ranks: list[TracedRank]
    matches: list[Match]
    engine: Engine | None
    report: Report  # without findings
    measurements: Measurements
    engine_facts: frozenset[str] = frozenset()  # the signs of its row that the trace shows

    @property
    def timelines(self) -> list[Timeline]:
        return [rank.timeline for rank in self.ranks]

    @property
    def is_mixed(self) -> bool:
        """Some ranks have device events and others none, as when one trace was cut off early."""
        return len({(rank.timeline.work.on_device, rank.damage.kernels_lost) for rank in self.ranks}) > 1

    def share(self, ns: float) -> float:
        """Of the time in the table of buckets, for nanoseconds summed over the ranks."""
        return ns / 1e6 / whole if (whole := self.report.ranks_ms) else 0.0


def attribute(run: Run, measurements: Measurements) -> Context:
    on_cpu = run.manifest is not None and set(run.manifest.devices) == {"cpu"}
    mended = [mend(trace, on_cpu) for trace in run.traces]
    timelines, matches, offsets = _matched(mended)
    if stretch := common_stretch(timelines, offsets, [damage for _, damage in mended]):
        mended = [
            cut_to(tree, line, stretch[0] + by, stretch[1] + by, damage)
            for (tree, damage), line, by in zip(mended, timelines, offsets, strict=True)
        ]
        timelines, matches, offsets = _matched(mended)
    trees, damage = zip(*mended, strict=True)
    if run.manifest and (steps := {harm.whole_steps for harm in damage if harm.whole_steps is not None}):
        run = replace(run, manifest=replace(run.manifest, recorded_steps=min(steps)))
    extents = [
        _extent(tree, line, run.manifest is not None, harm.begins)
        for tree, line, harm in zip(trees, timelines, damage, strict=True)
    ]
    aligned = [(first - by, last - by) for (first, last), by in zip(extents, offsets, strict=True) if last > first]
    start = min((first for first, _ in aligned), default=0)
    wall = max((last for _, last in aligned), default=0) - start
    timelines = [replace(timeline, origin=start + by) for timeline, by in zip(timelines, offsets, strict=True)]
    split_waiting(timelines, matches)

    ranks = [
        TracedRank(
            index,
            tree,
            line,
            find_exchanges(tree, line.work, line.attention, line.collectives),
            find_chains(line),
            lost_launches(tree) if harm.lost else line.work.host[:0],
            extent,
            find_stages(tree, line),
            harm,
        )
        for index, (tree, line, extent, harm) in enumerate(zip(trees, timelines, extents, damage, strict=True))
    ]
    summaries = [_summarise(rank, offset) for rank, offset in zip(ranks, offsets, strict=True)]
    manifest, (engine, facts) = run.manifest, find_engine(run)
    emulated = any(trace.backend == "fake" for trace in run.traces) or bool(manifest and manifest.emulated)
    report = Report(
        source=run.source,
        basis="emulated" if emulated else "shared-gpu" if manifest and manifest.shared_gpu else "measured",
        link=manifest.link if manifest else None,
        wall_ms=wall / 1e6,
        steps=len(summaries[0][0].steps),
        steps_inferred=summaries[0][1],
        step_ms=float(np.median(manifest.step_ms)) if manifest and manifest.step_ms else None,
        engine=engine.name if engine else None,
        ranks=[summary for summary, _ in summaries],
        parallel=_parallel(run, ranks),
        stages_inferred=any(rank.stages.inferred for rank in ranks),
    )
    return Context(run, ranks, matches, engine, report, measurements, facts)


def _matched(mended: list[tuple[HostTree, Damage]]) -> tuple[list[Timeline], list[Match], list[int]]:
    timelines = [build_timeline(tree, len(tree.trace.device) > 0 or damage.kernels_lost) for tree, damage in mended]
    return timelines, *match_collectives(timelines)


def _extent(tree: HostTree, timeline: Timeline, own_steps: bool, begins: int) -> tuple[int, int]:
    """Operators, launches and work count. The profiler's own frames, and syncs that bracket the run, do not."""
    work, host = timeline.work, tree.host
    if not len(work):
        return 0, 0
    rows = np.concatenate([np.flatnonzero(tree.is_operator), work.host[work.host >= 0]])
    steps = marked_rows(tree, "ProfilerStep#")[:1] if own_steps else rows[:0]
    first = int(np.concatenate([host.start[rows], host.start[steps], work.start]).min())
    return begins or first, int(np.concatenate([host.end[rows], work.end]).max())


def _summarise(rank: TracedRank, offset: int) -> tuple[RankReport, bool]:
    timeline, work = rank.timeline, rank.timeline.work
    time = time_by_bucket(timeline.segments)
    steps, inferred = find_steps(rank.tree, timeline, rank.stages)
    gpu = timeline.trace.gpu
    summary = RankReport(
        rank=timeline.rank,
        device="cpu" if not work.on_device else gpu.name if gpu else "unknown GPU",
        span_ms=int(work.end.max() - work.start.min()) / 1e6 if len(work) else 0.0,
        busy_ms=Cover.of(work.start, work.end).length / 1e6,
        comm_ms=work.cover(work.is_comm).length / 1e6,
        exposed_comm_ms=sum(time[bucket] for bucket in COMM_BUCKETS),
        time_ms=time,
        attention=summarise_attention(timeline),
        collectives=summarise_collectives(timeline),
        layout=summarise_layout(timeline, rank.chains),
        syncs=summarise_syncs(rank.tree, timeline),
        steps=steps,
        stages=stage_periods(timeline, rank.stages),
        launches=len(work),
        enqueue_ms=max(int(work.issued.max()) - rank.extent[0], 0) / 1e6 if len(work) else 0.0,
        clock_offset_ms=offset / 1e6,
    )
    return summary, inferred


def _parallel(run: Run, ranks: list[TracedRank]) -> Parallel:
    world = max(len(ranks), *(trace.world_size or 1 for trace in run.traces))
    fullest = max(ranks, key=lambda rank: len(rank.exchanges))  # a rank that holds only padding skips calls
    return recognise(fullest.timeline, fullest.exchanges, world)
