"""Tell a job and its layout from attention shapes and collectives, for a trace without settings."""

from dataclasses import dataclass, replace

from spdiag.analyzers.plan.job import Job
from spdiag.analyzers.report import Attention, AttentionShape, RankReport, Report
from spdiag.errors import SpdiagError
from spdiag.specs.layouts import Layout
from spdiag.specs.models import MODELS, Model

_GATHERING_ENGINES = ("diffusers", "xdit")  # their ring is one all-gather


@dataclass(frozen=True)
class _Call:
    """One shape of attention on one rank, whatever kernels ran it."""

    shape: AttentionShape
    backend: str
    calls: int


def infer_job(report: Report, rank: RankReport, steps: int, guided: bool | None) -> tuple[Job, Layout]:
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
        ring_exchange=_ring_exchange(report, rank),
        batch=1 if in_one_call else batch,
        grid_known=False,
    )
    return job, layout


def _ring_exchange(report: Report, rank: RankReport) -> str:
    """As the run's ring does it, or else as its engine's would."""
    if report.parallel.ring == 1:
        return "all-gather" if (report.engine or "").lower() in _GATHERING_ENGINES else "overlapped"
    if report.parallel.ring_transport == "all_gather":
        return "all-gather"
    hidden = max((c.overlap for c in rank.collectives if c.kind == "ring_p2p"), default=1.0)
    return "overlapped" if hidden > 0.1 else "blocking"


def _attention_calls(rank: RankReport) -> list[_Call]:
    by_shape: dict[AttentionShape, list[Attention]] = {}
    for entry in rank.attention:
        if entry.shape and entry.shape.flops > 0 and entry.calls:
            by_shape.setdefault(replace(entry.shape, masked=False), []).append(entry)
    calls = []
    for shape, entries in by_shape.items():
        backend = max(entries, key=lambda entry: entry.ms).backend
        calls.append(_Call(shape, backend, sum(e.calls for e in entries)))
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


def inference_notes(report: Report, job: Job) -> list[str]:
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
