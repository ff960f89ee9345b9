"""Try many fixes in one launch.

At a few calls, which spdiag has picked from every kind of step, each fix is rehearsed on top of those that have paid so
far. The program itself goes on without any, so its final result is the one to compare with later.
"""

from __future__ import annotations

import math
import os
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from . import recognise
from .clock import device_of, wait_for
from .messages import SMALLEST_GAIN, Attempt, CallRecord, Candidate, Orders, Point
from .patching.switchboard import Switchboard
from .peers import Peers
from .rehearsal import Fixes, Rehearsal, Values, log_ratio
from .rounding import UNRELATED, is_right, rounding_limit
from .session import Session, compilations
from .signs import write_failure
from .watch import Call

_CHECKED_STEPS = 4  # a multistep solver reaches its full order within three
_STEPS_A_TURN = 3  # one to settle after the switch, and two to time


class TrialSession(Session):
    counts_layers = False

    def __init__(self, orders: Orders, patches: Switchboard) -> None:
        super().__init__(orders, patches)
        self.counts: Counter[tuple[Any, ...]] = Counter()
        self.reached: set[int] = set()
        self.wrong: set[str] = set()
        self.saved_us: Counter[str] = Counter()  # over the request, by each fix that has paid somewhere
        self.rehearsing = self.check_scheduler = False
        self.between_calls = next((fix for fix in orders.candidates if self._stage(fix) == "scheduler"), None)

    def before_call(self, call: Call, begins_step: bool) -> bool:
        record, held = self.result.calls[-1], False
        self.counts[key := (record.model, *record.shape)] += 1
        for number, point in enumerate(self.orders.points):
            if number not in self.reached and _is_at(point, record) and point.nth == self.counts[key] - 1:
                self.reached.add(number)
                candidates = [fix for fix in self.orders.candidates if self._stage(fix) == "denoiser"]
                self._rehearse(call, call.module, number, point, candidates, self.result.models[record.model].dtype)
                held = self.check_scheduler = True
        return self._take_turns(begins_step) or held

    def after_stage(self, call: Call, stage: str) -> None:
        """The first decode after the last point. A fix that acts on the whole process touches it too."""
        points = self.orders.points
        if call.method == "decode" and points[-1].stage == stage and len(self.reached) == len(points) - 1:
            number, point = len(points) - 1, points[-1]
            self.reached.add(number)
            wide = [fix for fix in self.orders.candidates if not self.patches.patches[fix.fix].confined]
            candidates = [
                fix for fix in wide if (fix.kept or self.saved_us[fix.fix]) and self._stage(fix) == "denoiser"
            ]
            candidates += [fix for fix in self.orders.candidates if self._stage(fix) == stage]
            dtype = recognise.compute_dtype(call.module, device_of(call.latents))
            self._rehearse(call, call.module, number, point, candidates, dtype)

    def before_scheduler(self, scheduler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.between_calls and not self.rehearsing and (self.check_scheduler or self.steps.index < _CHECKED_STEPS):
            self.check_scheduler, self.result.calls[-1].disturbed = False, True
            call = Call(scheduler, lambda *a, **k: type(scheduler).step(scheduler, *a, **k), args, kwargs, None)
            point = Point("scheduler", self.orders.points[0].ranks, timed=False)
            self._rehearse(call, scheduler, None, point, [self.between_calls], "float32")

    def _keep(self, label: str, value: Any) -> None:
        if not self.rehearsing:
            super()._keep(label, value)

    def _take_turns(self, begins_step: bool) -> bool:
        """A fix that acts between the calls is switched on and off in the program's own steps, once it has passed."""
        fix, calls = self.between_calls, self.result.calls
        passed = any(attempt.applied for attempt in self.result.attempts if attempt.point is None) or (fix and fix.kept)
        if not fix or not passed or self.steps.index < _CHECKED_STEPS:
            return False
        on = fix.fix not in self.wrong and (self.steps.index - _CHECKED_STEPS + 1) // _STEPS_A_TURN % 2 == 1
        calls[-1].switched = [fix.fix] * on
        if switching := begins_step and calls[-2].switched != calls[-1].switched:
            wait_for(self.device)
            self.path("trying").write_text(fix.fix) if on else self.path("trying").unlink(missing_ok=True)
        self.patches.enable([*self.orders.fixes, *calls[-1].switched])
        return switching

    def _stage(self, candidate: Candidate) -> str:
        return self.patches.patches[candidate.fix].stage

    def _rehearse(
        self, call: Call, owner: Any, number: int | None, point: Point, candidates: list[Candidate], dtype: str
    ) -> None:
        """An exception ends the process: the other ranks may be waiting in a collective, and CUDA's errors stay."""
        if not (candidates := [fix for fix in candidates if fix.fix not in self.wrong]):
            return
        enabled, self.rehearsing = list(self.patches.enabled), True
        peers = Peers(Path(self.orders.folder, f"{point.stage}-{number}-{self.steps.index}"), point.ranks)
        try:
            rehearsal = Rehearsal(call, owner, partial(self._switch, owner, point.stage), peers)
            self._try_each(rehearsal, candidates, partial(Attempt, point=number, dtype=dtype), point, dtype)
        except Exception as error:
            traceback.print_exception(error)
            write_failure(Path(self.orders.folder), error)
            os._exit(1)
        self.patches.enable(enabled)
        for candidate in candidates:
            if not candidate.kept and not self._leads(candidate):
                self.patches.release(candidate.fix)
        self.path("trying").unlink(missing_ok=True)
        self.rehearsing, self.compilations = False, compilations()

    def _switch(self, model: Any, stage: str, fixes: Fixes) -> None:
        self.patches.enable([*self.orders.fixes, *fixes])
        if stage != "scheduler":
            self.patches.adopt(model, stage)

    def _try_each(
        self, rehearsal: Rehearsal, candidates: list[Candidate], new: Callable[..., Attempt], point: Point, dtype: str
    ) -> None:
        right = rehearsal.result([])
        noise = rehearsal.difference(right, rehearsal.result([]))
        sensitivity = rehearsal.difference(right, rehearsal.result([], nudge=dtype))
        checkable = noise is not None and sensitivity is not None and noise < UNRELATED / 5 and not self.orders.emulate
        noise, sensitivity = (min(value or 0.0, 1e9) for value in (noise, max(sensitivity or 0.0, noise or 0.0)))
        results: dict[tuple[str, ...], Values] = {(): right}
        for place, candidate in enumerate(candidates):
            fix, earlier = candidate.fix, [other for other in candidates[:place] if other.fix not in candidate.rivals]
            if candidate.kept:
                continue
            base = [other for other in earlier if other.kept or self._leads(other)]
            names = tuple(other.fix for other in base)
            if names not in results:
                results[names] = rehearsal.result(names)
            self.path("trying").write_text(fix)
            result = results[(*names, fix)] = rehearsal.result([*names, fix])
            for _ in range(self.patches.patches[fix].warm_up_calls):
                again = results[(*names, fix)] = rehearsal.result([*names, fix])
            change = _worst(rehearsal.difference(results[names], other) for other in (result, again))
            difference = _worst(rehearsal.difference(right, other) for other in (result, again))
            if any(other.exactness == "changes-output" for other in base):
                difference = change
            applied = any(rehearsal.peers.gather(bool(self.patches.patches[fix].use.sites)))
            attempt = new(fix=fix, base=list(names), applied=applied, noise=noise, sensitivity=sensitivity)
            self.result.attempts.append(attempt)
            if checkable:
                attempt.difference, attempt.change = (-1 if math.isinf(d) else d for d in (difference, change))
                if not is_right(candidate.exactness, difference, change, noise, rounding_limit(sensitivity, dtype)):
                    self.wrong.add(fix)
            timed = point.timed and applied and fix not in self.wrong and self._stage(candidate) == point.stage
            if timed and (checkable or self.orders.emulate):
                attempt.baseline_ms, attempt.fixed_ms = rehearsal.time(names, [*names, fix])
                mean, error = log_ratio(attempt.baseline_ms, attempt.fixed_ms)
                if mean + 3 * error < -SMALLEST_GAIN:
                    # Rivals share one figure for their baseline, whose timings can vary more than they differ.
                    self.saved_us[fix] += round(point.calls * 1e3 * rehearsal.agreed_ms(names) * -math.expm1(mean))

    def _leads(self, candidate: Candidate) -> bool:
        """It is right so far, has paid, and no rival has paid more."""
        paid = [fix for fix in sorted([candidate.fix, *candidate.rivals]) if self.saved_us[fix] > 0]
        return candidate.fix == max(
            (f for f in paid if f not in self.wrong), key=self.saved_us.__getitem__, default=None
        )


def _is_at(point: Point, call: CallRecord) -> bool:
    """The shape is one rank's, and ranks may hold slightly different shares of the sequence."""
    slack = [point.ranks - 1 + (point.ranks > 1) * size // 20 if size > 8 else 0 for size in point.shape]
    same_model = point.stage == "denoiser" and point.model == call.model and len(point.shape) == len(call.shape)
    return same_model and all(abs(a - b) <= most for a, b, most in zip(point.shape, call.shape, slack, strict=True))


def _worst(differences: Any) -> float:
    return max(difference or 0.0 for difference in differences)
