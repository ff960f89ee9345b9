"""Run checks on real ranks: gloo ones, or NCCL ones that share the GPU. Each file of checks is a script."""

import json
import math
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

DEVICE = os.environ.get("CHECK_DEVICE", "cpu")
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16


def failures(script, ranks, device, names, env=None):
    """By check, why it failed on some rank, or ""."""
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "CHECK_DEVICE": device, "OMP_NUM_THREADS": "1", "PYTHONPATH": paths, **(env or {})}
        command = [sys.executable, script, str(ranks), folder, *names]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
        found = {}
        for path in Path(folder).glob("*.json"):
            for name, why in json.loads(path.read_text()).items():
                found[name] = found.get(name, "") + why
    assert found, done.stderr
    return found


def main(checks):
    ranks, folder = int(sys.argv[1]), sys.argv[2]
    checks = [check for check in checks if check.__name__ in sys.argv[3:] or not sys.argv[3:]]
    context = multiprocessing.get_context("fork")
    while checks:  # a rank that fails ends them all, and new ones go on with the next check
        stem, begun = f"{folder}/{len(checks):02}", context.Value("i")
        running = [context.Process(target=_rank, args=(checks, rank, ranks, stem, begun)) for rank in range(ranks)]
        for process in running:
            process.start()
        while (alive := [one.sentinel for one in running if one.is_alive()]) and not any(p.exitcode for p in running):
            multiprocessing.connection.wait(alive)
        if any(codes := [process.exitcode for process in running]):
            Path(f"{stem}.json").write_text(json.dumps({checks[begun.value].__name__: f"exit codes {codes}\n"}))
        for process in running:
            process.kill()
        checks = checks[begun.value + 1 :]


def _rank(checks, rank, ranks, stem, begun):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    backend, timeout = "gloo" if DEVICE == "cpu" else "nccl", timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{stem}.store", timeout, ranks, rank)
    for place, check in enumerate(checks):
        torch.manual_seed(0)
        begun.value, why = place, ""
        try:
            with torch.no_grad():
                check()
        except Exception:
            print(why := f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
        Path(f"{stem}-{place:02}-{rank}.json").write_text(json.dumps({check.__name__: why}))
        if why:
            os._exit(1)
        (store := dist.distributed_c10d._get_default_store()).set(f"{place}/{rank}", "done")
        store.wait([f"{place}/{other}" for other in range(ranks)])
    os._exit(0)


def noise(*shape):
    return torch.randn(shape).to(DEVICE, DTYPE)


def exact(q, k, v, scale=None):
    """Attention on one rank in float64, for tensors of [batch, tokens, heads, head size]."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * (scale or 1 / math.sqrt(q.shape[-1]))
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double())


def share(x, axis=1):
    return x.tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def assert_equal(actual, expected, what=""):
    assert actual.shape == expected.shape, what
    error = float((actual.double() - expected.double()).norm() / expected.double().norm())
    assert error < (1e-5 if actual.dtype == DTYPE == torch.float32 else 1.5e-2), f"{what} is off by {error}"


def subgroups(ulysses, low=True):
    """This rank's groups for Ulysses and for the ring. With `low`, Ulysses has neighbouring ranks."""
    grid = torch.arange(dist.get_world_size())
    grid = grid.view(-1, ulysses) if low else grid.view(ulysses, -1).T
    return tuple(dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (grid, grid.T))
