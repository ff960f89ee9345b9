"""Planning from recorded runs, and the price of `replan`."""

import shutil
from dataclasses import replace

import pytest
from helpers import H100, spdiag

from spdiag.analyzers.analysis import analyze
from spdiag.analyzers.plan import plan
from spdiag.analyzers.plan.recorded import read_recording
from spdiag.analyzers.plan.replan import price_replan
from spdiag.analyzers.report import BUCKETS, Attention, AttentionShape, Collective, Parallel
from spdiag.errors import SpdiagError
from spdiag.specs.workload import resolve
from spdiag.traces.manifest import Manifest, write_manifest

FLASH = H100 / "wan1.3b-480p-flash"


@pytest.fixture(scope="module")
def ring_report():
    return analyze(H100 / "sp2-ring-flash")


def test_a_diffusers_trace_gives_back_its_unprofiled_step_and_carries_to_other_gpus():
    here = plan(FLASH, guidance=5.0)
    assert (here.model, here.video.tokens, here.attention) == ("wan 1.3b", 32760, "flash")
    assert here.scaling[0].step_ms.expected == pytest.approx(696.4 / 3, rel=0.05)  # timed when it was recorded
    assert here.recommended.cfg == 2 and all(p.cfg == 1 for p in plan(FLASH).plans)
    assert 1.5 < plan(FLASH, gpu="a100").scaling[0].step_ms.expected / here.scaling[0].step_ms.expected < 3


def test_a_reference_run_on_a_shared_gpu_gives_its_shapes_and_no_times(tmp_path):
    video = {"size": "1.3b", "frames": 17, "layers": 2, "preset": "tuned"}
    run = shutil.copytree(H100 / "sp2-ulysses", tmp_path / "run")
    config = resolve(1, **video, ranks=2, share_gpu=True).to_dict()
    write_manifest(run, Manifest(config=config, world_size=2, shared_gpu=True))
    planned = plan(run, gpus=4)
    assert [p.step_ms for p in planned.plans] == [p.step_ms for p in plan(**video, gpus=4).plans]
    assert any("shared a GPU" in note for note in planned.notes)


@pytest.mark.parametrize("name", ["sp2-ulysses", "sp2-ring-flash", "sp2-allgather"])
def test_every_strategy_reveals_the_same_model(name):
    recording = read_recording(analyze(H100 / name), None)
    job = recording.job
    assert (job.model.heads, job.tokens, job.layers * recording.steps, recording.layout.ranks) == (12, 8192, 4, 2)


def test_settings_that_the_run_decides_are_refused():
    assert "comes from the recorded run" in spdiag("plan", FLASH, "--size", "14b", expect=2).stderr
    with pytest.raises(SpdiagError, match="both --resolution and --frames"):
        plan(FLASH, resolution="720p")


def gather_kv_8(report, gbps):
    """40 layers of 40 heads over 32,768 tokens: 10 ms of attention and 10 of other work each, and two all-gathers."""
    shard = 4096 * 5120 * 2
    comm_ms = 80 * 7 * shard / gbps / 1e6
    time_ms = {**dict.fromkeys(BUCKETS, 0.0), "attention": 400, "matmul": 200, "other_compute": 200}
    rank = replace(
        report.ranks[0],
        time_ms={**time_ms, "all_gather": comm_ms},
        attention=[Attention("flash", 40, 400, AttentionShape(1, 40, 4096, 32768, 128, "bf16"), None, "")],
        collectives=[Collective("all_gather", 80, 80 * shard, comm_ms, 0.0, comm_ms, gbps, 0.0)],
    )
    parallel = Parallel("gather_kv", world_size=8, degree=8)
    return replace(report, ranks=[rank], parallel=parallel, wall_ms=800 + comm_ms, steps=1, replay=None), comm_ms


def test_replan_saves_what_ulysses_does_not_send(ring_report):
    report, comm_ms = gather_kv_8(ring_report, gbps=5)
    gain, summary = price_replan(report, None)
    assert "in place of gather-KV 8" in summary and "Ulysses" in summary
    assert gain.expected == pytest.approx(0.75 * comm_ms / report.wall_ms, abs=0.02)  # 8 / 2 times fewer bytes
    assert 0 < gain.low < gain.expected < gain.high < comm_ms / report.wall_ms


def test_replan_promises_nothing_on_two_ranks_that_move_the_same_bytes(ring_report):
    assert price_replan(ring_report, None).gain.expected < 0.03


def test_replan_has_no_price_without_shapes_or_real_links(ring_report):
    report, _ = gather_kv_8(ring_report, gbps=5)
    unshaped = replace(report.ranks[0], attention=[replace(report.ranks[0].attention[0], shape=None)])
    assert price_replan(replace(report, ranks=[unshaped]), None) is None
    assert price_replan(replace(report, basis="shared-gpu"), None) is None
    assert price_replan(replace(report, basis="emulated"), None) is None
