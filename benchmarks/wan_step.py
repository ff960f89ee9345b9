"""A guided step of tuned Wan 1.3B at 480p against diffusers, on the same weights and on cuDNN attention."""

import sys

import torch
from diffusers import WanTransformer3DModel
from gpu_timing import at_least, median_ms, require_gpu
from torch.nn.attention import SDPBackend, sdpa_kernel

from spdiag.reference_impl.pipeline import Pipeline
from spdiag.reference_impl.weights import checkpoint_name
from spdiag.specs.workload import resolve


def diffusers_step(pipeline, compiled):
    spec, layers = pipeline.workload.spec, pipeline.workload.layers
    with pipeline.device:
        model = WanTransformer3DModel(num_attention_heads=spec.heads, ffn_dim=spec.ffn_dim, num_layers=layers)
    ours = {checkpoint_name("wan", name): value for name, value in pipeline.model.state_dict().items()}
    for name, parameter in model.named_parameters():  # in the types that from_pretrained gives them
        wide = any(part in model._keep_in_fp32_modules for part in name.split("."))
        parameter.data = ours[name].view_as(parameter).to(torch.float32 if wide else torch.bfloat16, copy=True)
    model.rope.float()
    if compiled:
        model.compile_repeated_blocks(fullgraph=True)
    noise, prompts = pipeline.noise.clone()[None], [text.clone()[None] for text in pipeline.prompts]
    timestep = pipeline.scheduler.timesteps[:1]

    @torch.no_grad()
    def step():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            conditional, unconditional = (model(noise.bfloat16(), timestep, text).sample.float() for text in prompts)
        return (noise - unconditional - pipeline.workload.guidance * (conditional - unconditional))[0]

    return step


def build_and_weigh(build):
    """A step, its output, and the most memory that it holds, weights included, apart from the other contenders'."""
    before = torch.cuda.memory_allocated()
    step = build()
    step()
    torch.cuda.reset_peak_memory_stats()
    output = step().cpu()
    return step, output, (torch.cuda.max_memory_allocated() - before) / 1e9


def main():
    require_gpu()
    workload = resolve(1, preset="tuned", steps=1)
    steps, out, gb = {}, {}, {}
    steps["spdiag"], out["spdiag"], gb["spdiag"] = build_and_weigh(lambda: Pipeline(workload, "cuda").denoise)
    pipeline = steps["spdiag"].__self__
    steps["eager"], out["eager"], gb["eager"] = build_and_weigh(lambda: diffusers_step(pipeline, False))
    steps["compiled"], out["compiled"], gb["compiled"] = build_and_weigh(lambda: diffusers_step(pipeline, True))
    ms = median_ms(steps, rounds=3)
    for name in steps:
        difference = (out[name] - out["eager"]).norm() / out["eager"].norm()
        print(f"{name}: {ms[name]:.0f} ms a step, peak {gb[name]:.2f} GB, {difference:.1%} from eager's output")
    met = [
        at_least("speed / diffusers eager", ms["eager"] / ms["spdiag"], 1.25),
        at_least("speed / diffusers compiled", ms["compiled"] / ms["spdiag"], 1),
        at_least("diffusers' lower peak memory / ours", min(gb["eager"], gb["compiled"]) / gb["spdiag"], 1),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
