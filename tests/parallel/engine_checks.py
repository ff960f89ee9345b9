"""The patches inside unmodified engines, against float64 attention or the same model on one rank."""

import copy
import os
import sys
import types
import warnings

import torch
import torch.distributed as dist
from helpers import ROOT
from parallel.real_ranks import DEVICE, DTYPE, assert_equal, exact, main, noise, share
from parallel.site_checks import HEADS, SIZE, Model, patched, sequence, settled

STRATEGIES = ("fused-layout", "overlap-ulysses", "overlap-ring", "replan")
_KEPT = []


def splits():
    ranks = dist.get_world_size()
    return [(ulysses, ranks // ulysses) for ulysses in (1, 2, 4) if ulysses <= ranks]


def each_strategy(model, ulysses, ring, right, *args, **kwargs):
    for fix in STRATEGIES:
        with patched(fix, model) as use:
            out = settled(model, *args, **kwargs)
            assert_equal(out[0] if isinstance(out, tuple) else out, right, f"{fix} on {ulysses} x {ring}")
            assert bool(use.sites) == ((ring if fix == "overlap-ring" else ulysses) > 1 or fix == "replan"), (
                use.obstacle
            )
            assert use.parameters["sites"] == []


def flash_on_the_cpu():
    """Engines call the GPU's flash operator for its log-sum-exp."""

    def flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=None):
        aten = torch.ops.aten
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=scale)
        return out, lse, lse[:0], lse[:0], 0, 0, lse[:0], lse[:0], lse[:0]

    if DEVICE == "cpu" and not _KEPT:
        _KEPT.append(torch.library.Library("aten", "IMPL"))
        _KEPT[0].impl("_scaled_dot_product_flash_attention", flash, "CPU")


def in_parallel(model, ulysses, ring):
    import diffusers

    flash_on_the_cpu()
    if DEVICE == "cpu":  # diffusers counts accelerators, and without transformers lacks a method of its logger
        torch.accelerator.device_count = lambda: 1
        diffusers.hooks.context_parallel.logger.warning_once = warnings.warn
    (model := copy.deepcopy(model)).set_attention_backend("_native_flash" if ring > 1 else "native")
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=ulysses, ring_degree=ring))
    return model


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": HEADS, "attention_head_dim": 24, "text_dim": 16, "ffn_dim": 16, "num_layers": 3}
    model = WanTransformer3DModel(**sizes).to(DEVICE, DTYPE).eval()
    return model, (noise(2, 16, 2, 8, 8), torch.tensor([500, 500], device=DEVICE), noise(2, 5, 16))


def diffusers_wan():
    model, inputs = wan()
    right = model(*inputs, return_dict=False)[0]
    for split in splits():
        each_strategy(in_parallel(model, *split), *split, right, *inputs, return_dict=False)


def diffusers_flux_with_its_text():
    from diffusers import FluxTransformer2DModel

    widths = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 6, 6)}
    model = FluxTransformer2DModel(1, 8, None, 1, 1, SIZE, HEADS, **widths).to(DEVICE, DTYPE).eval()
    inputs = noise(1, 32, 8), noise(1, 8, 16), noise(1, 16), noise(1).abs(), noise(32, 3), noise(8, 3)
    right, split = model(*inputs, return_dict=False)[0], splits()[1]
    each_strategy(in_parallel(model, *split), *split, right, *inputs, return_dict=False)


def whole_graphs(blocks):
    """The first block of a model is left out, since its input has other strides."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("eager" if DEVICE == "cpu" else "inductor")(graph, inputs)

    for block in blocks:
        block.compile(fullgraph=True, backend=backend)
    return graphs


def diffusers_with_compiled_blocks():
    model, inputs = wan()
    right, model = model(*inputs, return_dict=False)[0], in_parallel(model, dist.get_world_size(), 1)
    graphs = whole_graphs(model.blocks[1:])
    with patched("overlap-ulysses", model) as use:
        assert_equal(settled(model, *inputs, return_dict=False)[0], right)
    assert use.sites and len(graphs) == 1 and "sharded" in graphs[0]


def yunchang_layers():
    import yunchang
    from yunchang.kernels import AttnType

    flash_on_the_cpu()
    own, whole = sequence(batch=2)
    right = share(exact(*whole, 0.3))
    for split in splits():
        yunchang.set_seq_parallel_pg(*split, dist.get_rank(), dist.get_world_size())
        model = Model(yunchang.LongContextAttention(attn_type=AttnType.TORCH_FLASH))
        each_strategy(model, *split, right, *own, softmax_scale=0.3)
    with patched("replan", model) as use:
        settled(model, *own, causal=True)
        assert not use.sites and "causal" in use.obstacle


def start_xdit(ulysses, ring):
    from diffusers import WanPipeline
    from xfuser import xFuserArgs
    from xfuser.core import distributed as xdit

    flash_on_the_cpu()
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    if xdit.model_parallel_is_initialized():
        xdit.parallel_state.destroy_model_parallel()
    xdit.init_distributed_environment(rank=dist.get_rank(), world_size=dist.get_world_size(), local_rank=0)
    xdit.initialize_model_parallel(sequence_parallel_degree=ulysses * ring, ulysses_degree=ulysses, ring_degree=ring)
    settings = xFuserArgs(model="none", ulysses_degree=ulysses, ring_degree=ring, attention_backend="sdpa_flash")
    pipeline = WanPipeline(None, None, None, None, wan()[0])
    xdit.initialize_runtime_state(pipeline, settings.create_config()[0])


def with_text(own, whole, place):
    """The text's Q, K and V, and this rank's right output."""
    text = [noise(len(own[0]), 5, HEADS, SIZE) for _ in range(3)]
    queries = torch.cat([text[0], own[0]] if place == "front" else [own[0], text[0]], 1)
    return text, exact(queries, torch.cat([whole[1], text[1]], 1), torch.cat([whole[2], text[2]], 1))


def xdit_usp():
    from xfuser.model_executor.layers.usp import USP

    own, whole = sequence(batch=2)
    model, tokens = Model(USP), whole[0].shape[1]
    by_head = [x.transpose(1, 2).contiguous() for x in own]
    for split, place in zip(splits(), ("front", "rear", "front"), strict=False):
        start_xdit(*split)
        text, right = with_text(own, whole, place)
        joint = {f"joint_{name}": x.transpose(1, 2) for name, x in zip(("query", "key", "value"), text, strict=True)}
        each_strategy(model, *split, right.transpose(1, 2), *by_head, **joint, joint_strategy=place)
    cut = share(exact(whole[0], whole[1][:, :-1], whole[2][:, :-1])).transpose(1, 2)
    each_strategy(model, *split, cut, *by_head, attention_kwargs={"valid_kv_len": tokens - 1})
    with patched("mask-padding", model):
        assert_equal(settled(model, *by_head, attention_kwargs={"thw": (1, 1, tokens - 1)}), cut)


def xdit_wan_with_compiled_blocks():
    from xfuser.model_executor.models.transformers.transformer_wan import xFuserWanTransformer3DWrapper

    start_xdit(dist.get_world_size(), 1)
    plain, inputs = wan()
    model = xFuserWanTransformer3DWrapper.from_config(plain.config).to(DEVICE, DTYPE).eval()
    model.load_state_dict(plain.state_dict(), strict=False)
    right, graphs = model(*inputs, return_dict=False)[0], whole_graphs(model.blocks[1:])
    with patched("overlap-ulysses", model) as use:
        assert_equal(settled(model, *inputs, return_dict=False)[0], right)
    assert use.sites and len(graphs) == 1 and "sharded" in graphs[0]


def xdit_class():
    """xfuser 0.7.0 makes it only with a yunchang later than the release 0.6.4, such as commit 56118e0."""
    from xfuser.core.long_ctx_attention import xFuserLongContextAttention
    from yunchang.kernels import AttnType

    own, whole = sequence()
    model = Model(lambda *a, **k: xFuserLongContextAttention(attn_type=AttnType.TORCH_FLASH)(None, *a, **k))
    for split in splits():
        start_xdit(*split)
        text, right = with_text(own, whole, "rear")
        joint = {f"joint_tensor_{name}": x for name, x in zip(("query", "key", "value"), text, strict=True)}
        each_strategy(model, *split, right, *own, **joint, joint_strategy="rear")


def wan_2_2():
    sys.modules["wan"] = package = types.ModuleType("wan")  # its __init__ imports audio and video libraries
    package.__path__ = [os.environ["WAN_HOME"] + "/wan"]
    sys.path.append(str(ROOT / "examples/programs/stand_in"))
    from wan.distributed.ulysses import distributed_attention

    _, whole = sequence(batch=2)
    q, k, v = (x.bfloat16() for x in whole)
    lengths = [q.shape[1] - 1, q.shape[1] - 13]
    right = torch.cat([exact(q[row, None], k[row, None, :n], v[row, None, :n]) for row, n in enumerate(lengths)])
    model = Model(lambda *args: distributed_attention(*args).bfloat16())
    own = share(q).float(), share(k).float(), share(v)  # as its rotary embedding leaves them
    each_strategy(model, dist.get_world_size(), 1, share(right), *own, torch.tensor(lengths))


CHECKS = {
    "diffusers": [diffusers_wan, diffusers_flux_with_its_text, diffusers_with_compiled_blocks],
    "yunchang": [yunchang_layers],
    "xfuser": [xdit_usp, xdit_class, xdit_wan_with_compiled_blocks],
    "wan": [wan_2_2],
}

if __name__ == "__main__":
    main(CHECKS[os.environ["CHECK_ENGINE"]])
