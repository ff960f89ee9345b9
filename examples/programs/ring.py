"""Ring attention that calls the memory-efficient kernel by name, because it needs the log-sum-exp.

    spdiag profile --out runs/ring -- torchrun --nproc-per-node 2 examples/programs/ring.py
    spdiag fix runs/ring

With fewer GPUs than ranks, the ranks share one. A CPU has no efficient kernel, so there it calls flash.
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

gpu = torch.cuda.is_available()
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=16380 if gpu else 100, help="on each rank")
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
heads, dim = (12, 1536) if gpu else (2, 32)
if gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl" if gpu else "gloo", timeout=timedelta(minutes=2))


def attend(q, k, v):
    if gpu:
        out, lse = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[:2]
    else:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    return out.float(), lse[..., : q.shape[2], None]


def ring_attention(q, kv):
    out = lse = None
    for hop in range(1, ranks + 1):
        if hop < ranks:
            incoming = kv.clone()
            send, receive = (dist.isend, kv, (rank + 1) % ranks), (dist.irecv, incoming, (rank - 1) % ranks)
            transfers = dist.batch_isend_irecv([dist.P2POp(*send), dist.P2POp(*receive)])
        block, block_lse = attend(q, kv[0], kv[1])
        if out is None:
            out, lse = block, block_lse
        else:
            out, lse = out - torch.sigmoid(block_lse - lse) * (out - block), lse - F.logsigmoid(lse - block_lse)
        if hop < ranks:
            for transfer in transfers:
                transfer.wait()
            kv = incoming
    return out.to(q.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x):
        qkv = self.qkv(F.layer_norm(x, [dim])).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(ring_attention(4 * qkv[0], qkv[1:].contiguous()).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(args.layers))

    def forward(self, x, t):
        update = torch.zeros_like(x)
        for block in self.blocks:
            update = update + block(x + update)
        return update * t


torch.manual_seed(0)
model = Model().to(device, dtype)
latents = torch.randn(1, ranks * args.tokens, dim).chunk(ranks, dim=1)[rank].to(device, dtype)
with torch.no_grad():
    for step in range(args.steps):
        latents = latents - model(latents, 1 - step / args.steps) / args.steps
print("rank", rank, float(latents.float().norm()))
dist.destroy_process_group()
