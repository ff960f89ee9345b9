"""A hand-written denoising loop around diffusers' DDIM scheduler, which makes the host wait at every step.

    spdiag profile --out runs/ddim -- python examples/programs/ddim_loop.py
    spdiag fix runs/ddim --only remove-sync

The host is blocked for most of the run, yet the GPU is busy meanwhile, so there is little to gain.
"""

import argparse

import torch
from diffusers import DDIMScheduler, UniPCMultistepScheduler
from torch import nn
from torch.nn import functional as F

gpu = torch.cuda.is_available()
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scheduler", choices=["ddim", "unipc"], default="ddim")
parser.add_argument("--tokens", type=int, default=32760 if gpu else 256)
parser.add_argument("--layers", type=int, default=8 if gpu else 2)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--mask", action="store_true", help="pass attention a mask that is all true")
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
heads, dim = (12, 1536) if gpu else (2, 32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, x, scale, mask):
        q, k, v = self.qkv(F.layer_norm(x, [dim]) * (1 + scale)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2))
        return x + self.mlp(F.layer_norm(x, [dim]) * (1 + scale))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(1, dim)
        self.blocks = nn.ModuleList(Block() for _ in range(args.layers))

    def forward(self, x, timestep, mask):
        scale = self.time((timestep / 1000).to(x.dtype).reshape(1, 1))
        for block in self.blocks:
            x = block(x, scale, mask)
        return F.layer_norm(x, [dim])


torch.manual_seed(0)
with torch.device(device):
    model = Model().to(dtype)
    latents = torch.randn(1, args.tokens, dim, dtype=dtype)
    mask = torch.ones(args.tokens, args.tokens, dtype=torch.bool) if args.mask else None
scheduler = DDIMScheduler(clip_sample=False) if args.scheduler == "ddim" else UniPCMultistepScheduler()
scheduler.set_timesteps(args.steps, device=device)
with torch.no_grad():
    for t in scheduler.timesteps:
        latents = scheduler.step(model(latents, t, mask), t, latents).prev_sample
print("latents", float(latents.float().norm()))
