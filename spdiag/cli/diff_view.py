"""A comparison in the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from spdiag.analyzers.diff import Diff
from spdiag.analyzers.diff.wording import describe_side, remarks, tables
from spdiag.cli.output import out, plain

_VERDICT_STYLES = {"faster": "bold green", "slower": "bold red", "same": "bold", "inconclusive": "bold yellow"}
_LABEL_STYLES = {"Fixed": "green", "Introduced": "red", "Warning": "yellow"}


def print_diff(result: Diff) -> None:
    for name, side in (("A", result.a), ("B", result.b)):
        out.print(f"{name}  {plain(describe_side(side))}", soft_wrap=True)
    out.print()
    out.print(plain(result.summary), style=_VERDICT_STYLES[result.verdict], soft_wrap=True)
    out.print(plain(result.reason), style="dim", soft_wrap=True)
    for table in tables(result):
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        grid.add_column(table.header[0], overflow="fold")
        for heading in table.header[1:]:
            grid.add_column(heading, justify="right", no_wrap=True)
        for row in table.rows:
            grid.add_row(*(Text(plain(cell)) for cell in row))
        out.print()
        out.print(grid)
    if lines := remarks(result):
        out.print()
    for label, line in lines:
        out.print(Text.assemble((f"{label}: ", _LABEL_STYLES.get(label, "bold")), plain(line)), soft_wrap=True)
