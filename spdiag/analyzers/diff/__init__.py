"""Compare two runs: is B faster, by how much, and why?"""

from spdiag.analyzers.diff.comparison import compare, diff
from spdiag.analyzers.diff.result import Diff

__all__ = ["Diff", "compare", "diff"]
