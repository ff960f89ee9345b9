"""The three things a page is made of: markup, a chart and a table. Text is escaped here and nowhere later."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from spdiag.dashboard import text, theme
from spdiag.dashboard.text import escape, prose

SHOWN_ROWS = 50


@dataclass(frozen=True)
class Markup:
    html: str


@dataclass(frozen=True)
class Chart:
    name: str
    figure: go.Figure


@dataclass(frozen=True)
class Table:
    """A column's name ends in its unit, which decides how it is shown. The CSV keeps the values as they are."""

    name: str
    rows: pd.DataFrame
    folded: bool = False  # it repeats a chart

    @cached_property
    def csv(self) -> str:
        return self.rows.map(text.cell).to_csv(index=False, lineterminator="\n")

    @cached_property
    def html(self) -> str:
        columns = [str(column) for column in self.rows.columns]
        numeric = [pd.api.types.is_numeric_dtype(self.rows[column]) and column != "rank" for column in columns]
        head = "".join(
            f'<th class="{"number" if right else "text"}">{escape(_heading(column))}</th>'
            for column, right in zip(columns, numeric, strict=True)
        )
        shown = self.rows.head(SHOWN_ROWS).itertuples(index=False)
        body = "".join(f"<tr>{''.join(map(_cell, columns, numeric, row))}</tr>" for row in shown)
        table = f'<div class="sp-table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
        if len(self.rows) > SHOWN_ROWS:
            table += aside(f"The first {SHOWN_ROWS} of {len(self.rows):,} rows. The CSV has them all.").html
        return folded("Table", table).html if self.folded else table


Block = Markup | Chart | Table

_UNITS = {"ms": "ms", "us": "µs", "gbps": "GB/s", "gb": "GB", "tflops": "TFLOP/s"}
_WORDS = {
    "ring_p2p": "Ring P2P",
    "speedup": "Speed-up",
    "mean": "Mean call",
    "bus": "Bus bandwidth",
    "gpus": "GPUs",
    "cfg": "CFG",
    "hta": "HTA",
    "spdiag": "spdiag",
    "tflops": "TFLOP/s",
    "ms": "Time (ms)",
}


def _heading(column: str) -> str:
    stem, _, unit = column.rpartition("_")
    if stem and unit in _UNITS:
        return f"{_heading(stem)} ({_UNITS[unit]})"
    return _WORDS.get(column) or column.replace("_", " ").capitalize()


def _cell(column: str, numeric: bool, value: Any) -> str:
    if pd.isna(value):
        shown = text.MISSING
    elif column == "kernel":
        return f'<td title="{escape(value)}">{escape(text.short_name(value))}</td>'
    elif column in ("bucket", "kind"):
        swatch = f'<i class="sp-swatch" style="background:{theme.kind_colour(value)}"></i>'
        return f'<td class="brief">{swatch}{escape(theme.name(value))}</td>'
    elif not numeric:
        return f'<td class="{"brief" if len(str(value)) < 24 else "text"}">{escape(value)}</td>'
    elif column.endswith("share"):
        shown = text.share(value)
    elif column.endswith("bytes"):
        shown = text.size(value)
    else:
        shown = text.number(value) if isinstance(value, float) else f"{value:,}"
    return f'<td class="{"number" if numeric else "text"}">{shown}</td>'


def chip(words: str, tone: str = "") -> str:
    return f'<span class="sp-chip {tone}">{escape(words)}</span>'


def title(words: str, chips: Iterable[str] = ()) -> Markup:
    return Markup(f'<div class="sp-title"><h1>{escape(words)}</h1>{"".join(chips)}</div>')


def heading(words: str, explanation: str = "") -> Markup:
    return Markup(f"<h3>{escape(words)}</h3>{aside(explanation).html if explanation else ''}")


def aside(words: str) -> Markup:
    return Markup(f'<p class="sp-aside">{prose(words)}</p>')


def note(words: str, tone: str = "") -> Markup:
    """`tone` is "lead", "warn", "bad" or "empty"."""
    return Markup(f'<div class="sp-note {tone}">{prose(words)}</div>')


def folded(summary: str, html: str) -> Markup:
    return Markup(f'<details><summary class="sp-aside">{escape(summary)}</summary>{html}</details>')


def log(lines: Iterable[str]) -> Markup:
    return Markup(f'<div class="sp-log">{"<br>".join(map(escape, lines))}</div>')


def stats(tiles: Sequence[tuple[str, str, str]]) -> Markup:
    """Headline figures, each a name, a value and a line on how it was got."""
    shown = "".join(
        f'<div class="sp-stat"><span>{escape(name)}</span><b>{escape(value)}</b><small>{escape(how)}</small></div>'
        for name, value, how in tiles
    )
    return Markup(f'<div class="sp-stats">{shown}</div>')


def bullets(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{prose(line)}</li>' for line in lines)}</ul>"
