"""Can CI trust `spdiag diff`? Count false alarms on equal runs, and catches of a planted 10% slowdown.

    python benchmarks/diff_verdicts.py FOLDER

Each trial records three runs of the reference Wan: two with 10 layers, and one with 11. Every run is a process of
its own, forked before CUDA starts, so the noise between processes is real. To save time a batch of processes
starts up together; each then has the GPU to itself while it is timed and while it is traced, in a shuffled order.
Runs that FOLDER already holds are kept, so a second call only judges them, on any machine.
"""

import argparse
import gc
import multiprocessing
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, pstdev

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.diff import Diff, compare
from spdiag.profiler.runfolder import new_manifest, pack_trace
from spdiag.reference_impl.pipeline import Pipeline
from spdiag.specs.workload import Workload, resolve
from spdiag.traces.load import load_run
from spdiag.traces.manifest import FILE_NAME, trace_name, write_manifest

LAYERS = {"base": 10, "same": 10, "planted": 11}
PASSES = 3  # the fewest that `spdiag profile` times
MOST_FALSE_ALARMS, LEAST_CAUGHT = 1 / 20, 18 / 20


@contextmanager
def turn(parent: Connection) -> Iterator[None]:
    parent.send("ready")
    parent.recv()
    yield
    parent.send("done")


def record(workload: Workload, folder: Path, parent: Connection) -> None:
    """What `spdiag profile` does on one rank, with pauses for the other processes of the batch."""
    on_gpu = workload.device == "cuda"
    pipeline = Pipeline(workload, workload.device)

    def timed_pass() -> float:
        start = time.perf_counter()
        pipeline.denoise()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / workload.steps

    timed_pass()
    gc.freeze()
    with turn(parent):
        timed_pass()
        step_ms = [timed_pass() for _ in range(PASSES)]

    parent.recv()  # starting a profiler would disturb those who are still timing
    profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], record_shapes=True)
    profiler.prepare_trace()
    torch.zeros(1, device=workload.device).item()
    with turn(parent):
        profiler.start_trace()
        pipeline.denoise(lambda step: record_function(f"ProfilerStep#{step}"))
        if on_gpu:
            torch.cuda.synchronize()

    parent.recv()
    profiler.stop_trace()
    folder.mkdir(parents=True, exist_ok=True)
    plain = folder / "trace.json"
    profiler.export_chrome_trace(str(plain))
    pack_trace(plain, folder / trace_name(0))
    plain.unlink()
    device = torch.cuda.get_device_name() if on_gpu else "cpu"
    write_manifest(
        folder,
        new_manifest(config=workload.to_dict(), devices=[device], step_ms=step_ms, recorded_steps=workload.steps),
    )


def record_batch(jobs: list[tuple[Workload, Path]]) -> None:
    context = multiprocessing.get_context("fork")
    pipes, processes = [], []
    for workload, folder in jobs:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=record, args=(workload, folder, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    for _phase in ("time", "trace"):
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send("your turn")
            pipe.recv()
        for pipe in pipes:
            pipe.send("carry on")
    for process in processes:
        process.join()


def record_missing(folder: Path, trials: int, batch: int, device: str) -> None:
    size = {"size": "1.3b", "frames": 17} if device == "cuda" else {"resolution": "128x128", "frames": 5}
    workload = resolve(int(device == "cuda"), ranks=1, steps=2, guidance=1.0, **size)
    for first in range(0, trials, batch):
        jobs = [
            (replace(workload, layers=layers), folder / f"{trial:02}-{role}")
            for trial in range(first, min(first + batch, trials))
            for role, layers in LAYERS.items()
        ]
        if jobs := [job for job in jobs if not (job[1] / FILE_NAME).exists()]:
            random.Random(first).shuffle(jobs)
            start = time.perf_counter()
            record_batch(jobs)
            print(f"recorded {len(jobs)} runs in {time.perf_counter() - start:.0f} s", file=sys.stderr)


def tally(name: str, results: list[Diff]) -> Counter[str]:
    verdicts: Counter[str] = Counter(result.verdict for result in results)
    changes = [result.change.expected for result in results]
    print(
        f"{name:30} {dict(verdicts)}; median change {median(changes):+.1%}, from {min(changes):+.1%} to "
        f"{max(changes):+.1%}, standard deviation {pstdev(changes):.2%}"
    )
    return verdicts


def judge(folder: Path, trials: int, with_timings: bool) -> bool:
    results: dict[str, list[Diff]] = {"same": [], "planted": []}
    for trial in range(trials):
        runs = {role: load_run([folder / f"{trial:02}-{role}"]) for role in LAYERS}
        sides = {role: Analysis(run if with_timings else replace(run, manifest=None)) for role, run in runs.items()}
        for role, found in results.items():
            found.append(compare(sides["base"], sides[role]))
    first = results["same"][0].a
    print(f"{'Run folders' if with_timings else 'Their traces alone'}: {first.device}, {first.ms:.1f} ms")
    same, planted = tally("  same against same", results["same"]), tally("  planted slowdown", results["planted"])
    alarms, caught = same["faster"] + same["slower"], planted["slower"]
    met = alarms <= MOST_FALSE_ALARMS * trials and caught >= LEAST_CAUGHT * trials
    print(f"  {alarms} false alarms and {caught} caught, of {trials} each: target {'met' if met else 'MISSED'}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the runs are kept")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--batch", type=int, default=5, help="trials that start up together, at 8 GB of GPU each")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="the target is for a GPU")
    parser.add_argument("--record-only", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    record_missing(args.folder, args.trials, args.batch, args.device)
    if not args.record_only:
        met = [judge(args.folder, args.trials, with_timings) for with_timings in (True, False)]
        sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
