"""What `spdiag fix` found: predicted against measured, and the output check."""

import pandas as pd

from spdiag.dashboard import blocks, text
from spdiag.dashboard.blocks import Block, Chart, Markup, Table
from spdiag.dashboard.sections.charts import gain_bars
from spdiag.fixes.apply import FixReport
from spdiag.fixes.verdicts import Outcome

_TONES = {"kept": "good", "slower": "warn", "changed-output": "bad"}


def _output_check(outcome: Outcome) -> str:
    if outcome.identical:
        return "bit-exact"
    if outcome.difference is not None:
        return f"relative error {outcome.difference:.2g}"
    return "failed" if outcome.verdict == "changed-output" else "not checked"


def _card(outcome: Outcome) -> str:
    verdict = blocks.chip("crashed" if outcome.crashed else outcome.verdict, _TONES.get(outcome.verdict, ""))
    return (
        f'<div class="sp-card sp-fix sp-verdict"><div><header><b>{text.escape(outcome.id)}</b></header>{verdict}</div>'
        f"<p>{text.prose(outcome.reason)}</p></div>"
    )


def build(result: FixReport) -> list[Block]:
    tried, basis = result.fixes, result.basis
    kept = [outcome.id for outcome in tried if outcome.verdict == "kept"]
    total = f" Time saved, {basis}: {text.gain_text(result.total)}." if result.total else ""
    shown: list[Block] = [
        blocks.note(f"Kept {', '.join(kept)}.{total}" if kept else "No fix was kept.", "lead"),
        Markup("".join(map(_card, tried))),
        blocks.heading(f"Predicted against {basis}", "Each gain is on top of the fixes kept before it."),
    ]
    series = {"Predicted": [o.predicted for o in tried], basis.capitalize(): [o.measured for o in tried]}
    if any(outcome.predicted or outcome.measured for outcome in tried):
        shown.append(Chart("outcome", gain_bars([outcome.id for outcome in tried], series)))
    rows = [
        (o.id, text.gain_text(o.predicted), text.gain_text(o.measured), o.baseline_ms, o.fixed_ms, _output_check(o))
        for o in tried
    ]
    table = pd.DataFrame(rows, columns=["fix", "predicted", basis, "step_before_ms", "step_after_ms", "output_check"])
    shown += [Table("applied-fixes", table), *(blocks.note(line, "warn") for line in result.notes)]
    if result.change:
        shown += [blocks.heading("To make it last"), blocks.log(result.change.splitlines())]
    return shown
