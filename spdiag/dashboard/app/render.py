"""Blocks as Streamlit elements. Text goes out as escaped HTML, never as Markdown."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import streamlit as st

from spdiag.analyzers.analysis import Analysis
from spdiag.dashboard import blocks, theme
from spdiag.dashboard.app import address, session
from spdiag.dashboard.app.session import Opened
from spdiag.dashboard.blocks import Block, Chart, Download, Table
from spdiag.dashboard.sections import header
from spdiag.errors import SpdiagError

_SHELL_STYLE = """
[data-testid="stMainBlockContainer"] { max-width: 82rem; padding: 3.6rem 3rem 4rem; }
[data-testid="stMain"] [data-testid="stVerticalBlock"] { gap: .7rem; }
[data-testid="stDownloadButton"] button[kind="tertiary"] { min-height: 0; opacity: .75; }
[data-testid="stDownloadButton"] button[kind="tertiary"] p { font-size: .85rem; }
@media (max-width: 1200px) { [data-testid="stMainBlockContainer"] { padding-inline: 1.5rem; } }
"""


def style() -> None:
    st.html(f"<style>{theme.stylesheet()}{_SHELL_STYLE}</style>")


def _html(html: str) -> None:
    st.html(f'<div class="sp">{html}</div>')


def _table(table: Table) -> None:
    if not table.folded:
        _html(table.linked(lambda key: address.link("Timeline", {"find": key, "call": None, "zoom": None})))
    with st.container(horizontal=True, horizontal_alignment="right"):
        if table.folded:
            _html(table.html)
        elif table.leads:
            _html(blocks.aside("Click a name to see its calls on the timeline.").html)
        file = f"{table.name}.csv"
        st.download_button(
            "CSV", table.csv, file, "text/csv", file, on_click="ignore", type="tertiary", icon=":material/download:"
        )


def _download(file: Download) -> None:
    key = f"{file.name}-{file.owner}"
    with st.container(horizontal=True, vertical_alignment="center"):
        st.download_button(
            f"Download {file.name}",
            file.data,
            file.name,
            file.media,
            key,
            on_click="ignore",
            icon=":material/download:",
        )
        _html(blocks.aside(file.hint).html)


def draw(*shown: Block) -> None:
    for block in shown:
        if isinstance(block, Chart):
            st.plotly_chart(block.figure, config=theme.PLOT_CONFIG, key=f"chart-{block.name}")
        elif isinstance(block, Table):
            _table(block)
        elif isinstance(block, Download):
            _download(block)
        else:
            _html(block.html)


@contextmanager
def explained() -> Iterator[None]:
    """Whatever goes wrong inside reaches the page as a sentence."""
    try:
        yield
    except (SpdiagError, OSError) as error:
        draw(blocks.note(str(error), "bad"))
    except Exception as error:
        logging.getLogger("spdiag").exception("A page failed")
        draw(blocks.note(f"spdiag failed here ({type(error).__name__}). The server's log has the details.", "bad"))


def go_to(page: str) -> None:
    address.go_to(page)


def run_header(title: str) -> Opened | None:
    """Title a page about the open run, or say how to open one."""
    if not (label := address.get("run")):
        draw(blocks.title(title), blocks.note("No run is open yet. Choose one of yours, or an example.", "empty"))
        if st.button("Choose a run", type="primary"):
            go_to("Runs")
        return None
    try:
        opened = session.load(session.named(label))
    except SpdiagError:
        draw(header.named(title, label, []))
        raise
    draw(*header.build(title, opened.analysis.report))
    return opened


def section_page(title: str, build: Callable[[Analysis], Iterable[Block]]) -> Opened | None:
    if opened := run_header(title):
        analysis = opened.analysis
        draw(*opened.once(title, lambda: list(build(analysis))))
    return opened
