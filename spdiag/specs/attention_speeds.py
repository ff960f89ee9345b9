"""Which attention backends can run a shape, and how long each takes beside PyTorch's flash kernel."""

from typing import NamedTuple

SHORT_KEYS = 1024  # up to here a call is mostly loads and stores, as in cross-attention to text


class Speed(NamedTuple):
    architecture: str  # "" for any GPU
    backend: str
    low: float  # time as a multiple of unmasked flash's on the same shape
    expected: float
    high: float
    source: str
    masked: bool = False
    head_size: int | None = None  # the row holds up to this size
    short: bool | None = None  # the row holds only for short keys, or only for long ones


MEASURED = "measured on an H100 by benchmarks/attention_backends.py"
_ON_CPU = "measured on two x86 cores by benchmarks/attention_backends.py"
_ISSUE = "reported for an RTX Pro 5000 in DiffSynth-Engine issue 266 (733 against 288 µs)"
ASSUMED = "assumed; not measured on this architecture"

# The first row that fits wins.
SPEEDS = (
    Speed("hopper", "cudnn", 0.55, 0.62, 0.8, MEASURED, short=True),
    Speed("hopper", "cudnn", 0.56, 0.60, 0.68, MEASURED),
    Speed("hopper", "cudnn", 0.7, 1.0, 1.6, MEASURED, masked=True),
    Speed("hopper", "efficient", 1.8, 2.0, 2.15, MEASURED),
    Speed("hopper", "efficient", 2.4, 2.7, 2.9, MEASURED, masked=True),
    Speed("blackwell-rtx", "efficient", 2.1, 2.54, 2.9, _ISSUE),
    Speed("blackwell", "cudnn", 0.3, 0.45, 0.9, ASSUMED),
    Speed("cpu", "math", 1.2, 2.5, 5.0, _ON_CPU),
    Speed("cpu", "math", 1.2, 2.8, 5.5, _ON_CPU, masked=True),
    Speed("cpu", "flash", 1.0, 1.1, 1.4, _ON_CPU, masked=True),
    Speed("", "flash", 1.0, 1.0, 1.0, MEASURED),
    Speed("", "cudnn", 0.7, 1.0, 1.25, ASSUMED),
    Speed("", "cudnn", 0.8, 1.4, 2.5, ASSUMED, masked=True),
    Speed("", "efficient", 1.1, 1.7, 2.6, ASSUMED),
    Speed("", "efficient", 1.4, 2.3, 3.3, ASSUMED, masked=True),
    Speed("", "math", 4.0, 12.0, 25.0, ASSUMED),
    Speed("", "math", 4.0, 13.0, 27.0, ASSUMED, masked=True),
    Speed("", "hand-written", 2.0, 4.5, 9.0, ASSUMED),
)


def architecture(gpu_name: str, capability: tuple[int, int]) -> str:
    if any(word in gpu_name for word in ("AMD", "Instinct", "Radeon")) or capability in ((9, 4), (9, 5)):
        return "rocm"
    if capability == (8, 9):
        return "ada"
    known = {8: "ampere", 9: "hopper", 10: "blackwell", 11: "blackwell", 12: "blackwell-rtx"}
    return known.get(capability[0], "pre-ampere" if 0 < capability[0] < 8 else "unknown")


def find_speed(arch: str, backend: str, masked: bool, head_size: int, kv_tokens: int | None) -> Speed | None:
    short = kv_tokens is not None and kv_tokens <= SHORT_KEYS
    fitting = (
        row
        for row in SPEEDS
        if row.architecture in (arch, "")
        and (row.backend, row.masked) == (backend, masked)
        and head_size <= (row.head_size or head_size)
        and row.short in (None, short)
    )
    return next(fitting, None)


def refusal(arch: str, backend: str, dtype: str, head_size: int, masked: bool) -> str | None:
    """Why the backend cannot run this call, or None. The rules are those of torch 2.11's dispatcher."""
    if arch == "cpu":
        return None if backend == "flash" else "it needs a GPU"
    if backend == "efficient":
        return f"it does not take {dtype}" if dtype == "fp64" else None
    if arch == "pre-ampere":
        return "it needs an Ampere GPU or a later one"
    if backend == "cudnn" and arch in ("rocm", "unknown"):
        return "it needs a known NVIDIA GPU"
    if dtype not in ("bf16", "fp16"):
        return f"it takes bf16 and fp16 only, and this call is {dtype}"
    largest = 256 if backend == "flash" or arch == "hopper" else 128
    if head_size > largest or (backend == "cudnn" and head_size % 8):
        return f"it does not take head size {head_size}"
    return "it takes no mask" if masked and backend == "flash" else None
