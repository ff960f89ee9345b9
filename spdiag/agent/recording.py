"""The launches that record: a step or two of each kind, the steps that an earlier launch chose, or everything."""

from __future__ import annotations

import gc
from collections import Counter
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from .clock import wait_for
from .messages import CallRecord, Orders, Recording, is_another_kind
from .patching.switchboard import Switchboard
from .probes import add_spans
from .session import Session, contained
from .watch import Call

Kind = tuple[tuple[Any, ...], ...]  # for each call of a step: its model, its shape and the layers that it ran

_MOST_RECORDINGS = 12
_MOST_MISSES = 12  # steps that were traced in the hope of another kind
_TIMED_STEPS = 2
# The profiler leaves a GPU's host slower for good. Where the host may set the pace, more steps are timed before it.
_SHORT_STEP_MS, _TIMED_SHORT_STEPS = 100, 6
_STEPS_BEFORE_STOPPING = 8


class _Recorder(Session):
    def __init__(self, orders: Orders, patches: Switchboard) -> None:
        super().__init__(orders, patches)
        self.bounds: list[int] = []  # of the recording that is running
        self._spans = self.undo.enter_context(ExitStack())
        self._spanned: WeakSet[nn.Module] = WeakSet()

    @contained
    def on_found(self, call: Call, sign: str, missed: int, displaces: bool) -> None:
        if displaces:
            self.bounds = []
        super().on_found(call, sign, missed, displaces)

    def begin_step(self, call: Call) -> None:
        self.span(call)
        if not self.tracer.running:
            self.tracer.prepare()
            torch.zeros(1, device=self.device)  # the first traced launch is slow
            wait_for(self.device)
            self.tracer.start()
        self.bounds.append(len(self.result.calls) - 1)
        self.tracer.label("step", f"ProfilerStep#{self.steps.index}")

    def span(self, call: Call) -> None:
        if call.module not in self._spanned and not call.compiled:
            self._spanned.add(call.module)
            add_spans(call.module, self._spans)

    def stop(self, end: int, keep: bool = True, overrun_ms: float = 0.0) -> None:
        recording = Recording(len(self.result.recordings), [*self.bounds, end], overrun_ms)
        if self.tracer.stop(self.path(f"{recording.number}.trace") if keep else None):
            self.result.recordings.append(recording)
            gc.collect()  # now, or what the profiler has left brings on a full collection in a timed step
        self._spans.close()
        self.bounds, self._spanned = [], WeakSet()

    def before_stage(self, call: Call, stage: str) -> None:
        if stage != "other":
            self.end_recording()

    def end_recording(self) -> None:
        if self.tracer.profiler is not None and self.result.calls:
            overrun_ms = self.clock.now() - self.result.calls[-1].host_end_ms
            self.stop(len(self.result.calls), bool(self.bounds), overrun_ms)


class LoopRecording(_Recorder):
    """Time a few steps, then trace each kind of step once it has shown itself.

    What a cached step will do is known only after it, so such steps are traced one by one until the wanted kind comes.
    Nothing here depends on how long the loop is.
    """

    def __init__(self, orders: Orders, patches: Switchboard) -> None:
        super().__init__(orders, patches)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.history: list[Kind] = []
        self.steady: Counter[Kind] = Counter()  # steps since the last compilation
        self.traced: set[Kind] = set()
        self.step_start = self.misses = 0

    def before_call(self, call: Call, begins_step: bool) -> bool:
        calls = self.result.calls
        if len(calls) == 1:
            self._start_afresh()
        if not begins_step:
            if self.tracer.running:
                self.span(call)
            return False
        last, self.step_start = calls[self.step_start : -1], len(calls) - 1
        if last:
            self.history.append(_kind(last))
            self.steady = Counter() if any(record.compiled for record in last) else self.steady
            self.steady[self.history[-1]] += 1
        kept = len(self.result.recordings)
        if held := self.tracer.running:
            if self._goes_on(last):
                self.begin_step(call)
                return False
            self._finish_recording()
        if self._stops_early():
            self.wait_to_be_ended()
        # Writing a trace and loading the profiler take each rank a different time. A step lines them up again.
        together = self.result.world_size > 1 and not self.result.emulated
        if self._wanted(calls[-1], ahead=0) and not (together and len(self.result.recordings) > kept):
            self.begin_step(call)
        elif together and not self.tracer.was_used and self._wanted(calls[-1], ahead=1):
            self.tracer.prepare()
        elif self.tracer.profiler is not None:
            self.stop(0, keep=False)
        else:
            return held
        return True

    def _wanted(self, first: CallRecord, ahead: int) -> bool:
        """Whether a step that begins with this call may be of a kind that is still to be traced."""
        orders, alike = self.orders, [kind for kind in self.steady if kind[0][:2] == _work(first)[:2]]
        if not orders.recorded_steps or self.result.own_profiler or len(self.result.recordings) >= _MOST_RECORDINGS:
            return False
        needed = orders.warmup + (1 if self.result.recordings else self._timed_steps())
        if sum(self.steady[kind] for kind in alike) + ahead < needed:
            return False
        fullest = max((_layers(kind) for kind in alike if kind in self.traced), default=-1)
        untraced = [kind for kind in alike if kind not in self.traced]
        if self.history[-2:] in ([kind, kind] for kind in untraced):
            return self.misses < 2 * _MOST_MISSES
        cached = len({_layers(kind) for kind in alike}) > 1
        hopeful = [kind for kind in untraced if _layers(kind) > fullest or (cached and self.steady[kind] > 1)]
        recurring = [kind for kind in untraced if self.history[-4:].count(kind) > 1]
        return not alike or (bool(hopeful or recurring) and self.misses < _MOST_MISSES)

    def _timed_steps(self) -> int:
        if self.orders.timed_steps is not None:
            return self.orders.timed_steps
        calls, last = self.result.calls, len(self.history[-1]) if self.history else 0
        step_ms = self.clock.now() - calls[-1 - last].host_start_ms
        return _TIMED_SHORT_STEPS if self.device.type != "cpu" and step_ms < _SHORT_STEP_MS else _TIMED_STEPS

    def _goes_on(self, last: list[CallRecord]) -> bool:
        """A further step joins a recording only in a loop whose steps have been alike so far."""
        steps, start = len(self.bounds), _work(last[0])[:2]
        cached = len({_layers(kind) for kind in self.steady if kind[0][:2] == start}) > 1
        recent = [call.host_end_ms - call.host_start_ms for call in self.result.calls[len(last) : self.bounds[0]][-8:]]
        cached |= is_another_kind(min(recent, default=0.0), max(recent, default=0.0)) and self.result.world_size == 1
        alike = len(set(self.history[-steps - 2 :])) == 1 and _work(self.result.calls[-1])[:2] == start
        return steps < self.orders.recorded_steps and alike and not cached and self.history[-1] not in self.traced

    def _finish_recording(self) -> None:
        calls, kinds = self.result.calls, set(self.history[-len(self.bounds) :])
        compiled = any(record.compiled for record in calls[self.bounds[0] : -1])
        keep = len(kinds) == 1 and not kinds & self.traced and not compiled
        self.traced |= kinds if keep else set()
        self.misses += not keep
        self.stop(len(calls) - 1, keep)

    def _stops_early(self) -> bool:
        orders = self.orders
        timed = _STEPS_BEFORE_STOPPING if orders.timed_steps is None else orders.timed_steps
        enough = sum(self.steady.values()) >= orders.warmup + timed + orders.recorded_steps
        return orders.stop_early and enough and (bool(self.traced) or not orders.recorded_steps)


class WindowRecording(_Recorder):
    """Trace the calls that an earlier launch picked, and time nothing."""

    def before_call(self, call: Call, begins_step: bool) -> bool:
        index, windows = len(self.result.calls) - 1, self.orders.windows or []
        if self.tracer.running and any(index == window[-1] for window in windows):
            self.stop(index)
        if index >= max(window[-1] for window in windows):
            self.wait_to_be_ended()
        if any(index in window[:-1] for window in windows):
            self.begin_step(call)
        elif self.tracer.running:
            self.span(call)
        elif index < windows[0][0]:
            self.tracer.prepare()
        return True


class WholeRecording(_Recorder):
    """Record from the first module call, which leaves out loading the weights, to the end."""

    def __init__(self, orders: Orders, patches: Switchboard) -> None:
        super().__init__(orders, patches)
        self.in_loop: WeakSet[nn.Module] = WeakSet()

    @contained
    def on_found(self, call: Call, sign: str, missed: int, displaces: bool) -> None:
        running, self.tracer.profiler = self.tracer.profiler, None  # a wrong guess is no reason to stop it
        super().on_found(call, sign, missed, displaces)
        self.tracer.profiler = running

    def before_stage(self, call: Call, stage: str) -> None:
        self.tracer.start()
        # A nameless module between the first steps, such as a ControlNet, belongs to the loop from then on.
        if stage == "other" and "step" in self.tracer.open and (self.steps.index < 2 or call.module in self.in_loop):
            self.in_loop.add(call.module)
        else:
            self.tracer.stage(stage)

    def before_call(self, call: Call, begins_step: bool) -> bool:
        self.tracer.start()
        self.span(call)
        if begins_step or "step" not in self.tracer.open:
            self.tracer.stage("denoiser")
        if begins_step:
            self.begin_step(call)
        return False

    def end_recording(self) -> None:
        if self.result.ended:
            self.stop(len(self.result.calls))

    def report(self) -> None:
        if self.result.ended:  # earlier, its wait for the device would be in the trace
            super().report()


def _work(record: CallRecord) -> tuple[Any, ...]:
    return record.model, tuple(record.shape), record.layers, record.which_layers


def _kind(step: list[CallRecord]) -> Kind:
    return tuple(map(_work, step))


def _layers(kind: Kind) -> int:
    return max(call[2] for call in kind)
