from dataclasses import replace

import pytest
from helpers import H100
from machine import Cluster, finding, ring, saving, ulysses

from spdiag import analyze
from spdiag.analyzers.analysis import Analysis
from spdiag.traces.manifest import Manifest


def single(tmp_path, layer, **options):
    cluster = Cluster(**options)
    for _ in range(4):
        cluster.each("matmul", 1000)
        layer(cluster.ranks[0])
    return cluster.analyse(tmp_path)


def fixes(found):
    return {fix.id: fix for fix in found.fixes}


@pytest.mark.parametrize("cluster", [ulysses(2), ulysses(8), ring(2), ring(4)])
def test_a_tuned_run_has_no_findings(tmp_path, cluster):
    assert cluster.analyse(tmp_path).report.findings == []


@pytest.mark.parametrize(
    ("call", "gpu", "offered"),
    [
        ({}, ("NVIDIA H100 80GB HBM3", 9, 0), {"flash", "cudnn"}),
        ({"mask": True}, ("NVIDIA H100 80GB HBM3", 9, 0), {"cudnn"}),
        ({"size": 384}, ("NVIDIA H100 80GB HBM3", 9, 0), set()),
        ({"dtype": "float"}, ("NVIDIA H100 80GB HBM3", 9, 0), set()),
        ({}, ("AMD Instinct MI300X", 9, 4), {"flash"}),
        ({}, ("Tesla V100", 7, 0), set()),
    ],
)
def test_only_eligible_backends_are_offered(tmp_path, call, gpu, offered):
    found = finding(single(tmp_path, lambda r: r.attention(3000, "efficient", **call), gpu=gpu), "attention-backend")
    assert set(fixes(found)) == offered
    assert offered or any("Flash cannot run" in line for line in found.evidence)


def test_a_small_call_that_needs_the_efficient_kernel_is_left_alone(tmp_path):
    assert finding(single(tmp_path, lambda r: r.attention(10, "efficient", size=384)), "attention-backend") is None


def test_hand_written_attention(tmp_path):
    def layer(rank):
        rank.op("aten::bmm", "nvjet_a", 500, [[12, 2048, 64], [12, 64, 1024]])
        rank.pointwise(100)
        rank.op("aten::_softmax", "softmax_warp_forward", 400, [[12, 2048, 1024]])
        rank.op("aten::bmm", "nvjet_b", 500, [[12, 2048, 1024], [12, 1024, 64]])

    analysis = single(tmp_path, layer)
    (entry,) = analysis.report.ranks[0].attention
    assert (entry.backend, entry.calls, entry.ms, entry.shape.kv_tokens) == ("math", 4, 6, 1024)
    assert "scaled_dot_product_attention" in fixes(finding(analysis, "attention-backend"))["flash"].switch


def test_a_router_softmax_is_not_attention(tmp_path):
    def layer(rank):
        rank.op("aten::mm", "nvjet_a", 500, [[2048, 64], [64, 8]])
        rank.op("aten::_softmax", "softmax_warp_forward", 400, [[2048, 8]])
        rank.op("aten::mm", "nvjet_b", 500, [[2048, 64], [64, 256]])

    assert single(tmp_path, layer).report.ranks[0].attention == []


def test_unsafe_advice_is_withheld_in_a_yunchang_ring(tmp_path):
    cluster = ring(backend="efficient")
    cluster.each("span", "python_function", "yunchang/ring/ring_flash_attn.py(7): forward", 0, 1)
    offered = fixes(finding(cluster.analyse(tmp_path), "attention-backend"))
    assert set(offered) == {"flash"}
    assert "AttnType.FA" in offered["flash"].switch


@pytest.mark.parametrize(
    ("slow", "fast", "name", "fix", "measured"),
    [  # gains from the unprofiled wall times of the two recordings
        ("wan1.3b-480p-efficient", None, "attention-backend", "flash", 1 - 696.4 / 1128.0),
        ("padding-a-mask", "padding-a-nomask", "attention-mask", "drop-mask", 1 - 41.2 / 102.8),
        ("layout-480p-legacy", "layout-480p-fused", "layout-copies", "fused-layout", 1 - 36.0 / 80.3),
        ("hostwork-a-item", "hostwork-a-nosync", "host-sync", "remove-sync", 1 - 63.1 / 96.9),
        ("sp2-ring-blocking", "sp2-ring-flash", "ring-no-overlap", "overlap-ring", None),
        ("sp2-ulysses-straggler", "sp2-ulysses", "straggler", "balance", None),
    ],
)
def test_recorded_pairs(slow, fast, name, fix, measured):
    gain = fixes(next(found for found in analyze(H100 / slow).findings if found.id == name))[fix].gain
    assert measured is None or gain.low <= measured <= gain.high
    assert fast is None or name not in [found.id for found in analyze(H100 / fast).findings]


def test_a_blocked_host_alone_is_not_worth_fixing(tmp_path):
    def layer(rank):
        rank.attention(20_000)
        start = rank.host
        rank.item()
        rank.span("python_function", "scheduler.py(12): step", start - 0.5, rank.host - start + 0.5)

    found = finding(single(tmp_path, layer), "host-sync")
    assert not found.worth_fixing
    assert "scheduler.py(12): step" in found.evidence[0]


def test_a_pageable_copy_is_a_sync(tmp_path):
    def layer(rank):
        start, launch = rank.streams[7], len(rank.events)
        rank.span("cuda_runtime", "cudaMemcpyAsync", rank.host, start + 12 - rank.host, correlation=launch)
        rank.span(
            "gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", start, 10, 7, correlation=launch, stream=7, device=0
        )
        rank.streams[7], rank.host = start + 10, start + 900

    assert finding(single(tmp_path, layer), "host-sync").worth_fixing


def tiny_kernels():
    cluster = Cluster()
    for _ in range(200):
        cluster.each("pointwise", 2)
    return cluster


def test_launch_bound(tmp_path):
    analysis = tiny_kernels().analyse(tmp_path)
    assert finding(analysis, "launch-bound").worth_fixing
    assert "profiler-overhead" in [warning.id for warning in analysis.report.warnings]


def test_lost_kernels_are_not_sold_as_idle_time(tmp_path):
    cluster = tiny_kernels()
    events = cluster.ranks[0].events
    events[:] = [event for at, event in enumerate(events) if event["cat"] != "kernel" or not 100 < at < 500]
    report = cluster.analyse(tmp_path).report
    assert "lost-kernels" in [warning.id for warning in report.warnings]
    assert report.findings == []


@pytest.mark.parametrize("size", [2, 4])
def test_blocking_ring_is_priced_by_the_overlapped_twin(tmp_path, size):
    slow = ring(size, blocking=True)
    gain = finding(slow.analyse(tmp_path), "ring-no-overlap").best_gain
    assert gain.low <= saving(slow, ring(size)) <= gain.high


def test_a_slow_link_is_comm_bound_and_no_blocking_ring(tmp_path):
    analysis = ring(transfer=50_000).analyse(tmp_path)
    assert finding(analysis, "comm-bound")
    assert finding(analysis, "ring-no-overlap") is None


@pytest.mark.parametrize("cause", ["host", "device"])
def test_a_rank_late_once_is_named(tmp_path, cause):
    def delay(cluster, layer):
        if layer == 9 and cause == "host":
            cluster.ranks[2].host += 80_000
        elif layer == 9:
            cluster.ranks[2].pointwise(30_000)

    slow = ulysses(4, layers=20, before_layer=delay)
    found = finding(slow.analyse(tmp_path), "straggler")
    assert found.rank == 2
    assert ("waiting for its host" if cause == "host" else "other_compute") in found.evidence[1]
    assert found.best_gain.expected == pytest.approx(saving(slow, ulysses(4, layers=20)), abs=0.01)


def test_ranks_that_take_turns_being_late_have_no_straggler(tmp_path):
    cluster = ulysses(2, layers=8, before_layer=lambda cluster, layer: cluster.ranks[layer % 2].pointwise(3000))
    assert finding(cluster.analyse(tmp_path), "straggler") is None


def test_a_rank_that_computes_beside_its_wait_is_not_kept_waiting(tmp_path):
    """Rank 1 posts each hop 1 ms late, which attention hides, and makes that up afterwards."""
    cluster = Cluster(2)
    for _ in range(6):
        cluster.each("matmul", 1000)
        cluster.ranks[1].pointwise(1000)
        cluster.hop(200)
        cluster.each("attention", 2000)
        cluster.each("wait")
        cluster.each("attention", 2000)
        cluster.ranks[0].pointwise(1000)
    assert finding(cluster.analyse(tmp_path), "straggler") is None


def test_a_late_start_of_recording_is_no_straggler(tmp_path):
    def start_late(cluster, layer):
        cluster.ranks[1].host += 20_000 * (layer == 0)

    assert finding(ulysses(2, before_layer=start_late).analyse(tmp_path), "straggler") is None


@pytest.mark.parametrize("sharded", [False, True])
def test_vae_on_every_rank(tmp_path, sharded):
    cluster = ulysses()
    for _ in range(6):
        cluster.each("op", "aten::convolution", "sm90_xmma_fprop_implicit_gemm", 5000, [[1, 96, 4, 480, 832]])
        if sharded:
            cluster.hop(10)
    found = finding(cluster.analyse(tmp_path), "replicated-work")
    assert found is None if sharded else found.worth_fixing


@pytest.mark.parametrize("gathers_text", [False, True])
def test_gathered_text_keys(tmp_path, gathers_text):
    cluster = Cluster(2)
    for _ in range(4):
        for tokens, gathered in ((4096, True), (512, gathers_text)):
            cluster.each("matmul")
            for _ in range(2 * gathered):
                cluster.collective(300, "_allgather_base", tokens * 12 * 128)
            cluster.each("attention", 500, q=4096, kv=tokens * (1 + gathered))
    analysis = cluster.analyse(tmp_path)
    assert analysis.report.parallel.strategy == "gather_kv"
    assert bool(finding(analysis, "replicated-work")) == gathers_text


@pytest.mark.parametrize("size", [1, 4])
def test_ranks_that_shard_nothing(tmp_path, size):
    cluster = Cluster(size)
    cluster.each("attention", 1000)
    assert bool(finding(cluster.analyse(tmp_path), "not-sharded")) == (size > 1)


@pytest.mark.parametrize(("keys", "mask", "wrong"), [(4096, False, True), (4093, False, False), (4096, True, False)])
def test_padding(tmp_path, keys, mask, wrong):
    def pad(cluster, layer):
        cluster.each("op", "aten::constant_pad_nd", "fill", 1, [[1, 4093, 64], []], values=["", "[0, 0, 0, 3]"])

    findings = ulysses(4, before_layer=pad, kv=keys, mask=mask, backend="efficient").analyse(tmp_path).report.findings
    assert (findings[0].id == "unmasked-padding") == wrong
    assert findings[0].correctness == wrong


def test_nothing_is_priced_when_one_rank_lacks_its_kernels(tmp_path):
    cluster = ulysses(backend="efficient")
    cluster.ranks[0].events = [event for event in cluster.ranks[0].events if event["cat"] != "kernel"]
    report = cluster.analyse(tmp_path).report
    assert report.findings == []
    assert "rank 0" in next(warning.message for warning in report.warnings if warning.id == "no-device-events")


@pytest.mark.parametrize("also_unprofiled", [False, True])
def test_a_rank_that_is_late_only_under_the_profiler_is_not_worth_fixing(tmp_path, also_unprofiled):
    def delay(cluster, layer):
        cluster.ranks[1].pointwise(30_000 if layer == 5 else 1)

    slow = ulysses(2, layers=10, before_layer=delay)
    for rank in slow.ranks:
        rank.span("user_annotation", "ProfilerStep#0", 0, rank.host)
    step_ms = (slow if also_unprofiled else ulysses(2, layers=10)).wall / 1e3
    run = replace(slow.analyse(tmp_path).run, manifest=Manifest(step_ms=[step_ms], recorded_steps=1))
    assert finding(Analysis(run), "straggler").worth_fixing == also_unprofiled
