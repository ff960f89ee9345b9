"""The peak of tensors on one GPU during the denoising loop."""

import math

from spdiag.analyzers.plan.device import Device
from spdiag.analyzers.plan.job import Job
from spdiag.specs.layouts import Layout

# Assumed: the CUDA context, NCCL's buffers and the allocator's fragments.
RESERVED_GB = 1.5
FRAGMENTATION = 0.1  # of the activations


def weights_gb(job: Job) -> float:
    return job.weights * job.element_bytes / 1e9


def activations_gb(job: Job, layout: Layout) -> float:
    model = job.model
    tokens = job.batch * math.ceil(job.tokens / layout.shards)
    return tokens * (8 * model.dim + 2 * model.ffn_dim) * job.element_bytes / 1e9


def memory_gb(job: Job, layout: Layout) -> float:
    return weights_gb(job) + activations_gb(job, layout)


def needed_gb(job: Job, layout: Layout, device: Device) -> float:
    return weights_gb(job) + activations_gb(job, layout) * (1 + FRAGMENTATION) + RESERVED_GB * device.is_gpu


def fits(job: Job, layout: Layout, device: Device) -> bool:
    return needed_gb(job, layout, device) <= device.memory_gb
