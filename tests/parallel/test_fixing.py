"""`spdiag fix` on hand-written sequence parallelism, from the recording to the recipe."""

import json
import shlex
import socket
import sys
from pathlib import Path

import pytest
from helpers import ROOT, spdiag, spdiag_json

from spdiag import fix
from spdiag.fixes.choice import deserve_another_turn, rounds
from spdiag.fixes.verdicts import Outcome
from spdiag.profiler.program import profile_program
from spdiag.profiler.program.nodes import may_span_nodes
from spdiag.traces.manifest import read_manifest

PROGRAMS = Path(__file__).parent / "programs"
BLOCKING = ROOT / "examples" / "programs" / "blocking.py"


def two_nodes(folder, *program):
    """A script that starts both nodes, as `srun` would. Each has its own temporary folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    lines = []
    for node in range(2):
        (folder / f"tmp{node}").mkdir()
        agent = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
        lines.append(f"TMPDIR=tmp{node} {shlex.quote(sys.executable)} {agent} {shlex.join(map(str, program))}")
    (folder / "job.sh").write_text(f"set -e\n{lines[1]} &\n{lines[0]}\nwait $!\n")
    return ["sh", "job.sh"]


def test_two_torchrun_agents_are_fixed_together(tmp_path):
    command = two_nodes(tmp_path, PROGRAMS / "slow_exchange.py")
    run = profile_program(command, tmp_path / "run", cwd=tmp_path, log=tmp_path / "log")
    assert read_manifest(run).program.nodes == 2
    result = spdiag_json("fix", run, "--yes", "--only", "fused-layout", "--only", "replan", "--only", "overlap-ring")
    outcomes = {outcome["id"]: outcome for outcome in result["fixes"]}
    (kept,) = (outcome for outcome in outcomes.values() if outcome["verdict"] == "kept")
    assert {outcomes[name]["superseded_by"] for name in ("fused-layout", "replan")} == {None, kept["id"]}
    assert set(outcomes["replan"]["raced_ms"]) == {"ring 2", "gather-kv 2"} and "no ring" in str(
        outcomes["overlap-ring"]
    )
    assert result["proof"]["difference"] < 1e-5 and read_manifest(Path(result["fixed_run"])).program.ranks == [0, 1]
    (shipped,) = json.loads(Path(result["recipe"]).read_text())["fixes"]
    assert (shipped["parameters"]["label"], shipped["parameters"]["sites"][0]["name"]) == (
        kept["strategy"],
        "attention",
    )
    assert not list(tmp_path.glob("spdiag-*"))


@pytest.mark.slow
def test_overlap_is_found_and_kept_over_an_emulated_link(tmp_path):
    command = [sys.executable, str(BLOCKING), "ulysses", "--tokens", "3072", "--layers", "1", "--steps", "8"]
    sizes = ["--heads", "8", "--head-size", "16"]
    rank = {"RANK": "0", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": tmp_path, "env": rank, "log": tmp_path / "log", "emulate": True, "link": "0.01"}
    run = profile_program([*command, *sizes], tmp_path / "run", **options)
    offered = {offer["id"] for finding in spdiag_json("analyze", run)["findings"] for offer in finding["fixes"]}
    assert "overlap-ulysses" in offered
    with pytest.MonkeyPatch.context() as patch:
        for name, value in rank.items():
            patch.setenv(name, value)
        report = fix(run, only=["overlap-ulysses"], yes=True)
    (outcome,) = report.fixes
    assert report.basis == "emulated" and outcome.measured and "groups of heads" in outcome.strategy


@pytest.mark.slow
def test_a_strategy_that_pays_only_by_joining_a_compiled_block_is_kept(tmp_path):
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [sys.executable, *ranks, str(PROGRAMS / "split_blocks.py")]
    run = profile_program(command, tmp_path / "run", cwd=tmp_path, log=tmp_path / "log")
    report = fix(run, only=["fused-layout", "compile"], yes=True, progress=print)
    compiled, joined = report.fixes
    assert (compiled.id, compiled.verdict, joined.verdict) == ("compile", "kept", "kept") and compiled.graph_breaks
    assert joined.on_top_of == ("compile",) and report.proof.difference < 1e-5


def judged(name, verdict, breaks=0):
    return Outcome(name, None, None, verdict, "", graph_breaks=breaks)


@pytest.mark.parametrize(
    ("verdicts", "breaks", "again"),
    [
        ("no-gain not-applicable kept", 2, True),
        ("slower slower kept", 2, True),
        ("no-gain no-gain kept", 0, False),
        ("no-gain kept kept", 2, False),
        ("no-gain no-gain slower", 2, False),
        ("changed-output not-applicable kept", 2, False),
    ],
)
def test_strategies_get_one_more_turn_after_blocks_were_compiled_in_pieces(verdicts, breaks, again):
    strategies, (first, second, last) = ["fused-layout", "replan"], verdicts.split()
    outcomes = [judged("fused-layout", first), judged("replan", second), judged("compile", last, breaks)]
    assert deserve_another_turn([strategies, ["compile"]], outcomes) == strategies * again
    assert not deserve_another_turn([["compile"], strategies], outcomes)


def test_strategies_are_rivals_only_in_a_program_and_follow_the_kernel():
    fixes = ["overlap-ring", "compile", "fused-layout", "cudnn", "skip-exchange"]
    assert rounds([], fixes) == [["overlap-ring"], ["fused-layout"], ["cudnn"], ["skip-exchange"], ["compile"]]
    raced = [["cudnn"], ["skip-exchange"], ["overlap-ring", "fused-layout"], ["compile"]]
    assert rounds([], fixes, in_program=True) == raced


def test_a_cluster_launcher_is_seen_in_a_script(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NUM_NODES", raising=False)
    (tmp_path / "job.sh").write_text("srun torchrun generate.py\n")
    assert may_span_nodes(["bash", "job.sh"], tmp_path) and not may_span_nodes(["torchrun", "rerun.py"], tmp_path)


def test_a_link_is_refused_for_ranks_with_their_own():
    run = ROOT / "tests" / "data" / "format1"
    folder = next(path.parent for path in run.rglob("run.json"))
    assert "shared a GPU" in spdiag("fix", folder, "--link", "ib", expect=2).stderr
