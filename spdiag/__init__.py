"""Find out why sequence-parallel diffusion inference is slow.

The verbs load on first use, so importing spdiag costs a user's program nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "analyze": "spdiag.analyzers.analysis",
    "profile": "spdiag.profiler.record",
    "record": "spdiag.profiler.program",
    "sweep": "spdiag.profiler.sweep",
    "fix": "spdiag.fixes.apply",
    "diff": "spdiag.analyzers.diff",
    "diff_git": "spdiag.profiler.branches",
    "plan": "spdiag.analyzers.plan",
    "calibrate": "spdiag.profiler.calibrate",
    "SpdiagError": "spdiag.errors",
    "ProgramError": "spdiag.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spdiag' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
