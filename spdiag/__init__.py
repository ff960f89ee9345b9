"""Find out why sequence-parallel diffusion inference is slow.

The verbs load on first use, so importing spdiag costs a user's program nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "SpdiagError": "spdiag.errors",
    "ProgramError": "spdiag.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'spdiag' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
