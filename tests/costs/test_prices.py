"""The findings about compute and copies, each priced against a twin trace that has the fix."""

import json

import pytest
from helpers import H100
from machine import BF16, KERNELS, Cluster, finding, saving

from spdiag.analyzers.analysis import Analysis
from spdiag.traces.load import load_run

TOKENS, WIDTH = 32768, 1536
HIDDEN = [1, TOKENS, WIDTH]
A100, V100, MI300 = ("NVIDIA A100-SXM4-80GB", 8, 0), ("Tesla V100", 7, 0), ("AMD Instinct MI300X", 9, 4)


def linear(rank, rows=TOKENS, inner=WIDTH, columns=WIDTH, dtype=BF16, tflops=700, kernel="nvjet"):
    us = max(2 * rows * inner * columns / tflops / 1e6, 5)
    rank.op("aten::addmm", kernel, us, [[columns], [rows, inner], [inner, columns]], [dtype] * 3)


def stream(rank, op, *dims, dtype=BF16, us=100):
    rank.op(op, "at::native::vectorized_elementwise_kernel", us, dims, [dtype] * len(dims))


def model(start=lambda rank: None, block=lambda rank: None, size=1, tokens=TOKENS, **options):
    """Two calls of an embedding and four blocks."""
    cluster = Cluster(size, **options)
    for _ in range(2):
        for rank in cluster.ranks:
            start(rank)
            linear(rank, 512, 4096)
        for _ in range(4):
            for rank in cluster.ranks:
                block(rank)
                linear(rank, tokens)
            for attends in (True, False):
                if size > 1:
                    cluster.collective(100, elements=tokens * WIDTH)
                if attends:
                    cluster.each("attention", 2000, q=TOKENS, kv=TOKENS, heads=12 // size)
            for rank in cluster.ranks:
                linear(rank, tokens)
    return cluster


def gain(analysis, *fixes):
    return analysis.predict(fixes).expected


def modulate(rank):
    stream(rank, "aten::native_layer_norm", HIDDEN)
    for op in ("aten::mul", "aten::add") * 4:
        stream(rank, op, HIDDEN, [1, 1, WIDTH])


def test_a_chain_is_priced_as_one_pass_over_its_tensor(tmp_path):
    slow = model(block=modulate)
    fast = model(block=lambda rank: rank.op("triton_red_fused_0", "triton_red_fused_0", 120, [HIDDEN]))
    found = finding(slow.analyse(tmp_path / "slow"), "unfused-pointwise")
    assert found.worth_fixing
    assert found.evidence[0].startswith("72 kernels in 8 chains")
    assert 0.75 * saving(slow, fast) < found.best_gain.expected < saving(slow, fast) < found.best_gain.high
    assert finding(fast.analyse(tmp_path / "fast"), "unfused-pointwise") is None


def before_the_blocks(rank):
    for op in ("aten::mul", "aten::add", "aten::sub"):
        stream(rank, op, HIDDEN, us=900)


def complex_products(rank):
    for _ in range(6):
        stream(rank, "aten::mul", HIDDEN, HIDDEN, dtype="c10::complex<float>")


@pytest.mark.parametrize(
    "parts",
    [
        {"start": before_the_blocks},
        {"block": lambda rank: stream(rank, "aten::gelu", HIDDEN, us=900)},
        {"block": complex_products},
    ],
    ids=["outside the blocks", "one kernel", "complex numbers"],
)
def test_what_compiling_the_blocks_cannot_fuse(tmp_path, parts):
    assert finding(model(**parts).analyse(tmp_path), "unfused-pointwise") is None


def test_a_complex_rotation_fuses_with_the_casts_around_it(tmp_path):
    def rope(rank):
        stream(rank, "aten::copy_", HIDDEN, HIDDEN)
        stream(rank, "aten::mul", HIDDEN, [1, 1, WIDTH], dtype="c10::complex<float>")
        stream(rank, "aten::copy_", HIDDEN, HIDDEN)

    found = finding(model(block=rope).analyse(tmp_path), "unfused-pointwise")
    assert found.evidence[0].startswith("24 kernels in 8 chains")


@pytest.mark.parametrize("name", ["wan1.3b-480p-flash", "wan1.3b-480p-efficient"])
def test_compile_against_a_measured_recording(name):
    """With flash, compiling the blocks took this Wan from 696.4 to 617.7 ms."""
    analysis = Analysis(load_run([H100 / name]))
    before = ["flash"] * ("efficient" in name)
    left = 1 - gain(analysis, *before) if before else 1
    assert 1 - (1 - gain(analysis, *before, "compile")) / left == pytest.approx(1 - 617.7 / 696.4, abs=0.02)


def embedding(rows=TOKENS, tflops=52, kernel="sm80_xmma_gemm_f32f32_f32f32_f32", telltale=True):
    def start(rank):
        for op in ("aten::cos", "aten::sin") * telltale:
            stream(rank, op, [rows, 128], dtype="float", us=5)
        for inner, columns in ((256, WIDTH), (WIDTH, 6 * WIDTH)):
            linear(rank, rows, inner, columns, "float", tflops, kernel)
            stream(rank, "aten::silu", [1, rows, columns], dtype="float", us=5)

    return start


def test_tf32_and_equal_rows_alone_and_together(tmp_path):
    slow, in_tf32 = model(embedding()), model(embedding(tflops=390, kernel="sm90_xmma_gemm_f32f32_tf32f32_f32"))
    once = model(embedding(rows=1))
    analysis = slow.analyse(tmp_path / "slow")
    assert finding(analysis, "slow-precision").worth_fixing
    assert gain(analysis, "tf32") == pytest.approx(saving(slow, in_tf32), abs=0.01)
    for fixes in (["dedupe-rows"], ["dedupe-rows", "tf32"]):
        assert gain(analysis, *fixes) == pytest.approx(saving(slow, once), abs=0.01)
    assert finding(in_tf32.analyse(tmp_path / "tf32"), "slow-precision") is None
    assert [found.id for found in once.analyse(tmp_path / "once").report.findings] == ["approximation"]


def test_equal_rows_spare_the_reads_of_a_modulation(tmp_path):
    def run(rows, us):
        return model(embedding(rows), lambda rank: stream(rank, "aten::add", [6, WIDTH], [TOKENS, 6, WIDTH], us=us))

    slow, expanded = run(TOKENS, 4000), run(1, 2000)
    assert gain(slow.analyse(tmp_path), "dedupe-rows") == pytest.approx(saving(slow, expanded), abs=0.025)


def test_no_tf32_before_ampere(tmp_path):
    assert model(embedding(), gpu=V100).analyse(tmp_path).predict(["tf32"]) is None


@pytest.mark.parametrize(("size", "rows", "fires"), [(4, TOKENS, True), (4, TOKENS // 4, False), (1, TOKENS, False)])
def test_a_layer_on_the_whole_sequence(tmp_path, size, rows, fires):
    slow, fast = (model(embedding(n, telltale=False), size=size, tokens=TOKENS // size) for n in (rows, TOKENS // size))
    found = finding(slow.analyse(tmp_path), "replicated-work")
    assert bool(found) == fires
    assert not fires or found.best_gain.expected == pytest.approx(saving(slow, fast), abs=0.01)


@pytest.mark.parametrize(("tokens", "us", "fires"), [(TOKENS, 280, True), (1, 3, False)])
def test_float64_rope_is_named_with_its_source(tmp_path, tokens, us, fires):
    def rope(rank):
        rank.span("python_function", "model.py(39): rope_apply", rank.host, 10)
        stream(rank, "aten::mul", [tokens, 12, 64], [tokens, 1, 64], dtype="c10::complex<double>", us=us)

    found = finding(model(block=rope).analyse(tmp_path), "slow-precision")
    assert bool(found) == fires
    if fires:
        assert "RoPE" in found.summary
        assert "model.py(39): rope_apply" in found.evidence[0]
        assert not found.fixes


def test_fp8_is_priced_but_never_advised(tmp_path):
    def layers(rank):
        modulate(rank)
        for _ in range(8):
            linear(rank, inner=4096, columns=4096)

    report = model(block=layers).analyse(tmp_path / "h100").report
    assert (report.findings[-1].id, report.findings[-1].worth_fixing) == ("approximation", False)
    assert report.findings[-1].best_gain.low > 0.1
    assert report.combined.fixes == ["compile"]
    assert "fp8" not in report.verdict
    assert model(block=layers, gpu=A100).analyse(tmp_path / "a100").predict(["fp8"]) is None


def transfer(rank, dims, gbps, kind="HtoD (Pageable -> Device)", stream=7, dtype=BF16):
    """As `tensor.to()`: on the compute stream the host allocates first, and waits for the copy."""
    size, start = 2 * dims[0] * dims[1] * (dims[2] if len(dims) > 2 else 1), rank.host
    rank.host += 300 * (stream == 7)
    launch, begins = rank.launch("aten::copy_", [dims, dims], [dtype, dtype], stream=stream)
    end = rank.streams[stream] = begins + size / gbps / 1e3
    rank.span(
        "gpu_memcpy", f"Memcpy {kind}", begins, end - begins, stream, correlation=launch, stream=stream, bytes=size
    )
    if stream == 7:
        rank.span("cuda_runtime", "cudaStreamSynchronize", rank.host, end + 3 - rank.host, correlation=len(rank.events))
        rank.host = end + 4
        rank.span("cpu_op", "aten::to", start, rank.host - start)


def fetch(columns):
    def block(rank):
        transfer(rank, [columns, WIDTH], 1.5, "DtoH (Device -> Pageable)")
        transfer(rank, [columns, WIDTH], 7)

    return block


def test_offloading_owns_its_syncs_and_is_priced_by_the_resident_twin(tmp_path):
    slow = model(block=fetch(4 * WIDTH))
    analysis = slow.analyse(tmp_path)
    assert analysis.report.findings[0].id == "offload"
    assert finding(analysis, "host-sync") is None
    assert gain(analysis, "resident") == pytest.approx(saving(slow, model()), abs=0.01)
    assert gain(analysis, "resident") - 0.01 < gain(analysis, "prefetch") <= gain(analysis, "resident")


def test_a_prefetch_is_no_faster_than_the_link_whatever_else_is_fixed(tmp_path):
    def block(rank):
        modulate(rank)
        fetch(100 * WIDTH)(rank)

    analysis = model(block=block).analyse(tmp_path)
    on_link_ms = 8 * 2 * 100 * WIDTH**2 / 52e6
    for fixes in (["prefetch"], ["prefetch", "compile"]):
        left_ms = (1 - gain(analysis, *fixes)) * analysis.report.replay.unprofiled_ms.expected
        assert on_link_ms < left_ms < 1.1 * on_link_ms


@pytest.mark.parametrize(("weights_gb", "offered"), [(28, ["resident", "prefetch"]), (57, ["prefetch"])])
def test_resident_only_when_the_weights_fit(tmp_path, weights_gb, offered):
    model(block=fetch(WIDTH)).analyse(tmp_path)
    program = {"denoiser_gb": weights_gb, "weights_gb": 70}
    facts = {"format": 1, "peak_memory_gb": 9, "capacity_gb": 48, "program": program}
    (tmp_path / "run.json").write_text(json.dumps(facts))
    (tmp_path / "rank0.json").rename(tmp_path / "rank0.pt.trace.json.gz")
    analysis = Analysis(load_run([tmp_path]))
    assert [fix.id for fix in finding(analysis, "offload").fixes] == offered
    assert vars(analysis.report.memory) == {"peak_gb": 9, "weights_gb": 70, "capacity_gb": 48}


@pytest.mark.parametrize(("shapes", "offered"), [(True, False), (False, True)])
def test_a_bare_trace_rules_resident_out_only_if_it_shows_the_calls(tmp_path, shapes, offered):
    cluster = model(block=fetch(2_500_000), gpu=("NVIDIA GeForce RTX 4090", 8, 9))  # 31 GB a call
    for event in () if shapes else cluster.ranks[0].events:
        event["args"] = {key: value for key, value in event["args"].items() if "Input" not in key}
    assert (cluster.analyse(tmp_path).predict(["resident"]) is not None) == offered


@pytest.mark.parametrize(("dims", "dtype"), [(HIDDEN, BF16), ([TOKENS, WIDTH], BF16), ([4096, WIDTH], "long int")])
def test_inputs_from_the_host_are_not_weights(tmp_path, dims, dtype):
    analysis = model(block=lambda rank: transfer(rank, dims, 7, dtype=dtype)).analyse(tmp_path)
    assert finding(analysis, "offload") is None
    assert finding(analysis, "host-sync")


def test_loading_a_model_once_is_no_offloading(tmp_path):
    cluster = Cluster()
    for _ in range(10):
        transfer(cluster.ranks[0], [WIDTH, WIDTH], 7)
    for _ in range(10):
        linear(cluster.ranks[0])
    assert finding(cluster.analyse(tmp_path), "offload") is None


def test_a_hidden_prefetch_beside_collectives(tmp_path):
    def run(prefetches):
        cluster = Cluster(2)
        for layer in range(8):
            disturbed = prefetches and layer < 7
            for rank in cluster.ranks:
                rank.host = rank.streams[7]
                if disturbed:
                    transfer(rank, [16 * WIDTH, WIDTH], 20, "HtoD (Pinned -> Device)", stream=20)
                linear(rank)
            cluster.collective(2000 if disturbed else 1000)
            cluster.each("attention", 3000)
        return cluster

    found = finding(run(True).analyse(tmp_path), "offload")
    assert "collectives run beside them" in found.summary
    assert [fix.id for fix in found.fixes] == ["resident"]
    assert found.best_gain.expected == pytest.approx(saving(run(True), run(False)), abs=0.02)


@pytest.mark.parametrize("convolutions", [0, 32])
def test_transposes_around_a_vaes_convolutions_but_not_a_patch_embedding(tmp_path, convolutions):
    def convolve(rank, channels=16):
        dims = [[1, channels, 256, 256], [channels, channels, 3, 3]]
        for kernel, us in (
            ("nchwToNhwcKernel", 100),
            ("sm90_xmma_fprop_implicit_gemm", 800),
            ("nhwcToNchwKernel", 100),
        ):
            rank.op("aten::convolution", kernel, us, dims)

    cluster = model(convolve)
    for number in range(convolutions):
        convolve(cluster.ranks[0], 96 + number % 3)
    found = finding(cluster.analyse(tmp_path), "conv-layout")
    assert bool(found) == bool(convolutions)
    assert not found or found.best_gain.expected == pytest.approx(0.7 * 32 * 200 / cluster.wall, abs=0.01)


@pytest.mark.parametrize(("queries", "first"), [(1, "trim-mask"), (4096, "drop-mask")])
def test_a_mask_over_keys_is_trimmed_and_counted_once(tmp_path, queries, first):
    cluster = Cluster()
    dims = [[1, 12, 4096, 128]] * 3 + [[1, 1, queries, 4096]]
    cluster.each("op", "aten::scaled_dot_product_attention", KERNELS["cudnn"], 3000, dims, [BF16] * 3 + ["bool"])
    analysis = cluster.analyse(tmp_path)
    assert finding(analysis, "attention-mask").fixes[0].id == first
    dropped = gain(analysis, "drop-mask")
    assert dropped == pytest.approx(0.32, abs=0.02)
    trimmed = 1 - (1 - dropped) * (1 - 256 / 4096 * (queries == 1))
    assert gain(analysis, "trim-mask", "drop-mask") == gain(analysis, "trim-mask") == pytest.approx(trimmed, abs=0.005)


def test_a_mask_on_rocms_fused_kernel(tmp_path):
    cluster = Cluster(gpu=MI300)
    dims = [[1, 12, 4096, 128]] * 3 + [[1, 1, 1, 4096]]
    cluster.each("op", "aten::_scaled_dot_product_efficient_attention", "attn_fwd", 3000, dims)
    assert "assumed" in finding(cluster.analyse(tmp_path), "attention-mask").evidence[-1]


@pytest.mark.parametrize("repads", [True, False])
def test_unpadding_around_a_varlen_call(tmp_path, repads):
    cluster = Cluster()
    (rank,) = cluster.ranks
    for _ in range(4):
        linear(rank)
        for _ in range(3):
            rank.op("aten::index", "index_elementwise_kernel", 100, [[4096, 12, 128]])
        dims, types = [[4090, 12, 128]] * 3 + [[2]] * 2, [BF16] * 3 + ["int"] * 2
        rank.op("flash_attn::_flash_attn_varlen_forward", KERNELS["flash"], 2000, dims, types)
        if repads:
            rank.op("aten::_index_put_impl_", "index_elementwise_kernel", 100, [[4096, 12, 128]])
    found = finding(cluster.analyse(tmp_path), "attention-mask")
    assert bool(found) == repads
    assert not found or found.best_gain.expected == pytest.approx(0.9 * 4 * 400 / cluster.wall, abs=0.01)
