"""One rank's work, classified, on the run's common clock: what reports, replay and pages are built from."""

from dataclasses import dataclass
from enum import IntEnum

from spdiag.analyzers.attribution.intervals import Cover
from spdiag.analyzers.report import AttentionShape
from spdiag.traces.tables import Ints, Mask, Trace


class Bucket(IntEnum):
    """Indexes `report.BUCKETS`."""

    ATTENTION = 0
    MATMUL = 1
    LAYOUT = 2
    OTHER_COMPUTE = 3
    MEMCPY = 4
    ALL_TO_ALL = 5
    RING_P2P = 6
    ALL_GATHER = 7
    OTHER_COMM = 8
    IDLE_SYNC = 9
    IDLE_OTHER = 10


@dataclass(frozen=True)
class Work:
    """Device events or, in a trace without any, the host's operators and transfers. Sorted by start."""

    start: Ints
    end: Ints
    name: Ints  # into Trace.names
    lane: Ints  # a stream, or a host thread
    bucket: Ints
    host: Ints  # the host row that launched it (on a CPU, its own row), or -1
    operator: Ints  # the host row of the innermost operator around that, or -1
    issued: Ints  # when the host asked for it; its start where the launch is unknown
    on_device: bool

    def __len__(self) -> int:
        return len(self.start)

    @property
    def duration(self) -> Ints:
        return self.end - self.start

    @property
    def is_compute(self) -> Mask:
        return self.bucket <= Bucket.OTHER_COMPUTE

    @property
    def is_comm(self) -> Mask:
        return self.bucket >= Bucket.ALL_TO_ALL

    def cover(self, rows: Ints | Mask) -> Cover:
        """When any of these rows ran."""
        return Cover.of(self.start[rows], self.end[rows])


@dataclass(frozen=True)
class AttentionCall:
    backend: str
    shape: AttentionShape | None
    rows: list[int]  # of Work; the longest is first
    ns: int
    issued: int
    operator: str  # the outermost attention operator, or "" for hand-written attention and bare kernels


@dataclass
class CollectiveCall:
    """One collective, or one batch of sends and receives. Matching across ranks fills the last two fields."""

    kind: str  # "all_to_all", "ring_p2p", "all_gather", "all_reduce", ...
    rows: list[int]  # of Work, first the one in which the ranks meet; empty when nothing ran, as on an emulated rank
    host: int  # the host row that issued it, or -1
    issued: int
    start: int
    end: int
    bytes: int  # this rank's input; for P2P, what it sends
    elements: int
    group: str
    size: int  # ranks in the group; 0 when unknown
    peers: tuple[int, ...] = ()  # of P2P
    members: tuple[int, ...] = ()  # the ranks of its group
    seq: int = -1
    as_list: bool = False  # the list form of all-to-all
    permutes: bool = False  # an all-to-all with one receiver: a ring's hop
    copied: bool = False  # made of peer copies
    buffered: bool = False  # sends alone, on gloo: they end when the data has left for the socket
    transfer_is_timed: bool = True  # gloo's P2P spans last until the caller waits, however soon the data came
    overlap_ns: int = 0  # with compute beside it
    wait_ns: int | None = None  # for the last rank to arrive
    last_rank: int | None = None

    @property
    def transfer_ns(self) -> int:
        return self.end - self.start - (self.wait_ns or 0)

    @property
    def shows_bandwidth(self) -> bool:
        return self.transfer_is_timed and not self.buffered and self.bytes > 0 and self.size > 1

    @property
    def bus_bytes(self) -> float:
        """The bytes that nccl-tests divides by the time to get bus bandwidth."""
        if self.permutes:
            return self.bytes
        n = max(self.size, 1)
        factors = {"all_to_all": (n - 1) / n, "reduce_scatter": (n - 1) / n, "all_gather": n - 1}
        return self.bytes * (factors | {"all_reduce": 2 * (n - 1) / n}).get(self.kind, 1.0)


# One collective as each rank saw it, by the rank's position in the run.
Match = dict[int, CollectiveCall]


@dataclass(frozen=True)
class Syncs:
    """Host calls that wait for the device, sorted by end."""

    row: Ints  # of the host table
    start: Ints
    end: Ints
    idle_ns: Ints  # device idle time from its return until there is work again
    inside: Mask  # it waits for recorded work and more work follows; the others merely bracket the run
    counts: Mask  # of those, all but a copy that its operator also syncs for: whether it waited is a matter of timing


@dataclass(frozen=True)
class Segments:
    """The span cut into consecutive pieces, each charged to one bucket: piece i is edges[i] to edges[i + 1]."""

    edges: Ints
    bucket: Ints


@dataclass(frozen=True)
class Timeline:
    trace: Trace
    work: Work
    attention: list[AttentionCall]  # in the order issued, as are the collectives
    collectives: list[CollectiveCall]
    syncs: Syncs
    segments: Segments
    origin: int  # this rank's clock at the start of the run: (time - origin) / 1e6 is ms on the common clock

    @property
    def rank(self) -> int:
        return self.trace.rank

    def ms(self, time: int) -> float:
        return (int(time) - self.origin) / 1e6

    def charged_ns(self) -> Ints:
        """Each row's duration, less what earlier rows of its collective cover: a batch's transfers run side by side."""
        charged, work = self.work.duration, self.work
        for call in self.collectives:
            covered = call.start
            for row in sorted(call.rows) if len(call.rows) > 1 else ():
                charged[row] = max(work.end[row] - max(work.start[row], covered), 0)
                covered = max(covered, work.end[row])
        return charged

    def place(self, row: int) -> str:
        """Where a row of work ran. A stream has the trace's own number, which its lane does not."""
        if self.work.on_device:
            return f"stream {self.trace.device.stream[row]}"
        return f"thread {self.trace.host.thread[self.work.host[row]]}"
