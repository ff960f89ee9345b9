"""Run one rank of many, alone."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch.distributed as dist

from .echo import echo
from .messages import Wire
from .wire import lay

_LAID = ExitStack()  # for the rest of the process


def join_fake_group(world_size: int, wire: Wire | None = None, echoes: bool = False) -> None:
    """Become rank 0 of a process group whose collectives move no data, and take no time but the wire's.

    `echoes` is for a program that does not fill its own receive buffers, as the reference does.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the backend

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    _lay_once(wire, echoes)


def _lay_once(wire: Wire | None, echoes: bool) -> None:
    _LAID.close()
    if echoes:
        echo(_LAID)
    if wire:
        lay(wire, _LAID)


def emulate(wire: Wire | None = None) -> None:
    """Make every group that the program asks for a fake one, and end the other ranks where they would join."""

    def join(initialise: Callable[..., Any], given: dict[str, Any]) -> None:
        if given.get("backend") == "fake":
            initialise(**given)
            _lay_once(wire, echoes=True)
            return
        rank, world_size = (
            given[name] if given.get(name, -1) >= 0 else int(os.environ[name.upper()])
            for name in ("rank", "world_size")
        )
        if rank:
            os._exit(0)
        join_fake_group(world_size, wire, echoes=True)

    def subgroup(new_group: Callable[..., Any], given: dict[str, Any]) -> Any:
        """xDiT keeps a gloo group beside each NCCL one, and that would wait for the ranks that are gone."""
        return new_group(**{name: given[name] for name in ("ranks", "group_desc") if name in given})

    _intercept("init_process_group", join)
    _intercept("new_group", subgroup)


def _intercept(name: str, instead: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    original = getattr(dist, name)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return instead(original, dict(inspect.signature(original).bind(*args, **kwargs).arguments))

    for home in (dist, dist.distributed_c10d, import_module("torch.distributed.device_mesh")):
        vars(home)[name] = intercepted
