"""VSA's layout plus attention, fused against legacy: grid 21 x 30 x 52, 40 heads of 128, bf16, sparsity 0.9."""

import math
import sys

import torch
from gpu_timing import at_least, median_ms, require_gpu

from spdiag.reference_impl.attention import attend
from spdiag.reference_impl.vsa import SparseAttention

GRID, HEADS, DIM, SPARSITY = (21, 30, 52), 40, 128, 0.9


def main():
    require_gpu()
    torch.manual_seed(0)
    tensors = torch.randn(4, math.prod(GRID), HEADS, DIM, dtype=torch.bfloat16, device="cuda").unbind()
    legacy, fused = (SparseAttention(GRID, SPARSITY, on, tensors[0].device) for on in (False, True))
    exact = torch.equal(legacy(*tensors), fused(*tensors))
    print(f"bit-exact: {exact}")
    tiled = fused.tile_fused(tensors)
    jobs = {
        "legacy": lambda: legacy(*tensors),
        "fused": lambda: fused(*tensors),
        "legacy tiling alone": lambda: legacy.tile_legacy(tensors),
        "fused tiling alone": lambda: fused.tile_fused(tensors),
        "coarse stage alone": lambda: fused.coarse_stage(*tiled[:3]),
    }
    ms = median_ms(jobs, rounds=9, calls=5)
    ms |= median_ms({"dense cuDNN attention": lambda: attend("cudnn", *(x[None] for x in tensors[:3]))}, rounds=5)
    for name, value in ms.items():
        print(f"{name}: {value:.2f} ms")
    return 0 if at_least("legacy / fused", ms["legacy"] / ms["fused"], 1.6) and exact else 1


if __name__ == "__main__":
    sys.exit(main())
