"""Try all of a program's fixes in one launch, and launch again only where its answers do not hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from spdiag.agent.messages import Attempt, Candidate, PatchUse, Point, Wire
from spdiag.errors import ProgramError
from spdiag.fixes.program.launches import Launches
from spdiag.fixes.program.points import choose_points
from spdiag.profiler.program.launch import Launch
from spdiag.profiler.program.request import Request, find_request
from spdiag.specs.fixes import patch_named

_MATERIAL = 0.03  # a fix that moves a call's time less than this may be in another's baseline or not


@dataclass(frozen=True)
class Tried:
    """What one launch showed."""

    launch: Launch
    natural: Request  # the program's own generation in it
    points: list[Point]
    attempts: list[Attempt]

    def of(self, fix: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.fix == fix]

    def use(self, fix: str) -> PatchUse:
        uses = [rank.patches[fix] for rank in self.launch.ranks]
        return next((use for use in uses if use.sites), uses[0])

    def answers(self, fix: str, kept: Sequence[str]) -> bool:
        """Whether it timed `fix` on top of `kept`. The agent had to decide from one point what is judged from all."""
        candidates = {candidate.fix: candidate for candidate in self.launch.orders.candidates}
        if fix not in candidates or candidates[fix].kept or any(name not in candidates for name in kept):
            return False
        for attempt in (attempt for attempt in self.of(fix) if attempt.fixed_ms):
            if _compiles_around_site([fix, *attempt.base]) != _compiles_around_site([fix, *kept]):
                return False
            for other in {*attempt.base} ^ {*kept}:
                there = [a for a in self.of(other) if a.point == attempt.point and a.fixed_ms]
                if any(abs(math.log(median(a.fixed_ms) / median(a.baseline_ms))) > _MATERIAL for a in there):
                    return False
                if candidates[other].kept and other in attempt.base:
                    return False
        return True


def _compiles_around_site(fixes: Sequence[str]) -> bool:
    """A patched site keeps a block in one graph, so the two together can gain far more than each alone."""
    return "compile" in fixes and any(patch_named(fix).at_site for fix in fixes)


class Trials:
    def __init__(
        self, launches: Launches, site: str | None, emulate: bool = False, timed: bool = True, wire: Wire | None = None
    ) -> None:
        self.launches, self.site, self.emulate, self.timed, self.wire = launches, site, emulate, timed, wire
        self.order: list[str] = []
        self.done: list[Tried] = []
        self.crashes: dict[str, str] = {}
        self._repeats: dict[str, Trials] = {}

    def showing(self, fix: str, kept: Sequence[str]) -> Tried | None:
        """A launch that tried `fix` on top of `kept`. None if the fix crashes the program."""
        found = next((tried for tried in reversed(self.done) if tried.answers(fix, kept)), None)
        while found is None and fix not in self.crashes:
            rest = [name for name in self.order[self.order.index(fix) :] if name not in {*self.crashes, *kept}]
            try:
                self.done.append(found := self._launch(kept, rest))
            except ProgramError as error:
                if not (guilty := [path.read_text() for path in self.launches.folder.glob("*.trying")]):
                    raise
                # Ranks try the fixes in step, so of two names the later belongs to a rank that was ahead.
                self.crashes[min(guilty, key=self.order.index)] = str(error)
        return found

    def repeated(self, fix: str) -> Tried | None:
        """A second launch that tried `fix`, alone."""
        if fix not in self._repeats:
            self.launches.progress(f"{fix} seems to pay, but one loop is too short to be sure")
            self._repeats[fix] = Trials(self.launches, self.site, self.emulate, self.timed, self.wire)
            self._repeats[fix].order = [fix]
        return self._repeats[fix].showing(fix, ())

    def parameters(self, fix: str) -> dict[str, Any]:
        """What the fix chose when it was last tried."""
        return next((tried.use(fix).parameters for tried in reversed(self.done) if tried.of(fix)), {})

    def _given(self, fix: str) -> dict[str, Any]:
        """A strategy that has won its race stays the same in later launches."""
        if not patch_named(fix).at_site:
            return {}
        return self.parameters(fix) | ({"site": self.site} if self.site else {})

    def _launch(self, kept: Sequence[str], fixes: Sequence[str]) -> Tried:
        facts = self.launches.manifest.program
        points = choose_points(facts, 1 if self.emulate else len(facts.ranks))
        points = [replace(point, timed=point.timed and self.timed) for point in points]
        candidates = [
            Candidate(
                name, patch_named(name).exactness, list(patch_named(name).rivals), name in kept, self._given(name)
            )
            for name in (*kept, *fixes)
        ]
        purpose = f"Trying {', '.join(fixes)}" + f" on top of {', '.join(kept)}" * bool(kept)
        purpose += ", on rank 0 emulated alone" * self.emulate
        emulation = {"emulate": True, "wire": self.wire} if self.emulate else {}
        done = self.launches.run(purpose, candidates=candidates, points=points, **emulation)
        if (natural := find_request(done, None if facts.server else facts.generation)) is None:
            raise ProgramError("the program ran no denoising loop this time")
        return Tried(done, natural, points, max((rank.attempts for rank in done.ranks), key=len))
