"""verbline's side of each case, through the `verbline` program."""

import json
from dataclasses import dataclass

from .model import Figures, Stage, Venue
from .processes import GUEST_CLIENT, GUEST_SERVER, Command, fresh_port, output_of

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
    needs = ()

    def command(self, stage: Stage) -> Command:
        """Lacks only the length of the run."""
        shape = [f"--in-flight={self.in_flight}", f"--size={self.size}"]
        return [*_bench("rpc", self.runtime, stage), *shape, *["--busy-poll"] * self.busy_poll]

    def run(self, stage: Stage) -> Figures:
        return figures_in(output_of([*self.command(stage), f"--duration={stage.seconds}"], stage))


@dataclass(frozen=True)
class Idle:
    runtime: str
    needs = ()

    def run(self, stage: Stage) -> Figures:
        duration = f"--duration={max(stage.seconds, SHORTEST_IDLE_SECONDS)}"
        return figures_in(output_of([*_bench("idle", self.runtime, stage), duration], stage))


def _bench(test: str, runtime: str, stage: Stage) -> Command:
    route = ["--transport=shm"]
    if stage.venue is Venue.GUEST:
        route = [f"--listen=rdma://{GUEST_SERVER}:{fresh_port()}", f"--source={GUEST_CLIENT}"]
    cores = f"--cores={stage.client_core},{stage.server_core}"
    return [stage.verbline, "bench", test, "--json", f"--runtime={runtime}", cores, *route]
