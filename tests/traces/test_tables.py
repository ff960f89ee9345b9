"""The tables against the standard library's reading of the same JSON, and against known answers."""

import json
import subprocess
import sys
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trace_files import RING, document, read, ring_text, span

from spdiag.traces.frames import device_frame, host_frame
from spdiag.traces.load import load_run
from spdiag.traces.nesting import find_parents
from spdiag.traces.tables import CommRecord, DeviceKind, Gpu, HostKind


def test_every_span_and_launch_matches_an_exact_decimal_reading():
    raw, trace = json.loads(ring_text(), parse_float=Decimal), read(ring_text())

    def exact(event):
        start = raw["baseTimeNanoseconds"] + int(event["ts"] * 1000)
        return event["name"], start, start + int(event["dur"] * 1000)

    def row(table, index):
        return trace.names[table.name[index]], table.start[index], table.end[index]

    def having(*categories):
        return [event for event in raw["traceEvents"] if event.get("cat") in categories]

    calls = {event["args"]["correlation"]: event for event in having("cuda_runtime", "cuda_driver")}
    host = [*having("cpu_op", "user_annotation", "overhead"), *calls.values()]
    assert Counter(row(trace.host, i) for i in range(len(trace.host))) == Counter(map(exact, host))
    assert {row(trace.device, i): row(trace.host, launch) for i, launch in enumerate(trace.device.launch)} == {
        exact(event): exact(calls[event["args"]["correlation"]])
        for event in having("kernel", "gpu_memcpy", "gpu_memset")
    }
    shapes = {row(trace.host, i): trace.inputs[k].dims for i, k in enumerate(trace.host.inputs) if k >= 0}
    assert shapes == {exact(e): e["args"]["Input Dims"] for e in host if "Input Dims" in e.get("args", {})}
    assert len(trace.syncs.call) == len(having("cuda_sync"))


def test_what_the_recording_says_about_itself():
    trace = load_run([RING]).traces[1]
    assert (trace.rank, trace.world_size, trace.backend, trace.groups) == (1, 2, "nccl", {"0": (0, 1)})
    assert (trace.gpu.name, trace.gpu.capability) == ("NVIDIA H100 80GB HBM3", (9, 0))
    assert CommRecord("send", 12582912, 12582912, "BFloat16", 2, "0", peer=0) in trace.comms
    assert not trace.repaired and not trace.truncated
    overhead = trace.host.kind == HostKind.OVERHEAD
    assert overhead.any() and not set(trace.host.thread[overhead]) & set(trace.host.thread[~overhead])


def test_the_2021_layout():
    events = [
        span("aten::mm", 1623142623460111, 50, "Operator", tid="7", **{"Input dims": [[2, 3]]}),
        span("cudaMemcpyAsync", 1623142623460121, 5, "Runtime", tid=7, correlation=9),
        span("Memcpy HtoD", 1623142623460131, 5, "Memcpy", pid=0, tid="stream 21", correlation=9, bytes=64),
    ]
    trace = read(document(events, computeProperties=[{"id": 0, "name": "V100", "major": 7, "minor": 0}]))
    assert trace.host.start[0] == 1623142623460111000
    assert (trace.host.parent.tolist(), trace.inputs[0].dims) == ([-1, 0], [[2, 3]])
    device = trace.device
    assert (device.kind[0], device.stream[0], device.launch[0], device.bytes[0]) == (DeviceKind.MEMCPY, 21, 1, 64)
    assert trace.gpu == Gpu("V100", (7, 0))


def test_graph_kernels_share_a_launch_and_untimed_kernels_are_dropped():
    now = 7e12
    events = [span("cudaGraphLaunch", now, 5, "cuda_runtime", correlation=4)]
    events += [span("k", now + i, 1, "kernel", correlation=c) for i, c in ((1, 3), (6, 4), (7, 4))]
    events += [span("ranged", 0, 0, "kernel"), span("ranged", now, 9, "cuda_profiler_range")]
    assert read(document(events)).device.launch.tolist() == [-1, 0, 0]


def test_stated_waits_and_groups_known_only_from_collectives():
    wait = {"correlation": 2, "stream": 7, "wait_on_stream": 20, "wait_on_cuda_event_record_corr_id": 1}
    comm = {"Collective name": "allreduce", "Process Group Name": "5", "Process Group Ranks": "[0, 2]"}
    events = [
        span("cudaEventRecord", 1, 1, "cuda_runtime", correlation=1),
        span("cudaStreamWaitEvent", 3, 1, "cuda_runtime", correlation=2),
        span("cudaDeviceSynchronize", 5, 1, "cuda_runtime", correlation=3),
        span("Stream Wait Event", 3, 1, "cuda_sync", **wait),
        span("Context Sync", 5, 1, "cuda_sync", correlation=3, stream=4294967295),
        span("Stream Sync", 5, 1, "cuda_sync", correlation=99),
        span("record_param_comms", 9, 1, **comm),
    ]
    trace = read(document(events))
    syncs = trace.syncs
    assert np.stack([syncs.call, syncs.stream, syncs.producer, syncs.record], 1).tolist() == [
        [1, 7, 20, 0],
        [2, -1, -1, -1],
    ]
    assert trace.groups == {"5": (0, 2)}


def test_spans_of_equal_extent_nest_by_kind_then_by_call_order():
    events = [
        span("cudaLaunchKernel", 1, 2, "cuda_runtime", correlation=1),
        span("aten::a_inner", 1, 2, **{"External id": 8}),
        span("aten::z_outer", 1, 2, **{"External id": 7}),
        span("step", 1, 2, "user_annotation"),
    ]
    trace = read(document(events))
    assert [trace.names[i] for i in trace.host.name] == ["step", "aten::z_outer", "aten::a_inner", "cudaLaunchKernel"]
    assert trace.host.parent.tolist() == [-1, 0, 1, 2]


def parents_by_definition(thread, end):
    return [
        next((j for j in reversed(range(i)) if thread[j] == thread[i] and end[j] >= end[i]), -1)
        for i in range(len(end))
    ]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), max_size=40))
def test_parents_even_of_spans_that_do_not_nest(rows):
    thread, end = np.array(sorted(rows, key=lambda row: row[0]), int).reshape(-1, 2).T
    assert find_parents(thread, end).tolist() == parents_by_definition(thread, end)


@pytest.mark.parametrize("seed", range(3))
def test_parents_after_a_very_deep_stack(seed):
    end = np.concatenate([np.arange(400, 0, -1), np.random.default_rng(seed).integers(100, 420, 60)])
    thread = np.zeros(len(end), int)
    assert find_parents(thread, end).tolist() == parents_by_definition(thread, end)


def test_frames_join_kernels_to_their_launches():
    trace = read(ring_text())
    host, device = host_frame(trace), device_frame(trace)
    assert set(host.kind[device.launch]) == {"runtime"}
    assert {record.name for record in host.comm.dropna()} == {"send", "recv", "wait"}
    assert device.ms.sum() == pytest.approx((trace.device.end - trace.device.start).sum() / 1e6)


def test_reading_imports_neither_pandas_nor_torch():
    code = "import sys; from spdiag.traces.load import load_run; load_run(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, RING], text=True).split()
    assert not {"pandas", "torch"} & set(modules)
