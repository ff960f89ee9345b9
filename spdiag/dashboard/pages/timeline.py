"""The timeline, redrawn for each zoom. The address holds the `zoom`, what to `find`, and which `call` of that."""

from collections.abc import Sequence
from threading import Thread

import numpy as np
import streamlit as st

from spdiag.dashboard import blocks, calls, lanes
from spdiag.dashboard.app import address, ranged, render
from spdiag.dashboard.app.render import draw
from spdiag.dashboard.app.session import Opened
from spdiag.dashboard.blocks import Block, Chart, Table
from spdiag.dashboard.calls import Calls, Kernel, Subject
from spdiag.dashboard.lanes import Span
from spdiag.dashboard.sections import timeline
from spdiag.text import words

_WHOLE = "The whole run"
_OWN = "A range of your own"
_NARROWEST_MS = 0.001
_MOVES = {  # the icon, the shift in widths, and the new width
    "Earlier": ("chevron_left", -0.6, 1),
    "Later": ("chevron_right", 0.6, 1),
    "Zoom in": ("zoom_in", 0, 0.25),
    "Zoom out": ("zoom_out", 0, 4),
}


def _within(window: Span, whole: Span) -> Span:
    """Moved, and if need be narrowed, to lie in the run. To the nanosecond, as the address holds it."""
    half = min(max(window[1] - window[0], _NARROWEST_MS), whole[1] - whole[0]) / 2
    middle = min(max(window[0] / 2 + window[1] / 2, whole[0] + half), whole[1] - half)
    return round(middle - half, 6), round(middle + half, 6)


def _written(window: Span) -> str:
    return ",".join(np.format_float_positional(edge, 6, trim="-") for edge in window)


def _zoom(window: Span) -> None:
    address.put({"zoom": _written(window)})


def _subjects(opened: Opened, ranking: Table) -> dict[str, tuple[str, Subject]]:
    """By key, each with a label of its own: kernels that differ only in their templates have one short name."""
    report = opened.analysis.report
    modules = sorted(report.modules, key=lambda module: -module.total_ms)
    rankings: list[Sequence[Subject]] = [calls.kernels(ranking.rows), report.operators, modules]
    return {
        calls.key(subject): (f"{calls.label(subject)} (#{place})", subject)
        for listed in rankings
        for place, subject in enumerate(listed, 1)
    }


def _search(subjects: dict[str, tuple[str, Subject]]) -> str | None:
    key = address.get("find") if address.get("find") in subjects else None
    box = address.bound("find", key)
    box["on_change"] = lambda: address.put({"find": st.session_state[box["key"]], "call": None, "zoom": None})
    st.selectbox(
        "Find a kernel, operator or module",
        list(subjects),
        index=None,
        format_func=lambda key: subjects[key][0],
        placeholder="Type a name, or pick one: the costliest come first",
        **box,
    )
    return key


def _call(opened: Opened, subject: Subject, found: Calls) -> int:
    """The call in the address, or else the longest, with buttons that lead to the others."""
    asked, longest = address.numbers("call"), int(np.argmax(found.ms))
    at = int(asked[0]) - 1 if asked and 1 <= asked[0] <= len(found) else longest
    with st.container(horizontal=True, vertical_alignment="center"):
        for name, target in (("Previous call", at - 1), ("Next call", at + 1), ("Longest call", longest)):
            values = {"call": target + 1, "zoom": None}
            st.button(name, on_click=address.put, args=(values,), disabled=not 0 <= target < len(found))
        timelines = opened.analysis.timelines
        where = f" on rank {timelines[found.rank[at]].rank}" * (len(timelines) > 1)
        scope = " on all ranks" * (len(timelines) > 1 and isinstance(subject, Kernel))
        said = f"Call {at + 1:,} of {len(found):,}{scope}{', the longest' * (at == longest)}"
        draw(blocks.aside(f"{said}: {words.duration(found.ms[at])}{where}. It is framed, and all are underlined."))
    return at


def _controls(window: Span, whole: Span, places: dict[str, Span]) -> None:
    place = next((name for name, span in places.items() if np.allclose(span, window, 0, 2e-6)), _OWN)
    middle, width = sum(window) / 2, window[1] - window[0]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.selectbox(
            "Zoom to, or drag across the chart",
            [*places, _OWN] if place == _OWN else list(places),
            **address.bound("zoom", place, lambda name: _written(places.get(name, window))),
        )
        for name, (icon, shift, scale) in _MOVES.items():
            moved = (middle + (shift - scale / 2) * width, middle + (shift + scale / 2) * width)
            st.button(name, icon=f":material/{icon}:", on_click=_zoom, args=(_within(moved, whole),))


def _view(opened: Opened, window: Span, found: Calls | None = None, at: int = 0) -> tuple[Chart, Block]:
    ranks = opened.once("lanes", lambda: lanes.of(opened.analysis))
    return timeline.view(opened.analysis.report, ranks, window, found, at)


def _whole_view(opened: Opened) -> tuple[Chart, Block]:
    whole = lanes.extent(opened.analysis.timelines)
    return opened.once("whole run", lambda: _view(opened, _within(whole, whole)))


def warm_up(opened: Opened) -> None:
    """Work out the first view in the background, while the visitor reads another page."""
    Thread(target=_whole_view, args=(opened,), daemon=True).start()


def show() -> None:
    if not (opened := render.run_header("Timeline")):
        return
    analysis, report = opened.analysis, opened.analysis.report
    window = whole = lanes.extent(analysis.timelines)
    ranking = opened.once("kernels", lambda: timeline.ranking(analysis))
    subjects = opened.once("subjects", lambda: _subjects(opened, ranking))
    found, at = None, 0
    key = _search(subjects)
    with st.container():  # always there, so that what follows keeps its place in the page
        if key:
            found = opened.once(key, lambda: calls.find(analysis, subjects[key][1]))
            at = _call(opened, subjects[key][1], found)
            start, end = float(found.start[at]), float(found.end[at])
            window = (start - 1.5 * (end - start), end + 1.5 * (end - start))
    if len(asked := address.numbers("zoom")) == 2:
        window = min(asked), max(asked)
    window = _within(window, whole)
    places = {_WHOLE: whole} | opened.once("zooms", lambda: timeline.zooms(report))
    _controls(window, whole, {name: _within(span, whole) for name, span in places.items()})

    untouched = window == _within(whole, whole) and not key
    chart, caption = _whole_view(opened) if untouched else _view(opened, window, found, at)
    ranged.chart(chart.figure, lambda low, high: _zoom(_within((low, high), whole)))
    draw(caption, blocks.aside(timeline.KEY), *opened.once("critical path", lambda: timeline.critical_path(report)))
    draw(timeline.ranking_heading(report), ranking)
