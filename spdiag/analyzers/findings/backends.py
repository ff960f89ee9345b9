"""How long a rank's attention calls would take on another backend."""

import re
from dataclasses import dataclass, replace

import numpy as np

from spdiag.analyzers.attribution.attention import group_calls, kernel_name
from spdiag.analyzers.attribution.context import Context, TracedRank
from spdiag.analyzers.attribution.strategy import rounds
from spdiag.analyzers.attribution.timeline import AttentionCall, Bucket
from spdiag.analyzers.replay.edit import Scale
from spdiag.analyzers.report import AttentionShape
from spdiag.specs.attention_speeds import TINY, find_speed, refusal
from spdiag.specs.kernels import attention_traits, short_kernel_name

SWAPPABLE = ("math", "efficient", "flash", "cudnn")
_TIMING_NOISE = 0.05
_OF_PRODUCTS_RATE = 0.85  # what flash reaches on a CPU: 44 to 50 GFLOP/s on a core whose products ran at 50 to 53
_SHORTEST_KERNEL_NS = 5_000
_FUSED_CALL_LAUNCHES = 3  # a fused attention call costs the host about as much as this many small operators


@dataclass(frozen=True)
class Swap:
    factors: tuple[float, float, float]  # the new time over the old: at worst, expected, at best
    source: str


@dataclass(frozen=True)
class Group:
    """One rank's calls of one backend and shape."""

    rank: TracedRank
    calls: list[AttentionCall]
    kernel: str
    dtype: str  # read off the kernel's name where there are no shapes
    head_size: int | None

    @property
    def backend(self) -> str:
        return self.calls[0].backend

    @property
    def shape(self) -> AttentionShape | None:
        return self.calls[0].shape

    @property
    def masked(self) -> bool:
        return bool(self.shape and self.shape.masked)

    @property
    def hand_written(self) -> bool:
        return self.backend == "math" and not self.calls[0].operator

    @property
    def ns(self) -> int:
        return sum(call.ns for call in self.calls)

    def refusal(self, backend: str, masked: bool) -> str | None:
        if self.head_size is None:
            return "the head size is not recorded and may be too large"
        return refusal(self.rank.architecture, backend, self.dtype, self.head_size, masked)

    def describe(self) -> str:
        rate = f", {self.shape.flops * len(self.calls) / self.ns / 1e3:,.3g} TFLOP/s" if self.shape and self.ns else ""
        source = self.rank.tree.source(int(self.rank.timeline.work.host[self.calls[0].rows[0]]))
        return (
            f"{len(self.calls)} calls of {short_kernel_name(self.kernel)} ({self.shape or 'shape not recorded'}): "
            f"{self.ns / 1e6:,.1f} ms{rate}{f', from {source}' if source else ''}"
        )

    def scale(self, factor: float) -> Scale:
        rows = np.array([row for call in self.calls for row in call.rows])
        floor = min(_SHORTEST_KERNEL_NS * len(self.calls) / max(self.ns, 1), 1.0)
        # One fused call replaces the many operators of math attention on the host too.
        dispatch = min(_FUSED_CALL_LAUNCHES * len(self.calls) / len(rows), 1.0) if self.backend == "math" else 1.0
        return Scale(self.rank.index, rows, max(factor, floor), dispatch, "kernel")


Fused = list[tuple[Group, Swap]]


def swappable_groups(context: Context) -> list[Group]:
    groups = []
    for rank in context.ranks:
        for calls in group_calls(rank.timeline):
            forward = [call for call in calls if not _is_backward(rank, call)] if not calls[0].shape else calls
            if forward and calls[0].backend in SWAPPABLE:
                groups += _split_by_kernel(rank, forward)
    return sorted(groups, key=lambda group: -group.ns)


def _is_backward(rank: TracedRank, call: AttentionCall) -> bool:
    return bool(re.search(r"backward|bwd|bprop|cutlassB", call.operator + kernel_name(rank.timeline, call)[:120]))


def _split_by_kernel(rank: TracedRank, calls: list[AttentionCall]) -> list[Group]:
    if shape := calls[0].shape:
        return [Group(rank, calls, kernel_name(rank.timeline, calls[0]), shape.dtype, shape.head_size)]
    by_kernel: dict[str, list[AttentionCall]] = {}
    for call in calls:
        by_kernel.setdefault(kernel_name(rank.timeline, call), []).append(call)
    cpu = rank.architecture == "cpu"
    return [Group(rank, members, kernel, *attention_traits(kernel, cpu)) for kernel, members in by_kernel.items()]


def estimate_swap(context: Context, group: Group, backend: str, masked: bool) -> Swap | None:
    """None when the backend cannot run these calls."""
    if group.refusal(backend, masked) or group.head_size is None:
        return None
    if group.shape and (timed := context.measurements.get((replace(group.shape, masked=masked), backend))):
        # Both timed the same way where possible: a kernel runs faster alone than in a power-limited model.
        own = None if group.hand_written else context.measurements.get((group.shape, group.backend))
        factor = timed / (own or group.ns / len(group.calls) / 1e6 or timed)
        return Swap((factor * (1 + _TIMING_NOISE), factor, factor * (1 - _TIMING_NOISE)), "timed on this machine")

    arch, keys = group.rank.architecture, group.shape.kv_tokens if group.shape else None
    current = "hand-written" if group.hand_written else group.backend
    old = find_speed(arch, current, group.masked, group.head_size, keys)
    new = find_speed(arch, backend, masked, group.head_size, keys)
    if not (old and new):
        return None
    # The two kernels' spreads are independent, so they add in quadrature.
    factor = new.expected / old.expected
    unknown = 0.0 if group.shape else 0.15
    worse = np.linalg.norm([np.log(new.high / new.expected), np.log(old.expected / old.low), unknown])
    better = np.linalg.norm([np.log(new.expected / new.low), np.log(old.high / old.expected), unknown])
    sources = dict.fromkeys(row.source for row in (old, new) if row.high > row.low)
    worst, best = factor * float(np.exp(worse)), factor * float(np.exp(-better))
    if arch == "cpu" and not masked and (left := _at_the_products_rate(group)) < factor:
        factors = min(worst, 2 * left), left, min(best, _OF_PRODUCTS_RATE * left)
        return Swap(factors, "those of this run's own matrix products")
    return Swap((worst, factor, best), "; ".join(sources))


def _at_the_products_rate(group: Group) -> float:
    """The share of its time that flash would keep on a CPU. The table cannot know what page faults cost this run."""
    work, demand = group.rank.timeline.work, group.rank.demand
    rows = (work.bucket == Bucket.MATMUL) & (demand.flops > 0) & demand.where(lambda call: call.dtype == group.dtype)
    if not (rows.any() and group.shape and group.ns) or min(group.shape.q_tokens, group.shape.kv_tokens) <= TINY:
        return np.inf
    rate = _OF_PRODUCTS_RATE * demand.flops[rows].sum() / max(work.duration[rows].sum(), 1)
    return float(group.shape.flops * len(group.calls) / rate / group.ns)


def written_out_in_sites(context: Context) -> Fused:
    """Hand-written attention among a program's exchanges, which a patch of its site moves to a fused kernel too."""
    if not (context.run.manifest and context.run.manifest.command):
        return []
    found = []
    for group in (group for group in swappable_groups(context) if group.hand_written):
        sites = (blocks for blocks in rounds(group.rank.exchanges) if any(block.before for block in blocks))
        exchanged = {id(block.attention) for blocks in sites for block in blocks}
        group = replace(group, calls=[call for call in group.calls if id(call) in exchanged])
        swaps = (estimate_swap(context, group, backend, False) for backend in SWAPPABLE[1:] if group.calls)
        if swap := min(filter(None, swaps), key=lambda swap: swap.factors[1], default=None):
            found.append((group, swap))
    return found
