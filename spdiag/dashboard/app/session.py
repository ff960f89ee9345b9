"""What one browser tab has open, and the analyses that all tabs share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import streamlit as st

from spdiag.analyzers.analysis import Analysis
from spdiag.dashboard.app import address, runs
from spdiag.dashboard.app.runs import Entry
from spdiag.dashboard.app.server import Settings
from spdiag.errors import SpdiagError
from spdiag.traces.load import load_run

T = TypeVar("T")
_KEPT_RUNS = 4


@dataclass(frozen=True)
class Opened:
    entry: Entry
    analysis: Analysis
    results: dict[Hashable, Any] = field(default_factory=dict)
    _computing: dict[Hashable, Lock] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something about this run the first time that any tab asks for it."""
        with self._computing.setdefault(key, Lock()):
            if key not in self.results:
                self.results[key] = compute()
        return self.results[key]


@st.cache_resource(max_entries=_KEPT_RUNS, show_spinner="Reading and replaying the traces…")
def _analysed(path: str, label: str, signature: Hashable) -> Opened:
    return Opened(Entry(label, Path(path)), Analysis(replace(load_run([path]), source=label)))


def load(entry: Entry) -> Opened:
    try:
        return _analysed(str(entry.path), entry.label, runs.signature(entry.path))
    except SpdiagError as error:
        if not entry.uploaded:
            raise
        raise SpdiagError(str(error).replace(f"{entry.path}/", "").replace(str(entry.path), "the upload")) from None


@st.cache_resource(ttl=120, show_spinner=False)
def found() -> list[Entry]:
    return runs.find_runs(Path(Settings.current().root))


def given() -> Entry | None:
    """The run on the command line."""
    settings = Settings.current()
    return runs.on_disk(Path(settings.opened), Path(settings.root)) if settings.opened else None


def known() -> dict[str, Entry]:
    """Every run that this tab can choose, by label. Beyond loopback, other visitors' uploads are not among them."""
    settings = Settings.current()
    uploads = runs.uploads(Path(settings.uploads)) if settings.local else []
    entries = (*st.session_state.get("added", []), *uploads, given(), *found(), *runs.examples())
    return {entry.label: entry for entry in entries if entry}


def choices(*chosen: str | None) -> list[str]:
    """The labels for a menu, with those that the address names even if they are not known."""
    return list(dict.fromkeys([*known(), *filter(None, chosen)]))


def named(label: str) -> Entry:
    """The run that an address names: one of the list, an upload, or a path."""
    if entry := known().get(label):
        return entry
    settings = Settings.current()
    if entry := next((each for each in runs.uploads(Path(settings.uploads)) if each.label == label), None):
        return _listed(entry)
    if runs.UPLOAD_LABEL.match(label):
        raise SpdiagError(f"{label} has gone: uploads last until the server stops. Upload it again under Runs.")
    path = typed_path(label)
    if not path.exists():
        raise SpdiagError(f"There is no run {label} on this server. Choose another under Runs.")
    return _listed(replace(runs.on_disk(path, Path(settings.root)), label=label))


def _listed(entry: Entry) -> Entry:
    if entry.label not in known():
        st.session_state["added"] = [entry, *st.session_state.get("added", [])]
    return entry


def choose(entry: Entry) -> None:
    address.put({"run": _listed(entry).label})


def typed_path(typed: str) -> Path:
    """A path that a visitor typed. Beyond loopback it must lie in the folder that the server was started on."""
    settings = Settings.current()
    try:
        path = (Path(settings.root) / Path(typed.strip()).expanduser()).resolve()
    except (RuntimeError, ValueError):
        raise SpdiagError(f"{typed} is not a path") from None
    if not settings.local and not path.is_relative_to(settings.root):
        raise SpdiagError(f"this server listens beyond loopback, so it opens only what is under {settings.root}")
    return path
