"""Try a run's fixes, each on top of those already kept, and save the fixed run with its proof."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from spdiag.agent.patches import has_patch
from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.report import Range
from spdiag.errors import ProgramError, SpdiagError
from spdiag.fixes import recipe
from spdiag.fixes.choice import can_apply, deserve_another_turn, hunches, predicted_gain, rounds, worthless
from spdiag.fixes.program.launches import Launches
from spdiag.fixes.program.target import ProgramTarget
from spdiag.fixes.reference import ReferenceTarget
from spdiag.fixes.trial import Finished, Proof, Target, Withdrawn
from spdiag.fixes.verdicts import Outcome, judge
from spdiag.profiler.credentials import REDACTED, redact
from spdiag.profiler.processes import exit_on_termination
from spdiag.profiler.progress import Progress, quiet
from spdiag.profiler.reference.launch import under_torchrun
from spdiag.profiler.runfolder import destination, is_free, publish, staging_for, unused
from spdiag.profiler.scratch import scratch_folder, writing
from spdiag.profiler.wires import wire_named
from spdiag.specs.engines import PLAIN_TORCH, REFERENCE
from spdiag.specs.fixes import fix_named
from spdiag.specs.hardware import find_gpu
from spdiag.traces.load import load_run
from spdiag.traces.manifest import Manifest, read_manifest, write_manifest

PROOF_NAME = "fix.json"
Predict = Callable[[str, Sequence[str]], Range | None]


@dataclass(frozen=True)
class FixReport:
    """The JSON of `spdiag fix`, field for field."""

    source: str
    basis: Literal["measured", "emulated"]  # of the measured gains; ranks that share a GPU never give one
    fixes: list[Outcome]
    total: Range | None = None  # the measured gains of the fixes kept in the loop, compounded
    fixed_run: str | None = None
    change: str | None = None  # the line to run from now on
    notes: list[str] = field(default_factory=list)
    schema: int = 1
    recipe: str | None = None
    proof: Proof | None = None


def fix(
    run: str | Path,
    *,
    only: Sequence[str] = (),
    out: str | Path | None = None,
    yes: bool = False,
    confirm: Callable[[str], bool] | None = None,
    progress: Progress = quiet,
    allow_approximate: bool = False,
    command: Sequence[str] | None = None,
    request: str | None = None,
    site: str | None = None,
    link: str | None = None,
) -> FixReport:
    """Apply each fix that the run's findings offer, or `only` these, and keep those that are right and faster.

    The fixed run goes to `out`, by default RUN-fixed. A command stored in the run is run only with `yes`,
    or if `confirm` returns True when shown it. `command` takes its place, and `request` that of the stored line which
    sends a server its request. `site` names the function that does sequence-parallel attention. `link` is the one to
    emulate for the timings of ranks that shared a GPU, by default that GPU's usual one.
    """
    run, only = Path(run), [fix_named(name).id for name in dict.fromkeys([only] if isinstance(only, str) else only)]
    if under_torchrun():
        raise SpdiagError("`spdiag fix` starts its own ranks; run it without torchrun")
    manifest = read_manifest(run)
    if link and not manifest.shared_gpu:
        raise SpdiagError(f"--link is for ranks that shared a GPU; {run} is timed on the links that it was recorded on")
    if site and manifest.config:
        raise SpdiagError("--site applies to your own program, not to the reference implementation")
    gpu = find_gpu(manifest.devices[0]) if manifest.shared_gpu and manifest.devices else None
    link = link or (gpu.default_link if gpu else None)
    wire = wire_named(link, gpu) if link else None
    if out is None:
        named = run if run.name not in ("", "..") else run.resolve()
        out = unused(named.with_name(f"{named.name}-fixed"))
    elif not is_free(out):
        raise SpdiagError(f"{out} exists already; choose another --out")
    out = destination(out, "fixed")
    shared = out.absolute().parent if manifest.program.nodes > 1 else None
    with exit_on_termination(), staging_for(out) as folder, scratch_folder(shared) as scratch:
        target: Target
        if manifest.config and not (command or request):
            target = ReferenceTarget(manifest, progress, link)
        else:
            words, cwd, request = _trusted(run, manifest, command, request, yes, confirm, progress)
            launches = Launches(manifest, words, cwd, request, scratch, progress)
            target = ProgramTarget(launches, allow_approximate, site, wire, bool(command))
        progress(f"Analysing {run}")
        analysis = Analysis(load_run([run]))
        report = _tune(analysis, target, only, allow_approximate, folder, out, progress)
        if report.fixed_run:
            with writing(out):
                (folder / PROOF_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
                write_manifest(folder, replace(read_manifest(folder), proof=msgspec.to_builtins(report)))
            publish(folder, out)
    return report


def saved_proof(stored: dict[str, Any]) -> FixReport:
    """What `spdiag fix` showed, from a fixed run's manifest."""
    try:
        return msgspec.convert(stored, FixReport)
    except msgspec.ValidationError as error:
        raise SpdiagError(f"the proof in the run's run.json is damaged ({error}); run `spdiag fix` again") from None


def _trusted(
    run: Path,
    manifest: Manifest,
    command: Sequence[str] | None,
    request: str | None,
    yes: bool,
    confirm: Callable[[str], bool] | None,
    progress: Progress,
) -> tuple[list[str], Path, str | None]:
    """The command, its folder and its request. Run folders get passed around, so what they store needs consent."""
    if isinstance(command, str):
        raise SpdiagError("give the command as a list of words, such as ['python', 'generate.py']")
    if manifest.config or not (command or manifest.command):
        how = "is of the reference implementation, which takes no command" if manifest.config else "stores no command"
        raise SpdiagError(f"{run} {how}; record your program with `spdiag profile -- COMMAND` to try fixes")
    words, stored_request = list(command or manifest.command or []), None if request else manifest.program.request
    # An older run may hold one in full. Shown redacted, the command could hide anything there.
    if not command and REDACTED in "".join(redact(words)):
        again = shlex.join(["spdiag", "fix", str(run), "--", *redact(words)])
        raise SpdiagError(f"the command held a credential, which was not stored; fill it in and run: {again}")
    if stored_request and REDACTED in redact([stored_request])[0]:
        raise SpdiagError("the --request command held a credential, which was not stored; give it again with --request")
    cwd = Path(manifest.cwd or ".").absolute()
    if command and (redact(words) != redact(manifest.command or []) or not cwd.is_dir()):
        cwd = Path.cwd()
    stored = [f"cd {shlex.quote(str(cwd))} && {shlex.join(redact(words))}"] * (not command or cwd != Path.cwd())
    if shown := " & ".join(filter(None, [*stored, stored_request])):
        if yes:
            progress(f"Running the stored command several times: {shown}")
        elif not (confirm and confirm(shown)):
            raise SpdiagError(f"{run} stores a command, which was not run; if you trust it, add --yes: {shown}")
    return words, cwd, request or stored_request


def _tune(
    analysis: Analysis,
    target: Target,
    only: Sequence[str],
    approximate: bool,
    folder: Path,
    out: Path,
    progress: Progress,
) -> FixReport:
    manifest = analysis.run.manifest or Manifest()
    plan, notes = rounds(analysis.report.findings, only, hunches(analysis), not manifest.config), []
    if unasked := [
        name for names in plan for name in names if fix_named(name).approximates and not (approximate or only)
    ]:
        notes.append(f"Not tried, as it changes the output: {', '.join(unasked)}. --allow-approximate tries it.")
    plan = _without(plan, unasked)
    failed = {name for names in plan for name in names if not manifest.config and not has_patch(name)}

    def predict(name: str, kept: Sequence[str]) -> Range | None:
        return None if manifest.shared_gpu else predicted_gain(analysis, name, kept)

    finished, withdrawn, skipped = None, dict[str, Outcome](), {} if only else worthless(analysis, plan, failed)
    say_once = cache(progress)  # a later round comes to most verdicts again
    while finished is None:
        outcomes = try_fixes(target, target.prepare(_without(plan, [*withdrawn, *skipped])), predict, say_once)
        kept = {outcome.id: outcome for outcome in outcomes if outcome.verdict == "kept"}
        untried = [_not_tried(name, gain) for name, gain in skipped.items()]
        # What was worthless after another fix may not be, now that the other has failed.
        failed |= {*withdrawn, *(outcome.id for outcome in outcomes if outcome.id not in kept)}
        if revived := skipped and skipped.keys() - worthless(analysis, plan, failed):
            skipped = {name: gain for name, gain in skipped.items() if name not in revived}
        elif manifest.world_size > 1 and (again := deserve_another_turn(plan, [*outcomes, *untried])):
            plan = [*_without(plan, again), again]
            skipped = {name: gain for name, gain in skipped.items() if name not in again}
        elif not kept:
            break
        elif isinstance(result := target.finish(list(kept), folder, out), Withdrawn):
            progress(f"{result.fix} is withdrawn. {result.reason}")
            withdrawn[result.fix] = _withdrawn(kept[result.fix], result)
        else:
            finished = result
    outcomes += [*withdrawn.values(), *untried]
    outcomes = [_advised(outcome, analysis, finished) for outcome in outcomes]
    basis: Literal["measured", "emulated"] = "emulated" if manifest.emulated or manifest.shared_gpu else "measured"
    report = FixReport(analysis.run.source, basis, outcomes, notes=notes)
    if finished is None:
        return report
    return replace(
        report,
        total=_compound([outcome for outcome in kept.values() if outcome.stage != "vae"]),
        fixed_run=str(out) if any(folder.iterdir()) else None,
        change=finished.change,
        notes=notes + finished.notes,
        recipe=str(out / recipe.FILE_NAME) if finished.proof else None,
        proof=finished.proof,
    )


def _without(plan: Sequence[Sequence[str]], names: Sequence[str]) -> list[list[str]]:
    return [rest for rivals in plan if (rest := [name for name in rivals if name not in names])]


def try_fixes(
    target: Target, plan: Sequence[Sequence[str]], predict: Predict, progress: Progress = quiet
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    kept: list[str] = []
    for alternatives in plan:
        tried = []
        for name in alternatives:
            try:
                trial = target.attempt(name, tuple(kept))
            except ProgramError as error:
                raise ProgramError(f"the run fails even without {name}: {error}") from None
            tried.append(judge(name, trial, predict(name, tuple(kept)), kept))
        winners = [outcome for outcome in tried if outcome.verdict == "kept"]
        if best := max(winners, key=lambda o: o.measured.expected if o.measured else 0.0, default=None):
            kept.append(best.id)
            tried = [_superseded(o, best) if o in winners and o is not best else o for o in tried]
        for outcome in tried:
            progress(f"{outcome.id}: {outcome.standing}")
        outcomes += tried
    return outcomes


def _superseded(outcome: Outcome, winner: Outcome) -> Outcome:
    close = outcome.measured and winner.measured and outcome.measured.high >= winner.measured.low
    lead = "measured faster still, though their ranges overlap" if close else "is faster still"
    reason = f"It is faster than the baseline, but its alternative {winner.id} {lead}. {outcome.reason}"
    return replace(outcome, verdict="no-gain", reason=reason, superseded_by=winner.id)


def _not_tried(name: str, gain: Range) -> Outcome:
    reason = f"Not tried: after the others it is predicted to save {max(gain.high, 0.0):.1%} at most."
    return Outcome(name, gain, None, "no-gain", f"{reason} --only {name} tries it.")


def _withdrawn(outcome: Outcome, result: Withdrawn) -> Outcome:
    return replace(
        outcome,
        verdict="not-applicable" if result.crashed else "changed-output",
        reason=f"Withdrawn. {result.reason}",
        crashed=result.crashed,
        difference=result.proof.difference if result.proof else None,
        sensitivity=result.proof.sensitivity if result.proof else None,
        identical=False,
    )


def _advised(outcome: Outcome, analysis: Analysis, finished: Finished | None) -> Outcome:
    """With what the findings say of it, and after how many requests its setup has paid."""
    offers = {offer.id: offer for finding in analysis.report.findings for offer in finding.fixes}
    offer, request = offers.get(outcome.id), analysis.report.request
    if offer and not can_apply(outcome.id):
        return replace(outcome, reason=f"{outcome.reason} {offer.summary}")
    if outcome.verdict != "kept" or not finished:
        return outcome
    if offer and analysis.report.engine not in (None, REFERENCE) and offer.switch != PLAIN_TORCH.switches.get(offer.id):
        outcome = replace(outcome, switch=offer.switch)
    if (
        outcome.setup_s
        and request
        and outcome.baseline_ms
        and outcome.fixed_ms
        and outcome.baseline_ms > outcome.fixed_ms
    ):
        pays = math.ceil(outcome.setup_s * 1e3 / ((outcome.baseline_ms - outcome.fixed_ms) * request.steps))
        cost = f"Compiling took {outcome.setup_s:,.0f} s, which pays after {pays:,} request{'s' * (pays > 1)}."
        outcome = replace(outcome, pays_after=pays, reason=f"{outcome.reason} {cost}")
    return outcome


def _compound(kept: Sequence[Outcome]) -> Range | None:
    """Each gain is a share of what the one before left, so the remainders multiply."""
    left = [1.0, 1.0, 1.0]
    for outcome in kept:
        if outcome.measured is None:
            return None
        left = [share * (1 - gain) for share, gain in zip(left, astuple(outcome.measured), strict=True)]
    return Range(*(1 - share for share in left)) if kept else None
