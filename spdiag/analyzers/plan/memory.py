"""The peak of tensors on one GPU during the denoising loop. The text encoder and the VAE are left out."""

from spdiag.analyzers.plan.device import Device
from spdiag.analyzers.plan.job import Job
from spdiag.analyzers.plan.work import local_tokens, vsa_slots
from spdiag.specs.layouts import Layout
from spdiag.specs.models import PATCH

# Assumed: the CUDA context with NCCL's buffers, and the share of the activations that the allocator wastes.
RESERVED_GB = 1.5
FRAGMENTATION = 0.1


def weights_gb(job: Job) -> float:
    gates = job.layers * job.model.dim**2 if job.attention == "vsa" and job.weights else 0
    return (job.weights + gates) * job.element_bytes / 1e9


def activations_gb(job: Job, layout: Layout) -> float:
    """The widest moment of a layer, counted in tensors of this rank's tokens × the model's width."""
    model, tokens = job.model, local_tokens(job, layout)
    hidden = model.ffn_dim / model.dim
    feed_forward = (2 if model.name == "wan" else 3) + hidden if job.fused_pointwise else 3 + 2 * hidden
    rotation = 7 if job.fused_pointwise or model.name != "wan" else 13  # eager RoPE holds three float32 products
    widest = max(feed_forward, rotation, _attention_tensors(job, layout, tokens))
    if job.pab:  # three attention outputs a layer, for each guidance branch
        widest += 3 * job.layers * job.passes / layout.cfg
    layer = widest * tokens * model.dim * job.element_bytes
    latents = 5 * job.tokens * model.channels * PATCH**2 * 4  # whole on every rank, in float32
    rope = tokens * model.head_dim * 8 if model.name == "wan" else 0
    return (job.batch * (layer + latents) + rope) / 1e9


def memory_gb(job: Job, layout: Layout) -> float:
    return weights_gb(job) + activations_gb(job, layout)


def needed_gb(job: Job, layout: Layout, device: Device) -> float:
    return weights_gb(job) + activations_gb(job, layout) * (1 + FRAGMENTATION) + RESERVED_GB * device.is_gpu


def fits(job: Job, layout: Layout, device: Device) -> bool:
    return needed_gb(job, layout, device) <= device.memory_gb


def _attention_tensors(job: Job, layout: Layout, tokens: int) -> float:
    held, keys = 6.0, job.tokens / layout.ring  # the layer's input, its norm, Q, K, V and the output
    if job.model.name == "latte":
        held, keys = held + 2, max(job.grid[0], job.grid[1] * job.grid[2])
    if layout.ulysses > 1:
        held += 5 if job.fused_layout and layout.ring == 1 else 3  # packed buffers to send and to receive
    if layout.sp == "gather-kv":
        held += 2 * layout.shards
    if layout.ring > 1:
        blocks = 2 * layout.ring if job.ring_exchange == "all-gather" else 2 * min(2, layout.ring - 1)
        held += blocks + 6  # the merge's float32 output and two intermediates
    if job.attention == "vsa":
        held += 1 + (4 if job.fused_layout else 12) * vsa_slots(job) / job.tokens
    if job.attention == "math":  # scores and probabilities, in float32
        held += 2.25 * keys / job.model.head_dim * 4 / job.element_bytes
    return held
