"""Writing an export without losing what was there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from spdiag.errors import SpdiagError
from spdiag.traces.manifest import FILE_NAME
from spdiag.traces.tables import Run


@contextmanager
def replacing(path: Path, run: Run) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole, and never that of one of the run's own."""
    target = Path(os.path.realpath(path))
    traces = [Path(trace.source) for trace in run.traces]
    own = [
        *traces,
        *(trace.parent / FILE_NAME for trace in traces),
        *(up for trace in traces for up in trace.parents if up.is_file()),
    ]
    if target in [file.resolve() for file in own]:
        raise SpdiagError(f"{path} is part of the run being analysed; choose another name")
    partial = target.parent / f".{target.name}.{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SpdiagError(f"cannot write {path}: {error.strerror or error}") from None
