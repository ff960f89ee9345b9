"""Shared by the benchmarks of the reference implementation: interleaved GPU timing, and targets."""

import statistics
import sys

import torch


def require_gpu():
    if not torch.cuda.is_available():
        print("skipped: this benchmark needs a GPU")
        sys.exit(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


def median_ms(functions, rounds, calls=1):
    """Each function's median time a call. They take turns, so a drifting clock treats them alike."""
    samples = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            if calls > 1:
                function()  # so that the device is busy while the first timed call is launched
            start.record()
            for _ in range(calls):
                function()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}  # the first round warms up


def at_least(name, ratio, target):
    print(f"{name}: {ratio:.3f} (target {target}): {'met' if ratio >= target else 'MISSED'}")
    return ratio >= target
