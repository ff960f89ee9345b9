"""What to tell the owner of a program: why a fix was not tried, and how to keep one for good."""

from collections.abc import Mapping

_NOTHING_TO_CHANGE = {
    "flash": "The program made no call of torch's math or efficient attention",
    "cudnn": "The program made no call of torch's math, efficient or flash attention",
    "drop-mask": "The program passed no mask to scaled_dot_product_attention outside compiled code",
    "remove-sync": "The program uses neither diffusers' DDIM nor its UniPC scheduler",
    "compile": "The denoiser has no repeated blocks",
}
PATCHED = tuple(_NOTHING_TO_CHANGE)

_BY_HAND = {
    "flash": "An engine with kernels of its own needs its own backend switch, and flash on a GPU needs 16-bit inputs.",
    "cudnn": "An engine with kernels of its own needs its own backend switch, and cuDNN needs an NVIDIA GPU.",
    "drop-mask": "Pass no mask where it is all true, or cut the padding off before attention.",
    "remove-sync": "Keep whatever the host reads on the host; `spdiag profile --stacks` names the line.",
    "compile": "Where the host still cannot keep up, try torch.compile with mode='reduce-overhead'.",
    "fused-layout": "Gather Q, K and V straight into the layout that attention reads, in one kernel.",
    "overlap-ring": "Post the next block's send and receive before each attention call, and wait for them after it.",
    "mask-padding": "Cut the padding off the keys before attention, or mask it out.",
    "cuda-graph": "Compile the denoiser with mode='reduce-overhead', and keep its input shapes fixed.",
    "replan": "`spdiag plan` compares other parallel layouts.",
}

_SDPA = """\
# Attention is called at {site}. Remove whatever forces another kernel there, and run the loop inside:
from torch.nn.attention import SDPBackend, sdpa_kernel
with sdpa_kernel([SDPBackend.{backend}_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
    ..."""
_DIFFUSERS = """\
# In place of any other attention backend, also one set by DIFFUSERS_ATTN_BACKEND or sdpa_kernel:
pipe.transformer.set_attention_backend("_native_{fix}")"""
_DIRECT = """\
# At {site}, in place of the {kind} operator:
out, lse = torch.ops.aten._scaled_dot_product_{fix}_attention({arguments}, is_causal=False, scale=None)[:2]
lse = lse.reshape(q.shape[:3])  # [batch, heads, tokens], without padding; keep your own is_causal and scale"""
_MASK = """\
# Once, before the loop, for the mask that reaches attention at {site}:
if (mask.all() if mask.dtype == torch.bool else not mask.any()):
    mask = None"""
_DDIM = """\
# In the denoising loop, give the scheduler its timestep from a copy on the host:
for t, host_t in zip(scheduler.timesteps, scheduler.timesteps.tolist()):
    ...
    latents = scheduler.step(noise, host_t, latents).prev_sample"""
_UNIPC = """\
# After each scheduler.set_timesteps(...), keep UniPC's sigmas on the device (this changes only rounding):
scheduler.sigmas = scheduler.sigmas.to(device)
# Once, so that its 2x2 solves are not checked on the host. This holds for the whole process:
torch.linalg.solve = lambda *args, **kwargs: torch.linalg.solve_ex(*args, **kwargs).result"""
_COMPILE = """\
# Once the denoiser is loaded:
for block in {blocks}:
    block.compile()"""


def without_patch(fix: str) -> str:
    return f"spdiag cannot patch this into a program. {_BY_HAND.get(fix, '')}".strip()


def never_hit(fix: str, obstacle: str) -> str:
    why = f"Nothing was changed: {obstacle}" if obstacle else _NOTHING_TO_CHANGE[fix]
    return f"{why}. {_BY_HAND[fix]}"


def lasting_change(fix: str, sites: Mapping[str, str]) -> str:
    """A few lines to paste for each kind of place that the patch changed."""
    return "\n".join(_lines(fix, kind, " ".join(site.splitlines())) for kind, site in sites.items())


def _lines(fix: str, kind: str, site: str) -> str:
    kernel = "cudnn" if fix == "cudnn" else "flash"
    if kind == "sdpa" and "attention_dispatch.py" in site:
        return _DIFFUSERS.format(fix=kernel)
    if kind == "blocks":
        lists = ["denoiser" if name == "." else f"denoiser.get_submodule({name!r})" for name in site.split()]
        return _COMPILE.format(blocks=lists[0] if len(lists) == 1 else f"(*{', *'.join(lists)})")
    template = {"sdpa": _SDPA, "mask": _MASK, "ddim": _DDIM, "unipc": _UNIPC}.get(kind, _DIRECT)
    arguments = "q, k, v, None, True" if kernel == "cudnn" else "q, k, v"
    return template.format(site=site, fix=kernel, backend=kernel.upper(), kind=kind, arguments=arguments)
