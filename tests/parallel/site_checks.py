"""The patches of a site, on sequence-parallel attention that is written by hand in many ways."""

import json
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from parallel.real_ranks import DEVICE, assert_equal, exact, main, noise, share, subgroups
from patched import operators, switch
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention

from spdiag.agent.interpose import never_compile
from spdiag.agent.patching import compiler
from spdiag.agent.patching.switchboard import Switchboard
from spdiag.agent.sites.stand_in import STAND_IN

HEADS, SIZE = 8, 16


class Model(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, *args, **kwargs):
        return self.attend(*args, **kwargs)


@contextmanager
def patched(fixes, model, parameters=None):
    """As in a new process. Yields the use of the last fix."""
    ballots = STAND_IN.router._ballots
    STAND_IN.__init__()
    STAND_IN.router._ballots = ballots
    board = Switchboard(fixes.split(), parameters)
    try:
        switch(board, fixes.split(), model)
        yield board.uses()[fixes.split()[-1]]
    finally:
        board.enable([])


def settled(model, *args, **kwargs):
    """The result once the site has been found and probed."""
    return [model(*args, **kwargs) for _ in range(3)][-1]


def sequence(batch=1, tokens=12):
    whole = [2 * noise(batch, tokens * dist.get_world_size(), HEADS, SIZE) for _ in range(3)]
    return [share(x) for x in whole], whole


def trade(x, split, joined, group=None):
    sent = torch.stack(x.chunk(dist.get_world_size(group), split))
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return torch.cat(received.unbind(), joined)


def dense(q, k, v, **options):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def ulysses(q, k, v, length=None, causal=False, mask=None, grid=None):
    q, k, v = (trade(x, 2, 1) for x in (q, k, v))
    return trade(dense(q, k[:, :length], v[:, :length], is_causal=causal), 1, 2)


def ulysses_inside(qkv):
    return trade(dense(*(trade(x, 2, 1) for x in qkv)), 1, 2)


def ring(q, k, v, group=None):
    """With attention written out, and tensors of [batch, heads, tokens, head size]."""
    members, block = dist.get_process_group_ranks(group or dist.group.WORLD), torch.stack([k, v])
    place, total, weight = members.index(dist.get_rank()), 0, 0
    for hop in range(len(members)):
        if hop:
            sent, block = block, torch.empty_like(block)
            send = dist.P2POp(dist.isend, sent, members[(place + 1) % len(members)], group)
            for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, block, members[place - 1], group)]):
                work.wait()
        scores = (q.double() @ block[0].double().mT / SIZE**0.5).exp()
        total, weight = total + scores @ block[1].double(), weight + scores.sum(-1, keepdim=True)
    return (total / weight).to(q.dtype)


def a_function_held_in_a_table():
    table, (own, whole) = {"site": ulysses}, sequence(batch=2)
    model, code = Model(lambda *qkv: table["site"](*qkv) + 1), ulysses.__code__
    for fix, exchanges in (("fused-layout", 4), ("overlap-ulysses", None), ("replan", None)):
        with patched(fix, model) as use:
            assert_equal(settled(model, *own), share(exact(*whole)) + 1, fix)
            assert list(use.sites) == ["ulysses"] and not use.obstacle
            assert exchanges in (None, operators(partial(model, *own)).count("c10d::alltoall_base_"))
    assert ulysses.__code__ is code and "ring" in str(use.parameters["raced_ms"])


def a_recipe_needs_no_search_and_no_race():
    model, (own, whole) = Model(ulysses), sequence()
    with patched("replan", model) as use:
        settled(model, *own)
    parameters = json.loads(json.dumps(use.parameters)) | {"strategy": {"ulysses": 1, "gather": True, "groups": 1}}
    with patched("replan", model, {"replan": parameters}) as use:
        assert_equal(model(*own), share(exact(*whole)))
        assert use.sites and use.parameters == parameters
        assert "allgather" in (seen := operators(partial(model, *own))) and "alltoall" not in seen


def a_ring_with_attention_written_out():
    own, whole = sequence(batch=2)
    model = Model(lambda *qkv: ring(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2))
    for fix in ("overlap-ring", "replan"):
        with patched(fix, model) as use:
            assert_equal(settled(model, *own), share(exact(*whole)), fix)
            assert use.sites and "aten::exp" not in operators(partial(model, *own))
    assert f"ulysses {dist.get_world_size()} in 2 groups of heads" in use.parameters["raced_ms"]
    with patched("overlap-ulysses", model) as use:
        assert_equal(settled(model, *own), share(exact(*whole)))
        assert not use.sites and "no all-to-all" in use.obstacle


def ulysses_around_a_ring():
    (heads, keys), (own, whole) = subgroups(2), sequence()

    def hybrid(q, k, v):
        q, k, v = (trade(x, 2, 1, heads).transpose(1, 2) for x in (q, k, v))
        return trade(ring(q, k, v, keys).transpose(1, 2), 1, 2, heads)

    for fix in ("overlap-ulysses", "replan"):
        with patched(fix, model := Model(hybrid)) as use:
            assert_equal(settled(model, *own), share(exact(*whole)), fix)
            assert [name.rpartition(".")[2] for name in use.sites] == ["hybrid"]


class Method(nn.Module):
    """Its heads are folded into the last axis, and it has a scale of its own."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    @torch.no_grad()
    def forward(self, query, key, value, /):
        q, k, v = (trade(x.unflatten(-1, (-1, SIZE)), 2, 1) for x in (query, key, value))
        return trade(dense(q, k, v, scale=self.scale), 1, 2).flatten(2)


def a_method_whose_instances_differ():
    (own, whole), layers = sequence(), [Method(0.1), Method(0.4)]
    model = Model(lambda *qkv: [layer(*(x.flatten(2) for x in qkv)) for layer in layers])
    with patched("fused-layout", model) as use:
        for out, scale in zip(settled(model, *own), (0.1, 0.4), strict=True):
            assert_equal(out, share(exact(*whole, scale)).flatten(2))
        assert list(use.sites) == ["Method.forward"] and not use.obstacle


def gathered(q, k, v):
    """Unbatched, with shares of different lengths."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, (k, v))
    return dense(q[None], *(torch.cat(x)[None] for x in zip(*parts, strict=True)))[0]


def shares_that_change_on_one_rank_alone():
    model = Model(gathered)
    with patched("replan", model) as use:
        for extra in (1, 0, 1):
            whole = [noise(1, 12 * dist.get_world_size() + extra, HEADS, SIZE) for _ in range(3)]
            assert_equal(settled(model, *(share(x)[0] for x in whole)), share(exact(*whole))[0])
        assert use.sites and not use.obstacle


def a_true_length_is_kept_and_a_causal_call_is_left():
    model, (own, (q, k, v)) = Model(ulysses), sequence(tokens=300)
    with patched("fused-layout", model) as use:
        for length in (q.shape[1] - 1, q.shape[1] - 2, None):
            assert_equal(settled(model, *own, length), share(exact(q, k[:, :length], v[:, :length])))
            assert operators(partial(model, *own, length)).count("c10d::alltoall_base_") == 2
        assert_equal(settled(model, *own, causal=True), share(dense(q, k, v, is_causal=True)))
        assert "another result than plain attention" in use.obstacle


def a_site_that_does_more_is_left():
    def normalising(q, k, v):
        return ulysses_inside([q / q.norm(dim=-1, keepdim=True), k, v])

    own, _ = sequence()
    with patched("fused-layout", model := Model(normalising)) as use:
        assert torch.equal(settled(model, *own), normalising(*own))
        assert not use.sites and "another result" in use.obstacle
    with patched("fused-layout", model := Model(lambda *qkv: ulysses_inside(qkv))) as use:
        settled(model, *own)
        assert not use.sites and "--site" in use.obstacle


def the_user_names_the_site():
    def outer(q, k, v):
        return ulysses(q, k, v)

    model, (own, whole) = Model(outer), sequence()
    with patched("fused-layout", model, {"fused-layout": {"site": "outer"}}) as use:
        assert_equal(settled(model, *own), share(exact(*whole)))
        assert [name.rpartition(".")[2] for name in use.sites] == ["outer"]
    with patched("fused-layout", model, {"fused-layout": {"site": "other"}}) as use:
        settled(model, *own)
        assert "no function other" in use.obstacle


def keys_that_every_rank_holds():
    model, ((q, *_), (whole, *_)) = Model(ulysses), sequence()
    text = [noise(1, 8, HEADS, SIZE) for _ in range(2)]
    with patched("skip-exchange", model) as use:
        assert_equal(settled(model, q, *text), share(exact(whole, *text)))
        assert use.sites and "c10d" not in operators(partial(model, q, *text))
        split = [noise(1, 8 * dist.get_world_size(), HEADS, SIZE) for _ in range(2)]
        assert_equal(model(q, *map(share, split)), share(exact(whole, *split)), "shares of the same shape")


def padding_is_masked_where_its_length_is_given():
    real = 12 * dist.get_world_size() - 1
    whole = [noise(1, real, HEADS, SIZE) for _ in range(3)]
    model, own = Model(ulysses), [share(pad(x, (0, 0, 0, 0, 0, 1), value=3.0)) for x in whole]
    rows = slice(-1 if dist.get_rank() == dist.get_world_size() - 1 else None)
    for fixes in ("mask-padding", "mask-padding replan"):
        with patched(fixes, model) as use:
            out = settled(model, *own, grid=real)[:, rows]
            assert_equal(out, share(pad(exact(*whole), (0, 0, 0, 0, 0, 1)))[:, rows])
            assert use.sites, use.obstacle
    with patched("mask-padding", model) as use:
        settled(model, *own, grid=real - dist.get_rank())
        assert not use.sites and "no padding whose length" in use.obstacle


def one_rank_falls_back():
    model, (own, whole) = Model(lambda *qkv, mask: [ulysses(*qkv, mask=mask), ulysses(*qkv)]), sequence()
    with patched("replan", model) as use:
        settled(model, *own, mask=None)
        for out in model(*own, mask=torch.ones(1) if dist.get_rank() == 1 else None):
            assert_equal(out, share(exact(*whole)))
        assert "different kinds of call" in use.obstacle
        assert "aten::stack" in operators(partial(ulysses, *own)), "outside a denoiser"
        use.obstacle = ""
        model(*own, mask=None)
        assert not use.obstacle


def traceable(q, k, v, group, scale):
    def swap(x, split, joined):
        sent = torch.stack(x.chunk(group.size(), split))
        return torch.cat(functional.all_to_all_single(sent, None, None, group).unbind(), joined)

    return swap(dense(*(swap(x, 2, 1) for x in (q, k, v)), scale=scale), 1, 2)


def a_compiled_block_stays_one_graph():
    graphs, (own, whole), group = [], sequence(), dist.group.WORLD

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager" if DEVICE == "cpu" else "inductor")(graph, inputs)

    block = torch.compile(lambda q, k, v: traceable(2 * q, k, v, group, 0.1) + 1, fullgraph=True, backend=backend)
    model, right = Model(block), share(exact(*whole, 0.2)) + 1
    assert_equal(model(*own), right)
    for _ in range(2):
        with patched("overlap-ulysses", model) as use:
            assert_equal(settled(model, *own), right)
            assert use.sites, use.obstacle
        assert_equal(model(*own), right)
    assert ["sharded" in graph for graph in graphs[:2]] == [False, True] and "all_to_all" not in graphs[1]


class Blocks(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.blocks = nn.ModuleList(Model(attend) for _ in range(2))
        for block in self.blocks:
            block.norm = nn.LayerNorm(SIZE)

    def forward(self, *args):
        return [block(*args) for block in self.blocks][-1]


@torch.compiler.disable
def untraceable_trade(x, split, joined):
    return trade(x, split, joined)


def untraceable(q, k, v):
    traded = [untraceable_trade(x, 2, 1).transpose(1, 2) for x in (q, k, v)]
    return untraceable_trade(scaled_dot_product_attention(*traded).transpose(1, 2), 1, 2)


def a_site_joins_the_pieces_of_a_block_that_was_compiled_before():
    (own, whole), graphs = sequence(), []
    model = Blocks(lambda q, k, v, sizes: untraceable(q * sizes.tolist()[0], k, v) + 1)
    right, sizes = share(exact(*whole, 2 * SIZE**-0.5)) + 1, torch.tensor([2])
    with patched("fused-layout", model) as use:
        settled(model, *own, sizes)
    board = Switchboard(["compile", "fused-layout"], {"fused-layout": use.parameters})
    with mock.patch.object(compiler, "lower", lambda graph, _: graphs.append(graph.code) or graph.forward):
        for fixes in (["compile"], ["compile", "fused-layout"]) * 2:
            switch(board, fixes, model)
            before = len(graphs)
            assert_equal(settled(model, *own, sizes), right)
            board.enable([])
    (joined,) = (graph for graph in graphs if "sharded" in graph)
    assert " * 2" in joined and " + 1" in joined, joined
    assert board.uses()["compile"].parameters["graph_breaks"] > 0 and len(graphs) == before


def an_all_to_all_of_sends_and_receives():
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def swap(x, split, joined):
        sent = [part.contiguous() for part in x.chunk(ranks, split)]
        got = [part.clone() for part in sent]
        pairs = [
            (how, parts[r], r)
            for r in range(ranks)
            if r != rank
            for how, parts in ((dist.irecv, got), (dist.isend, sent))
        ]
        for work in dist.batch_isend_irecv([dist.P2POp(*pair) for pair in pairs]):
            work.wait()
        return torch.cat(got, joined)

    def site(q, k, v):
        return swap(dense(*(swap(x, 2, 1) for x in (q, k, v))), 1, 2)

    own, whole = sequence()
    with patched("overlap-ulysses", model := Model(site)) as use:
        assert_equal(settled(model, *own), share(exact(*whole)))
        assert use.sites, use.obstacle


def a_site_left_eager_in_compiled_code_is_not_traced():
    """The router counts the denoiser's calls, so Dynamo would compile it anew for each."""
    own, whole = sequence()
    table = {"site": ulysses}

    def block(q, k, v):
        return table["site"](q, k, v) + 1

    with patched("fused-layout", model := Model(block)) as use:
        settled(model, *own)
        route = ulysses.__kwdefaults__["_route"]
        model.attend = torch.compile(block, backend="eager")
        table["site"] = torch.compiler.disable(lambda *qkv: route(*qkv), recursive=False)
        never_compile(route)
        try:
            settled(model, *own)
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_equal(settled(model, *own), share(exact(*whole)) + 1)
        finally:
            torch._dynamo.eval_frame.reset_code(route.__code__)
        assert use.sites


def a_function_that_also_returns_the_log_sum_exp_is_named():
    def both(q, k, v):
        return ulysses_inside([q, k, v]), None

    with patched("fused-layout", model := Model(lambda *qkv: both(*qkv)[0])) as use:
        settled(model, *sequence()[0])
        assert not use.sites and "both returns more" in use.obstacle


def a_rank_without_the_patch():
    """The last check, since the ranks stop asking each other for good."""
    model, (own, whole) = Model(ulysses), sequence()
    with patched("fused-layout", model) as use:
        settled(model, *own)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
        for _ in range(2):
            assert_equal((ulysses if dist.get_rank() == 1 else model)(*own), share(exact(*whole)))
        assert dist.get_rank() == 1 or "runs without this fix" in use.obstacle


CHECKS = [
    a_function_held_in_a_table,
    a_recipe_needs_no_search_and_no_race,
    a_ring_with_attention_written_out,
    ulysses_around_a_ring,
    a_method_whose_instances_differ,
    shares_that_change_on_one_rank_alone,
    a_true_length_is_kept_and_a_causal_call_is_left,
    a_site_that_does_more_is_left,
    the_user_names_the_site,
    keys_that_every_rank_holds,
    padding_is_masked_where_its_length_is_given,
    one_rank_falls_back,
    a_compiled_block_stays_one_graph,
    a_site_joins_the_pieces_of_a_block_that_was_compiled_before,
    an_all_to_all_of_sends_and_receives,
    a_site_left_eager_in_compiled_code_is_not_traced,
    a_function_that_also_returns_the_log_sum_exp_is_named,
    a_rank_without_the_patch,
]

if __name__ == "__main__":
    main(CHECKS)
