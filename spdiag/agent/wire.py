"""Make an emulated rank's transfers take the time of a link. They run one after another, beside the compute."""

from __future__ import annotations

import queue
import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.profiler import record_function

from .messages import Wire
from .overrides import Proceed, override_collectives
from .parallel.triton_support import triton_runs_on
from .values import tensors

_C10D: Any = getattr(torch._C, "_distributed_c10d", None)  # which a torch without process groups lacks
_INPUTS = ("input", "input_tensor", "input_tensors", "input_list", "inputs", "tensors")  # as the schemas name them
# A receive goes on beside the send that it pairs with.
_KINDS = {
    "alltoall_base_": "all_to_all",
    "alltoall_": "all_to_all",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "allreduce_": "all_reduce",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "broadcast_": "broadcast",
    "send": "send",
    "recv_": "recv",
}


def lay(wire: Wire, undo: ExitStack) -> None:
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError("--link needs torch 2.9 or later")
    lanes = {False: (_Thread(), _Thread()), True: (_Stream(), _Stream())}
    override_collectives({name: partial(_timed, wire, lanes, kind) for name, kind in _KINDS.items()}, undo)


def _timed(wire: Wire, lanes: dict[bool, Any], kind: str, given: dict[str, Any], proceed: Proceed) -> Any:
    group = dist.ProcessGroup.unbox(given["process_group"])
    sent = list(tensors(next(given[name] for name in _INPUTS if name in given)))
    if group.size() == 1 or not sent:
        return proceed()
    share, ranks = _leaving(kind, group.size(), given.get("input_split_sizes"))
    lane = lanes[sent[0].is_cuda][kind == "recv"]
    done = lane.play(kind, wire.ms(share * sum(x.nbytes for x in sent), ranks), sent[0].device)
    result = proceed()  # whose copy into the output belongs within the transfer's time
    if not given.get("async_op", True):  # torch's own would have waited, or run on the caller's stream
        done.wait()
    work = _C10D._create_work_from_future(done).boxed()
    return (*result[:-1], work) if isinstance(result, tuple) else work


def _leaving(kind: str, ranks: int, splits: list[int] | None) -> tuple[float, int]:
    """How many times the input's bytes leave rank 0, as nccl-tests counts them, and among how many ranks."""
    if splits:
        return 1 - splits[0] / max(sum(splits), 1), 1 + sum(map(bool, splits[1:]))
    if kind in ("send", "recv"):
        return 1.0, 2
    others = (ranks - 1) / ranks
    return {"all_gather": ranks - 1, "all_reduce": 2 * others, "broadcast": 1.0}.get(kind, others), ranks


class _Thread:
    def __init__(self) -> None:
        self._free_at = 0.0
        self._waiting: queue.SimpleQueue[tuple[float, Future[Any]]] = queue.SimpleQueue()

    def play(self, kind: str, ms: float, device: torch.device) -> Future[Any]:
        if not self._free_at:
            threading.Thread(target=self._finish_each, name="spdiag-link", daemon=True).start()
        self._free_at = max(self._free_at, time.perf_counter()) + ms / 1e3
        done: Future[Any] = Future()
        with record_function(f"emulated:{kind}") as span:
            recorded = span._call_end_callbacks_on_future(done)
        self._waiting.put((self._free_at, done))
        return recorded

    def _finish_each(self) -> None:
        while True:
            end, done = self._waiting.get()
            time.sleep(max(end - time.perf_counter(), 0.0))
            done.set_result([])


class _Stream:
    """As NCCL's, it first waits for the caller's stream, and a wait for its work holds up that stream, not the host."""

    def __init__(self) -> None:
        self._own: tuple[torch.cuda.Stream, Tensor] | None = None

    def play(self, kind: str, ms: float, device: torch.device) -> Future[Any]:
        if not triton_runs_on(device):
            raise RuntimeError("--link needs Triton and a C compiler on a GPU")
        from .parallel.timer_kernel import emulated_transfer

        stream, token = self._own = self._own or (torch.cuda.Stream(device, priority=-1), torch.empty(1, device=device))
        stream.wait_stream(torch.cuda.current_stream(device))
        done: Future[Any] = Future(devices=[device])
        with torch.cuda.stream(stream):
            emulated_transfer[(1,)](round(ms * 1e3), num_warps=1)
            done.set_result([token])  # the future records an event on the current stream of its tensors' device
        return done
