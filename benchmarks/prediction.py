"""Predicted against measured gains, on pairs of runs that differ by one fix. Needs a GPU to record.

    python benchmarks/prediction.py record FOLDER    time both sides of each pair, then trace the slow one
    python benchmarks/prediction.py score FOLDER     predict from each trace alone

Target: within 3 points of wall time on average, and 8 at worst.
"""

import json
import statistics
import sys
import time
from pathlib import Path


def pairs():
    """Name, fix, slow side, fixed side."""
    import torch
    from torch.nn import functional
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from spdiag.reference_impl.pipeline import Pipeline
    from spdiag.specs.workload import resolve

    def sdpa(backend, masked=False):
        def attend(q, k, v):
            mask = torch.ones(1, 1, 1, k.shape[2], dtype=torch.bool, device="cuda") if masked else None
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(q, k, v, mask)

        return attend

    def by_hand(q, k, v):
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    def blocks(batch, tokens, heads, size, attend, layers=6, dtype=torch.bfloat16, between=lambda x: None):
        dim = heads * size
        shapes = ((3 * dim, dim), (4 * dim, dim), (dim, 4 * dim))
        qkv, up, down = (torch.randn(shape, dtype=dtype, device="cuda") / shape[1] ** 0.5 for shape in shapes)
        start = torch.randn(batch, tokens, dim, dtype=dtype, device="cuda")

        def run():
            x = start
            for _ in range(layers):
                packed = functional.linear(functional.layer_norm(x, [dim]), qkv)
                x = x + attend(*packed.unflatten(2, (3, heads, size)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
                x = x + functional.linear(functional.gelu(functional.linear(functional.layer_norm(x, [dim]), up)), down)
                between(x)

        return run

    def host_work(ms, sync):
        def between(x):
            sync(x)
            until = time.perf_counter() + ms / 1e3
            while time.perf_counter() < until:
                pass

        return between

    def graphed(run):
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return lambda: (graph.replay(), run)  # holding `run` keeps the captured tensors alive

    flash, cudnn, efficient = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    for name, fix, shape, slow, fast, options in (
        ("efficient-head64", "flash", (2, 9000, 30, 64), sdpa(efficient), sdpa(flash), {}),
        ("efficient-fp16", "cudnn", (1, 6100, 24, 128), sdpa(efficient), sdpa(cudnn), {"dtype": torch.float16}),
        ("flash-head64", "cudnn", (1, 17776, 48, 64), sdpa(flash), sdpa(cudnn), {}),
        ("flash-40heads", "cudnn", (1, 20000, 40, 128), sdpa(flash), sdpa(cudnn), {"layers": 3}),
        ("math", "flash", (1, 3000, 16, 128), sdpa(SDPBackend.MATH), sdpa(flash), {}),
        ("hand-written", "flash", (1, 6000, 16, 64), by_hand, sdpa(flash), {}),
        ("mask-head64", "drop-mask", (1, 12000, 20, 64), sdpa(efficient, True), sdpa(flash), {}),
        ("mask-cudnn", "cudnn", (1, 8192, 24, 128), sdpa(efficient, True), sdpa(cudnn, True), {}),
    ):
        yield name, fix, blocks(*shape, slow, **options), blocks(*shape, fast, **options)

    table = torch.ones(8)
    for name, ms, sync in (
        ("item-short-pause", 0.7, lambda x: x[0, 0, 0].item()),
        ("item-long-pause", 5.0, lambda x: x[0, 0, 0].item()),
        ("pageable-copy", 2.0, lambda x: table.cuda()),
    ):
        sides = (host_work(ms, sync), host_work(ms, lambda x: None))
        yield name, "remove-sync", *(blocks(1, 8192, 16, 128, sdpa(flash), 12, between=side) for side in sides)

    for name, tokens in (("launches-tiny", 64), ("launches-small", 1024)):
        eager = blocks(1, tokens, 8, 64, sdpa(flash), layers=60)
        yield name, "cuda-graph", eager, graphed(eager)

    for name, fix, settings, change in (
        ("wan-vsa", "fused-layout", {"size": "1.3b", "attention": "vsa", "layout": "legacy"}, {"layout": "fused"}),
        ("latte", "flash", {"model": "latte", "attention": "efficient"}, {"attention": "flash"}),
    ):
        common = {"preset": "tuned", "layers": 2, "steps": 2}
        slow = Pipeline(resolve(1, **common, **settings), torch.device("cuda"))
        fast = Pipeline(resolve(1, **common, **settings | change), torch.device("cuda"), weights_from=slow)
        yield name, fix, slow.denoise, fast.denoise


def record(folder):
    import torch

    def timed(run):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    measured, to_trace = {}, []
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for name, fix, slow, fast in pairs():
            rounds = [(timed(slow), timed(fast)) for _ in range(9)][2:]
            before, after = (statistics.median(side) for side in zip(*rounds, strict=True))
            measured[name] = {"fix": fix, "gain": round(1 - after / before, 4), "ms": round(before * 1e3, 2)}
            to_trace.append((name, slow))
        # Only now, since the profiler leaves a cost behind in its process.
        for name, slow in to_trace:
            timed(slow)
            with torch.profiler.profile(record_shapes=True) as profile:
                timed(slow)
            profile.export_chrome_trace(str(folder / f"{name}.json.gz"))
    (folder / "measured.json").write_text(json.dumps(measured, indent=1) + "\n")


def score(folder):
    from spdiag import analyze

    errors, inside = [], 0
    for name, pair in json.loads((folder / "measured.json").read_text()).items():
        report = analyze(folder / f"{name}.json.gz")
        gain = next((fix.gain for f in report.findings for fix in f.fixes if fix.id == pair["fix"]), None)
        errors.append(abs((gain.expected if gain else 0) - pair["gain"]))
        inside += bool(gain and gain.low <= pair["gain"] <= gain.high)
        predicted = f"{gain.expected:6.1%} ({gain.low:.1%} to {gain.high:.1%})" if gain else "not offered"
        print(f"{name:18} {pair['fix']:13} measured {pair['gain']:6.1%}  predicted {predicted}")
    print(f"error: mean {100 * statistics.mean(errors):.1f}, worst {100 * max(errors):.1f} points; ", end="")
    print(f"{inside} of {len(errors)} inside their range")
    return int(statistics.mean(errors) > 0.03 or max(errors) > 0.08)


if __name__ == "__main__":
    sys.exit({"record": record, "score": score}[sys.argv[1]](Path(sys.argv[2])))
