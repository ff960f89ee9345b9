"""The timeline draws times as they were, says what each event is, and finds any cost's calls."""

from functools import cache

import numpy as np
import pytest
from helpers import H100, ROOT
from machine import Cluster

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.report import COMM_BUCKETS
from spdiag.dashboard import calls, lanes, slices, theme
from spdiag.dashboard.sections import timeline
from spdiag.text import words
from spdiag.traces.load import load_run


@cache
def analysed(name):
    return Analysis(load_run([H100 / name]))


def drawn(analysis, window=None, *found):
    window = window or lanes.extent(analysis.timelines)
    chart, caption = timeline.view(analysis.report, lanes.of(analysis), window, *found)
    return chart.figure, caption.html


def painted_ms(figure, name, height=0.8):
    """The area of a colour on each rank that has it, as a time."""
    (trace,) = (trace for trace in figure.data if trace.name == name)
    gaps = np.flatnonzero(np.isnan(trace.x))
    paths = [(trace.x[a + 1 : b], trace.y[a + 1 : b]) for a, b in zip([-1, *gaps], gaps, strict=False)]
    return [abs((x - x[0]) @ np.roll(y, 1) - y @ np.roll(x - x[0], 1)) / 2 / height for x, y in paths]


def pointing_at(figure, rank, lane, ms):
    axis = figure.layout.yaxis
    y = [at for at, label in zip(axis.tickvals, axis.ticktext, strict=True) if label.endswith(lane)][rank]
    (details,) = (trace for trace in figure.data if trace.name == "Details" and trace.y[0] < y < trace.y[1])
    assert details.x[0] <= ms < details.x[-1]
    return details.hovertext[0][np.searchsorted(details.x, ms, side="right") - 1]


def times(lane, window):
    found = slices.cut(lane, window, 97)
    return {part: shares @ np.diff(found.edges) for part, shares in found.shares.items()}


@pytest.mark.parametrize("name", ["sp2-ring-flash", "hostwork-a-item"])
def test_slices_add_up_to_the_report(name):
    analysis = analysed(name)
    report, whole = analysis.report, (0, analysis.report.wall_ms)
    for summary, rank in zip(report.ranks, lanes.of(analysis), strict=True):
        shown = {key: ms for key, ms in summary.time_ms.items() if ms and key not in (*COMM_BUCKETS, "idle_other")}
        assert times(rank.compute, whole) == pytest.approx(shown)
        assert sum(times(rank.comm, whole).values() if rank.comm else []) == pytest.approx(summary.comm_ms)
        on_path = report.replay.critical_rank_ms[str(summary.rank)]
        assert sum(times(rank.critical, whole).values()) == pytest.approx(on_path)


def test_the_areas_drawn_equal_the_reports_buckets():
    analysis = analysed("wan1.3b-480p-flash")
    figure, _ = drawn(analysis)
    for bucket in ("attention", "matmul", "other_compute"):
        expected = [analysis.report.ranks[0].time_ms[bucket]]
        assert painted_ms(figure, theme.name(bucket)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("width_ms", [0.2, 2, 20, 200])
def test_short_kernels_take_no_more_than_their_time_at_any_zoom(width_ms, tmp_path):
    cluster = Cluster()
    for _ in range(4000):
        cluster.each("pointwise", 3.5)
        cluster.ranks[0].host += 40
    figure, caption = drawn(cluster.analyse(tmp_path), (0, width_ms))
    assert painted_ms(figure, "Other compute") == pytest.approx([0.07 * width_ms], rel=0.02)
    assert "runs nothing for 93%" in caption
    assert all(trace.opacity == 0 for trace in figure.data if trace.type == "bar")  # a bar would be a pixel wide


def test_a_late_ranks_host_is_shown_and_the_wait_for_it_is_striped_and_off_the_critical_path():
    analysis = analysed("sp2-ulysses-straggler")
    early, late = lanes.of(analysis)
    asleep = (2, 58)
    assert times(early.comm, asleep) == pytest.approx({"all_to_all_waiting": 56})
    assert times(late.host, asleep) == pytest.approx({"host_other": 56})
    assert (times(early.critical, asleep), times(late.critical, asleep)) == ({}, pytest.approx({"critical": 56}))
    assert times(early.host, (10, 58)) == pytest.approx({"host_blocked": 48})

    figure, _ = drawn(analysis)
    waits = [rank.collectives[0].wait_ms for rank in analysis.report.ranks]
    assert painted_ms(figure, "All-to-all: waiting") == pytest.approx(waits, rel=0.01)
    striped = {trace.name for trace in figure.data if trace.type == "scatter" and trace.fillpattern.shape}
    assert striped == {"All-to-all: waiting", "Host: waiting for the GPU"}
    assert "no operator" in pointing_at(figure, 1, "host", 30)
    assert "cudaDeviceSynchronize" in pointing_at(figure, 0, "host", 30)


def test_hovering_gives_the_traces_own_streams_and_what_a_collective_did():
    analysis = analysed("sp2-ring-flash")
    figure, _ = drawn(analysis)
    index, line, call = max(
        ((index, line, call) for index, line in enumerate(analysis.timelines) for call in line.collectives),
        key=lambda found: found[2].wait_ns,
    )
    said = pointing_at(figure, index, "comm", line.ms(call.start + call.wait_ns // 2))
    transfer = words.duration((call.end - call.start - call.wait_ns) / 1e6)
    assert f"{words.duration(call.wait_ns / 1e6)} waiting, {transfer} transfer" in said
    assert "on stream 16" in said and "25.2 MB" in said and f"Rank {1 - index} came last" in said
    row = line.attention[1].rows[0]
    assert "on stream 7" in pointing_at(figure, index, "compute", line.ms(line.work.start[row]) + 0.2)


def test_hovering_over_the_idle_time_after_a_sync_gives_its_length():
    analysis = analysed("hostwork-a-item")
    line = analysis.timelines[0]
    at = np.argmax(line.syncs.idle_ns)
    said = pointing_at(drawn(analysis)[0], 0, "compute", line.ms(line.syncs.end[at]) + 1)
    assert said == f"In these {words.duration(line.syncs.idle_ns[at] / 1e6)}: Idle after a sync 100%"


def test_waiting_is_not_guessed_without_the_other_ranks():
    analysis = Analysis(load_run([H100 / "sp2-ulysses-straggler" / "rank0.json.gz"]))
    figure, _ = drawn(analysis)
    assert "waiting is unknown" in pointing_at(figure, 0, "comm", 30)
    assert "All-to-all: waiting" not in {trace.name for trace in figure.data}


@pytest.mark.parametrize("name", ["sp2-ring-flash", "layout-480p-legacy"])
def test_every_kernel_and_operator_leads_to_the_calls_that_its_row_counts(name):
    analysis = analysed(name)
    ranking, ranks = timeline.ranking(analysis), len(analysis.timelines)
    for kernel, row in zip(calls.kernels(ranking.rows), ranking.rows.itertuples(), strict=True):
        found = calls.find(analysis, kernel)
        expected = (row.calls * ranks, row.ms * ranks, row.longest_us / 1e3)
        assert (len(found), found.ms.sum(), found.ms.max()) == pytest.approx(expected)
    for operator in analysis.report.operators:
        found = calls.find(analysis, operator)
        assert (len(found), found.ms.sum()) == pytest.approx((operator.calls, operator.ms))
    keys = [*ranking.leads, *map(calls.key, analysis.report.operators)]
    assert len(set(keys)) == len(keys)


def test_the_chosen_call_is_framed_on_its_own_rank_and_lane():
    analysis = analysed("sp2-ulysses-straggler")
    found = calls.find(analysis, calls.kernels(timeline.ranking(analysis).rows)[0])
    chosen = int(np.flatnonzero(found.rank == 1)[0])
    figure, _ = drawn(analysis, None, found, chosen)
    (frame,) = (shape for shape in figure.layout.shapes if shape.line.color == theme.FOUND)
    assert (frame.x0, frame.x1) == (found.start[chosen], found.end[chosen])
    assert (frame.y0 + frame.y1) / 2 == pytest.approx(figure.layout.yaxis.tickvals[-1])
    assert len(painted_ms(figure, "Calls found")) == 2


def test_the_sync_marks_agree_with_the_report():
    """Some of this run's blocking copies wait in two calls."""
    analysis = Analysis(load_run([ROOT / "spdiag/dashboard/examples/wan-fixed"]))
    marks = lanes.sync_marks(analysis.timelines[0], lanes.extent(analysis.timelines), 100_000)
    sites = analysis.report.ranks[0].syncs
    assert sum(count for _, count, _ in marks) == sum(site.calls for site in sites) == 14
    assert sum(idle for _, _, idle in marks) == pytest.approx(sum(site.idle_ms for site in sites))
