"""A user's program as the thing that `spdiag fix` tunes."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spdiag.agent.messages import Wire
from spdiag.agent.patches import has_patch
from spdiag.errors import SpdiagError
from spdiag.fixes import recipe
from spdiag.fixes.program.launches import Launches
from spdiag.fixes.program.points import checked, rehearsal_seconds, step_times, switched_pairs
from spdiag.fixes.program.proof import Prover
from spdiag.fixes.program.trials import Trials, Tried
from spdiag.fixes.trial import Finished, Skipped, Trial, Withdrawn
from spdiag.fixes.verdicts import nearly_shown
from spdiag.profiler.credentials import redact
from spdiag.profiler.vault import describe_protection
from spdiag.specs.fixes import patch_named
from spdiag.traces.manifest import read_manifest

_LAUNCHES = 3  # the trials, the whole run with the recipe, and one for the sensitivity
_COMPILE_S = 60


class ProgramTarget:
    def __init__(
        self,
        launches: Launches,
        allow_approximate: bool = False,
        site: str | None = None,
        wire: Wire | None = None,
        new_command: bool = False,
    ) -> None:
        self.launches, self.allow_approximate, self.new_command = launches, allow_approximate, new_command
        shared = launches.manifest.shared_gpu
        self.trials = Trials(launches, site, timed=not shared)
        # Ranks that share a GPU take turns on it, so their timings say nothing.
        self.timings = Trials(launches, site, emulate=True, wire=wire) if shared else self.trials
        self.prover: Prover | None = None

    def prepare(self, rounds: Sequence[Sequence[str]]) -> list[list[str]]:
        """A fix between the calls is timed in the program's own steps, which carry no other, so it comes first."""
        places = {"scheduler": -1, "vae": 1}
        ordered = sorted(map(list, rounds), key=lambda names: places.get(_acts_on(names[0]), 0))
        fixes = [fix for names in ordered for fix in names if not self._obstacle(fix)]
        if fixes and not self.trials.order:
            self._survey()
            manifest, facts = self.launches.manifest, self.launches.manifest.program
            launches = _LAUNCHES + manifest.shared_gpu + manifest.whole - manifest.emulated
            seconds = launches * facts.seconds + rehearsal_seconds(facts, len(fixes))
            seconds += _COMPILE_S * sum(patch_named(fix).turn > 0 for fix in fixes)
            about = f"{seconds / 60:.0f} minutes" if seconds >= 90 else "a minute"
            self.launches.progress(f"This takes about {about}, in {launches} launches unless a fix fails.")
        self.trials.order = self.timings.order = fixes
        return ordered

    def attempt(self, fix: str, kept: Sequence[str]) -> Trial | Skipped:
        if obstacle := self._obstacle(fix):
            return Skipped(obstacle)
        if not (tried := self.trials.showing(fix, kept)):
            return Skipped(f"The program crashed with it: {self.trials.crashes[fix]}", crashed=True)
        spec, use, attempts = patch_named(fix), tried.use(fix), tried.of(fix)
        if not any(attempt.applied for attempt in attempts):
            why = use.obstacle or f"the program called no {'VAE' if spec.stage == 'vae' else 'model'} that it acts on"
            return Skipped(f"Nothing was changed: {why}. {spec.by_hand}".strip())
        if self.launches.manifest.emulated:
            note = "An emulated rank's output means nothing."
            trial = Trial([], [], 0.0, attempts[0].dtype, outputs_checked=False, note=note)
        elif found := checked(attempts, spec.exactness):
            unchecked = sum(attempt.difference is None for attempt in attempts)
            trial = replace(found, note=f"{unchecked} of {len(attempts)} calls could not be checked." * bool(unchecked))
        else:
            return Skipped(
                "The output cannot be checked: the denoiser returns no finite tensor, or another one each time that "
                "it is given the same input."
            )
        seconds, breaks = use.parameters.get("compile_seconds", 0.0), use.parameters.get("graph_breaks", 0)
        return self._timed(replace(trial, setup_s=seconds, graph_breaks=breaks, in_program=True), fix, kept)

    def _timed(self, trial: Trial, fix: str, kept: Sequence[str]) -> Trial:
        if self.timings is not self.trials:
            over = f"over {self.timings.wire.label}" if self.timings.wire else "without communication"
            trial = replace(trial, note=f"The gain is that of rank 0 emulated alone, {over}.")
        try:
            tried = self.timings.showing(fix, kept)
        except SpdiagError as error:
            return replace(trial, timings_count=False, note=f"Rank 0 could not be emulated either: {error}")
        if tried is None:
            return replace(trial, timings_count=False, note=f"It crashed when emulated: {self.timings.crashes[fix]}")
        baseline_ms, fixed_ms = _times(tried, fix, kept)
        unsure = _acts_on(fix) == "scheduler" and nearly_shown(baseline_ms, fixed_ms)  # a loop holds only so many pairs
        if unsure and (again := self.timings.repeated(fix)):
            more_baseline, more_fixed = switched_pairs(again.natural)
            baseline_ms, fixed_ms = baseline_ms + more_baseline, fixed_ms + more_fixed
        chosen = tried.use(fix).parameters
        trial = replace(trial, strategy=chosen.get("label"), raced_ms=chosen.get("raced_ms", {}))
        return replace(trial, baseline_ms=baseline_ms, fixed_ms=fixed_ms)

    def finish(self, kept: Sequence[str], folder: Path, out: Path) -> Finished | Withdrawn:
        launches, manifest = self.launches, self.launches.manifest
        fixes = {fix: (self.timings if patch_named(fix).is_strategy else self.trials).parameters(fix) for fix in kept}
        self.prover = self.prover or Prover(launches, self.trials.done[0], self.allow_approximate)
        if isinstance(proved := self.prover.prove(fixes), Withdrawn):
            return proved
        run, proof = proved
        fixed = read_manifest(run)
        if manifest.whole and not launches.waits:
            run = launches.record("Recording it whole, as the original was", fixes=fixes, whole=True)
        for entry in run.iterdir():
            if entry.suffix != ".outputs":
                shutil.move(entry, folder)
        proved_on = recipe.ProvedOn(
            fixed.devices[0],
            fixed.world_size,
            {name: version for name, version in fixed.versions.items() if name not in ("spdiag", "python")},
            [recipe.ProvedModel(model.name, model.parameters) for model in fixed.program.models],
        )
        earlier = {fix: manifest.program.fix_parameters.get(fix, {}) for fix in manifest.program.fixes}
        chosen = [recipe.KeptFix(fix, parameters) for fix, parameters in (earlier | fixes).items()]
        made = recipe.Recipe(format=recipe.FORMAT, fixes=chosen, module=manifest.program.module, proved_on=proved_on)
        recipe.write_recipe(folder, made)
        return Finished(self._line_to_run(out / recipe.FILE_NAME), proof)

    def _line_to_run(self, path: Path) -> str:
        program = self.launches.program
        here = program.cwd.resolve() == Path.cwd().resolve()
        line = shlex.join(["spdiag", "run", str(path if here else path.absolute()), "--", *redact(program.command)])
        variables = "".join(f"{name}={shlex.quote(value)} " for name, value in program.env.items())
        return variables + line if here else f"cd {shlex.quote(str(program.cwd))} && {variables}{line}"

    def _survey(self) -> None:
        """An older run, or one that was stopped early, does not show where the kinds of step lie."""
        launches, request = self.launches, self.launches.manifest.request
        launches.progress(describe_protection(launches.program.words, launches.program.cwd, launches.program.written))
        if not launches.manifest.program.calls or not request or not request.complete:
            run = launches.record("Running the program once, to see its whole loop", recorded_steps=0)
            surveyed = read_manifest(run)
            launches.manifest = replace(launches.manifest, program=surveyed.program, request=surveyed.request)
            if not surveyed.program.calls:
                raise SpdiagError("the program ran no denoising loop this time; record it again with --module")

    def _obstacle(self, fix: str) -> str | None:
        spec, facts = patch_named(fix), self.launches.manifest.program
        if not has_patch(fix):
            return f"spdiag cannot patch this into a program. {spec.by_hand}".strip()
        if fix in facts.fixes or {*spec.rivals} & {*facts.fixes}:
            return "This run was recorded with it, or with an alternative to it, already."
        if facts.nodes > 1 and not (facts.all_nodes or self.new_command):
            return f"The stored command starts one node of {facts.nodes}; give one that starts all, after --."
        if facts.denoiser is None or not facts.steps:
            return "The run shows no denoising loop to try it in; record it again with --module."
        return None


def _acts_on(fix: str) -> str:
    spec = patch_named(fix)
    return "scheduler" if spec.between_calls else spec.stage


def _times(tried: Tried, fix: str, kept: Sequence[str]) -> tuple[list[float], list[float]]:
    if _acts_on(fix) == "scheduler":
        return switched_pairs(tried.natural)
    if _acts_on(fix) == "vae":
        return next(((attempt.baseline_ms, attempt.fixed_ms) for attempt in tried.of(fix)), ([], []))
    return step_times(fix, kept, tried.attempts, tried.points, tried.natural)
