"""Every comparison and its target."""

from .counters import Allocations, SystemCalls, VerbsInstructions
from .grpc import GRPC
from .memory import MEMORY
from .model import Case, Check, Venue
from .ours import Classes, Idle, Orders, Rpc
from .peers import Iceoryx, Socket, Tarpc, TarpcOrders, TcpRoundTrip, TcpStream, Tonic
from .perftest import RawVerbs, Ucx

PIPELINED = 128
MIB = 1 << 20
SMALL = 32
BULK_IN_FLIGHT = 4
RUNTIMES = ("pinned", "tokio")
# Heartbeats and timers go on while calls do, so a count per call is never quite zero.
NONE_PER_CALL = 0.001


def round_trip(at_most: float | None = None) -> tuple[Check, ...]:
    return Check("p50_ns", at_most=at_most), Check("mean_ns")


def rate(at_least: float | None = None, when_far: float | None = None) -> tuple[Check, ...]:
    return (Check("ops_per_s", at_least=at_least, at_least_when_far=when_far),)


def idle(at_most: float | None = None) -> tuple[Check, ...]:
    return tuple(Check(f"{end}_cpu_percent", at_most=at_most) for end in ("client", "server"))


SHARED_MEMORY = [
    *(
        Case(f"shm/round-trip/{runtime}/{name}", Rpc(runtime), peer, round_trip(at_most))
        for runtime in RUNTIMES
        for name, peer, at_most in (
            ("ucx", Ucx("ucp_am_lat", per_second=3_000_000), 1.1),
            ("iceoryx2", Iceoryx(), 0.5),
        )
    ),
    Case(
        "shm/pipelined/pinned/ucx",
        Rpc("pinned", PIPELINED),
        Ucx("ucp_am_bw", per_second=12_000_000),
        rate(1, when_far=2),
    ),
    Case("shm/pipelined/tokio/tarpc", Rpc("tokio", PIPELINED), Tarpc(PIPELINED), rate(20)),
    *(
        Case(
            f"shm/bulk/{in_flight}/tarpc",
            Rpc("tokio", in_flight, MIB, reply_size=SMALL),
            Tarpc(in_flight, MIB, SMALL, Socket.UNIX),
            rate(3),
        )
        for in_flight in (1, BULK_IN_FLIGHT)
    ),
]

TCP = [
    *(
        Case(f"tcp/round-trip/{runtime}/{name}", Rpc(runtime, transport="tcp"), peer, checks)
        for runtime, name, peer, checks in (
            ("pinned", "socket", TcpRoundTrip(), round_trip(1.1)),
            ("tokio", "socket", TcpRoundTrip(), round_trip(1.1)),
            ("tokio", "tarpc", Tarpc(1, socket=Socket.TCP), round_trip(0.25)),
            ("tokio", "tonic", Tonic(), round_trip(0.25)),
        )
    ),
    *(
        Case(
            f"tcp/pipelined/{name}/tarpc",
            Rpc("tokio", PIPELINED, transport="tcp", encrypt=encrypt),
            Tarpc(PIPELINED, socket=Socket.TCP),
            rate(at_least),
        )
        for name, encrypt, at_least in (("clear", False, 10), ("encrypted", True, 5))
    ),
    # A stream waits for no reply, so only calls that overlap are held to it.
    *(
        Case(
            f"tcp/bulk/{in_flight}/socket",
            Rpc("tokio", in_flight, MIB, transport="tcp", reply_size=SMALL),
            TcpStream(MIB),
            rate(at_least),
        )
        for in_flight, at_least in ((1, None), (BULK_IN_FLIGHT, 0.9))
    ),
]

ORDER_SIZES = (100, 4 << 10, 64 << 10)
ORDERS_IN_FLIGHT = 32

ORDERS = [
    *(
        Case(
            f"orders/{transport}/{size}/{in_flight}/tarpc",
            Orders(in_flight, size, 2, transport),
            TarpcOrders(in_flight, size, 2, socket),
            rate(at_least),
        )
        for transport, socket, at_least in (("tcp", Socket.TCP, 2), ("shm", None, 5))
        for size in ORDER_SIZES
        for in_flight in (1, ORDERS_IN_FLIGHT)
    ),
    *(
        Case(
            f"workers/{transport}/{size}",
            Orders(ORDERS_IN_FLIGHT, size, 2, transport),
            Orders(ORDERS_IN_FLIGHT, size, 1, transport),
            rate(1),
        )
        for transport in ("tcp", "shm")
        for size in ORDER_SIZES
    ),
]

CLASSES = [
    Case(
        f"classes/{transport}/{runtime}",
        Classes(runtime, transport),
        Classes(runtime, transport, allowance=True),
        (Check("p99_ns", at_most=1), Check("bulk_bytes_per_s")),
    )
    for transport in ("shm", "tcp")
    for runtime in RUNTIMES
]

# The peers busy-poll. An emulated round trip outlasts the default spin, so verbline does too, and
# the cases named `default` show what sleeping costs.
SOFT_ROCE = [
    *(
        Case(f"rdma/{name}", Rpc("pinned", in_flight, busy_poll=True), peer, checks, Venue.GUEST)
        for name, in_flight, peer, checks in (
            ("round-trip/ib_send_lat", 1, RawVerbs("ib_send_lat", 4_000), round_trip(1.15)),
            ("round-trip/ucx", 1, Ucx("am_lat", 4_000), round_trip(1.15)),
            ("pipelined/ib_send_bw", PIPELINED, RawVerbs("ib_send_bw", 15_000), rate(5)),
            ("pipelined/ucx", PIPELINED, Ucx("am_bw", 15_000), rate(5)),
        )
    ),
    *(
        Case(f"rdma/default/{name}", Rpc("tokio", in_flight), peer, checks, Venue.GUEST)
        for name, in_flight, peer, checks in (
            ("round-trip", 1, RawVerbs("ib_send_lat", 4_000), round_trip()),
            ("pipelined", PIPELINED, RawVerbs("ib_send_bw", 15_000), rate()),
        )
    ),
]

SYSTEM_CALL_CHECKS = {
    "pinned": (Check("system_calls", at_most=NONE_PER_CALL),),
    # tokio polls for I/O every few dozen tasks, whatever they do.
    "tokio": (Check("system_calls"), Check("system_calls_but_epoll", at_most=NONE_PER_CALL)),
}

STEADY_STATE = [
    *(Case(f"steady/idle/{runtime}", Idle(runtime), None, idle(1)) for runtime in RUNTIMES),
    # No target: the emulated CPU makes the same work take many times longer.
    Case("rdma/idle", Idle("pinned"), None, idle(), Venue.GUEST),
    *(
        Case(f"steady/{name}/{runtime}/{in_flight}", counter(Rpc(runtime, in_flight)), None, checks)
        for runtime in RUNTIMES
        for name, counter, checks in (
            ("system-calls", SystemCalls, SYSTEM_CALL_CHECKS[runtime]),
            ("allocations", Allocations, (Check("allocations", at_most=NONE_PER_CALL),)),
        )
        for in_flight in (1, PIPELINED)
    ),
]

INSTRUCTIONS = Case(
    "instructions/verbs",
    VerbsInstructions(),
    None,
    tuple(
        check
        for end in ("client", "server")
        for check in (Check(f"{end}_own", at_most=500), Check(f"{end}_in_all"))
    ),
)

UNTUNED = [
    Case(
        f"untuned/{size}/{in_flight}/tarpc",
        Rpc("tokio", in_flight, size),
        Tarpc(in_flight, size),
        round_trip() if in_flight == 1 else rate(),
    )
    for size in (0, 1000, 8200, MIB)
    for in_flight in (1, BULK_IN_FLIGHT if size == MIB else PIPELINED)
]

CASES = [
    *SHARED_MEMORY,
    *TCP,
    *ORDERS,
    *CLASSES,
    *MEMORY,
    GRPC,
    *STEADY_STATE,
    INSTRUCTIONS,
    *UNTUNED,
    *SOFT_ROCE,
]
