"""Read a job, its layout and the true cost of its kernels from the analysis of a run."""

import statistics
from dataclasses import dataclass, replace

from spdiag.analyzers.plan.device import ASSUMED_SPREAD, MEASURED_SPREAD, Device
from spdiag.analyzers.plan.job import Job
from spdiag.analyzers.plan.step import Correction
from spdiag.analyzers.plan.work import count_step
from spdiag.analyzers.report import Attention, AttentionShape, RankReport, Report
from spdiag.errors import SpdiagError
from spdiag.specs.hardware import GPUS, find_gpu
from spdiag.specs.layouts import Layout
from spdiag.specs.models import MODELS, Model
from spdiag.specs.workload import Workload
from spdiag.traces.manifest import Manifest

_GATHERING_ENGINES = ("diffusers", "xdit")  # their ring is one all-gather


@dataclass(frozen=True)
class Recording:
    job: Job
    layout: Layout
    steps: int  # in the traces; 1 where they show no loop
    device: Device  # the one it ran on; an unknown one has the H100's rates, which `correction` puts right
    device_known: bool
    correction: Correction
    unsharded_ms: dict[str, float]
    notes: list[str]


@dataclass(frozen=True)
class _Call:
    """One shape of attention on one rank, whatever kernels ran it."""

    shape: AttentionShape
    backend: str
    calls: int
    ms: float


def read_recording(report: Report, manifest: Manifest | None, guided: bool | None = None) -> Recording:
    """`guided` says whether a step has two guidance branches, which a trace seldom shows."""
    if report.basis == "shared-gpu":
        raise SpdiagError(f"the ranks of {report.source} shared a GPU, so its times say nothing about a cluster")
    if not report.ranks:
        raise SpdiagError(f"{report.source} has no ranks to plan from")
    rank = min(report.ranks, key=lambda rank: _compute_ms(rank.time_ms))  # a straggler's work is not the job's
    notes = []
    steps = max(1, report.steps)
    if manifest and manifest.config:
        workload = Workload.from_dict(manifest.config)
        job, layout = Job.of(workload), workload.parallel
    else:
        job, layout = _infer(report, rank, steps, guided)
        notes += _inference_notes(report, job)
    gpu = find_gpu(rank.device)
    device = Device.from_table(gpu or GPUS["h100"])
    if gpu is None:
        on_cpu = any(warning.id == "no-device-events" for warning in report.warnings)
        device = replace(device, label=rank.device or "the recorded device", is_gpu=not on_cpu)
    denoising = [stage for stage in rank.stages if stage.name == "denoiser"]
    loop = [stage.time_ms for stage in denoising] or [rank.time_ms]
    per_step = {bucket: sum(part[bucket] for part in loop) / steps for bucket in rank.time_ms}
    correction = _correction(job, layout, device, gpu is not None, per_step, rank.launches / steps, report.step_ms)
    names = {stage.name for stage in rank.stages} - {"denoiser"} if denoising else set()
    unsharded = {name: sum(stage.span_ms for stage in rank.stages if stage.name == name) for name in sorted(names)}
    return Recording(job, layout, steps, device, gpu is not None, correction, unsharded, notes)


def _compute_ms(time_ms: dict[str, float]) -> float:
    return sum(time_ms[bucket] for bucket in ("attention", "matmul", "layout", "other_compute", "memcpy"))


def _correction(
    job: Job,
    layout: Layout,
    device: Device,
    device_known: bool,
    recorded: dict[str, float],
    launches: float,
    unprofiled_ms: float | None,
) -> Correction:
    """Factors that make the model reproduce the recorded step. The profiler distorts host time, but not kernels."""
    work = count_step(job, layout, device)
    streamed = recorded["layout"] + recorded["other_compute"] + recorded["memcpy"]
    if device_known and streamed > work.ms["layout"]:
        # An engine's extra passes over memory stay in any layout; only the exchanges' own copies come and go.
        copies, other = 1.0, (streamed - work.ms["layout"]) / work.ms["other_compute"]
    else:
        copies = other = streamed / (work.ms["layout"] + work.ms["other_compute"])
    host_ms = work.host_ms * launches / work.kernels if device.is_gpu else 0.0
    waited = sum(recorded.values()) - recorded["idle_sync"] - recorded["idle_other"]
    if device.is_gpu and unprofiled_ms:
        host_ms = unprofiled_ms if unprofiled_ms > 1.25 * waited else min(host_ms, unprofiled_ms)
    elif device.is_gpu:
        host_ms = min(host_ms, sum(recorded.values()))
    factors = {
        "attention": recorded["attention"] / work.ms["attention"],
        "matmul": recorded["matmul"] / work.ms["matmul"],
        "layout": copies,
        "other_compute": other,
        "host": host_ms / work.host_ms,
    }
    return Correction("recorded", factors, MEASURED_SPREAD if device_known else ASSUMED_SPREAD)


def _infer(report: Report, rank: RankReport, steps: int, guided: bool | None) -> tuple[Job, Layout]:
    calls = _attention_calls(rank)
    if not calls:
        raise SpdiagError(f"{report.source} shows no attention shapes; record with record_shapes=True, or use --model")
    main, parallel = max(calls, key=lambda call: call.shape.flops * call.calls), report.parallel
    if parallel.strategy == "other":
        raise SpdiagError(f"{report.source} communicates, but not for sequence parallelism; use --model")
    shape, cfg = main.shape, parallel.cfg
    if shape.causal:
        raise SpdiagError(f"{report.source} runs causal attention, which the planner does not model; use --model")
    ulysses, ring = (1, 1) if parallel.strategy in ("gather_kv", "dsp") else (parallel.ulysses, parallel.ring)
    shards = max(parallel.degree, ulysses * ring)
    layout = Layout(parallel.strategy.replace("_", "-"), shards * cfg, ulysses, ring, cfg)

    twin = _other_axis(main, calls) if parallel.strategy in ("none", "dsp") else None
    if twin:
        frames, positions = sorted((shape.q_tokens, twin.shape.q_tokens))
        grid = (frames, 1, positions)
        batch = max(1, round(shape.batch * shape.q_tokens * shards / (frames * positions)))
    elif parallel.strategy == "dsp":
        raise SpdiagError(f"{report.source} does not show both spatial and temporal attention; use --model latte")
    else:
        grid, batch = (1, 1, shape.kv_tokens * ring), shape.batch
    text = [call.shape.kv_tokens for call in calls if call.shape.kv_tokens < min(shape.kv_tokens, call.shape.q_tokens)]
    model = _model("latte" if twin else "wan", shape.heads * ulysses, shape.head_size, max(text, default=0))

    in_one_call = guided is not False and cfg == 1 and batch == 2  # the two branches as a batch
    passes = 2 if guided or cfg == 2 or in_one_call else 1
    layers = main.calls / ring / steps * cfg / (1 if in_one_call else passes)
    transport = "all-gather" if (report.engine or "").lower() in _GATHERING_ENGINES else "overlapped"
    if ring > 1:
        hidden = max((c.overlap for c in rank.collectives if c.kind == "ring_p2p"), default=1.0)
        transport = {"all_gather": "all-gather"}.get(parallel.ring_transport or "") or (
            "overlapped" if hidden > 0.1 else "blocking"
        )
    job = Job(
        model=model,
        grid=grid,
        layers=layers,
        passes=passes,
        weights=model.parameters if model.size != "traced" else 0,
        element_bytes=4 if shape.dtype == "fp32" else 2,
        attention=main.backend,
        fused_layout=False,
        fused_pointwise=False,
        ring_exchange=transport,
        batch=1 if in_one_call else batch,
        grid_known=False,
    )
    return job, layout


def _attention_calls(rank: RankReport) -> list[_Call]:
    by_shape: dict[AttentionShape, list[Attention]] = {}
    for entry in rank.attention:
        if entry.shape and entry.shape.flops > 0 and entry.calls:
            by_shape.setdefault(replace(entry.shape, masked=False), []).append(entry)
    calls = []
    for shape, entries in by_shape.items():
        backend = statistics.mode(entry.backend for entry in entries)
        calls.append(_Call(shape, backend, sum(e.calls for e in entries), sum(e.ms for e in entries)))
    return calls


def _other_axis(main: _Call, calls: list[_Call]) -> _Call | None:
    """Spatial and temporal attention fold the same tokens into batch and sequence in two ways."""
    a = main.shape
    for call in calls:
        b = call.shape
        same_tokens = 0.5 <= a.batch * a.q_tokens / (b.batch * b.q_tokens) <= 2
        square = a.q_tokens == a.kv_tokens and b.q_tokens == b.kv_tokens
        if square and same_tokens and a.heads == b.heads and a.batch != b.batch and a.q_tokens != b.q_tokens:
            return call
    return None


def _model(name: str, heads: int, head_size: int, text_tokens: int) -> Model:
    for model in MODELS:
        if (model.name, model.heads, model.head_dim) == (name, heads, head_size):
            return model
    dim, like = heads * head_size, next(model for model in MODELS if model.name == name)
    return replace(like, size="traced", dim=dim, heads=heads, ffn_dim=4 * dim, text_tokens=text_tokens)


def _inference_notes(report: Report, job: Job) -> list[str]:
    model = job.model
    known = model.size != "traced"
    notes = [
        f"The trace shows {model.heads} heads of {model.head_dim}"
        + (
            f", as {model.name} {model.size} has; memory is that model's."
            if known
            else "; memory leaves out the weights."
        )
    ]
    if not report.steps:
        notes.append("The trace shows no loop, so a step here is the whole recording.")
    elif report.steps_inferred:
        notes.append(f"A step here is one of {report.steps} repeats in the trace, which may be model calls or layers.")
    if job.passes == 1:
        notes.append("CFG parallelism is left out; if a step has two guidance branches, give --guidance.")
    return notes
