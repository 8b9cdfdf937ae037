"""Every comparison and its target."""

from .counters import Allocations, SystemCalls, VerbsInstructions
from .model import Case, Check, Venue
from .ours import Idle, Rpc
from .peers import Iceoryx, Tarpc
from .perftest import RawVerbs, Ucx

PIPELINED = 128
MIB = 1 << 20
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
    for in_flight in (1, 4 if size == MIB else PIPELINED)
]

CASES = [*SHARED_MEMORY, *STEADY_STATE, INSTRUCTIONS, *UNTUNED, *SOFT_ROCE]
