"""verbline's side of each case, through the `verbline` program."""

import json
from dataclasses import dataclass

from .model import Figures, Stage, Venue
from .processes import GUEST_CLIENT, GUEST_SERVER, KEEP_FREED_MEMORY, Command, fresh_port, output_of

SHORTEST_IDLE_SECONDS = 2.0
"""Spans many heartbeats, and dwarfs the spin that follows the last call."""


def figures_in(report: str) -> Figures:
    return {key: value for key, value in json.loads(report).items() if not isinstance(value, str)}


@dataclass(frozen=True)
class Rpc:
    runtime: str
    in_flight: int = 1
    size: int = 32
    busy_poll: bool = False
    transport: str = "shm"
    """On the host. The guest uses RDMA."""
    reply_size: int | None = None
    encrypt: bool = False
    needs = ()

    def command(self, stage: Stage) -> Command:
        """Lacks only the length of the run."""
        shape = [f"--in-flight={self.in_flight}", f"--size={self.size}"]
        if self.reply_size is not None:
            shape.append(f"--reply-size={self.reply_size}")
        switches = ["--busy-poll"] * self.busy_poll + ["--encrypt"] * self.encrypt
        return [*bench("rpc", self.runtime, stage, self.transport), *shape, *switches]

    def run(self, stage: Stage) -> Figures:
        return figures_in(output_of([*self.command(stage), f"--duration={stage.seconds}"], stage))


@dataclass(frozen=True)
class Orders:
    """Nested structs on multi-threaded tokio, run just as `TarpcOrders` is."""

    in_flight: int
    size: int
    workers: int
    transport: str
    needs = ()

    def run(self, stage: Stage) -> Figures:
        test = [stage.verbline, "bench", "rpc", "--json", "--payload=orders"]
        setting = [f"--transport={self.transport}", f"--workers={self.workers}"]
        load = f"--in-flight={self.in_flight}", f"--size={self.size}", f"--duration={stage.seconds}"
        return figures_in(output_of([*test, *setting, *load], stage, KEEP_FREED_MEMORY))


@dataclass(frozen=True)
class Classes:
    """Small calls beside a bulk transfer, or with `allowance` what the two should come to."""

    runtime: str
    transport: str
    allowance: bool = False
    needs = ()

    def run(self, stage: Stage) -> Figures:
        test = bench("classes", self.runtime, stage, self.transport)
        report = json.loads(output_of([*test, f"--duration={stage.seconds}"], stage))
        p99_ns, bulk = report["small_loaded"]["p99_ns"], report["bulk_loaded"]
        if self.allowance:
            p99_ns = 3 * report["small_alone"]["p99_ns"] + report["fragment_ns"]
            bulk = report["bulk_alone"]
        return {"p99_ns": p99_ns, "bulk_bytes_per_s": bulk["bytes_per_s"]}


@dataclass(frozen=True)
class Idle:
    runtime: str
    needs = ()

    def run(self, stage: Stage) -> Figures:
        duration = f"--duration={max(stage.seconds, SHORTEST_IDLE_SECONDS)}"
        return figures_in(output_of([*bench("idle", self.runtime, stage), duration], stage))


def bench(test: str, runtime: str, stage: Stage, transport: str = "shm") -> Command:
    route = [f"--transport={transport}"]
    if stage.venue is Venue.GUEST:
        route = [f"--listen=rdma://{GUEST_SERVER}:{fresh_port()}", f"--source={GUEST_CLIENT}"]
    cores = f"--cores={stage.client_core},{stage.server_core}"
    return [stage.verbline, "bench", test, "--json", f"--runtime={runtime}", cores, *route]
