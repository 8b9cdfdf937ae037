"""One-sided reads, writes and atomics, grants, and arguments that lie in a region."""

from dataclasses import dataclass
from typing import Literal

from .model import Case, Check, Figures, Stage, Venue
from .ours import bench, figures_in
from .peers import Memcpy, Socket, Tarpc
from .perftest import TRANSFERS_IN_FLIGHT, RawBandwidth, RawReadLatency, UcxGet
from .processes import output_of

KIB, MIB = 1 << 10, 1 << 20
PAGE = 4 * KIB
BATCH = 4096 * PAGE
SMALL = 32
DIRECTIONS = ("read", "write")
VENUES = {"shm": Venue.HOST, "tcp": Venue.HOST, "rdma": Venue.GUEST}


@dataclass(frozen=True)
class Bench:
    """A test of `verbline bench`. Its server sleeps under one-sided work, as perftest's does."""

    test: str
    transport: str
    size: int
    in_flight: int = 1
    flags: tuple[str, ...] = ()
    runtime: Literal["pinned", "tokio"] = "pinned"
    needs = ()

    def run(self, stage: Stage) -> Figures:
        test = bench(self.test, self.runtime, stage, self.transport)
        load = f"--size={self.size}", f"--in-flight={self.in_flight}", f"--duration={stage.seconds}"
        return figures_in(output_of([*test, *load, *self.flags], stage))


def _rate(at_least: float | None = None) -> tuple[Check, ...]:
    return (Check("ops_per_s", at_least=at_least),)


def _time(at_most: float | None = None) -> tuple[Check, ...]:
    return (Check("p50_ns", at_most=at_most),)


SHARED_MEMORY = [
    *(
        Case(f"memory/shm/{test}/{name}/memcpy", Bench(test, "shm", size), Memcpy(size), _rate(0.9))
        for test in DIRECTIONS
        for name, size in (("64K", 64 * KIB), ("1M", MIB), ("16M", 16 * MIB), ("256M", 256 * MIB))
    ),
    Case("memory/shm/read/1M/ucx", Bench("read", "shm", MIB), UcxGet("sm", MIB, 10_000), _rate()),
    Case(
        "memory/shm/argument/tarpc",
        Bench("rpc", "shm", MIB, 1, ("--payload=region", f"--reply-size={SMALL}"), "tokio"),
        Tarpc(1, MIB, SMALL, Socket.UNIX),
        _rate(10),
    ),
]

# UCX counts with the better of 1 and 16 in flight, so only reads that overlap are held to it.
TCP = [
    Case(
        f"memory/tcp/read/{in_flight}/ucx",
        Bench("read", "tcp", MIB, in_flight),
        UcxGet("tcp", MIB, 1_500),
        _rate(at_least),
    )
    for in_flight, at_least in ((1, None), (TRANSFERS_IN_FLIGHT, 2))
]

SOFT_ROCE = [
    Case(f"memory/rdma/{name}", ours, peer, checks, Venue.GUEST)
    for name, ours, peer, checks in (
        (
            "read/ib_read_bw",
            Bench("read", "rdma", MIB, TRANSFERS_IN_FLIGHT),
            RawBandwidth("ib_read_bw", 64),
            _rate(0.95),
        ),
        (
            "write/ib_write_bw",
            Bench("write", "rdma", MIB, TRANSFERS_IN_FLIGHT),
            RawBandwidth("ib_write_bw", 64),
            _rate(0.95),
        ),
        ("read/ib_read_lat", Bench("read", "rdma", SMALL), RawReadLatency(4_000), _time(1.15)),
        (
            "atomic/adapter",
            Bench("atomic", "rdma", 8, flags=("--adapter",)),
            Bench("atomic", "rdma", 8),
            _time(),
        ),
    )
]

GRANTS = [
    Case(
        f"memory/{transport}/grant",
        Bench("grant", transport, PAGE),
        Bench("rpc", transport, PAGE, flags=("--reply-size=0",)),
        _time(2),
        venue,
    )
    for transport, venue in VENUES.items()
]

BATCHES = [
    Case(
        f"memory/{transport}/batch/{test}",
        Bench(test, transport, BATCH, flags=(f"--scatter={PAGE}",)),
        Bench(test, transport, BATCH),
        _rate(0.8),
        venue,
    )
    for transport, venue in VENUES.items()
    for test in DIRECTIONS
]

MEMORY = [*SHARED_MEMORY, *TCP, *SOFT_ROCE, *GRANTS, *BATCHES]
