"""Sequence parallelism as people first write it, in traces whose answers are known."""

import json
from dataclasses import replace

import pytest
from machine import Cluster, finding, saving

from spdiag.analyzers.analysis import Analysis
from spdiag.traces.load import load_run
from spdiag.traces.manifest import Manifest

KEYS = [1, 8, 1024, 64]
SCORES = [8, 1024, 1024]


def gain(analysis, name, fix):
    return next(offer for offer in finding(analysis, name).fixes if offer.id == fix)


def as_program(analysis):
    return Analysis(replace(analysis.run, manifest=Manifest(command=["python", "generate.py"])))


def two_hops(transfer, attend, blocking=True):
    """Keys and values travel one after the other."""
    cluster = Cluster(2)
    for _ in range(3):
        cluster.each("matmul", 1000)
        for _ in range(2):
            cluster.hop(transfer)
            if blocking:
                cluster.each("wait")
        for rank in cluster.ranks:
            attend(rank)
            rank.wait()
            attend(rank)
        cluster.each("matmul", 1000)
    return cluster


def fused(rank):
    rank.attention(2000)


def online_softmax(rank):
    rank.op("aten::bmm", "nvjet_a", 1500, [[8, 1024, 64], [8, 64, 1024]])
    rank.op("aten::amax", "at::native::reduce_kernel", 500, [SCORES])
    rank.op("aten::exp", "at::native::vectorized_elementwise_kernel", 2500, [SCORES])
    rank.op("aten::exp", "at::native::vectorized_elementwise_kernel", 10, [[8, 1024, 1]])
    rank.op("aten::bmm", "nvjet_b", 1490, [SCORES, [8, 1024, 64]])


@pytest.mark.parametrize("transfer", [700, 3000])
def test_keys_and_values_sent_apart_are_both_hidden(transfer, tmp_path):
    slow = two_hops(transfer, fused)
    predicted = gain(slow.analyse(tmp_path), "ring-no-overlap", "overlap-ring").gain
    assert predicted.expected == pytest.approx(saving(slow, two_hops(transfer, fused, blocking=False)), abs=0.04)


def test_a_softmax_that_is_written_out_is_one_attention_call(tmp_path):
    report = two_hops(700, online_softmax).analyse(tmp_path).report
    assert (report.parallel.strategy, report.parallel.ring) == ("ring", 2)
    top = report.operators[0]
    assert (top.name, top.calls, top.ms) == ("hand-written attention", 6, pytest.approx(36))
    assert top.tflops == pytest.approx(4 * 8 * 1024 * 1024 * 64 / 6e-3 / 1e12)


def test_an_exponential_between_other_products_is_not_attention(tmp_path):
    cluster = Cluster()
    for name, batch, taken in (("aten::mm", [], [1024, 256]), ("aten::bmm", [8], [8, 1024, 1])):
        cluster.each("op", name, "nvjet_a", 500, [[*batch, 1024, 64], [*batch, 64, 256]])
        cluster.each("op", "aten::exp", "at::native::vectorized_elementwise_kernel", 100, [taken])
        cluster.each("op", name, "nvjet_b", 500, [[*batch, 1024, 256], [*batch, 256, 64]])
    assert cluster.analyse(tmp_path).report.ranks[0].attention == []


def test_a_patch_of_the_site_is_priced_with_its_fused_kernel(tmp_path):
    bare = two_hops(700, online_softmax).analyse(tmp_path)
    advised, patched = (gain(each, "ring-no-overlap", "overlap-ring") for each in (bare, as_program(bare)))
    assert advised.gain.expected < 0.1 and "fused kernel" not in str(advised.caution)
    assert patched.gain.expected > gain(bare, "attention-backend", "cudnn").gain.expected
    assert "fused kernel" in patched.caution


@pytest.mark.parametrize("size", [2, 4])
def test_an_all_to_all_of_sends_and_receives_is_ulysses(size, tmp_path):
    cluster, tensor = Cluster(size), 4096 * 12 * 128
    for _ in range(3):
        cluster.each("matmul", 1000)
        for exchanges in (3, 1):
            for _ in range(exchanges):
                cluster.hop(500, tensor * (size - 1) // size)
                cluster.each("wait")
            cluster.each("attention" if exchanges == 3 else "matmul", 2000)
    analysis = cluster.analyse(tmp_path)
    (entry,) = analysis.report.ranks[0].collectives
    assert (analysis.report.parallel.ulysses, entry.kind, entry.bytes) == (size, "all_to_all", 12 * 2 * tensor)
    assert gain(analysis, "comm-bound", "overlap-ulysses").gain.expected > 0.1


def test_keys_that_are_broadcast_in_turn_are_not_called_unsharded(tmp_path):
    cluster = Cluster(2)
    for _ in range(3):
        cluster.each("matmul", 1000)
        for _ in range(2):
            cluster.collective(500, "broadcast")
            cluster.each("attention", 2000)
    assert finding(cluster.analyse(tmp_path), "not-sharded") is None


def on_cpu(folder, *ranks):
    """Each rank is a list of (name, start in ms, end in ms, shapes)."""
    for rank, spans in enumerate(ranks):
        events = [
            {"ph": "X", "cat": "user_annotation" if name.startswith("gloo") else "cpu_op", "name": name, "pid": 1}
            | {"tid": 1, "ts": start * 1e3, "dur": (end - start) * 1e3}
            | {"args": {"Input Dims": dims, "Input type": ["float"] * len(dims)}}
            for name, start, end, dims in spans
        ]
        trace = {"distributedInfo": {"rank": rank, "world_size": len(ranks)}, "traceEvents": events}
        (folder / f"rank{rank}.json").write_text(json.dumps(trace))
    return Analysis(load_run([folder]))


def send(at):
    return [("c10d::send", at, at + 0.2, [[KEYS]]), ("gloo:send", at + 0.1, at + 0.5, [KEYS])]


def receive(start, end):
    return [("c10d::recv_", start, start + 0.2, [[KEYS]]), ("gloo:recv", start + 0.1, end, [KEYS])]


def attention(at):
    return [("aten::_scaled_dot_product_flash_attention_for_cpu", at, at + 40, [KEYS] * 3)]


def test_a_send_that_gloo_has_only_buffered_shows_no_bandwidth(tmp_path):
    """Each rank's 2 MB takes 20 ms, and rank 1 sends once it has received."""
    first = attention(0) + send(40) + receive(41, 81) + attention(81)
    second = attention(0) + receive(40, 60) + send(60.5) + attention(61.5)
    (hops,) = on_cpu(tmp_path, first, second).report.ranks[0].collectives
    assert hops.calls == 1 and hops.bus_gbps == pytest.approx(2**21 / 41e6, rel=0.02)
    one_way = on_cpu(tmp_path, attention(0) + send(40) + attention(41), attention(0) + receive(40, 60) + attention(60))
    assert [entry.bus_gbps for rank in one_way.report.ranks for entry in rank.collectives] == [None, None]


def test_flash_on_a_cpu_is_priced_by_the_runs_own_products(tmp_path):
    """They do 50 GFLOP/s, at which attention's 2.1 GFLOP would take 43 ms of its 200."""
    spans = [
        ("aten::mm", 0, 21.5, [[1024, 512], [512, 1024]]),
        ("aten::bmm", 22, 62, [[8, 1024, 64], [8, 64, 1024]]),
        ("aten::_softmax", 62, 182, [SCORES]),
        ("aten::bmm", 182, 222, [SCORES, [8, 1024, 64]]),
    ]
    predicted = gain(on_cpu(tmp_path, spans), "attention-backend", "flash").gain
    assert predicted.low < (200 - 43) / 222 < predicted.high and predicted.expected == pytest.approx(0.7, abs=0.05)
