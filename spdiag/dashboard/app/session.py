"""What one browser tab has open, and the analyses that all tabs share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import streamlit as st

from spdiag.analyzers.analysis import Analysis
from spdiag.dashboard.app import runs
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

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something about this run the first time that any tab asks for it."""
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


def known() -> dict[str, Entry]:
    """Every run that this tab can choose, by label."""
    settings = Settings.current()
    given = [runs.on_disk(Path(settings.opened), Path(settings.root))] if settings.opened else []
    return {entry.label: entry for entry in (*st.session_state.get("added", []), *given, *found(), *runs.examples())}


def current() -> Entry | None:
    """The open run. A new tab starts on the one in its address, or else on the one from the command line."""
    if "open" not in st.session_state:
        settings = Settings.current()
        given = runs.on_disk(Path(settings.opened), Path(settings.root)) if settings.opened else None
        st.session_state["open"] = known().get(st.query_params.get("run", ""), given)
    return st.session_state["open"]


def choose(entry: Entry) -> None:
    if entry.label not in known():
        st.session_state["added"] = [entry, *st.session_state.get("added", [])]
    st.session_state["open"] = entry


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
