"""Find one rank's collectives: which kind each is, what it moved, and among whom.

A kernel communicates if it carries a collective's fields, if a collective's operator launched it, or if its name is
that of a collective, a barrier or a signal. Its kind comes from the host's record of the call; where there is none,
`strategy.name_transfers` tells it by its place.
"""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from spdiag.analyzers.attribution.hosttree import HostTree, argument, elements_of, integers_in, shape_of
from spdiag.analyzers.attribution.peers import find_peer_exchanges
from spdiag.analyzers.attribution.timeline import Bucket, CollectiveCall, Timeline, Work
from spdiag.analyzers.report import Collective
from spdiag.specs.kernels import collective_kind, element_type, identify_kernel
from spdiag.traces.tables import CommRecord, HostKind, Ints, Mask

_BUCKETS = {"all_to_all": Bucket.ALL_TO_ALL, "ring_p2p": Bucket.RING_P2P, "all_gather": Bucket.ALL_GATHER}
_OUTPUT_FIRST = ("all_to_all", "all_gather", "reduce_scatter", "gather", "scatter")


class _Request(NamedTuple):
    """What one host call asked for."""

    kind: str
    elements: int = 0
    width: int = 0  # bytes an element
    size: int = 0
    group: str = ""
    peer: int = -1
    seq: int = -1
    receives: bool = False
    as_list: bool = False
    permutes: bool = False


def find_collectives(tree: HostTree, work: Work) -> list[CollectiveCall]:
    """The calls in the order issued."""
    reader = _Reader(tree, work)
    if not work.on_device:
        return sorted(reader.from_operators(), key=lambda call: call.issued)
    copied = find_peer_exchanges(tree.trace, work, reader.usual_width)
    kernels = np.setdiff1d(np.flatnonzero(work.is_comm), [row for call in copied for row in call.rows])
    calls = reader.from_kernels(kernels) if len(kernels) else reader.from_operators() if not copied else []
    return sorted(calls + copied, key=lambda call: call.issued)


def charge(work: Work, calls: list[CollectiveCall]) -> None:
    """Move the calls' rows to the bucket of their kind."""
    for call in calls:
        work.bucket[call.rows] = _BUCKETS.get(call.kind, Bucket.OTHER_COMM)


def stream_waits(tree: HostTree) -> tuple[Ints, Mask]:
    """Rows of the calls that make one stream wait for another, and which of them NCCL makes while it enqueues."""
    rows = np.flatnonzero(tree.named(r"(cuda|hip|cu)StreamWaitEvent", HostKind.RUNTIME))
    enqueueing = tree.named(r"c10d::") | tree.named(r"[nr]ccl:", HostKind.ANNOTATION)
    return rows, tree.nearest(enqueueing, rows) >= 0


class _Reader:
    def __init__(self, tree: HostTree, work: Work) -> None:
        self.tree, self.work, self.trace = tree, work, tree.trace
        self.operators = tree.named(r"c10d::")
        self.usual_width = self._usual_width()

    def _usual_width(self) -> int:
        """Tensor lists are recorded without their type; the model's matrix products tell the likely one."""
        rows = np.flatnonzero(self.tree.named(r"aten::(addmm|mm|bmm|_?scaled_dot_product)"))[-64:]
        widths = [element_type(str(argument(self.tree.inputs(row).types, 0)))[1] for row in rows.tolist()]
        return max(widths, key=widths.count) if widths else 0

    def from_kernels(self, rows: Ints) -> list[CollectiveCall]:
        tree, work, host = self.tree, self.work, self.trace.host
        launch = work.host[rows]
        recorded = host.comm >= 0
        record = tree.nearest(recorded, launch)
        operator = tree.nearest(self.operators, launch)
        annotation = tree.nearest(tree.named(r"[nr]ccl:", HostKind.ANNOTATION), launch)
        # A batch launches when it closes, so its requests are the ones since the previous launch.
        unlaunched = np.flatnonzero(recorded if recorded.any() else self.operators)
        launches = np.unique(launch[launch >= 0])
        sends = tree.nearest(self.operators, np.flatnonzero(tree.named("ncclSend$", HostKind.ANNOTATION)))
        peers = Counter(sends[sends >= 0].tolist())  # NCCL's own ranges: an all-to-all sends to each member

        calls = []
        for row, at, own, op, note in zip(
            *(c.tolist() for c in (rows, launch, record, operator, annotation)), strict=True
        ):
            index = self.trace.device.comm[row] if own < 0 else host.comm[own]
            request = self._recorded(self.trace.comms[index], op) if index >= 0 else None
            request = request or self._from_operator(op, note)
            if request and request.kind == "all_to_all" and not request.permutes and peers[op] > 1:
                request = request._replace(size=peers[op])
            requests = [request] if request else []
            if not requests and at >= 0:
                position = int(np.searchsorted(launches, at))
                first, last = np.searchsorted(unlaunched, [launches[position - 1] if position else 0, at])
                requests = self._batch(unlaunched[first:last].tolist(), host.thread[at])
            if not requests:
                name = self.trace.names[work.name[row]]
                kind = identify_kernel(name).detail or collective_kind(name)
                requests = [_Request(kind or collective_kind(tree.name(work.operator[row])) or "other")]
            calls.append(self._call(requests, [row], at, int(work.issued[row])))
        return calls

    def _batch(self, rows: list[int], thread: int) -> list[_Request]:
        host = self.trace.host
        asked = (
            self._recorded(self.trace.comms[host.comm[row]], -1)
            if host.comm[row] >= 0
            else self._from_operator(row, -1)
            for row in rows
            if host.thread[row] == thread
        )
        requests = [request for request in asked if request]
        return [request for request in requests if request.kind == requests[-1].kind]

    def from_operators(self) -> list[CollectiveCall]:
        """Gloo, whose spans follow their operators in order, and emulated ranks, where nothing runs."""
        tree, work, host = self.tree, self.work, self.trace.host
        spans: dict[str | None, deque[int]] = defaultdict(deque)
        for row in np.flatnonzero(work.is_comm).tolist():
            spans[collective_kind(self.trace.names[work.name[row]])].append(row)
        operators = np.flatnonzero(self.operators)
        operators = operators[np.argsort(host.start[operators], kind="stable")]
        heavy = np.sort(work.issued[work.bucket <= Bucket.MATMUL])
        epoch = np.searchsorted(heavy, host.start[operators])

        batches: list[tuple[list[_Request], list[int], int]] = []
        last_epoch = -1
        for op, now in zip(operators.tolist(), epoch.tolist(), strict=True):
            kind = collective_kind(tree.name(op))
            queue = spans["all_reduce" if kind == "reduce_scatter" and not spans[kind] else kind]
            while queue and work.start[queue[0]] < host.start[op]:  # issued before recording began
                batches.append(self._orphan(queue.popleft()))
            rows = [queue.popleft()] if queue else []
            if not (request := self._from_operator(op, int(work.host[rows[0]]) if rows else -1)):
                continue
            if batches and request.kind == batches[-1][0][-1].kind == "ring_p2p" and now == last_epoch:
                asked, earlier, _ = batches[-1]
                # A blocking send belongs with its receive: it ends once the socket has the data, not the peer.
                unpaired = 2 * sum(one.receives for one in asked) != len(asked)
                if unpaired or not earlier or work.end[earlier].max() > host.start[op]:
                    asked.append(request)
                    earlier.extend(rows)
                    continue
            batches.append(([request], rows, op))
            last_epoch = now
        batches += [self._orphan(row) for queue in spans.values() for row in queue]
        return [self._call(requests, rows, op, int(host.start[op])) for requests, rows, op in batches]

    def _orphan(self, row: int) -> tuple[list[_Request], list[int], int]:
        span = int(self.work.host[row])
        return [self._from_operator(-1, span) or _Request("other")], [row], span

    def _recorded(self, record: CommRecord, operator: int) -> _Request | None:
        if not (kind := collective_kind(record.name)):
            return None
        return _Request(
            kind,
            record.in_elements,
            element_type(record.dtype)[1],
            record.group_size,
            record.group,
            record.peer,
            record.seq,
            receives="recv" in record.name,
            as_list=record.name == "all_to_all",
            permutes=kind == "all_to_all" and self._permutes(operator),
        )

    def _permutes(self, operator: int) -> bool:
        """An all-to-all that sends everything to one rank is a ring's hop."""
        splits = integers_in(argument(self.tree.inputs(operator).values, 4))
        return len(splits) > 1 and sum(split > 0 for split in splits) == 1

    def _from_operator(self, operator: int, annotation: int) -> _Request | None:
        tree = self.tree
        name = tree.name(operator) or tree.name(annotation)
        if not (kind := collective_kind(name)):
            return None
        inputs, noted = tree.inputs(operator), tree.inputs(annotation)
        position = int(kind in _OUTPUT_FIRST)
        sent = argument(inputs.dims, position)
        elements = elements_of(sent) or elements_of(argument(noted.dims, 0))
        widths = (element_type(str(t))[1] for t in (argument(inputs.types, position), argument(noted.types, 0)))
        size, as_list = 0, name == "c10d::alltoall_"
        if kind == "all_gather" and elements:
            size = elements_of(argument(inputs.dims, 0)) // elements
        elif kind == "all_to_all":
            leading = (shape_of(sent) or [0])[0]
            known = leading > 1 and any(len(ranks) == leading for ranks in self.trace.groups.values())
            known |= leading > 1 and not self.trace.groups and (self.trace.world_size or 1) % leading == 0
            splits = sent if as_list and isinstance(sent, list) else integers_in(argument(inputs.values, 4))
            size = (sum(map(bool, splits)) if sum(map(bool, splits)) > 1 else len(splits)) or (leading if known else 0)
        return _Request(
            kind,
            elements,
            max(widths) or self.usual_width,
            size,
            receives="recv" in name,
            as_list=as_list,
            permutes=kind == "all_to_all" and self._permutes(operator),
        )

    def _call(self, requests: list[_Request], rows: list[int], host: int, issued: int) -> CollectiveCall:
        first, sent = requests[0], [request for request in requests if not request.receives]
        return CollectiveCall(
            kind=first.kind,
            rows=rows,
            host=host,
            issued=issued,
            start=int(self.work.start[rows].min()) if rows else issued,
            end=int(self.work.end[rows].max()) if rows else issued,
            bytes=sum(request.elements * request.width for request in sent),
            elements=sum(request.elements for request in sent),
            group=first.group,
            size=first.size,
            peers=tuple(sorted({request.peer for request in requests if request.peer >= 0})),
            seq=first.seq,
            as_list=first.as_list,
            permutes=first.permutes,
            buffered=first.kind == "ring_p2p" and len(sent) == len(requests) and not self.work.on_device,
        )


def summarise_collectives(timeline: Timeline) -> list[Collective]:
    by_kind = defaultdict(list)
    for call in timeline.collectives:
        by_kind[call.kind].append(call)
    entries = []
    for kind, calls in by_kind.items():
        ns = sum(call.end - call.start for call in calls)
        matched = [call for call in calls if call.wait_ns is not None]
        wait = sum(call.wait_ns or 0 for call in matched)
        timed = [call for call in matched or calls if call.shows_bandwidth]
        transfer = sum(call.transfer_ns for call in timed)
        entries.append(
            Collective(
                kind=kind,
                calls=len(calls),
                bytes=sum(call.bytes for call in calls),
                ms=ns / 1e6,
                wait_ms=wait / 1e6 if matched else None,
                transfer_ms=(ns - wait) / 1e6 if matched else None,
                bus_gbps=sum(call.bus_bytes for call in timed) / transfer if transfer else None,
                overlap=sum(call.overlap_ns for call in calls) / ns if ns else 0.0,
            )
        )
    return sorted(entries, key=lambda entry: (-entry.ms, -entry.bytes))
