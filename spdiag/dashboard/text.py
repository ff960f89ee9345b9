"""Figures as text, and names from a trace made safe for HTML, Plotly labels and spreadsheets."""

import html
import re
import textwrap

from spdiag.analyzers.report import Range

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WRAPPERS = re.compile(r"^void |\(anonymous namespace\)::|^std::enable_if<.*?>::type ")
_PAYLOAD = re.compile(r"\w+(?:Functor|_functor|_kernel_cuda|_kernel_impl|CUDAKernelImpl|Ops)\w*")
_GENERIC = ("BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor")
MISSING = "–"


def plain(text: object) -> str:
    return _CONTROL.sub(" ", str(text))


def escape(text: object) -> str:
    return html.escape(plain(text))


def prose(text: str) -> str:
    """Escaped text in which `this` is set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def label(text: object) -> str:
    """Text for Plotly, which reads tags and `%{...}` templates in it, and does not know `&quot;`."""
    return html.escape(plain(text), quote=False).replace("%{", "&#37;{")


def wrapped(text: str, width: int = 90, lines: int = 12) -> str:
    return "<br>".join(map(label, textwrap.wrap(plain(text), width, max_lines=lines, placeholder=" …")))


def cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def short_name(kernel: str, width: int = 64) -> str:
    """A kernel's name without namespaces, templates or arguments. A generic kernel keeps what it computes."""
    name = _WRAPPERS.sub("", kernel[:2000])
    head, templated, rest = name.partition("<")
    if not templated and not kernel.startswith(("void ", "nccl")):
        return clip(kernel, width)
    base = head.partition("(")[0].rpartition("::")[2].strip()
    if "elementwise" in base or base == "reduce_kernel":
        payload = [found for found in _PAYLOAD.findall(rest) if not found.startswith(("gpu_kernel", *_GENERIC))]
        base = f"{base} · {payload[0]}" if payload else base
    elif base in ("Kernel", "Kernel2", "device_kernel"):
        base = re.split(r"[<>(,]", rest)[0].rpartition("::")[2]
    return clip(base or kernel, width)


def number(value: float) -> str:
    """Without an exponent, and with more decimals the smaller it is."""
    size = abs(value)
    return f"{value:,.{0 if size % 1 == 0 else 1 if size >= 10 else 2 if size >= 1 else 3}f}"


def ms(value: float) -> str:
    return f"{number(value)} ms"


def share(value: float) -> str:
    return f"{round(value, 3) + 0.0:.1%}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def spread(gain: Range) -> str:
    return f"{share(gain.low)} to {share(gain.high)}"


def gain_text(gain: Range | None) -> str:
    return f"{share(gain.expected)} ({spread(gain)})" if gain else MISSING


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
