"""Shorten the two transfers that a Ulysses pipeline cannot hide: its first inputs and its last output."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .ring import fused_merge
from .ulysses import Part

# From which of each rank's keys these are, and Q, K and V: the output and the log-sum-exps, with a batch of one.
# None for padding alone.
AttendSome = Callable[[slice, Tensor, Tensor, Tensor], tuple[Tensor, Tensor] | None]


def early_start(part: Part, attend: AttendSome) -> list[Part]:
    """Attention starts on a third of the keys. That hides the other two, which in turn hide the next part's inputs."""
    (q, k, v), held = part.inputs, list[Any]()
    if not (cut := len(k) // 3):
        return [part]

    def begin(q: Tensor, k: Tensor, v: Tensor) -> None:
        held.extend([attend(slice(0, cut), q, k, v), q])

    def finish(k: Tensor, v: Tensor) -> Tensor:
        q, (out, lse) = held.pop(), held.pop()
        if rest := attend(slice(cut, None), q, k, v):
            out, _ = fused_merge(out, lse, *rest)
        return out[0].to(q.dtype)

    return [Part((q, k[:cut], v[:cut]), begin), Part((k[cut:], v[cut:]), finish, part.out)]


def early_end(part: Part) -> list[Part]:
    """Half of the output travels while the other half attends. Smaller shares would leave multiprocessors idle."""
    (q, k, v), held = part.inputs, list[Tensor]()
    if part.out is None or not (cut := len(q) // 2):
        return [part]

    def begin(q: Tensor, *keys: Tensor) -> Tensor:
        held.extend(keys)
        return part.attend(q, *keys)

    return [
        Part((q[:cut], k, v), begin, part.out[:cut]),
        Part((q[cut:],), lambda q: part.attend(q, *held), part.out[cut:]),
    ]
