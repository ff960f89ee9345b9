import json
import random

import pytest
from helpers import H100, spdiag, spdiag_json
from machine import BF16, Cluster, ring, ulysses

from spdiag import analyze
from spdiag.analyzers.report import BUCKETS
from spdiag.specs.kernels import identify_kernel


def test_known_run_is_charged_to_the_right_buckets(tmp_path):
    cluster = Cluster()
    gpu = cluster.ranks[0]
    gpu.matmul(1000)
    gpu.copy(200, [4, 4])
    gpu.copy(50, [4, 4], (BF16, "float"))  # a cast is not layout
    gpu.attention(2000)
    gpu.item()
    gpu.host += 500
    gpu.matmul(1000)
    rank = cluster.analyse(tmp_path).report.ranks[0]
    expected = {
        "matmul": 2,
        "layout": 0.2,
        "other_compute": 0.05,
        "attention": 2,
        "idle_sync": 0.511,
        "idle_other": 0.003,
    }
    assert rank.time_ms == pytest.approx(dict.fromkeys(BUCKETS, 0) | expected)
    assert rank.attention[0].tflops == pytest.approx(4 * 12 * 4096**2 * 128 / 2e-3 / 1e12)
    assert [(cost.serves, cost.ms) for cost in rank.layout] == [("attention", 0.2)]


@pytest.mark.parametrize("seed", range(10))
def test_overlapping_streams_agree_with_counting_microseconds(tmp_path, seed):
    rng, cluster = random.Random(seed), Cluster()
    names = {"attention": "flash_fwd_kernel", "matmul": "sgemm", "other_comm": "ncclDevKernel_AllReduce"}
    covered = {bucket: set() for bucket in names}
    for stream in range(3):
        now = 0
        for _ in range(12):
            bucket, start = rng.choice(list(names)), now + rng.randrange(40)
            now = start + rng.randrange(1, 60)
            cluster.ranks[0].run(names[bucket], rng.randrange(10**9), start, now, stream)
            covered[bucket] |= set(range(start, now))
    rank = cluster.analyse(tmp_path).report.ranks[0]
    taken = set()
    for bucket, ticks in covered.items():
        assert rank.time_ms[bucket] == pytest.approx(len(ticks - taken) / 1e3)
        taken |= ticks
    assert rank.busy_ms == pytest.approx(len(taken) / 1e3)
    assert rank.comm_ms == pytest.approx(len(covered["other_comm"]) / 1e3)
    assert sum(rank.time_ms.values()) == pytest.approx(rank.span_ms)


def test_waiting_and_bus_bandwidth(tmp_path):
    def delay(cluster, layer):
        cluster.ranks[3].pointwise(700)

    first, *_, late = ulysses(4, before_layer=delay).analyse(tmp_path).report.ranks
    (calls,) = first.collectives
    assert (calls.kind, calls.calls, calls.bytes) == ("all_to_all", 8, 16_000_000)
    assert calls.transfer_ms == pytest.approx(0.8)
    assert calls.wait_ms == pytest.approx(2.8)
    assert late.collectives[0].wait_ms == 0
    assert calls.bus_gbps == pytest.approx(2e6 * 3 / 4 / 100e-6 / 1e9)


def test_clock_error_between_hosts_is_taken_out(tmp_path):
    cluster = ulysses(2)
    cluster.ranks[1].clock_error, cluster.ranks[1].host_name = 25_000, "other"
    report = cluster.analyse(tmp_path).report
    assert report.ranks[1].clock_offset_ms == pytest.approx(25)
    assert report.wall_ms == pytest.approx(cluster.wall / 1e3)
    assert report.ranks[0].collectives[0].wait_ms == 0


def test_a_lone_rank_claims_no_waiting(tmp_path):
    report = ulysses(4).analyse(tmp_path, only=1).report
    assert report.ranks[0].collectives[0].wait_ms is None
    assert "missing-ranks" in [warning.id for warning in report.warnings]


@pytest.mark.parametrize("size", [2, 4, 8])
def test_degrees(tmp_path, size):
    by_ring, by_ulysses = ring(size).analyse(tmp_path / "r").report, ulysses(size).analyse(tmp_path / "u").report
    assert (by_ring.parallel.strategy, by_ring.parallel.ring, by_ring.parallel.ulysses) == ("ring", size, 1)
    assert (by_ulysses.parallel.strategy, by_ulysses.parallel.ulysses) == ("ulysses", size)
    assert by_ring.ranks[0].collectives[0].bytes == 3 * (size - 1) * 2_000_000


@pytest.mark.parametrize("name", ["allreduce", "_allgather_base", "all_to_allv"])
def test_tensor_weight_and_expert_traffic_is_not_sequence_parallelism(tmp_path, name):
    cluster = Cluster(2)
    for _ in range(4):
        for step in ("matmul", "attention", "matmul"):
            cluster.each(step, 500)
        cluster.collective(100, name)
    assert cluster.analyse(tmp_path).report.parallel.strategy == "other"


def test_steps_are_inferred_and_tile_the_span(tmp_path):
    report = ulysses(layers=5).analyse(tmp_path).report
    assert (report.steps, report.steps_inferred) == (5, True)
    assert [step.time_ms["attention"] for step in report.ranks[0].steps] == pytest.approx([3] * 5)


@pytest.mark.parametrize(
    ("name", "role", "detail"),
    [
        ("triton_poi_fused__scaled_dot_product_flash_attention_cat_transpose_view_10", "other", ""),
        ("triton_poi_fused_clone_permute_view_3", "layout", ""),
        ("void vllm::reshape_and_cache_flash_kernel<float>", "other", ""),
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<", "attention", "flash3"),
        ("void qk_int8_sv_f8_attn_kernel<128u>", "attention", "sage"),
        ("_attn_fwd_sparse", "attention", "vsa"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_gemm<cutlass::layout::RowMajor>>", "matmul", ""),
        ("rcclGenericKernel", "comm", ""),
        ("vsa_tile_layout", "layout", ""),
        ("all_to_all_pack_layout", "layout", ""),
    ],
)
def test_kernel_names(name, role, detail):
    assert identify_kernel(name)[1:3] == (role, detail)


@pytest.mark.parametrize(
    ("name", "strategy", "kind"),
    [
        ("sp2-ulysses", "ulysses", "all_to_all"),
        ("sp2-ring-flash", "ring", "ring_p2p"),
        ("sp2-allgather", "gather_kv", "all_gather"),
    ],
)
def test_recorded_strategies(name, strategy, kind):
    report = analyze(H100 / name)
    assert report.parallel.strategy == strategy
    assert [entry.kind for entry in report.ranks[0].collectives] == [kind]


def test_the_terminal_report_fits_a_screen_and_json_stands_alone():
    assert len(spdiag("analyze", H100 / "wan1.3b-480p-efficient").stdout.splitlines()) <= 40
    report = spdiag_json("analyze", H100 / "sp2-ulysses")
    assert report["schema"] == 1
    assert tuple(report["ranks"][0]["time_ms"]) == BUCKETS


def test_names_from_a_trace_stay_text(tmp_path):
    cluster = Cluster(gpu=("[bold red]\x1b]0;title\x07[/oops]", 9, 0))
    cluster.each("matmul")
    cluster.analyse(tmp_path)
    shown = spdiag("analyze", tmp_path, "--full").stdout
    assert "[bold red]" in shown
    assert "\x1b" not in shown


def test_an_export_never_replaces_an_input(tmp_path):
    ulysses().analyse(tmp_path)
    assert "among the inputs" in spdiag("analyze", tmp_path, "--perfetto", tmp_path / "rank0.json", expect=2).stderr
    assert json.loads((tmp_path / "rank0.json").read_text())["host_name"] == "node"
