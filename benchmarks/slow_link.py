"""`profile` and `fix`, with no flags, on hand-written blocking Ulysses and ring, on two gloo ranks with a core each.

Run it behind a slow loopback. As root, with iproute2:

    unshare --net sh -c 'ip link set lo mtu 9000 up &&
        tc qdisc add dev lo root tbf rate 800mbit burst 128kb limit 32mb && python benchmarks/slow_link.py'

The saving is from the program's own clock, in launches that alternate between having the recipe and not.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from statistics import median

from default_programs import PROGRAMS, SPDIAG, output
from gpu_timing import at_least

SAVED, PREDICTED_WITHIN, LAUNCHES = 0.18, 0.05, 7
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]


def step_ms(*words):
    return max(map(float, re.findall(r"([\d.]+) ms a step", output(*words))))


def measure(strategy, folder):
    program = [*TORCHRUN, PROGRAMS / "blocking.py", strategy]
    output(*SPDIAG, "profile", "--out", folder / strategy, "--", *program)
    result = json.loads(output(*SPDIAG, "fix", folder / strategy, "--yes", "--json"))
    for fix in result["fixes"]:
        gains = [f"{fix[key]['expected']:.1%} {key}" for key in ("predicted", "measured") if fix[key]]
        print(f"{strategy}, {fix['id']}: {fix['verdict']}, {', '.join(gains)}. {fix['reason']}", flush=True)
    if not (kept := [fix for fix in result["fixes"] if fix["verdict"] == "kept"]):
        return False
    with_recipe = [*SPDIAG, "run", result["recipe"], "--", *program]
    pairs = [(step_ms(*program), step_ms(*with_recipe)) for _ in range(LAUNCHES)]
    plain_ms, fixed_ms = map(median, zip(*pairs, strict=True))
    print(f"{strategy}: {plain_ms} ms a step, and {fixed_ms} with the recipe")
    error = max(
        abs(fix["predicted"]["expected"] - fix["measured"]["expected"]) if fix["predicted"] else 1 for fix in kept
    )
    print(f"{strategy}: predicted within {100 * error:.1f} points (target {100 * PREDICTED_WITHIN:.0f})")
    return at_least(f"{strategy}, share saved", 1 - fixed_ms / plain_ms, SAVED) and error <= PREDICTED_WITHIN


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strategies", nargs="*", help="ulysses, ring")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as scratch:
        met = [measure(name, args.out or Path(scratch)) for name in args.strategies or ("ulysses", "ring")]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
