"""The script that Streamlit runs for every interaction: navigation, the choice of run, then the page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator
from streamlit.navigation.page import Page

from spdiag.dashboard.app import address, render, session
from spdiag.dashboard.pages import command, compare, fixes, hta, plan, runs, timeline
from spdiag.dashboard.sections import attention, communication, copies, costs, overview

_MENU_STYLE = """<style>
.st-key-pages [data-testid="stCaptionContainer"] p { margin: .8rem 0 1.2rem; font-weight: 600; }
.st-key-pages [data-testid="stPageLink"] a { margin: 1px 0; }
.st-key-pages [data-testid="stElementContainer"]:has([data-testid="stPageLink"]) { margin: 0; }
</style>"""


def _overview() -> None:
    if opened := render.section_page("Overview", overview.build):
        timeline.warm_up(opened)


_PAGES: dict[str, list[tuple[str, str, Callable[[], Any]]]] = {
    "": [("Runs", "folder_open", runs.show)],
    "Diagnose": [
        ("Overview", "speed", _overview),
        ("Timeline", "view_timeline", timeline.show),
        ("Costs", "donut_small", partial(render.section_page, "Costs", costs.build)),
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


def _links(place: DeltaGenerator, groups: dict[str, list[Page]]) -> None:
    """In place of Streamlit's own menu, whose links would empty the address."""
    with place.container(key="pages", gap=None):
        for group, pages in groups.items():
            if group:
                st.caption(group)
            for page in pages:
                st.page_link(page, query_params=address.changed({}), width="stretch")


def _choose_run() -> None:
    chosen = address.get("run")
    labels = session.choices(chosen)
    st.sidebar.selectbox("Run", labels, None, placeholder="Choose a run", **address.bound("run", chosen))


def main() -> None:
    st.set_page_config(page_title="spdiag", page_icon=str(Path(__file__).with_name("icon.svg")), layout="wide")
    st.logo(str(Path(__file__).with_name("logo.svg")), size="large")
    render.style()
    st.html(_MENU_STYLE)
    groups = {
        group: [
            st.Page(show, title=title, icon=f":material/{icon}:", url_path=title.split()[0].lower())
            for title, icon, show in pages
        ]
        for group, pages in _PAGES.items()
    }
    first_visit = "pages" not in st.session_state
    st.session_state["pages"] = {page.title: page for pages in groups.values() for page in pages}
    page = st.navigation(groups, position="hidden")
    address.read()
    if address.get("run") is None and (given := session.given()):
        if first_visit and page.title == "Runs":
            address.go_to("Overview", {"run": given.label})
        session.choose(given)
    if page.title in ("Runs", "Compare"):
        session.found.clear()
    _choose_run()
    menu, linked = st.sidebar.empty(), address.changed({})
    _links(menu, groups)
    with command.followed_anywhere(), render.explained():
        page.run()
    if address.changed({}) != linked:
        _links(menu, groups)
    plan.warm_up()


main()
