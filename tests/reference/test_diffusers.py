"""The models and schedulers against diffusers' own, on the same weights."""

import shutil
from dataclasses import replace

import diffusers
import pytest
import torch

from spdiag.errors import SpdiagError
from spdiag.reference_impl.pipeline import Pipeline
from spdiag.specs.models import find_model
from spdiag.specs.workload import resolve

SMALL = {"ranks": 1, "resolution": "80x48", "frames": 9, "steps": 3}


def saved(model, folder, **options):
    with torch.no_grad():
        for parameter in model.parameters():  # so that no norm keeps weights of one
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder / "transformer", **options)
    return model.eval().requires_grad_(False), str(folder)


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    torch.manual_seed(0)
    tiny = find_model("wan", "tiny")
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=tiny.heads,
        attention_head_dim=tiny.head_dim,
        text_dim=tiny.text_dim,
        ffn_dim=tiny.ffn_dim,
        num_layers=tiny.layers,
    )
    return saved(model, tmp_path_factory.mktemp("wan"), max_shard_size="1MB")


def diffusers_loop(pipeline, scheduler, predict):
    latents = pipeline.noise[None]
    for timestep in scheduler.timesteps:
        conditional, unconditional = (predict(latents, timestep[None], text[None]) for text in pipeline.prompts)
        latents = scheduler.step(unconditional + 5 * (conditional - unconditional), timestep, latents).prev_sample
    return latents[0]


def test_wan_with_flow_matching(wan):
    model, folder = wan
    pipeline = Pipeline(resolve(0, weights=folder, **SMALL), "cpu")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(sigmas=[1, 2 / 3, 1 / 3])
    expected = diffusers_loop(pipeline, scheduler, lambda *inputs: model(*inputs).sample)
    torch.testing.assert_close(pipeline.denoise(), expected, atol=2e-4, rtol=0)


def test_vsa_on_a_dense_checkpoint_is_dense_attention_when_it_keeps_every_tile(wan):
    dense = resolve(0, weights=wan[1], **SMALL)
    outputs = [Pipeline(w, "cpu").denoise() for w in (dense, replace(dense, attention="vsa", sparsity=0))]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_latte_with_ddim(tmp_path):
    torch.manual_seed(0)
    tiny = find_model("latte", "tiny")
    model = diffusers.LatteTransformer3DModel(
        num_attention_heads=tiny.heads,
        attention_head_dim=tiny.head_dim,
        in_channels=4,
        out_channels=8,
        num_layers=tiny.layers,
        cross_attention_dim=tiny.dim,
        attention_bias=True,
        sample_size=24,
        patch_size=2,
        activation_fn="gelu-approximate",
        num_embeds_ada_norm=1000,
        norm_type="ada_norm_single",
        norm_elementwise_affine=False,
        norm_eps=1e-6,
        caption_channels=tiny.text_dim,
        video_length=SMALL["frames"],
    )
    for block in (*model.transformer_blocks, *model.temporal_transformer_blocks):
        block.ff = type(block.ff)(tiny.dim, inner_dim=tiny.ffn_dim, activation_fn="gelu-approximate")
    model, folder = saved(model, tmp_path)
    pipeline = Pipeline(resolve(0, weights=folder, **SMALL), "cpu")
    assert pipeline.workload.model == "latte"
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(3)
    expected = diffusers_loop(pipeline, scheduler, lambda *inputs: model(*inputs).sample[:, :4])
    assert (pipeline.denoise() - expected).norm() / expected.norm() < 2e-5


def test_unusable_checkpoints_are_named(wan, tmp_path):
    with pytest.raises(SpdiagError, match="needs --model wan --size tiny"):
        resolve(0, weights=wan[1], size="14b")
    with pytest.raises(SpdiagError, match=r"lacks blocks\.2\."):
        Pipeline(resolve(0, weights=wan[1], layers=3, **SMALL), "cpu")

    folder = shutil.copytree(wan[1], tmp_path / "copy") / "transformer"
    (folder / "config.json").write_text("[]")
    with pytest.raises(SpdiagError, match="not a diffusers transformer's configuration"):
        resolve(0, weights=str(folder))
    (folder / "config.json").unlink()
    with pytest.raises(SpdiagError, match=r"does not hold wan 1\.3b"):
        Pipeline(resolve(0, weights=str(folder), size="1.3b", layers=1, **SMALL), "cpu")
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(SpdiagError, match="cannot read"):
        Pipeline(resolve(0, weights=str(folder), **SMALL), "cpu")
