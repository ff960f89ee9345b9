"""The denoising loop: a model, classifier-free guidance and a scheduler, on this rank's share of the work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spdiag.reference_impl.attention import attend
from spdiag.reference_impl.latte import Broadcast, Latte
from spdiag.reference_impl.parallel.mesh import Mesh
from spdiag.reference_impl.parallel.strategy import sharded_attention
from spdiag.reference_impl.pointwise import choose_pointwise
from spdiag.reference_impl.schedulers import SCHEDULERS
from spdiag.reference_impl.wan import Wan
from spdiag.reference_impl.weights import fill_weights
from spdiag.specs.models import PATCH
from spdiag.specs.workload import Workload

StepScope = Callable[[int], AbstractContextManager[Any]]


class Pipeline:
    """One rank of a workload. With several ranks, the default process group must already exist.

    `weights_from` lends its weights and process groups where they fit, so that two variants of a workload can be
    compared in one process for the memory of one.
    """

    def __init__(self, workload: Workload, device: torch.device | str, weights_from: "Pipeline | None" = None) -> None:
        self.workload, self.device, self.dtype = workload, torch.device(device), getattr(torch, workload.dtype)
        same_layout = weights_from is not None and weights_from.mesh.layout == workload.parallel
        self.mesh: Mesh = weights_from.mesh if weights_from and same_layout else Mesh(workload.parallel)
        self.model = _build_model(workload, self.mesh, self.device)
        fill_weights(self.model, workload, self.device, weights_from._lend(workload) if weights_from else {})
        self.scheduler = SCHEDULERS[workload.scheduler](workload.steps, workload.schedule, self.device)

        model, (frames, rows, columns) = workload.spec, workload.grid
        generator = torch.Generator().manual_seed(workload.seed)
        self.noise = torch.randn(model.channels, frames, rows * PATCH, columns * PATCH, generator=generator).to(device)
        # Random embeddings stand in for the prompt and the negative prompt: timing does not depend on them.
        prompts = torch.randn(2, model.text_tokens, model.text_dim, generator=generator).to(self.device, self.dtype)
        branches = [self.mesh.cfg.rank] if workload.cfg_parallel else [0, 1] if workload.guidance > 1 else [0]
        self.prompts = [prompts[branch] for branch in branches]
        self._graph: _Graph | None = None

    @torch.no_grad()
    def denoise(self, step_scope: StepScope = nullcontext) -> Tensor:
        """The final latents, [channels, frames, height, width] in float32: the same on every rank and every call.

        Each step runs inside `step_scope(step)`. The device may still be working when this returns.
        """
        workload, scheduler, latents = self.workload, self.scheduler, self.noise
        if workload.cuda_graph and self._graph is None:
            self._graph = _Graph(self._predict, latents, scheduler.timesteps[0])
        broadcasts = [Broadcast(workload.layers) for _ in self.prompts] if workload.pab else []
        predict = self._graph or partial(self._predict, broadcasts=broadcasts)
        for step in range(workload.steps):
            with step_scope(step):
                for broadcast in broadcasts:
                    broadcast.start_step(step, scheduler.host_timesteps[step])
                latents = scheduler.step(predict(latents, scheduler.timesteps[step]), step, latents)
        return latents

    def close(self) -> None:
        """Free the CUDA graph. NCCL cannot destroy a process group while a graph holds its collectives."""
        if self._graph is not None:
            torch.cuda.synchronize(self.device)
            self._graph.graph.reset()
            self._graph = None

    def _predict(self, latents: Tensor, timestep: Tensor, broadcasts: list[Broadcast] | None = None) -> Tensor:
        """The guided prediction. Branches run in turn, or one on each half of the ranks under CFG parallelism."""
        latents = latents.to(self.dtype)
        conditions: list[Any] = list(zip(self.prompts, broadcasts, strict=True) if broadcasts else zip(self.prompts))
        predictions = [self.model(latents, timestep, *condition) for condition in conditions]
        if self.workload.cfg_parallel:
            predictions = list(self.mesh.cfg.all_gather(predictions[0][None]))
        if len(predictions) == 1:
            return predictions[0].float()
        conditional, unconditional = (prediction.float() for prediction in predictions)
        return unconditional + self.workload.guidance * (conditional - unconditional)

    def _lend(self, borrower: Workload) -> dict[str, Tensor]:
        deciding = ("model", "size", "weights", "seed", "dtype", "device")
        fits = all(getattr(self.workload, name) == getattr(borrower, name) for name in deciding)
        return self.model.state_dict() if fits else {}


def _build_model(workload: Workload, mesh: Mesh, device: torch.device) -> nn.Module:
    sharded, local = sharded_attention(workload, mesh, device), partial(attend, workload.attention)
    if workload.compile:  # attention and communication stay as chosen; the work between them is compiled
        sharded, local = _uncompiled(sharded), _uncompiled(local)
    architecture = Wan if workload.model == "wan" else Latte
    model = architecture(workload, device, mesh.shards, choose_pointwise(workload.pointwise, device), sharded, local)
    if workload.compile:
        for blocks in model.children():
            for block in blocks if isinstance(blocks, nn.ModuleList) else ():
                block.compile(dynamic=False)
    return model


def _uncompiled(function: Callable[..., Tensor]) -> Any:
    return torch.compiler.disable(lambda *arguments: function(*arguments))


class _Graph:
    """A function of tensors, captured once as a CUDA graph and replayed on copies of its arguments."""

    def __init__(self, function: Callable[..., Tensor], *examples: Tensor) -> None:
        self.inputs = [example.clone() for example in examples]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*self.inputs)  # compiles kernels and connects ranks, neither of which can be captured
        self.graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which a global capture would forbid.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.output = function(*self.inputs)

    def __call__(self, *arguments: Tensor) -> Tensor:
        for static, argument in zip(self.inputs, arguments, strict=True):
            static.copy_(argument)
        self.graph.replay()
        return self.output
