"""What spdiag tells the agent, and what each process reports back."""

from __future__ import annotations

import json
import math
import os
import platform
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

ORDERS_VARIABLE = "SPDIAG_AGENT_ORDERS"
RECIPE_VARIABLE = "SPDIAG_RECIPE"
FEWEST_PAIRS = 6  # of timings, with a fix and without
# Two copies of one program differ by a little for reasons of their own, such as where their buffers lie.
SMALLEST_GAIN = 0.005
TIMING_MS = 4000  # spent on one fix at one point, unless its gain is known sooner
ACCEPTED = "accepted"  # a file in the orders' folder, written when the program first accepts a connection


def process_name() -> str:
    """For its files. The nodes of a job write to one folder, and their processes' numbers can be the same."""
    return f"{zlib.crc32(platform.node().encode()):08x}-{os.getpid()}"


def is_another_kind(short_ms: float, long_ms: float) -> bool:
    """Steps that look alike and differ this much hold a cache that the probes cannot see."""
    return long_ms > 3 * short_ms and long_ms > short_ms + 15


@dataclass(frozen=True)
class Candidate:
    """A fix to try."""

    fix: str
    exactness: str
    rivals: list[str] = field(default_factory=list)
    kept: bool = False  # an earlier launch has settled it, so it is only the others' baseline
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Wire:
    """A link that is emulated. The fields and the formula are those of `specs.links.Link`."""

    label: str
    gbps: list[float]  # among 2, 3 and more ranks
    latency_us: float
    hop_us: float
    ramp_us: float

    def ms(self, sent_bytes: float, ranks: int) -> float:
        ms = sent_bytes / self.gbps[min(max(ranks - 2, 0), len(self.gbps) - 1)] / 1e6
        return (self.latency_us + self.hop_us * (ranks - 1)) / 1e3 + ms + math.sqrt(ms * self.ramp_us / 1e3)


@dataclass(frozen=True)
class Point:
    """A call at which fixes are tried: the `nth` of this model with latents of this shape, or the VAE's decode."""

    stage: str
    ranks: int  # how many processes make it
    timed: bool
    model: int = 0
    shape: list[int] = field(default_factory=list)
    nth: int = 0
    calls: int = 1  # of the request, that do the same work


@dataclass(frozen=True)
class Orders:
    folder: str  # where each process writes its files, under its `process_name`
    module: str | None = None
    known: dict[str, list[int]] = field(default_factory=dict)  # the denoisers' classes, and their parameter counts
    warmup: int = 1
    timed_steps: int | None = None  # before the first recording; by default as many as suit the device
    recorded_steps: int = 2
    windows: list[list[int]] | None = None  # from an earlier launch: the calls that bound the steps of each recording
    whole: bool = False
    from_start: bool = False  # record without waiting for the first module call
    stacks: bool = False
    save_outputs: bool = False
    seed: bool = False
    nudge: bool = False  # move the latents by a rounding error at every call
    stop_early: bool = False
    emulate: bool = False  # rank 0 runs alone, and its collectives move nothing ...
    wire: Wire | None = None  # ... but take this link's time
    vault: str | None = None  # where to keep a copy of each file before the program changes it
    fixes: dict[str, dict[str, Any]] = field(default_factory=dict)  # on throughout, with their parameters
    candidates: list[Candidate] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> Orders:
        fields = json.loads(text)
        fields["candidates"] = [Candidate(**candidate) for candidate in fields["candidates"]]
        fields["points"] = [Point(**point) for point in fields["points"]]
        fields["wire"] = fields["wire"] and Wire(**fields["wire"])
        return cls(**fields)


@dataclass
class Model:
    name: str
    parameters: int
    dtype: str  # the precision that it computes in


@dataclass
class CallRecord:
    """One call of a denoiser. Times are milliseconds after `Result.epoch`, at which the device reached each point."""

    model: int
    shape: list[int]
    has_timestep: bool
    shared_frames: int | None  # with the call before: fewer than usual, and the loop's function has returned
    site: int  # tells one chain of calling lines from another
    mark: float | None = None  # the timestep, or else a sum of the latents
    may_begin_step: bool = False  # even with the last one's mark: in 16 bits, close timesteps round to one value
    layers: int = 0  # how many calls of the watched layers it made ...
    which_layers: int = 0  # ... and a bit for each of those layers
    arrived_ms: float = 0.0  # from here to `start_ms`, the agent held the program up
    start_ms: float = 0.0
    end_ms: float = 0.0
    host_start_ms: float = 0.0
    host_end_ms: float = 0.0
    compiled: bool = False  # torch.compile compiled something during it, or since the call before
    profiled: bool = False
    after_profiler: bool = False
    disturbed: bool = False  # the scheduler's step after it was rehearsed
    switched: list[str] | None = None  # the candidates that were on until the next call, while any were being timed


@dataclass
class StageRecord:
    """One call of another model, or of a VAE's method."""

    stage: str
    method: str
    after_call: int  # how many denoiser calls had begun before it
    start_ms: float = 0.0
    end_ms: float = 0.0


@dataclass
class Recording:
    """One trace file."""

    number: int
    bounds: list[int]  # the first call of each step, and the call after the last
    overrun_ms: float = 0.0  # how long it went on after the last call, where the loop ended there


@dataclass
class PatchUse:
    sites: dict[str, str] = field(default_factory=dict)  # what it changed, by kind, and where; empty if nothing
    obstacle: str = ""  # why it left something alone
    parameters: dict[str, Any] = field(default_factory=dict)  # what it chose, for the recipe


@dataclass
class Attempt:
    """One fix at one point, on the worst and slowest rank. A difference of -1 stands for infinity, which JSON lacks."""

    fix: str
    point: int | None  # None for a step of the scheduler
    base: list[str]
    dtype: str
    applied: bool
    noise: float  # between two unpatched executions
    sensitivity: float  # the same, with the input moved by a rounding error
    difference: float | None = None  # from the unpatched result; None where there was nothing to compare
    change: float | None = None  # from the result with `base` alone
    baseline_ms: list[float] = field(default_factory=list)
    fixed_ms: list[float] = field(default_factory=list)


@dataclass
class Failure:
    time: float
    rank: int | None
    text: str


@dataclass
class Result:
    process: str = ""
    rank: int | None = None
    world_size: int = 1
    local_ranks: int = 1  # how many of them this launch starts
    emulated: bool = False
    device: str = "cpu"
    gpu_id: str | None = None
    peak_memory_gb: float | None = None
    capacity_gb: float | None = None
    weights_gb: dict[str, float] = field(default_factory=dict)  # by stage
    versions: dict[str, str] = field(default_factory=dict)
    engine: str | None = None
    nccl: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # classes that the program called while we searched
    models: list[Model] = field(default_factory=list)
    found_by: str | None = None
    missed_calls: int = 0  # made before the denoiser was recognised
    epoch: float = 0.0  # seconds, on the wall clock
    calls: list[CallRecord] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)  # on throughout
    patches: dict[str, PatchUse] = field(default_factory=dict)
    graphed: bool = False  # the denoiser was captured into a CUDA graph
    own_profiler: bool = False
    error: str | None = None  # a fault of the agent's
    interrupted: bool = False  # an exception ended the program in the middle of its loop
    ended: bool = False  # this is the process's last report
    waiting: bool = False  # to be ended by spdiag
