"""Every strategy of the tuned attention against float64 attention on one rank."""

import random
from dataclasses import replace

import torch
import torch.distributed as dist
from parallel.real_ranks import assert_equal, exact, main, noise, subgroups

from spdiag.agent.parallel.mesh import Mesh
from spdiag.agent.parallel.tuned import Shares, tuned_attention
from spdiag.agent.sites.kernel import fastest_kernel


def compare(mesh, queries, keys, batch=1, heads=12, text=0, real=None, scale=None):
    """`queries` and `keys` are each rank's number of tokens. Returns the strategies that ran."""
    q, k, v = (2 * noise(batch, sum(counts), heads, 8) for counts in (queries, keys, keys))
    joint = tuple(noise(batch, text, heads, 8) for _ in range(2 * bool(text)))
    rows = []
    for row, length in enumerate(real or [sum(keys)] * batch):
        seen = [torch.cat([x[row, :length], *(t[row] for t in joint[at : at + 1])]) for at, x in enumerate((k, v))]
        rows.append(exact(q[row, None], seen[0][None], seen[1][None], scale))
    rank, shares = dist.get_rank(), Shares(dict(enumerate(queries)), dict(enumerate(keys)), real)
    own = [x.split(counts, 1)[rank] for x, counts in ((q, queries), (k, keys), (v, keys))]
    strategies = mesh.strategies(heads)
    strategies += [replace(one, groups=groups) for one in strategies if one.ulysses > 1 for groups in (2, 5)]
    strategies += [replace(one, tapered=True) for one in strategies if one.ulysses == mesh.size]
    for strategy in strategies:
        out = tuned_attention(mesh, strategy, shares, fastest_kernel(scale), *own, joint)
        assert_equal(out, torch.cat(rows).split(queries, 1)[rank], f"{strategy} of {queries} and {keys}, real {real}")
    return {strategy.label(mesh.size) for strategy in strategies}


def world():
    return Mesh(dist.group.WORLD, None), dist.get_world_size()


def even_tokens():
    mesh, ranks = world()
    labels = compare(mesh, [9] * ranks, [9] * ranks)
    assert {f"ulysses {ranks}", f"ulysses {ranks} in 2 groups of heads", f"ring {ranks}", f"gather-kv {ranks}"} < labels
    assert ranks == 2 or "ulysses 2 x ring 2" in labels
    assert f"ulysses {ranks} in 2 tapered groups of heads" in labels


def padded_tokens_by_batch_row():
    mesh, ranks = world()
    compare(mesh, [5] * ranks, [5] * ranks, batch=3, real=[5 * ranks - 1, 3, 5 * ranks])
    compare(mesh, [9] * ranks, [9] * ranks, real=[2])  # a tapered start finds only padding in its second piece


def uneven_shares_with_joint_text():
    mesh, ranks = world()
    keys = [7, 6, 7, 4][:ranks]
    compare(mesh, [count + 3 for count in keys], keys, batch=2, text=3, scale=0.2)


def heads_that_do_not_divide():
    mesh, ranks = world()
    assert compare(mesh, [4] * ranks, [4] * ranks, heads=3) == {f"ring {ranks}", f"gather-kv {ranks}"}


def the_programs_own_groups():
    ranks = dist.get_world_size()
    for low in (True, False):
        labels = compare(Mesh(*subgroups(2, low)), [6] * ranks, [6] * ranks, text=2, real=[6 * ranks - 7])
        assert ranks == 2 or {"ulysses 2 x gather-kv 2", "ulysses 4", "ring 4"} < labels


def random_shapes():
    (mesh, ranks), rng = world(), random.Random(0)
    for _ in range(4):
        queries, keys = ([rng.randint(1, 9) for _ in range(ranks)] for _ in range(2))
        batch = rng.randint(1, 2)
        real = rng.choice([None, [rng.randint(1, sum(keys)) for _ in range(batch)]])
        compare(mesh, queries, keys, batch, rng.choice([4, 6, 8]), rng.choice([0, 2]), real)


CHECKS = [
    even_tokens,
    padded_tokens_by_batch_row,
    uneven_shares_with_joint_text,
    heads_that_do_not_divide,
    the_programs_own_groups,
    random_shapes,
]

if __name__ == "__main__":
    main(CHECKS)
