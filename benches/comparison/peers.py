"""The programs in benches/peers."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .install import rust_peer
from .model import Figures, Stage, Tool
from .ours import figures_in
from .processes import fresh_port, has_announced, output_of, output_of_client

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""Otherwise glibc returns large buffers after each call, and page faults take most of the time."""


@dataclass(frozen=True)
class Tarpc:
    """Runs over TCP and over a Unix socket, and reports the faster."""

    in_flight: int
    size: int = 32
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        with TemporaryDirectory() as folder:
            addresses = f"--port={fresh_port()}", f"--socket={Path(folder, 'socket')}"
            runs = [self._run_at(address, stage) for address in addresses]
        return max(runs, key=lambda figures: figures["ops_per_s"])

    def _run_at(self, address: str, stage: Stage) -> Figures:
        program = rust_peer("tarpc-peer")
        load = f"--size={self.size}", f"--in-flight={self.in_flight}", f"--seconds={stage.seconds}"
        server, client = [program, "server", address], [program, "client", address, *load]
        return figures_in(output_of_client(server, has_announced, client, stage, KEEP_FREED_MEMORY))


@dataclass(frozen=True)
class Iceoryx:
    needs = (Tool.RUST_PEERS,)

    def run(self, stage: Stage) -> Figures:
        with TemporaryDirectory() as folder:
            program = [rust_peer("iceoryx-peer"), f"--folder={folder}"]
            client = [*program, "client", f"--seconds={stage.seconds}"]
            return figures_in(output_of_client([*program, "server"], has_announced, client, stage))


def cache_line_ns(stage: Stage) -> int:
    """The time of a cache line's round trip between the two cores, just now."""
    return int(output_of([rust_peer("line-probe"), stage.client_core, stage.server_core], stage))
