"""`profile`, `fix --yes` and `run` on programs at their default settings, against what hand tuning got.

    python benchmarks/default_programs.py [--out DIR] [NAME...]

The speed-up is from the program's own clock, with and without the recipe. `wan2.2` needs what its script names.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from gpu_timing import at_least, require_gpu

PROGRAMS = Path(__file__).resolve().parent.parent / "examples" / "programs"
OFFLOADED = "pipelines.py wan14b --frames 33 --offload block --steps 4"  # a step takes seconds
# The command, and the speed-up by hand and that is the target.
CASES = {
    "wan": ("pipelines.py wan", 1.22, 1.22),
    "flux": ("pipelines.py flux", 1.35, 1.33),
    "hunyuan": ("pipelines.py hunyuan", 1.58, 1.55),
    "wan2.2": ("wan_official.py", 2.12, 2.0),
    "offload": (OFFLOADED, 29, 25),
    "offload-capped": (f"{OFFLOADED} --layers 5 --memory-gb 4", 5.3, 6),  # with 4 layers, no cap below them runs
}
MEAN_ERROR, FIX_SECONDS, RECIPE_ERROR = 0.03, 180, 0.01
SPDIAG = [sys.executable, "-m", "spdiag"]


def output(*words):
    return subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, text=True, check=True).stdout


def step_ms(*words):
    return float(re.search(r"([\d.]+) ms a step", output(*words, "--time"))[1])


def print_fixes(result):
    for fix in result["fixes"]:
        gains = [f"{fix[key]['expected']:.1%} {key}" for key in ("predicted", "measured") if fix[key]]
        print(f"  {fix['id']}: {fix['verdict']}, {', '.join(gains)}. {fix['reason']}", flush=True)


def measure(name, folder):
    """Prints what it finds. Returns whether the case's own targets are met, and the errors of its predictions."""
    command, by_hand, target = CASES[name]
    script, *arguments = command.split()
    program = [sys.executable, PROGRAMS / script, *arguments]
    output(*SPDIAG, "profile", "--out", folder / name, "--", *program)
    began = time.monotonic()
    result = json.loads(output(*SPDIAG, "fix", folder / name, "--yes", "--json"))
    seconds = time.monotonic() - began
    print(f"{name}: fix took {seconds:.0f} s; {result['proof']}")
    print_fixes(result)
    if not (kept := [fix for fix in result["fixes"] if fix["verdict"] == "kept"]):
        return False, []
    fixed_ms = step_ms(*SPDIAG, "run", result["recipe"], "--", *program)
    plain_ms = step_ms(*program, *["--steps", "2"] * ("--offload" in arguments))
    error = fixed_ms / [fix for fix in kept if fix["stage"] == "denoiser"][-1]["fixed_ms"] - 1
    print(f"  {plain_ms} ms a step, and {fixed_ms} with the recipe: {error:+.1%} on the trial. By hand {by_hand}x")
    met = at_least(f"{name}, speed-up", plain_ms / fixed_ms, target) and error <= RECIPE_ERROR
    errors = [abs(fix["predicted"]["expected"] - fix["measured"]["expected"]) for fix in kept if fix["predicted"]]
    return met and (name != "wan" or seconds < FIX_SECONDS), errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs")
    args = parser.parse_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        results = [measure(name, args.out or Path(scratch)) for name in args.names or CASES]
    error = fmean([error for _, errors in results for error in errors] or [1.0])
    print(f"Predicted is {100 * error:.1f} points from measured on average, against a target of {100 * MEAN_ERROR:.0f}")
    return int(not all(met for met, _ in results) or error > MEAN_ERROR)


if __name__ == "__main__":
    sys.exit(main())
