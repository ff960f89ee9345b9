import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from spdiag.cli import output
from spdiag.cli.output import err, note, plain, print_json

if TYPE_CHECKING:
    from spdiag.analyzers.report import Range
    from spdiag.fixes.apply import FixReport

_STYLES = {"kept": "bold green", "slower": "yellow", "changed-output": "bold red"}


def fix(
    run: Annotated[Path, typer.Argument(help="A run folder from `spdiag profile`.", show_default=False)],
    only: Annotated[
        list[str] | None, typer.Option(help="Try just this fix; may be repeated.", metavar="FIX", show_default=False)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where to save the fixed run; RUN-fixed by default.", metavar="DIR")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Run the stored command without asking.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Apply a run's fixes, check each one's output, and measure what it really saves."""
    from spdiag.fixes import apply

    report = apply.fix(run, only=only or (), out=out, yes=yes, confirm=_ask, progress=note)
    if as_json:
        print_json(report)
    else:
        print_fixes(report)


def _ask(command: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    err.print(f"This run stores a command, which trying fixes runs several times:\n  {plain(command)}", soft_wrap=True)
    return typer.confirm("Run it?", default=False, err=True)


def print_fixes(report: "FixReport") -> None:
    out = output.out
    if not report.fixes:
        out.print("The run's findings offer no fix. To try one anyway, name it with --only.")
        return
    table = Table("Fix", "Predicted gain", f"{report.basis.capitalize()} gain", "Step, ms", "Verdict", box=None)
    for tried in report.fixes:
        verdict = f"{tried.superseded_by} is better" if tried.superseded_by else tried.verdict
        table.add_row(
            Text(plain(tried.id)),
            _gain(tried.predicted),
            _gain(tried.measured),
            f"{tried.baseline_ms:,.1f} → {tried.fixed_ms:,.1f}" if tried.measured else "–",
            Text("crashed" if tried.crashed else verdict, _STYLES.get(tried.verdict, "")),
        )
    out.print(table)
    out.print("Each gain is on top of the fixes kept before it. Timed ranges are 99% intervals.\n", style="dim")
    for tried in report.fixes:
        out.print(Text.assemble((f"{plain(tried.id)}: ", "bold"), plain(tried.reason)))
    out.print()
    if report.total and report.total.low > 0:
        speed_up = 1 / (1 - report.total.expected)
        out.print(f"Saved in all, {report.basis}: {_gain(report.total)}, a speed-up of {speed_up:.2f}×.", style="bold")
    for line in report.notes:
        out.print(plain(line))
    if report.fixed_run:
        out.print(f"The fixed run is in {plain(report.fixed_run)}", soft_wrap=True)
    if not report.change:
        out.print("Nothing was kept, so there is nothing to change.")
        return
    out.print("To change it for good:\n")
    for line in report.change.splitlines():
        out.print(plain(line), soft_wrap=True)


def _gain(gain: "Range | None") -> str:
    return f"{gain.expected:.1%} ({100 * gain.low:.1f} to {100 * gain.high:.1f})" if gain else "–"
