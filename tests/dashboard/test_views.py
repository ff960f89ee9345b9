"""The tables, figures and exports behind the pages, without a browser."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import cache
from itertools import combinations, pairwise

import numpy as np
import pytest
from helpers import H100
from trace_files import document, span

from spdiag.analyzers.analysis import Analysis
from spdiag.analyzers.attribution import views
from spdiag.analyzers.report import BUCKETS
from spdiag.dashboard import text, theme
from spdiag.dashboard.app import runs
from spdiag.dashboard.blocks import Chart
from spdiag.dashboard.html import SECTIONS, write_html
from spdiag.dashboard.perfetto import write_perfetto
from spdiag.errors import SpdiagError
from spdiag.traces.load import load_run


@cache
def analysed(name):
    return Analysis(load_run([H100 / name]))


def test_waiting_is_charged_to_the_rank_that_was_made_late():
    analysis = analysed("sp2-ulysses-straggler")
    late = views.late_ranks(analysis.timelines)
    assert late.others_waited_ms[1] > 5 * late.others_waited_ms[0]
    assert list(late.waited_ms) == pytest.approx([rank.collectives[0].wait_ms for rank in analysis.report.ranks])


def test_bandwidth_and_hops_agree_with_the_report():
    analysis = analysed("sp2-ring-flash")
    for rank, timeline in zip(analysis.report.ranks, analysis.timelines, strict=True):
        (ring,) = rank.collectives
        assert list(views.bandwidth_by_size([timeline]).bus_gbps) == pytest.approx([ring.bus_gbps])
        hops = views.overlap_by_hop(views.ring_hops([timeline], 2))
        assert list(hops.hidden_ms / hops.ms) == pytest.approx([ring.overlap])


def test_a_copy_names_its_operator_and_source_line(tmp_path):
    events = [
        span("model.py(7): tile", 0, 50, "python_function"),
        span("aten::cat", 5, 20),
        span("cudaLaunchKernel", 10, 5, "cuda_runtime", correlation=1),
        span("void at::native::CatArrayBatchedCopy<float>(float*)", 20, 3000, "kernel", 0, 7, stream=7, correlation=1),
    ]
    (tmp_path / "trace.json").write_bytes(document(events))
    (site,) = views.copies(Analysis(load_run([tmp_path])).context.ranks[0]).itertuples()
    assert (site.operator, site.source, site.ms) == ("aten::cat", "model.py(7): tile", 3.0)


@pytest.mark.parametrize(
    "events",
    [[span("aten::mm", 0, 10)], [span("k", 0, 0, "kernel", stream=7)], [span("note", 0, 10, "user_annotation")]],
    ids=["one operator", "one empty kernel", "no work"],
)
def test_the_barest_traces_fill_every_section(events, tmp_path):
    (tmp_path / "trace.json").write_bytes(document(events))
    analysis = Analysis(load_run([tmp_path]))
    assert all(build(analysis) for build in SECTIONS.values())
    write_perfetto(analysis, tmp_path / "merged")


def test_every_example_has_units_on_its_axes_and_says_what_it_ran_on():
    for example in runs.examples():
        analysis = Analysis(load_run([example.path]))
        on_gpu = "no-device-events" not in {warning.id for warning in analysis.report.warnings}
        assert (re.search(r"H\d00", analysis.run.traces[0].gpu.name)[0] if on_gpu else "CPU") in example.about
        shared = on_gpu and len(analysis.timelines) > 1
        assert (analysis.report.basis == "shared-gpu") == shared == ("shared one GPU" in example.about)
        for block in (block for build in SECTIONS.values() for block in build(analysis)):
            if isinstance(block, Chart) and block.name != "treemap":
                assert "(" in f"{block.figure.layout.xaxis.title.text}{block.figure.layout.yaxis.title.text}"


def test_the_ring_example_is_priced_within_five_points_of_what_its_fixed_run_measured():
    folders = {example.path.name: example.path for example in runs.examples()}
    analysis = Analysis(load_run([folders["ring"]]))
    proof = json.loads((folders["ring-fixed"] / "fix.json").read_text())
    measured = {fix["id"]: fix["measured"]["expected"] for fix in proof["fixes"] if fix["measured"]}
    assert list(measured) == ["overlap-ring", "replan"] and analysis.report.findings[0].worth_fixing
    assert {name: analysis.predict([name]).expected for name in measured} == pytest.approx(measured, abs=0.05)


def test_a_verdict_names_a_fix_that_is_likely_but_not_sure_to_pay():
    report = Analysis(load_run([runs.examples()[1].path])).report
    assert not any(finding.worth_fixing for finding in report.findings)
    assert f"but `remove-sync` may save {report.findings[0].best_gain.expected:.0%}" in report.verdict


def test_perfetto_keeps_every_kernel_on_one_clock_without_overlaps(tmp_path):
    analysis = analysed("sp2-ring-flash")
    write_perfetto(analysis, tmp_path / "merged.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "merged.json.gz").read_bytes()))["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == ["Rank 0", "Rank 1"]
    assert {"Stream 7", "Stream 16"} <= {e["args"]["name"] for e in events if e["name"] == "thread_name"}
    waited = sum(e["args"].get("waiting_ms", 0) for e in events if e["ph"] == "X")
    assert waited == pytest.approx(sum(rank.collectives[0].wait_ms for rank in analysis.report.ranks))
    assert min(event.get("ts", 0) for event in events) >= 0
    tracks = defaultdict(list)
    for event in events:
        if event.get("cat") in BUCKETS:
            tracks[event["pid"], event["tid"]].append(event)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for track in tracks.values() for a, b in pairwise(track))
    shifts = []
    for rank in analysis.report.ranks:
        raw = json.loads(gzip.decompress((H100 / "sp2-ring-flash" / f"rank{rank.rank}.json.gz").read_bytes()))
        before = sorted(e["ts"] for e in raw["traceEvents"] if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
        after = sorted(e["ts"] for (pid, _), track in tracks.items() if pid == rank.rank + 1 for e in track)
        shifts += [a - b - rank.clock_offset_ms * 1e3 for a, b in zip(before, after, strict=True)]
    assert np.ptp(shifts) < 0.01


@pytest.mark.parametrize("write", [write_html, write_perfetto])
def test_an_export_never_replaces_the_trace_and_explains_a_bad_path(write, tmp_path):
    trace = tmp_path / "rank0.json.gz"
    shutil.copy(H100 / "hostwork-a-item" / trace.name, trace)
    before, analysis = trace.read_bytes(), Analysis(load_run([tmp_path]))
    with pytest.raises(SpdiagError, match="part of the run"):
        write(analysis, trace)
    with pytest.raises(SpdiagError, match="cannot write"):
        write(analysis, tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_exports_need_no_streamlit():
    modules = "spdiag.dashboard.html, spdiag.dashboard.perfetto, spdiag.cli.hta, spdiag.analyzers.hta.comparison"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('streamlit' in sys.modules)"], check=True)


def test_an_uploads_name_cannot_choose_its_place(tmp_path):
    folder = runs.store_upload([("../../out.json", b"1"), ("..", b"2")], tmp_path)
    assert len(list(folder.iterdir())) == 2
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("kernel", "short"),
    [
        ("void pytorch_flash::flash_fwd_kernel<Traits<128, 64>, false>(Params)", "flash_fwd_kernel"),
        (
            "void at::native::elementwise_kernel<4, at::native::MulFunctor<float> >(int)",
            "elementwise_kernel · MulFunctor",
        ),
        ("ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", "ncclDevKernel_SendRecv"),
        ("void elementwise_kernel<4, BinaryFunctor<float, DivFunctor<float> > >()", "elementwise_kernel · DivFunctor"),
        ("aten::mm", "aten::mm"),
    ],
)
def test_kernel_names_are_shortened(kernel, short):
    assert text.short_name(kernel) == short


# Linear RGB as seen with full protanopia, deuteranopia and tritanopia: Machado, Oliveira and Fernandes (2009),
# as tabulated in github.com/EmilHvitfeldt/prismatic, R/color-blindness.R.
VISION = [
    np.eye(3),
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
]


@pytest.mark.parametrize("vision", VISION)
def test_colours_stay_apart_from_each_other_and_from_both_backgrounds(vision):
    assert tuple(theme.COLOURS) == BUCKETS
    rgb = np.array([list(bytes.fromhex(code[1:])) for code in [*theme.COLOURS.values(), "#FFFFFF", "#171614"]]) / 255
    seen = np.clip(np.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4) @ np.transpose(vision), 0, 1)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.cbrt(seen @ to_xyz.T / to_xyz.sum(axis=1)).T
    lab = np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])
    assert min(np.linalg.norm(a - b) for a, b in combinations(lab, 2)) > 12
