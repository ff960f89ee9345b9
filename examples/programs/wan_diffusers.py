"""An ordinary diffusers Wan pipeline with random weights, forced onto a slow attention kernel.

    spdiag profile --out runs/wan -- python examples/programs/wan_diffusers.py
    spdiag fix runs/wan

On a GPU it is Wan 1.3B's width at 480p, cut to a few layers. On a CPU it is tiny.
"""

import argparse
import hashlib

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import UMT5Config, UMT5EncoderModel

gpu = torch.cuda.is_available()
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="_native_efficient" if gpu else "_native_math")
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--frames", type=int, default=81 if gpu else 5)
parser.add_argument("--decode", action="store_true", help="run the VAE too")
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
heads, head_size, ffn, height, width = (12, 128, 8960, 480, 832) if gpu else (4, 12, 32, 192, 256)
torch.manual_seed(0)
with torch.device(device):
    transformer = WanTransformer3DModel(
        num_attention_heads=heads, attention_head_dim=head_size, ffn_dim=ffn, text_dim=32, num_layers=args.layers
    )
    text_encoder = UMT5EncoderModel(UMT5Config(vocab_size=256, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4))
    vae = AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
transformer.to(dtype).set_attention_backend(args.backend)
scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
pipe = WanPipeline(
    tokenizer=None, text_encoder=text_encoder.eval(), vae=vae, scheduler=scheduler, transformer=transformer
)
pipe.set_progress_bar_config(disable=True)

with torch.no_grad():
    prompts = [torch.randint(256, (1, 512 if gpu else 16), device=device) for _ in range(2)]
    prompt, negative = (text_encoder(tokens).last_hidden_state for tokens in prompts)
video = pipe(
    prompt_embeds=prompt,
    negative_prompt_embeds=negative,
    height=height,
    width=width,
    num_frames=args.frames,
    num_inference_steps=args.steps,
    output_type="pt" if args.decode else "latent",
).frames
print("video", tuple(video.shape), hashlib.sha256(video.float().cpu().numpy().tobytes()).hexdigest()[:16])
