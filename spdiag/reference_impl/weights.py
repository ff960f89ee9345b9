"""Fill a model's parameters: with seeded random values, or from a diffusers checkpoint."""

import math
import re
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from spdiag.errors import SpdiagError
from spdiag.specs.checkpoints import weight_files
from spdiag.specs.workload import Workload

# Our parameter names to diffusers', applied in order.
_SHARED_NAMES = (
    (r"\.to_out\.", ".to_out.0."),
    (r"\.ffn\.up\.", ".ffn.net.0.proj."),
    (r"\.ffn\.down\.", ".ffn.net.2."),
    (r"\.(text\.up|time_in)\.", r".\1.linear_1."),
    (r"\.(text\.down|time_out)\.", r".\1.linear_2."),
)
_NAMES = {
    "wan": (
        (r"^stem\.patch", "patch_embedding"),
        (r"^stem\.time_(in|out)", "condition_embedder.time_embedder"),
        (r"^stem\.time_proj", "condition_embedder.time_proj"),
        (r"^stem\.text\.(up|down)", "condition_embedder.text_embedder"),
    ),
    "latte": (
        (r"^stem\.patch", "pos_embed.proj"),
        (r"^stem\.time_(in|out)", "adaln_single.emb.timestep_embedder"),
        (r"^stem\.time_proj", "adaln_single.linear"),
        (r"^stem\.text\.(up|down)", "caption_projection"),
        (r"^spatial", "transformer_blocks"),
        (r"^temporal", "temporal_transformer_blocks"),
        (r"\.ffn\.", ".ff."),
    ),
}


def fill_weights(model: nn.Module, workload: Workload, device: torch.device, shared: Mapping[str, Tensor]) -> None:
    """Parameters that `shared` holds are used as they are, without a copy."""
    dtype = getattr(torch, workload.dtype)
    wanted = {name: parameter.shape for name, parameter in model.named_parameters()}
    missing = {name: shape for name, shape in wanted.items() if name not in shared}
    if workload.weights is None:
        filled = {name: _random(name, shape, workload.seed, device).to(dtype) for name, shape in missing.items()}
    else:
        filled = _load(workload, missing, device, dtype)
    model.requires_grad_(False)
    model.load_state_dict({name: shared[name] if name in shared else filled[name] for name in wanted}, assign=True)


def checkpoint_name(model: str, name: str) -> str:
    for pattern, replacement in _SHARED_NAMES + _NAMES[model]:
        name = re.sub(pattern, replacement, name)
    return name.removeprefix("stem.")


def _random(name: str, shape: torch.Size, seed: int, device: torch.device) -> Tensor:
    """Seeded by name, so that every rank draws the same values, whichever other parameters the model has."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    noise = torch.randn(shape, generator=generator, device=device)
    if len(shape) == 2:
        return noise.mul_(shape[1] ** -0.5)
    return 0.02 * noise if name.endswith("bias") else 1 + 0.1 * noise


def _load(
    workload: Workload, shapes: Mapping[str, torch.Size], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    folder = Path(workload.weights or "")
    mismatch = f"{folder} does not hold {workload.model} {workload.size} in diffusers' format"
    with ExitStack() as stack:
        homes = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise SpdiagError(f"cannot read {path}: {error}") from None
            homes.update(dict.fromkeys(file.keys(), file))
        loaded = {}
        for name, shape in shapes.items():
            stored = checkpoint_name(workload.model, name)
            if stored in homes:
                tensor = homes[stored].get_tensor(stored)
            elif "to_gate_compress" in name:  # a dense checkpoint has no VSA gate, so the coarse stage adds nothing
                tensor = torch.zeros(shape)
            else:
                raise SpdiagError(f"{mismatch}: it lacks {stored}")
            if tensor.numel() != math.prod(shape):
                raise SpdiagError(f"{mismatch}: {stored} is {list(tensor.shape)}, not {list(shape)}")
            loaded[name] = tensor.reshape(shape).to(device, dtype, copy=True)
    return loaded
