"""Execute one call of the program many times over, with different fixes on, to compare its results and its times."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

import torch

from . import outputs
from .clock import Clock, device_of, wait_for
from .messages import FEWEST_PAIRS, SMALLEST_GAIN, TIMING_MS
from .peers import Peers
from .rounding import relative_difference
from .state import State
from .watch import Call

Fixes = Sequence[str]
Values = list[torch.Tensor]

SLOW_CALL_MS = 1000  # such a call needs no other to settle after a switch, and hardly varies
FEWEST_SLOW_PAIRS, MOST_PAIRS = 4, 40
# A GPU runs a burst faster than it can keep up. On an H100, compiled Flux took 13.1 ms a call in turns of two calls and
# 13.8 ms after a quarter of a second in its loop.
_TURN_MS, _MOST_REPEATS = 250.0, 50
_PRECISION = 0.002  # the standard error of a gain at which timing ends
_CPU_PRECISION = 0.05  # the same as a share of the gain, where timings never get that steady
_VAGUE, _FEW_PAIRS = 0.015, 16  # with such an error from so few pairs, the choice between rivals would be luck


def turns() -> Iterator[bool]:
    """Whether the fix is on: off, on, on, off and so on, in which a drifting machine favours neither side."""
    while True:
        yield from (False, True, True, False)


def log_ratio(baseline_ms: Sequence[float], fixed_ms: Sequence[float]) -> tuple[float, float]:
    """The pairs' mean, and its standard error."""
    ratios = [math.log(fixed / base) for base, fixed in zip(baseline_ms, fixed_ms, strict=True)]
    return fmean(ratios), stdev(ratios) / math.sqrt(len(ratios))


class Rehearsal:
    def __init__(self, call: Call, owner: Any, switch: Callable[[Fixes], None], peers: Peers) -> None:
        self.call, self.switch, self.peers = call, switch, peers
        self.device, self.clock = device_of(call.latents), Clock()
        self.state = State([call.args, call.kwargs, owner], self.device)
        self.latest_ms: dict[tuple[str, ...], float] = {}

    def result(self, fixes: Fixes, nudge: str | None = None) -> Values:
        """`nudge` is the precision by whose rounding the input is moved."""
        self.switch(fixes)
        arguments = self.call.args, self.call.kwargs
        args, kwargs = outputs.nudged(arguments, self.call.latents, nudge, 0) if nudge else arguments
        began = self.clock.now()
        values = [outputs.sample(tensor).double() for tensor in outputs.comparable(self.call.function(*args, **kwargs))]
        self.latest_ms[tuple(fixes)] = max(self.clock.now() - began, 1e-3)
        self.state.restore()
        return values

    def difference(self, right: Values, other: Values) -> float | None:
        """Of the worst tensor on the worst rank. None if some rank has no finite result to compare with."""
        own = None
        if right and all(bool(values.isfinite().all()) for values in right):
            own = max(map(relative_difference, right, other)) if len(right) == len(other) else math.inf
        found = self.peers.gather(own)
        return None if None in found else max(found)

    def agreed_ms(self, fixes: Fixes) -> float:
        """About how long an execution with these fixes takes: one figure for all ranks."""
        return min(self.peers.gather(self.latest_ms.get(tuple(fixes), _TURN_MS)))

    def time(self, base: Fixes, fixed: Fixes) -> tuple[list[float], list[float]]:
        """Milliseconds an execution in neighbouring turns without the fix and with it, on the slowest rank."""
        gc.collect()  # after a compilation a full collection is due, and takes as long as a turn
        times: dict[bool, list[float]] = {False: [], True: []}
        known = [self.agreed_ms(base), self.agreed_ms(fixed)]
        repeats = [1 if self.device.type == "cpu" else min(math.ceil(_TURN_MS / ms), _MOST_REPEATS) for ms in known]
        order, before, spent_ms = turns(), None, 0.0
        while not _enough(times[False], times[True], spent_ms, self.device.type == "cpu"):
            sides, own = [next(order) for _ in range(4)], list[list[float]]()
            for on in sides:
                if on != before:
                    self.switch(fixed if on else base)
                    wait_for(self.device)  # work that one side has queued must not hide the other side's host time
                if known[on] < SLOW_CALL_MS and (on != before or not own):
                    self._execute(repeats[on])
                own.append(self._execute(repeats[on]))
                before = on
            self.clock.settle()
            ranks = self.peers.gather([sum(marks[1::2]) - sum(marks[::2]) for marks in own])
            for on, ms in zip(sides, map(max, zip(*ranks, strict=True)), strict=True):
                times[on].append(ms / repeats[on])
                spent_ms += ms
        return times[False], times[True]

    def _execute(self, repeats: int) -> list[float]:
        """When each execution began and ended, once the clock has settled."""
        marks: list[float] = []
        for _ in range(repeats):
            self.clock.mark(self.device, marks.append)
            self.call.function(*self.call.args, **self.call.kwargs)
            self.clock.mark(self.device, marks.append)
            self.state.restore()
        return marks


def _enough(baseline_ms: list[float], fixed_ms: list[float], spent_ms: float, on_cpu: bool) -> bool:
    pairs = len(fixed_ms)
    if pairs < FEWEST_SLOW_PAIRS or (pairs < FEWEST_PAIRS and max(baseline_ms) < SLOW_CALL_MS):
        return False
    mean, error = log_ratio(baseline_ms, fixed_ms)
    # On a noisy machine a gain that is likely but not yet sure is worth some more time.
    unsure = -4 * error - SMALLEST_GAIN < mean < -error
    patience = 3 if unsure or (error > _VAGUE and pairs < _FEW_PAIRS) else 1
    precise = error < max(_PRECISION, on_cpu * _CPU_PRECISION * abs(mean))
    return precise or pairs >= patience * MOST_PAIRS or spent_ms > patience * TIMING_MS
