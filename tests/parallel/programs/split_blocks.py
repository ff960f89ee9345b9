"""Ulysses whose exchange cannot be traced, and costs time only where it splits a compiled block."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


@torch.compiler.disable
def trade(x, split, joined, pause):
    time.sleep(pause)
    sent = torch.stack(x.chunk(2, split))
    dist.all_to_all_single(received := torch.empty_like(sent), sent)
    return torch.cat(received.unbind(), joined)


def attention(q, k, v, pause):
    return trade(scaled_dot_product_attention(*[trade(x, 1, 2, 0.0) for x in (q, k, v)]), 2, 1, pause)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        if not (compiled := torch.compiler.is_compiling()):
            time.sleep(0.15)
        return attention(*self.qkv(x).chunk(3, -1), 0.05 * compiled)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, t):
        for block in self.blocks:
            x = block(x)
        return x * t


dist.init_process_group("gloo")
torch.manual_seed(0)
denoiser, x = Denoiser(), torch.randn(1, 4, 64, 8).chunk(2, 2)[dist.get_rank()]
with torch.inference_mode():
    for step in range(8):
        x = x - 0.1 * denoiser(x, torch.tensor(1 - step / 8))
dist.destroy_process_group()
