"""Work that more ranks do not make smaller. Each price is held against the twin in which the work is shared out."""

import pytest
from machine import Cluster, finding, saving

TOKENS, WIDTH, HEADS = 16384, 3072, 24


def linear(cluster, rows):
    cluster.each("op", "aten::addmm", "nvjet_a", rows / 8, [[WIDTH], [rows, WIDTH], [WIDTH, WIDTH]])


def attend(cluster, q, kv, heads=HEADS):
    cluster.each("attention", q * kv * heads / 200_000, q=q, kv=kv, heads=heads)


def swap(cluster, rows, name="all_to_allv"):
    cluster.each("copy", rows / 40, [rows, WIDTH])
    cluster.collective(rows / 15, name, rows * WIDTH)


def attention(cluster, strategy, keys):
    """`keys` is how many each rank holds."""
    size = len(cluster.ranks)
    own = TOKENS // size
    linear(cluster, own)
    linear(cluster, keys)
    if strategy == "ulysses":
        for rows in (own, keys, keys):
            swap(cluster, rows)
        attend(cluster, TOKENS, keys * size, HEADS // size)
        swap(cluster, own)
    elif strategy == "gather":
        for _ in "kv":
            swap(cluster, keys, "_allgather_base")
        attend(cluster, own, keys * size)
    else:
        for _ in range(size - 1 if strategy == "ring" else 0):
            cluster.hop(keys / 15, 2 * keys * WIDTH)
            attend(cluster, own, keys)
            cluster.each("wait")
            cluster.each("pointwise", 50)
        attend(cluster, own, keys)
    linear(cluster, own)


def price(cluster, folder, name, fix):
    return next(offer.gain for offer in finding(cluster.analyse(folder), name).fixes if offer.id == fix)


@pytest.mark.parametrize(("size", "text"), [(2, 512), (4, 512), (8, 300), (4, 77), (2, 1000)])
@pytest.mark.parametrize("strategy", ["ulysses", "ring", "gather"])
def test_cross_attention_that_is_exchanged(strategy, size, text, tmp_path):
    exchanged, local = Cluster(size), Cluster(size)
    for cluster, cross in ((exchanged, strategy), (local, "local")):
        for _ in range(3):
            attention(cluster, strategy, TOKENS // size)
            attention(cluster, cross, text)
    gain = price(exchanged, tmp_path / "exchanged", "replicated-work", "skip-exchange")
    assert gain.expected == pytest.approx(saving(exchanged, local), abs=0.003)
    assert finding(local.analyse(tmp_path / "local"), "replicated-work") is None


@pytest.mark.parametrize("groups", [2, 5])
def test_a_tapered_pipeline_is_no_cross_attention(groups, tmp_path):
    cluster, third = Cluster(4), TOKENS // 12 * 4
    calls = [
        (TOKENS, third),
        (TOKENS, TOKENS - third),
        *[(TOKENS, TOKENS)] * (groups - 2),
        *[(TOKENS // 2, TOKENS)] * 2,
    ]
    for _ in range(3):
        linear(cluster, TOKENS // 4)
        for q, kv in calls:
            for elements in (q * 128, 2 * kv * 128):
                cluster.collective(20, elements=elements)
            attend(cluster, q, kv, heads=1)
        cluster.collective(20, elements=TOKENS // 2 * 128)
    analysis = cluster.analyse(tmp_path)
    assert analysis.report.parallel.ulysses == 4 and finding(analysis, "replicated-work") is None


def test_text_that_was_split_between_the_ranks_is_attended_to_only_once(tmp_path):
    cluster = Cluster(4)
    linear(cluster, 1000)
    attention(cluster, "ulysses", TOKENS // 4)
    attention(cluster, "ulysses", 250)
    exchanges = (2 * 4096 + 2 * 250) * (1 / 40 + 1 / 15)
    gain = price(cluster, tmp_path, "replicated-work", "skip-exchange")
    assert gain.expected == pytest.approx(exchanges / cluster.wall, abs=0.001)


@pytest.mark.parametrize(("strategy", "size"), [("ulysses", 2), ("ulysses", 8), ("ring", 4), ("gather", 4)])
def test_a_branch_that_attends_to_the_whole_sequence(strategy, size, tmp_path):
    whole, sharded = Cluster(size), Cluster(size)
    for layer in range(6):
        for _ in range(1 + (layer % 3 == 0)):
            attention(sharded, strategy, TOKENS // size)
        attention(whole, strategy, TOKENS // size)
        if layer % 3 == 0:
            for _ in "qk":
                linear(whole, TOKENS)
            attend(whole, TOKENS, TOKENS)
            linear(whole, TOKENS)
    assert price(whole, tmp_path / "whole", "not-sharded", "shard").expected == pytest.approx(
        saving(whole, sharded), abs=0.01
    )
    assert finding(sharded.analyse(tmp_path / "sharded"), "not-sharded") is None


def test_a_run_that_shards_nothing_says_that_first(tmp_path):
    cluster = Cluster(2)
    for _ in range(3):
        linear(cluster, TOKENS)
        cluster.each("attention", 90_000, "efficient", q=TOKENS, kv=TOKENS)
    report = cluster.analyse(tmp_path).report
    assert report.verdict.startswith("2 ranks run, but none takes a part of the sequence.")
    assert report.findings[1].best_gain.expected > report.findings[0].best_gain.expected > 0.4


def request(size, encoders, decoders, tiles=1, then=None):
    cluster = Cluster(size)

    def vae(ranks):
        for at in range(12):
            for rank in (cluster.ranks[number] for number in ranks):
                rank.op("aten::cudnn_convolution", "sm90_xmma_fprop_implicit_gemm", 4000 / tiles, [[1, at, 9, 9]] * 2)
                rank.pointwise(400 / tiles)

    vae(encoders)
    for _ in range(4):
        attention(cluster, "ulysses", TOKENS // size)
    swap(cluster, 64, "_allgather_base")
    vae(decoders)
    if then:
        cluster.collective(10, *then)
    return cluster


@pytest.mark.parametrize(
    ("size", "encoders", "decoders", "then", "says"),
    [
        (4, range(4), range(4), None, "Every rank runs the whole of the VAE's encode and of the VAE's decode."),
        (2, (), (0,), None, "Rank 0 alone runs the whole of the VAE's decode."),
        (8, (), (7,), ("allreduce", 1), "Rank 7 alone"),
        (4, (0,), range(4), None, "Rank 0 alone runs the whole of the VAE's encode. Every rank"),
    ],
)
def test_a_stage_that_is_not_shared_out(size, encoders, decoders, then, says, tmp_path):
    cluster = request(size, encoders, decoders, then=then)
    ideal = saving(cluster, request(size, range(size) if encoders else (), range(size), size, then))
    found = finding(cluster.analyse(tmp_path), "replicated-work")
    assert found.summary.startswith(says) and found.worth_fixing
    assert ideal - 0.03 < found.best_gain.expected < ideal < found.best_gain.high


def test_a_stage_whose_tiles_are_gathered_is_shared_out(tmp_path):
    cluster = request(4, (), range(4), 4, ("_allgather_base", 10**6))
    assert finding(cluster.analyse(tmp_path), "replicated-work") is None
