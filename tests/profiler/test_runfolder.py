import subprocess
from pathlib import Path

import pytest

from spdiag.errors import SpdiagError
from spdiag.profiler.runfolder import destination, git_commit, new_manifest, staged


def write_run(out, text, ranks=1, **options):
    with staged(out, **options) as folder:
        for name in ["run.json", *(f"rank{rank}.pt.trace.json.gz" for rank in range(ranks))]:
            (folder / name).write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_failure_leaves_the_old_run_and_nothing_else(tmp_path):
    write_run(tmp_path / "run", "old")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "run", overwrite=True) as folder:
        (folder / "run.json").write_text("new")
        raise KeyboardInterrupt
    assert names(tmp_path) == ["run"]
    assert (tmp_path / "run" / "run.json").read_text() == "old"


def test_overwriting_needs_asking_drops_old_ranks_and_keeps_the_users_files(tmp_path):
    run = tmp_path / "run"
    write_run(run, "old", ranks=2)
    (run / "notes.txt").write_text("mine")
    with pytest.raises(SpdiagError, match="--overwrite"):
        write_run(run, "new")
    write_run(run, "new", overwrite=True)
    assert names(tmp_path) == ["run"]
    assert names(run) == ["notes.txt", "rank0.pt.trace.json.gz", "run.json"]
    assert (run / "run.json").read_text() == "new"


def test_what_is_not_a_run_is_never_replaced(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "thesis.txt", tmp_path / "thesis.txt" / "run"):
        with pytest.raises(SpdiagError):
            write_run(out, "new", overwrite=True)
    assert names(tmp_path) == ["thesis.txt"]


def test_two_recordings_racing_for_one_name_both_survive(tmp_path):
    with pytest.raises(SpdiagError, match="run-2"), staged(tmp_path / "run") as folder:
        (folder / "run.json").write_text("slow")
        write_run(tmp_path / "run", "quick")
    assert [(tmp_path / name / "run.json").read_text() for name in names(tmp_path)] == ["quick", "slow"]


def test_default_folders_are_new_and_stay_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(destination(None, "../my script"), "first")
    assert destination(None, "../my script") == Path("runs/my-script-2")


def test_manifest_names_the_commit_and_the_nccl_settings(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    assert git_commit(tmp_path) is None
    (tmp_path / "model.py").write_text("a")
    git("add", ".")
    git("commit", "-m", "First")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    manifest = new_manifest(cwd=str(tmp_path))
    assert (manifest.git_commit, manifest.nccl["NCCL_P2P_DISABLE"]) == (git("rev-parse", "HEAD"), "1")
    (tmp_path / "model.py").write_text("b")
    assert git_commit(tmp_path) == f"{manifest.git_commit}-dirty"
