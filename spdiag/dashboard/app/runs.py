"""The runs that the dashboard can open: found on disk, uploaded, or bundled with the package."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from spdiag.errors import SpdiagError
from spdiag.text import words
from spdiag.traces import limits
from spdiag.traces.discovery import Place, discover
from spdiag.traces.manifest import FILE_NAME
from spdiag.traces.sources import ARCHIVE

UPLOADS_PREFIX = "spdiag-uploads-"
UPLOAD_LABEL = re.compile(r".* \(upload \w+\)$")
_EXAMPLES_FOLDER = Path(__file__).resolve().parent.parent / "examples"
_SHARED = "Two NCCL ranks shared one GPU, an H100, so the times describe no cluster."
_EXAMPLES = {
    "wan": "diffusers' Wan pipeline at its default settings, with 4 layers, on an H200.",
    "wan-fixed": "The same H200 run after `spdiag fix`, with its proof and recipe under Fixes.",
    "ring": "A hand-written ring that waits for each transfer, on two CPU ranks behind a slow link.",
    "ring-fixed": "The same CPU ranks after `spdiag fix` raced two strategies and kept the faster.",
    "wan-efficient": "Wan 1.3B in diffusers, 4 layers at 480p, on an H100's memory-efficient attention kernel.",
    "wan-flash": "The same H100 run on flash attention. Set the two side by side under Compare.",
    "tile-copies": "A tile scatter and four transposes before every attention call, on an H100.",
    "host-sync": "A host sync that does cost an H100 time, because host work follows it.",
    "ring-blocking": f"Ring attention that waits for each transfer. {_SHARED}",
    "ulysses-straggler": f"Ulysses with one rank made late. {_SHARED}",
}


@dataclass(frozen=True)
class Entry:
    label: str
    path: Path
    about: str = ""

    @property
    def uploaded(self) -> bool:
        """Told from where it lies, so that it holds however the run was opened."""
        return any(part.startswith(UPLOADS_PREFIX) for part in self.path.resolve().parts)

    @property
    def bundled(self) -> bool:
        return self.path.resolve().is_relative_to(_EXAMPLES_FOLDER)


def examples() -> list[Entry]:
    return [Entry(f"Example: {name}", _EXAMPLES_FOLDER / name, about) for name, about in _EXAMPLES.items()]


def on_disk(path: Path, root: Path, about: str = "") -> Entry:
    path = Path(os.path.normpath(path.absolute()))
    label = str(path.relative_to(root)) if path.is_relative_to(root) and path != root else str(path)
    return Entry(os.fsencode(label).decode(errors="replace"), path, about)


def find_runs(root: Path) -> list[Entry]:
    """Newest first."""
    found = (on_disk(place.path, root, _about(place)) for place in discover(root))
    return _newest_first(entry for entry in found if not entry.bundled)


def _about(place: Place) -> str:
    if place.is_kind:
        return "One kind of step of the run above it, on its own"
    if not place.ranks:
        return "An archive" if ARCHIVE.search(place.path.name) else "Recorded by Nsight Systems"
    ranks = words.ranks(len(place.ranks), place.world_size or len(place.ranks))
    return f"{'A run folder' if place.has_manifest else words.counted(len(place.files), 'trace')}, {ranks}"


def _newest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -max((changed for _, changed, _ in signature(entry.path)), default=0))


def signature(path: Path) -> tuple[tuple[str, int, int], ...]:
    """Changes whenever the run's files do, those in its subfolders too."""
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    try:
        files = sorted(islice(inside, limits.FILES)) if path.is_dir() else [path]
        return tuple((file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.is_file())
    except OSError:
        return ()


def uploads(store: Path) -> list[Entry]:
    """Newest first."""
    return _newest_first(upload(folder) for folder in store.iterdir() if signature(folder))


def upload(folder: Path) -> Entry:
    """The label holds the folder's random name, so that an old address never opens another upload."""
    names = [name for name, _, _ in signature(folder)]
    first = next((name for name in names if name != FILE_NAME), FILE_NAME)
    return Entry(f"{first} (upload {folder.name})", folder, words.counted(len(names), "uploaded file"))


def store_upload(files: Sequence[tuple[str, bytes]], store: Path) -> Path:
    """Write uploaded files into a new folder, under names that cannot lead out of it."""
    named = {re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-120:].lstrip(".") or "trace": data for name, data in files}
    if len(named) < len(files):
        raise SpdiagError("two of the files have the same name; upload one run at a time, or its folders in a zip file")
    folder = Path(tempfile.mkdtemp(prefix="", dir=store))
    for name, data in named.items():
        (folder / name).write_bytes(data)
    return folder
