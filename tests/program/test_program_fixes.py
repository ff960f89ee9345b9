"""`spdiag fix` on programs: what it keeps is right to the last step, and what is wrong anywhere is not kept."""

import contextlib
import gc
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import ROOT, spdiag, spdiag_json

from spdiag import fix
from spdiag.agent.peers import Peers
from spdiag.agent.rehearsal import Rehearsal, turns
from spdiag.agent.watch import Call
from spdiag.profiler.outputs import output_error
from spdiag.profiler.program import profile_program
from spdiag.traces.manifest import read_manifest, write_manifest

PROGRAMS = Path(__file__).parent / "programs"
FORKED = [sys.executable, str(PROGRAMS / "forked.py")]
LATE = [sys.executable, str(PROGRAMS / "late_changes.py")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forked")
    return profile_program(FORKED, folder / "run", save_outputs=True, cwd=folder)


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return profile_program([*LATE, "plain"], folder / "run", cwd=folder)


def fixed(folder, modes, *only, run=None):
    """Modes that make the same calls as `run` need no recording of their own."""
    run = run or profile_program([*LATE, modes], folder / "run", cwd=folder)
    with contextlib.chdir(folder):
        report = fix(run, only=only or ["flash"], yes=True, command=[*LATE, modes], out=folder / "fixed")
    return report, {outcome.id: outcome for outcome in report.fixes}


@pytest.mark.slow
def test_fix_moves_two_ranks_to_flash_and_saves_the_fixed_run(run, tmp_path):
    result = spdiag_json("fix", run, "--yes", "--only", "flash", "--only", "drop-mask", "--out", tmp_path / "fixed")
    flash, unused = result["fixes"]
    assert flash["verdict"] == "kept" and 0 < flash["difference"] < 1e-5 and flash["pairs"] >= 6 and flash["predicted"]
    assert (unused["verdict"], unused["measured"]) == ("not-applicable", None) and "no mask" in unused["reason"]
    assert result["proof"]["difference"] < 1e-5 and result["proof"]["sensitivity"] > 0
    report = spdiag_json("analyze", result["fixed_run"])
    assert [[entry["backend"] for entry in rank["attention"]] for rank in report["ranks"]] == [["flash"], ["flash"]]
    assert report["proof"] == result

    shown = spdiag("analyze", result["fixed_run"], "--html", tmp_path / "report.html")
    pages = [shown.stdout, spdiag("diff", run, result["fixed_run"]).stdout]
    for page in (*pages, (tmp_path / "report.html").read_text()):
        assert "Run to its end with the recipe" in page and "recipe.json" in page


def test_a_fix_that_is_wrong_on_one_rank_is_rejected(run, monkeypatch):
    monkeypatch.setenv("KERNEL", "wrong")
    assert fix(run, only=["flash"], yes=True).fixes[0].verdict == "changed-output"


def test_a_fix_that_crashes_is_dropped_with_its_error(run, monkeypatch):
    monkeypatch.setenv("KERNEL", "crash")
    (outcome,) = fix(run, only=["flash"], yes=True).fixes
    assert outcome.crashed and outcome.verdict == "not-applicable"
    assert "rank 1 raised RuntimeError: this kernel is broken" in outcome.reason


@pytest.mark.parametrize(
    ("name", "recorded", "advice"),
    [
        ("balance", {}, "cannot patch"),
        ("flash", {"nodes": 2, "all_nodes": False}, "one node"),
        ("flash", {"steps": 0}, "loop"),
    ],
)
def test_what_cannot_be_tried_gets_advice_without_a_launch(run, tmp_path, name, recorded, advice):
    manifest = read_manifest(run)
    for trace in run.glob("*.gz"):
        (tmp_path / trace.name).symlink_to(trace)
    write_manifest(tmp_path, replace(manifest, command=["false"], program=replace(manifest.program, **recorded)))
    assert advice in fix(tmp_path, only=[name], yes=True).fixes[0].reason


def test_timing_only_runs_of_an_unseeded_program_compare_bit_exact(run, tmp_path):
    again = profile_program(FORKED, tmp_path / "again", recorded_steps=0, save_outputs=True, cwd=tmp_path)
    assert len(read_manifest(again).step_ms) == 11
    assert not list(again.glob("*.gz"))
    assert output_error(run, again).relative == 0


def test_many_fixes_share_one_launch_and_the_recipe_is_right_after_late_changes(tmp_path, monkeypatch):
    """The mask changes late, a cache keeps state, and the last steps differentiate through attention."""
    (launches := tmp_path / ".cache").touch()
    monkeypatch.setenv("LAUNCHES", str(launches))
    run = profile_program([*LATE, "mask,cache,jvp", "right.pt"], tmp_path / "run", cwd=tmp_path)
    report, outcomes = fixed(tmp_path, "mask,cache,jvp", "flash", "drop-mask", "cudnn", run=run)
    assert "kept" in (outcomes["flash"].verdict, outcomes["drop-mask"].verdict)
    assert len(launches.read_text().split()) == 1 + 3

    spdiag("run", report.recipe, "--", *LATE, "mask,cache,jvp", tmp_path / "fixed.pt")
    right, result = (torch.load(tmp_path / name) for name in ("right.pt", "fixed.pt"))
    assert 0 < (result - right).norm() / right.norm() < 1e-5


def test_tensors_are_found_in_any_result(tmp_path, plain_run):
    flash = fixed(tmp_path, "object,half", run=plain_run)[1]["flash"]
    assert (flash.verdict, flash.identical) == ("changed-output", False)


def test_a_result_without_tensors_is_never_called_bit_exact(tmp_path, plain_run):
    flash = fixed(tmp_path, "list", run=plain_run)[1]["flash"]
    assert (flash.verdict, flash.identical) == ("not-applicable", False) and "cannot be checked" in flash.reason


@pytest.mark.slow
def test_a_second_model_is_checked_too(tmp_path):
    assert fixed(tmp_path, "second")[1]["flash"].verdict == "changed-output"


@pytest.mark.parametrize(
    ("modes", "why"),
    [pytest.param("chaos", "Any rounding moves it", marks=pytest.mark.slow), ("after,crash", "kernel is broken")],
)
def test_what_goes_wrong_only_over_the_whole_run_is_withdrawn(tmp_path, plain_run, modes, why):
    report, outcomes = fixed(tmp_path, modes, run=plain_run)
    assert outcomes["flash"].verdict != "kept" and "Withdrawn" in outcomes["flash"].reason
    assert why in outcomes["flash"].reason
    assert report.recipe is None and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_gain_between_calls_that_is_nearly_shown_gets_the_pairs_of_a_second_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("spdiag.fixes.program.target.nearly_shown", lambda *_: True)
    command = [sys.executable, str(ROOT / "examples/programs/ddim_loop.py"), "--steps", "30"]
    said = []
    run = profile_program(command, tmp_path / "run", cwd=tmp_path)
    (outcome,) = fix(run, only=["remove-sync"], yes=True, progress=said.append).fixes
    assert said.count("Trying remove-sync") == 2
    assert outcome.identical and 12 <= outcome.pairs <= 16  # a loop of 30 steps holds at most 8


def test_the_sides_take_turns_so_that_a_drift_cancels():
    """A machine that slows down steadily, and a fix that saves a quarter."""
    assert list(islice(turns(), 8)) == [False, True, True, False] * 2
    on, now, executions = [], [0.0], []

    def execute():
        executions.append(bool(on))
        now[0] += (75 if on else 100) * (1 + len(executions) / 1000)

    rehearsal = Rehearsal(
        Call(None, execute, (), {}, None), None, lambda fixes: on.__setitem__(slice(None), fixes), Peers(None, 1)
    )
    rehearsal.clock.now = lambda: now[0]
    baseline_ms, fixed_ms = rehearsal.time([], ["fix"])
    assert len(fixed_ms) == len(baseline_ms) >= 6
    assert sum(fixed_ms) / sum(baseline_ms) == pytest.approx(0.75, rel=1e-3)
    # After each switch, one execution settles before the next is timed.
    assert executions[:7] == [False, False, True, True, True, False, False]


def test_garbage_from_before_is_not_collected_on_the_clock():
    now = [0.0]

    class Costly:
        def __del__(self):
            now[0] += 1000

    def execute():
        now[0] += 100
        gc.collect()

    rehearsal = Rehearsal(Call(None, execute, (), {}, None), None, lambda _: None, Peers(None, 1))
    rehearsal.clock.now, rehearsal.latest_ms = lambda: now[0], {(): 2000, ("fix",): 2000}
    garbage = Costly()
    garbage.cycle = garbage
    gc.collect()
    del garbage
    baseline_ms, fixed_ms = rehearsal.time([], ["fix"])
    assert {*baseline_ms, *fixed_ms} == {100}


def test_a_rehearsed_call_leaves_no_trace_in_any_kind_of_state():
    class Cached(torch.nn.Module):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            self.total += 1
            history.append(self.calls)
            return x.add_(1) * self.calls + len(history) + self.total + torch.rand(1)

    model, history, x = Cached(), [], torch.zeros(2)
    model.total = torch.zeros(1)
    rehearsal = Rehearsal(Call(model, model, (x,), {}, None), model, lambda _: None, Peers(None, 1))
    first, second = rehearsal.result([]), rehearsal.result([])
    assert torch.equal(first[0], second[0]) and torch.equal(model(x).double(), first[0])
