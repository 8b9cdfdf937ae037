"""The programs in benches/peers."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from tempfile import TemporaryDirectory

from .install import rust_peer
from .model import Figures, Stage, Tool
from .ours import figures_in
from .processes import (
    KEEP_FREED_MEMORY,
    Command,
    fresh_port,
    has_announced,
    output_of,
    output_of_client,
)


class Socket(Enum):
    TCP = auto()
    UNIX = auto()


@dataclass(frozen=True)
class Tarpc:
    """Echoes bytes, on a single-threaded runtime at each end."""

    in_flight: int
    size: int = 32
    reply_size: int | None = None
    """Cuts the echo short."""
    socket: Socket | None = None
    """By default it runs over both, and reports the faster."""
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        reply = [] if self.reply_size is None else [f"--reply-size={self.reply_size}"]
        program, load = [rust_peer("tarpc-peer"), *reply], _load(self.in_flight, self.size)
        return _run_tarpc(program, load, self.socket, stage)


@dataclass(frozen=True)
class TarpcOrders:
    """Echoes the nested structs of cli/src/orders.rs, on a multi-threaded runtime at each end.

    As with tokio's defaults, the threads of both ends may run on any core.
    """

    in_flight: int
    size: int
    workers: int
    socket: Socket | None = None
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        unpinned = ["taskset", "-c", ",".join(map(str, os.sched_getaffinity(0)))]
        program = [*unpinned, rust_peer("tarpc-peer"), f"--workers={self.workers}"]
        load = ["--orders", *_load(self.in_flight, self.size)]
        return _run_tarpc(program, load, self.socket, stage)


@dataclass(frozen=True)
class Tonic:
    """A unary echo over TCP, on a single-threaded runtime at each end."""

    in_flight: int = 1
    size: int = 32
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        program = [rust_peer("tonic-peer"), f"--port={fresh_port()}"]
        return _run_both(program, _load(self.in_flight, self.size), stage, KEEP_FREED_MEMORY)


@dataclass(frozen=True)
class TcpRoundTrip:
    """An echo over a bare socket, with both ends polling."""

    size: int = 32
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        return _run_socket(self.size, ["--echo", "--poll"], stage)


@dataclass(frozen=True)
class TcpStream:
    """Writes one way over a bare socket. It blocks and it polls, and reports the faster."""

    size: int = 1 << 20
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        return fastest(_run_socket(self.size, waiting, stage) for waiting in ([], ["--poll"]))


@dataclass(frozen=True)
class Memcpy:
    """Copies between the same two buffers again and again, on the client's core."""

    size: int
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        program = ["taskset", "-c", stage.client_core, rust_peer("memcpy-peer")]
        load = f"--size={self.size}", f"--seconds={stage.seconds}"
        return figures_in(output_of([*program, *load], stage))


@dataclass(frozen=True)
class Iceoryx:
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        with TemporaryDirectory() as folder:
            return _run_both([rust_peer("iceoryx-peer"), f"--folder={folder}"], [], stage)


def cache_line_ns(stage: Stage) -> int:
    """The time of a cache line's round trip between the two cores, just now."""
    return int(output_of([rust_peer("line-probe"), stage.client_core, stage.server_core], stage))


def fastest(runs: Iterable[Figures]) -> Figures:
    return max(runs, key=lambda figures: figures["ops_per_s"])


def _load(in_flight: int, size: int) -> Command:
    return f"--in-flight={in_flight}", f"--size={size}"


def _run_tarpc(program: Command, load: Command, only: Socket | None, stage: Stage) -> Figures:
    with TemporaryDirectory() as folder:
        addresses = {
            Socket.TCP: f"--port={fresh_port()}",
            Socket.UNIX: f"--socket={Path(folder, 'socket')}",
        }
        return fastest(
            _run_both([*program, address], load, stage, KEEP_FREED_MEMORY)
            for socket, address in addresses.items()
            if only in (None, socket)
        )


def _run_socket(size: int, manner: Command, stage: Stage) -> Figures:
    program = [rust_peer("socket-peer"), f"--port={fresh_port()}", f"--size={size}", *manner]
    return _run_both(program, [], stage)


def _run_both(
    program: Command, load: Command, stage: Stage, env: Mapping[str, str] | None = None
) -> Figures:
    client = [*program, "client", *load, f"--seconds={stage.seconds}"]
    return figures_in(output_of_client([*program, "server"], has_announced, client, stage, env))
