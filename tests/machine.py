"""A toy GPU cluster that writes torch.profiler traces, so that the true answer is known. Times are microseconds."""

import json

from spdiag.analyzers.analysis import Analysis
from spdiag.traces.load import load_run

BF16 = "c10::BFloat16"
KERNELS = {
    "flash": "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4>>",
    "efficient": "fmha_cutlassF_bf16_aligned_64x128_rf_sm80",
    "cudnn": "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16",
}
COLLECTIVES = {
    "all_to_allv": "SendRecv",
    "_allgather_base": "AllGather_RING_LL",
    "allreduce": "AllReduce_Sum",
    "broadcast": "Broadcast",
}


class Rank:
    def __init__(self, number):
        self.number, self.events, self.host, self.streams = number, [], 0.0, {7: 0.0}
        self.clock_error, self.host_name = 0.0, "node"

    def span(self, cat, name, start, duration, tid=1, **args):
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid, "ts": start, "dur": duration, "args": args}
        )

    def launch(self, op, dims=(), types=(), values=(), stream=7, **args):
        """Ten microseconds of host work. Returns the launch's id and when its kernel could start."""
        shapes = {
            "Input Dims": list(dims),
            "Input type": list(types or [BF16] * len(dims)),
            "Concrete Inputs": list(values),
        }
        self.span("cpu_op", op, self.host, 10, **shapes, **args)
        launch = len(self.events)
        self.span("cuda_runtime", "cudaLaunchKernel", self.host + 4, 5, correlation=launch)
        self.host += 10
        return launch, max(self.host, self.streams.get(stream, 0))

    def run(self, name, launch, start, end, stream=7):
        self.span("kernel", name, start, end - start, stream, correlation=launch, stream=stream, device=0)
        self.streams[stream] = end

    def op(self, op, kernel, duration, dims=(), types=(), values=()):
        launch, start = self.launch(op, dims, types, values)
        self.run(kernel, launch, start, start + duration)

    def matmul(self, duration=100):
        self.op("aten::addmm", "nvjet_sm90_tst_128x256", duration, [[8], [8, 8], [8, 8]])

    def pointwise(self, duration=10):
        self.op("aten::mul", "vectorized_elementwise_kernel<4, MulFunctor>", duration, [[8], [8]])

    def copy(self, duration, dims, types=(BF16, BF16)):
        self.op("aten::copy_", "elementwise_kernel<128, 4, direct_copy_kernel_cuda>", duration, [dims, dims], types)

    def attention(self, duration, backend="cudnn", q=4096, kv=4096, heads=12, size=128, mask=False, dtype=BF16):
        dims = [[1, heads, tokens, size] for tokens in (q, kv, kv)] + [[1, 1, 1, kv] if mask else []]
        self.op("aten::scaled_dot_product_attention", KERNELS[backend], duration, dims, [dtype] * 3 + ["bool"])

    def item(self):
        done = max(self.host + 2, self.streams[7]) + 3
        self.span("cpu_op", "aten::item", self.host, done - self.host + 1)
        self.span(
            "cuda_runtime", "cudaStreamSynchronize", self.host + 1, done - self.host - 1, correlation=len(self.events)
        )
        self.host = done + 1

    def wait(self, waiter=7, producer=20):
        self.span("cuda_runtime", "cudaStreamWaitEvent", self.host, 1, correlation=len(self.events))
        self.host += 2
        self.streams[waiter] = max(self.streams.get(waiter, 0), self.streams.get(producer, 0))

    def record(self, name, elements, size, **more):
        return {"Collective name": name, "In msg nelems": elements, "Out msg nelems": elements, "dtype": "BFloat16",
                "Group size": size, "Process Group Name": "0"} | more  # fmt: skip


class Cluster:
    def __init__(self, size=1, gpu=("NVIDIA H100 80GB HBM3", 9, 0)):
        self.ranks, self.gpu = [Rank(number) for number in range(size)], gpu

    def each(self, method, *args, **options):
        for rank in self.ranks:
            getattr(rank, method)(*args, **options)

    def _meet(self, launches, kernel, transfer, stream):
        end = max(start for _, start in launches) + transfer
        for rank, (launch, start) in zip(self.ranks, launches, strict=True):
            rank.run(f"ncclDevKernel_{kernel}(ncclDevKernelArgsStorage<4096ul>)", launch, start, end, stream)

    def collective(self, transfer, name="all_to_allv", elements=1_000_000):
        launches = [r.launch("record_param_comms", **r.record(name, elements, len(self.ranks))) for r in self.ranks]
        self._meet(launches, COLLECTIVES[name], transfer, 7)

    def hop(self, transfer, elements=1_000_000):
        """A batch of one send and one receive, on a stream of its own."""
        launches, size = [], len(self.ranks)
        for rank in self.ranks:
            for name, key, step in (("send", "Dst Rank", 1), ("recv", "Src Rank", -1)):
                record = rank.record(name, elements, size, **{key: (rank.number + step) % size})
                rank.span("cpu_op", "record_param_comms", rank.host, 2, **record)
                rank.host += 3
            rank.span("user_annotation", "nccl:coalesced", rank.host, 12)
            rank.wait(20, 7)
            launch = len(rank.events)
            rank.span("cuda_runtime", "cudaLaunchKernel", rank.host + 4, 5, correlation=launch)
            rank.host += 11
            launches.append((launch, max(rank.host - 1, rank.streams[20])))
        self._meet(launches, "SendRecv", transfer, 20)

    @property
    def wall(self):
        return max(event["ts"] + event["dur"] for rank in self.ranks for event in rank.events)

    def analyse(self, folder, only=None):
        folder.mkdir(exist_ok=True)
        name, major, minor = self.gpu
        for rank in self.ranks[:only]:
            size = len(self.ranks)
            groups = [{"pg_name": "0", "ranks": list(range(size))}]
            trace = {
                "deviceProperties": [{"id": 0, "name": name, "computeMajor": major, "computeMinor": minor}],
                "distributedInfo": {"backend": "nccl", "rank": rank.number, "world_size": size, "pg_config": groups},
                "host_name": rank.host_name,
                "traceEvents": [event | {"ts": event["ts"] + 1e6 + rank.clock_error} for event in rank.events],
            }
            (folder / f"rank{rank.number}.json").write_text(json.dumps(trace))
        return Analysis(load_run([folder]))


def ulysses(size=2, layers=4, transfer=100, before_layer=lambda cluster, layer: None, **attention):
    cluster = Cluster(size)
    for layer in range(layers):
        before_layer(cluster, layer)
        cluster.each("matmul", 1000)
        cluster.collective(transfer)
        cluster.each("attention", 3000, **attention)
        cluster.collective(transfer)
        cluster.each("matmul", 1000)
    return cluster


def ring(size=2, blocking=False, transfer=1500, backend="cudnn"):
    cluster = Cluster(size)
    for _ in range(3):
        cluster.each("matmul", 1000)
        for _ in range(size - 1):
            cluster.hop(transfer)
            if blocking:
                cluster.each("wait")
            cluster.each("attention", 2000, backend)
            if not blocking:
                cluster.each("wait")
        cluster.each("attention", 2000, backend)
        cluster.each("matmul", 1000)
    return cluster


def finding(analysis, name):
    return next((found for found in analysis.report.findings if found.id == name), None)


def saving(slow, fast):
    return 1 - fast.wall / slow.wall
