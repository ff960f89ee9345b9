"""The script that Streamlit runs for every interaction: navigation, the choice of run, then the page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import streamlit as st

from spdiag.dashboard.app import render, session
from spdiag.dashboard.pages import compare, fixes, hta, plan, runs, timeline
from spdiag.dashboard.sections import attention, communication, copies, overview

_PAGES: dict[str, list[tuple[str, str, Callable[[], None]]]] = {
    "": [("Runs", "folder_open", runs.show)],
    "Diagnose": [
        ("Overview", "speed", partial(render.section_page, "Overview", overview.build)),
        ("Timeline", "view_timeline", timeline.show),
        ("Attention", "grid_on", partial(render.section_page, "Attention", attention.build)),
        ("Communication", "swap_horiz", partial(render.section_page, "Communication", communication.build)),
        ("Copies and syncs", "content_copy", partial(render.section_page, "Copies and syncs", copies.build)),
        ("HTA", "fact_check", hta.show),
    ],
    "Decide": [
        ("Fixes", "build", fixes.show),
        ("Compare", "compare_arrows", compare.show),
        ("Plan", "trending_up", plan.show),
    ],
}


def _choose_run() -> None:
    known, current = session.known(), session.current()
    if current:
        known.setdefault(current.label, current)
        st.query_params["run"] = current.label
    st.session_state["chosen"] = current.label if current else None
    st.sidebar.selectbox(
        "Run",
        list(known),
        index=0 if current else None,
        key="chosen",
        placeholder="Choose a run",
        on_change=lambda: session.choose(known[st.session_state["chosen"]]),
    )


def main() -> None:
    st.set_page_config(page_title="spdiag", page_icon=str(Path(__file__).with_name("icon.svg")), layout="wide")
    st.logo(str(Path(__file__).with_name("logo.svg")), size="large")
    render.style()
    groups = {
        group: [
            st.Page(show, title=title, icon=f":material/{icon}:", url_path=title.split()[0].lower())
            for title, icon, show in pages
        ]
        for group, pages in _PAGES.items()
    }
    st.session_state["pages"] = {page.title: page for pages in groups.values() for page in pages}
    first_visit = "open" not in st.session_state
    page = st.navigation(groups, expanded=True)
    if first_visit and page.title == "Runs" and session.current():
        render.go_to("Overview")
    if page.title in ("Runs", "Compare"):
        session.found.clear()
    _choose_run()
    with render.explained():
        page.run()
    plan.warm_up()


main()
