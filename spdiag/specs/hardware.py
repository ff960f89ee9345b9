"""GPUs and the links between them. A new one is a new row.

Only the H100's copy rate was measured by this project. Every other figure is from the source beside
it, or is marked as assumed. Bandwidths are in GB/s (10^9 bytes) and, for links, in one direction.
"""

import re
from dataclasses import dataclass, replace

from spdiag.errors import SpdiagError

# A device-to-device copy on an H100 80GB HBM3 read and wrote 3,020 GB/s of the 3,350 on its data
# sheet. The other GPUs are assumed to reach the same share.
COPY_EFFICIENCY = 3020 / 3350

_LLM_PROF = "github.com/citsjtu2020/LLM-Prof, hardware_spec.md"
_GPU_SPECS = "github.com/winston-zhang-orz/gpu-specs, specs.md"
_LLM_BOOK = "llmbook.apartsin.com/appendices/appendix-g-hardware-compute/section-g.1.html"
_ACE_CLOUD = "acecloud.ai/blog/nvidia-b200-vs-h200-h100-a100"
_WAREDB = "waredb.com/processor/nvidia-geforce-rtx-4090"


@dataclass(frozen=True)
class Gpu:
    name: str
    label: str
    pattern: str  # matches the name that the driver reports, in lower case
    architecture: str
    bf16_tflops: float  # dense tensor-core peak, accumulating in float32
    memory_gbps: float
    memory_gib: float
    nvlink_gbps: float | None  # line rate: half of the figure on the data sheet, which adds both directions
    pcie: int  # generation
    source: str

    @property
    def copy_gbps(self) -> float:
        """What a large copy achieves, bytes read plus bytes written."""
        return self.memory_gbps * COPY_EFFICIENCY

    @property
    def memory_gb(self) -> float:
        return self.memory_gib * 2**30 / 1e9

    @property
    def default_link(self) -> str:
        return "nvlink" if self.nvlink_gbps else f"pcie{self.pcie}"


# The PCIe and NVL boards of the data-centre GPUs have lower peaks, so the patterns leave them out.
_SXM = r"\b(?!.*(pcie|nvl|40gb|mig))"

GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", "H100 SXM", rf"\bh100{_SXM}", "hopper", 989, 3350, 80, 450, 5, _LLM_PROF),
        Gpu("h800", "H800 SXM", rf"\bh800{_SXM}", "hopper", 989, 3350, 80, 200, 5, _LLM_PROF),
        Gpu("h200", "H200 SXM", rf"\bh200{_SXM}", "hopper", 989, 4800, 141, 450, 5, _LLM_PROF),
        Gpu("h20", "H20", r"\bh20\b(?!-3e)", "hopper", 148, 4022, 96, 450, 5, _LLM_PROF),
        Gpu("a100", "A100 SXM 80GB", rf"\ba100{_SXM}", "ampere", 312, 2039, 80, 300, 4, f"{_LLM_PROF}; {_GPU_SPECS}"),
        Gpu("a800", "A800 SXM 80GB", rf"\ba800{_SXM}", "ampere", 312, 2039, 80, 200, 4, _LLM_PROF),
        Gpu("l40s", "L40S", r"\bl40s\b", "ada", 362, 864, 48, None, 4, f"{_LLM_BOOK}; {_GPU_SPECS}"),
        Gpu("rtx4090", "RTX 4090", r"rtx 4090$", "ada", 165.2, 1008, 24, None, 4, _WAREDB),
        Gpu("b200", "B200", r"\bb200\b", "blackwell", 2250, 8000, 180, 900, 5, f"{_LLM_BOOK}; {_ACE_CLOUD}"),
    )
}


@dataclass(frozen=True)
class Sustained:
    """The share of a GPU's peak that large kernels keep up."""

    matmul: float
    attention: dict[str, float]  # by backend
    multiprocessors: int
    measured: bool = False


# The H100 row is fitted by benchmarks/plan_compute.py, and the H800 is the same chip. The others are assumed:
# a GPU with a low peak for its power limit comes closer to it, and flash was written for Ampere.
_HOPPER = Sustained(0.72, {"cudnn": 0.639, "flash": 0.365, "efficient": 0.18}, 132)
_AMPERE = Sustained(0.82, {"cudnn": 0.65, "flash": 0.65, "efficient": 0.36}, 108)
SUSTAINED = {
    "h100": replace(_HOPPER, measured=True),
    "h800": _HOPPER,
    "h200": _HOPPER,
    "h20": Sustained(0.92, {"cudnn": 0.88, "flash": 0.60, "efficient": 0.38}, 78),
    "a100": _AMPERE,
    "a800": _AMPERE,
    "l40s": Sustained(0.62, {"cudnn": 0.55, "flash": 0.55, "efficient": 0.33}, 142),
    "rtx4090": Sustained(0.95, {"cudnn": 0.92, "flash": 0.92, "efficient": 0.62}, 128),
    "b200": Sustained(0.62, {"cudnn": 0.55, "flash": 0.18, "efficient": 0.09}, 148),
}


@dataclass(frozen=True)
class Link:
    name: str
    gbps: float  # what NCCL achieves for one GPU on large messages
    latency_us: float  # of a collective ...
    hop_us: float  # ... and of each further peer in it
    slowest: float  # the ends of the range, as shares of `gbps`; assumed
    fastest: float
    source: str
    socket_gbps: float | None = None  # between the CPU sockets, shared by all the GPUs that cross it


GPUS_PER_SOCKET = 4  # assumed: the usual two-socket server of eight cards

# Latencies are those of NCCL's own model for a ring with the Simple protocol (src/graph/tuning.cc).
_NCCL = "github.com/NVIDIA/nccl, src/graph/topo.h and tuning.cc"
_NCCL_TESTS = "github.com/NVIDIA/nccl-tests/issues"

# NCCL moves 370 GB/s over the H100's 450, and allows the A100 240 of its 300.
NVLINK_EFFICIENCY = 0.8

LINKS = {
    link.name: link
    for link in (
        Link("nvlink", 450 * NVLINK_EFFICIENCY, 8.4, 3.4, 0.65, 1.03, f"{_NCCL_TESTS}/212; {_NCCL}"),
        # NCCL allows 12 GB/s for PCIe 3.0 x16, and each generation doubles it. Between sockets it allows
        # 10 to 16 on servers of the PCIe 4.0 years, and 32 was measured on a recent one.
        Link("pcie4", 24, 8.4, 5.7, 0.4, 1.05, _NCCL, socket_gbps=16),
        Link("pcie5", 48, 8.4, 5.7, 0.4, 1.05, f"{_NCCL}; github.com/NVIDIA/nccl/pull/2113", socket_gbps=32),
        # One adapter for each GPU, of 400 and of 200 Gb/s.
        Link("infiniband", 48, 8.4, 9.6, 0.6, 1.02, f"{_NCCL_TESTS}/267; {_NCCL}"),
        Link("infiniband200", 24, 8.4, 9.6, 0.6, 1.02, f"{_NCCL_TESTS}/119; {_NCCL}"),
    )
}
_LINK_ALIASES = {"ib": "infiniband", "ib400": "infiniband", "infiniband400": "infiniband", "ib200": "infiniband200"}


def find_gpu(device_name: str) -> Gpu | None:
    """The row for a device as CUDA names it, such as "NVIDIA H100 80GB HBM3"."""
    name = device_name.strip().lower()
    return next((gpu for gpu in GPUS.values() if re.search(gpu.pattern, name)), None)


def gpu_named(name: str) -> Gpu:
    """The row that a user asks for."""
    key = _key(name)
    gpu = GPUS.get(key) or GPUS.get(f"rtx{key}") or find_gpu(name)
    if gpu is None:
        raise SpdiagError(f"unknown GPU {name!r}; choose from {', '.join(GPUS)}, or measure it with `spdiag calibrate`")
    return gpu


def link_named(name: str, gpu: Gpu | None = None) -> Link:
    """The row that a user asks for, at the speed that this GPU drives it."""
    link = LINKS.get(_LINK_ALIASES.get(_key(name), _key(name)))
    if link is None:
        raise SpdiagError(f"unknown link {name!r}; choose from {', '.join(LINKS)}")
    if gpu is None:
        return link
    if link.name == "nvlink":
        if gpu.nvlink_gbps is None:
            raise SpdiagError(f"the {gpu.label} has no NVLink; use --link {gpu.default_link}")
        return replace(link, gbps=gpu.nvlink_gbps * NVLINK_EFFICIENCY)
    if link.name == "pcie5" and gpu.pcie < 5:
        return LINKS["pcie4"]  # the card sets the speed of the slot
    return link


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
