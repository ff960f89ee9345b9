"""Predicted against measured gains, on pairs of runs that differ by one fix. Needs a GPU to record.

    python benchmarks/prediction.py record FOLDER    time both sides of each pair, then trace them
    python benchmarks/prediction.py score FOLDER     predict from each slow side's trace alone

Constants may be set from the `fit` pairs, never from the `held-out` ones. The target for each set is an error of 3
points of wall time on average, and 8 at worst.
"""

import json
import statistics
import sys
import time
from pathlib import Path

ROLES = ("fit", "held-out")


def pairs():
    """Name, fix, slow side, fixed side."""
    import torch
    from prediction_workloads import blocks, by_hand, graphed, host_work, sdpa

    from spdiag.reference_impl.pipeline import Pipeline
    from spdiag.specs.workload import resolve

    flash, cudnn, efficient, math = map(sdpa, ("flash", "cudnn", "efficient", "math"))
    efficient_masked, cudnn_masked = sdpa("efficient", masked=True), sdpa("cudnn", masked=True)
    for name, fix, shape, slow, fast, options in (
        ("fit/efficient-head64", "flash", (2, 9000, 30, 64), efficient, flash, {}),
        ("fit/efficient-fp16", "cudnn", (1, 6100, 24, 128), efficient, cudnn, {"dtype": torch.float16}),
        ("fit/flash-head64", "cudnn", (1, 17776, 48, 64), flash, cudnn, {"layers": 4}),
        ("fit/flash-40heads", "cudnn", (1, 20000, 40, 128), flash, cudnn, {"layers": 2}),
        ("fit/math", "flash", (1, 3000, 16, 128), math, flash, {}),
        ("fit/hand-written", "flash", (1, 6000, 16, 64), by_hand, flash, {}),
        ("fit/mask-head64", "drop-mask", (1, 12000, 20, 64), efficient_masked, flash, {}),
        ("fit/mask-to-cudnn", "cudnn", (1, 8192, 24, 128), efficient_masked, cudnn_masked, {}),
        ("held-out/efficient-image", "flash", (2, 4608, 24, 128), efficient, flash, {}),
        ("held-out/efficient-head72", "flash", (4, 4096, 16, 72), efficient, flash, {}),
        ("held-out/efficient-head64", "cudnn", (2, 4429, 38, 64), efficient, cudnn, {}),
        ("held-out/flash-long", "cudnn", (1, 45000, 6, 128), flash, cudnn, {"layers": 3}),
        ("held-out/math-head64", "cudnn", (2, 2048, 24, 64), math, cudnn, {}),
        ("held-out/mask-head128", "drop-mask", (1, 10000, 24, 128), efficient_masked, flash, {}),
        ("held-out/mask-on-cudnn", "drop-mask", (1, 14000, 16, 128), cudnn_masked, cudnn, {}),
    ):
        yield name, fix, blocks(*shape, slow, **options), blocks(*shape, fast, **options)

    table = torch.ones(8)
    for name, shape, ms, sync in (
        ("fit/item-short-pause", (1, 8192, 16, 128), 0.7, lambda x: x[0, 0, 0].item()),
        ("fit/item-long-pause", (1, 8192, 16, 128), 5.0, lambda x: x[0, 0, 0].item()),
        ("fit/pageable-copy", (1, 8192, 16, 128), 2.0, lambda x: table.cuda()),
        ("held-out/copy-to-host", (1, 12000, 24, 128), 3.0, lambda x: x[0, 0].cpu()),
        ("held-out/if-on-tensor", (2, 3000, 20, 64), 0.3, lambda x: bool(x[0, 0, 0] > 0)),
    ):
        sides = (host_work(ms, sync), host_work(ms, lambda x: None))
        yield name, "remove-sync", *(blocks(*shape, flash, 12, between=side) for side in sides)

    for name, shape in (
        ("fit/launches-tiny", (1, 64, 8, 64)),
        ("fit/launches-small", (1, 1024, 8, 64)),
        ("held-out/launches", (1, 768, 12, 128)),
    ):
        eager = blocks(*shape, flash, layers=60)
        yield name, "cuda-graph", eager, graphed(eager)
        if name != "fit/launches-small":
            yield f"{name}-compiled", "compile", eager, blocks(*shape, flash, layers=60, compiled=True)

    vsa, short = {"attention": "vsa", "layout": "legacy"}, {"resolution": "256x256", "frames": 17, "steps": 12}
    for name, fix, settings, change in (
        ("fit/wan-vsa", "fused-layout", vsa, {"layout": "fused"}),
        ("fit/latte", "flash", {"model": "latte", "attention": "efficient"}, {"attention": "flash"}),
        ("held-out/wan-14b-vsa", "fused-layout", {**vsa, "size": "14b", "frames": 33}, {"layout": "fused"}),
        ("held-out/wan-14b", "cudnn", {"size": "14b", "frames": 17, "attention": "efficient"}, {"attention": "cudnn"}),
        ("held-out/wan-short", "cuda-graph", short, {"cuda_graph": True}),
    ):
        common = {"preset": "tuned", "layers": 2, "steps": 2} | settings
        slow = Pipeline(resolve(1, **common), torch.device("cuda"))
        fast = Pipeline(resolve(1, **common | change), torch.device("cuda"), weights_from=slow)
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
    for role in ROLES:
        (folder / role).mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for name, fix, slow, fast in pairs():
            rounds = [(timed(slow), timed(fast)) for _ in range(7)][2:]
            before, after = (statistics.median(side) for side in zip(*rounds, strict=True))
            measured[name] = {"fix": fix, "gain": round(1 - after / before, 4), "ms": round(before * 1e3, 2)}
            to_trace = [(name, slow), *to_trace, (f"{name}.fixed", fast)]
            (folder / "measured.json").write_text(json.dumps(measured, indent=1) + "\n")
        # Only now, since the profiler leaves a cost behind in its process.
        for name, run in to_trace:
            timed(run)
            with torch.profiler.profile(record_shapes=True) as profile:
                timed(run)
            profile.export_chrome_trace(str(folder / f"{name}.json.gz"))


def score(folder):
    return max([score_role(folder, role) for role in ROLES])


def score_role(folder, role):
    from spdiag import analyze

    errors, inside = [], 0
    for name, pair in json.loads((folder / "measured.json").read_text()).items():
        if not name.startswith(role):
            continue
        report = analyze(folder / f"{name}.json.gz")
        gain = next((fix.gain for f in report.findings for fix in f.fixes if fix.id == pair["fix"]), None)
        errors.append(abs((gain.expected if gain else 0) - pair["gain"]))
        inside += bool(gain and gain.low <= pair["gain"] <= gain.high)
        predicted = f"{gain.expected:6.1%} ({gain.low:.1%} to {gain.high:.1%})" if gain else "not offered"
        print(f"{name:28} {pair['fix']:13} measured {pair['gain']:6.1%}  predicted {predicted}")
    print(f"{role}: error mean {100 * statistics.mean(errors):.1f}, worst {100 * max(errors):.1f} points; ", end="")
    print(f"{inside} of {len(errors)} inside their range")
    return int(statistics.mean(errors) > 0.03 or max(errors) > 0.08)


if __name__ == "__main__":
    sys.exit({"record": record, "score": score}[sys.argv[1]](Path(sys.argv[2])))
