"""Pairs recorded on an H100, against wall times that were measured without the profiler."""

import gzip
import json
import re
from functools import cache

import pytest
from helpers import H100, ROOT, spdiag, spdiag_json

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.diff import compare, diff
from spdiag.analyzers.report import BUCKETS
from spdiag.traces.load import load_run


@cache
def analysis(name):
    return Analysis(load_run([H100 / name]))


@pytest.mark.parametrize(
    ("slow", "fast", "slow_ms", "fast_ms", "bucket", "words", "finding"),
    [
        ("wan1.3b-480p-efficient", "wan1.3b-480p-flash", 1128.0, 696.4, "attention", "from efficient to flash", None),
        ("layout-480p-legacy", "layout-480p-fused", 80.3, 36.0, "layout", "gather_rows", "layout-copies"),
        ("hostwork-a-item", "hostwork-a-nosync", 96.9, 63.1, "idle_sync", "aten::item", "host-sync"),
        ("padding-a-mask", "padding-a-nomask", 102.8, 41.2, "attention", "with a mask to flash", "attention-mask"),
    ],
)
def test_direction_size_and_main_cause(slow, fast, slow_ms, fast_ms, bucket, words, finding):
    gain, loss = compare(analysis(slow), analysis(fast)), compare(analysis(fast), analysis(slow))
    assert (gain.verdict, loss.verdict) == ("faster", "slower")
    assert gain.change.expected == pytest.approx(fast_ms / slow_ms - 1, abs=0.08)
    assert (1 + gain.change.low) * (1 + loss.change.high) == pytest.approx(1)
    assert gain.causes[0].bucket == loss.causes[0].bucket == bucket
    assert words in gain.causes[0].summary
    assert sum(cause.ms for cause in gain.causes) == pytest.approx(sum(gain.time_ms.values()))
    assert gain.warnings == []
    assert gain.fixed == loss.introduced
    assert finding is None or finding in [each.id for each in gain.fixed]


def test_a_gain_that_the_profiler_hides_is_inconclusive():
    result = compare(analysis("ddim-mid-index"), analysis("ddim-mid-gather"))
    assert result.verdict == "inconclusive"
    assert "profiler overhead" in result.reason.lower()
    assert result.change.low < 76.3 / 82.3 - 1 < result.change.high
    assert next(change.b for change in result.changes if change.name == "host syncs") == 0


def test_a_late_rank_is_waiting_and_not_transfer():
    result = compare(analysis("sp2-ulysses"), analysis("sp2-ulysses-straggler"))
    assert result.verdict == "slower"
    assert "waiting for the last rank" in result.causes[0].summary
    assert "straggler" in [each.id for each in result.introduced]


def test_another_strategy_shows_in_the_collectives_and_is_the_same_problem():
    result = compare(analysis("sp2-ulysses"), analysis("sp2-ring-flash"))
    changes = {change.name: (change.a, change.b) for change in result.changes}
    assert changes["all-to-all calls"] == (16, 0)
    assert changes["ring send/receive calls"] == (0, 4)
    assert "different-shapes" not in [warning.id for warning in result.warnings]


def test_renaming_kernels_changes_nothing(tmp_path):
    text = gzip.decompress((H100 / "ddim-mid-index" / "rank0.json.gz").read_bytes()).decode()
    (tmp_path / "rank0.json").write_text(re.sub(r"nvjet_sm90_\w+", "cutlass_gemm_v2", text))
    result = diff(H100 / "ddim-mid-index", tmp_path)
    assert result.causes == []
    assert result.fixed == result.introduced == []


def test_the_command_and_its_gate():
    fast, slow = H100 / "layout-480p-fused", H100 / "layout-480p-legacy"
    tripped = spdiag("diff", fast, slow, "--json", "--fail-above", 10, expect=1)
    result = json.loads(tripped.stdout)
    assert result["verdict"] == "slower"
    assert result["change"]["low"] < result["change"]["expected"] < result["change"]["high"]
    assert tuple(result["time_ms"]) == BUCKETS
    assert "Gate failed" in tripped.stderr
    assert "B is slower" in spdiag("diff", fast, slow, "--fail-above", 200).stdout
    assert "| layout copies |" in spdiag("diff", slow, fast, "--markdown", "--fail-above", 0).stdout
    assert spdiag_json("diff", fast, fast, "--fail-above", 0)["verdict"] == "same"


@pytest.mark.parametrize(
    ("args", "words"),
    [(["missing-run"], "missing-run"), (["b", "--fail-above", "nan"], "--fail-above"), (["b", "c"], "two runs")],
)
def test_bad_input_gets_one_line(args, words):
    done = spdiag("diff", H100 / "layout-480p-fused", *args, expect=2)
    assert words in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_blocking_copy_is_one_sync_however_its_two_calls_fall():
    """UniPC waits seven times a step. In these traces, one and two of its copies also waited in their first call."""
    before, after = (ROOT / "spdiag/dashboard/examples" / name for name in ("wan", "wan-fixed"))
    result = diff(before, after)
    assert [(count.a, count.b) for count in result.work.counts if count.name == "host syncs"] == [(210, 210)]
    assert sum(site.calls for site in Analysis(load_run([after])).report.ranks[0].syncs) == 14
    assert "host syncs" not in [change.name for change in result.changes]
