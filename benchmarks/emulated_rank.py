"""The sequence-parallel fixes on one GPU, as rank 0 of 8 for Wan 14B at 480p. Every figure is emulated.

    python benchmarks/emulated_rank.py [--out DIR] [attention] [xdit] [wan2.2]

`attention` times one Ulysses attention over two links. The others run `profile --emulate` and `fix` on an engine's
step without communication, and need what their programs name. Their speed-up is from the program's own clock.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from default_programs import PROGRAMS, SPDIAG, output, print_fixes, step_ms
from gpu_timing import at_least, median_ms, require_gpu

from spdiag.agent.emulation import join_fake_group
from spdiag.agent.parallel.group import Group
from spdiag.agent.parallel.mesh import Mesh, Strategy
from spdiag.agent.parallel.tuned import Shares, tuned_attention
from spdiag.agent.parallel.ulysses import ulysses_attention
from spdiag.agent.sites.kernel import fastest_kernel
from spdiag.agent.wire import lay
from spdiag.profiler.wires import wire_named

RANKS, TOKENS, HEADS, SIZE = 8, 21 * 30 * 52, 40, 128
LINKS = {"40": 1.5, "350": 1.0}  # GB/s, and the least speed-up of the fastest variant
ENGINES = {
    "xdit": ("pipelines.py wan14b --parallel xdit-ulysses", 1.25),
    "wan2.2": ("wan_official.py --heads 40", 6.0),
}
EMULATE = """
import os, runpy, sys
from spdiag.agent.emulation import emulate
emulate()
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@torch.inference_mode()
def attention():
    join_fake_group(RANKS)
    q, k, v = torch.randn(3, 1, TOKENS // RANKS, HEADS, SIZE, device="cuda", dtype=torch.bfloat16)
    counts, kernel, mesh = (
        dict.fromkeys(range(RANKS), TOKENS // RANKS),
        fastest_kernel(None),
        Mesh(dist.group.WORLD, None),
    )

    def dense(*qkv):
        return kernel.plain(*(x[None] for x in qkv))[0]

    variants = {"four blocking": partial(ulysses_attention, Group.of(dist.group.WORLD), False, dense, q[0], k[0], v[0])}
    for strategy in (Strategy(RANKS), *Strategy(RANKS).in_groups(HEADS, RANKS)):
        variants[strategy.label(RANKS)] = partial(
            tuned_attention, mesh, strategy, Shares(counts, counts), kernel, q, k, v
        )
    met = []
    for link, target in LINKS.items():
        with ExitStack() as undo:
            lay(wire_named(link), undo)
            times = median_ms(variants, rounds=9, calls=20)
        print(f"{link} GB/s: " + "; ".join(f"{name} {ms:.2f} ms" for name, ms in times.items()))
        blocking = times.pop("four blocking")
        met.append(at_least(f"One attention over {link} GB/s, speed-up", blocking / min(times.values()), target))
    dist.destroy_process_group()
    return all(met)


def engine(name, folder):
    command, target = ENGINES[name]
    script, *arguments = command.split()
    program = [PROGRAMS / script, *arguments]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS))
    output(*SPDIAG, "profile", "--emulate", "--out", folder / name, "--", sys.executable, *program)
    result = json.loads(output(*SPDIAG, "fix", folder / name, "--yes", "--json"))
    print(f"{name}: {result['proof']}")
    print_fixes(result)
    if not result["recipe"]:
        return False
    emulated = [sys.executable, "-c", EMULATE, *program]
    plain_ms, fixed_ms = step_ms(*emulated), step_ms(*SPDIAG, "run", result["recipe"], "--", *emulated)
    print(f"  {plain_ms} ms a step, and {fixed_ms} with the recipe")
    return at_least(f"{name}, speed-up", plain_ms / fixed_ms, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["attention", *ENGINES])
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs")
    args = parser.parse_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        met = [attention() if name == "attention" else engine(name, args.out or Path(scratch)) for name in args.names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
