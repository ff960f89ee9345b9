"""Count what one rank does in a denoising step, and price each kernel on a device."""

import math
from dataclasses import dataclass, field

from spdiag.analyzers.plan.device import Device
from spdiag.analyzers.plan.job import Job
from spdiag.analyzers.plan.network import Exchange
from spdiag.specs.layouts import Layout

KINDS = ("attention", "matmul", "layout", "other_compute")


@dataclass
class Work:
    ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    transfers: list[tuple[float, Exchange, float]] = field(default_factory=list)  # (calls, what, ms of cover)
    kernels: float = 0.0
    host_ms: float = 0.0


class _Counter:
    def __init__(self, job: Job, device: Device) -> None:
        self.job, self.device, self.work = job, device.at_width(job.element_bytes), Work()
        self.times = 1.0

    def _add(self, kind: str, ms: float, kernels: float) -> None:
        self.work.ms[kind] += self.times * (ms + self.device.startup_ms(kernels))
        self.work.kernels += self.times * kernels

    def matmul(self, rows: float, inner: int, columns: int, calls: int = 1) -> None:
        self._add("matmul", calls * self.device.matmul_ms(rows, inner, columns, self.job.element_bytes), calls)

    def attention(self, heads: float, queries: int, keys: float, calls: int = 1) -> float:
        ms = self.device.attention_ms(self.job.attention, heads, queries, keys, self.job.model.head_dim)
        self._add("attention", calls * ms, calls)
        return ms

    def stream(self, kind: str, elements: float, kernels: float) -> None:
        self._add(kind, self.device.stream_ms(elements * self.job.element_bytes), kernels)

    def transfer(self, calls: float, exchange: Exchange, cover_ms: float = 0.0) -> None:
        self.work.transfers.append((self.times * calls, exchange, cover_ms))


def count_step(job: Job, layout: Layout, device: Device) -> Work:
    c, model = _Counter(job, device), job.model
    c.times = job.layers * job.passes / layout.cfg
    n = math.ceil(job.tokens / layout.shards)
    unit = job.batch * n * model.dim
    size = unit * job.element_bytes
    c.matmul(job.batch * n, model.dim, model.dim, 6)
    c.matmul(job.batch * n, model.dim, model.ffn_dim, 2)
    c.attention(job.batch * model.heads, n, model.text_tokens)
    c.stream("other_compute", unit * (25 if job.fused_pointwise else 150), 30)
    if layout.sp == "gather-kv":
        c.attention(job.batch * model.heads, n, job.tokens)
        c.transfer(2, Exchange("all_gather", size, layout.shards))
    else:
        ms = c.attention(job.batch * model.heads / layout.ulysses, n * layout.ulysses, n * layout.ulysses, layout.ring)
        if layout.ulysses > 1:
            c.transfer(4, Exchange("all_to_all", size, layout.ulysses))
        if layout.ring > 1:
            c.transfer(layout.ring - 1, Exchange("ring_p2p", 2 * size, layout.ring, layout.ulysses), ms)
    c.work.host_ms = c.work.kernels * device.launch_us * 3 / 1e3
    return c.work
