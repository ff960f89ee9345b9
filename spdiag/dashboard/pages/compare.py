"""Compare two runs, or two branches of a repository."""

import shlex

import msgspec
import streamlit as st

from spdiag.analyzers.diff import Diff, compare
from spdiag.dashboard import blocks
from spdiag.dashboard.app import runs, session
from spdiag.dashboard.app.render import draw
from spdiag.dashboard.pages import command
from spdiag.dashboard.sections.compare import build
from spdiag.errors import SpdiagError


def _runs() -> None:
    known, current = session.known(), session.current()
    labels = list(known)
    left, right = st.columns(2)
    first = labels.index(current.label) if current and current.label in known else None
    a = left.selectbox("A, the baseline", labels, first, placeholder="Choose a run")
    b = right.selectbox(
        "B, to judge against it", labels, None, placeholder="Choose a run", key="b", persist_state="session"
    )
    if a is None or b is None:
        draw(blocks.note("Choose two runs. For a first look, take the examples wan-efficient and wan-flash.", "empty"))
        return
    before, after = session.load(known[a]), session.load(known[b])
    key = ("compare", after.entry, runs.signature(after.entry.path))
    with st.spinner("Comparing…"):
        shown = before.once(key, lambda: build(compare(before.analysis, after.analysis)))
    draw(*shown)


def _branches() -> None:
    where, left, right = st.columns([2, 1, 1])
    repository = session.typed_path(where.text_input("Repository", ".", key="repository", persist_state="session"))
    base = left.text_input("A, the base ref", "main", key="base", persist_state="session").strip()
    head = right.text_input("B, the ref to judge", "HEAD", key="head", persist_state="session").strip()
    typed = st.text_input(
        "Command to run in each", placeholder="python generate.py", key="command", persist_state="session"
    )
    try:
        program = shlex.split(typed)
    except ValueError as error:
        raise SpdiagError(f"The command cannot be read: {str(error).lower()}.") from None
    if base.startswith("-") or head.startswith("-"):
        raise SpdiagError("A ref cannot start with a dash.")
    if runs.Entry("", repository).uploaded or not repository.is_dir():
        raise SpdiagError(f"{repository} is not a repository.")
    effect = f"It checks out both refs of {repository} elsewhere, and runs the command several times in each."
    arguments = ["diff", "--git", "--json", base, head, "--", *program]
    command.offer(
        "Run both", "branches", arguments, repository, [blocks.aside(effect)], ready=bool(base and head and program)
    )
    if output := command.outcome("branches"):
        draw(*build(msgspec.json.decode(output, type=Diff)))


def show() -> None:
    draw(blocks.title("Compare"))
    modes = {"Two runs": _runs, "Two branches": _branches}
    mode = st.segmented_control(
        "Compare",
        list(modes),
        default="Two runs",
        required=True,
        label_visibility="collapsed",
        key="compared",
        persist_state="session",
    )
    modes[mode or "Two runs"]()
