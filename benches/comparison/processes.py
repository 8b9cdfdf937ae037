"""Runs a client, or a server and its client, and leaves neither behind."""

import itertools
import os
import select
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile

from .model import ComparisonError, Stage

Command = Sequence[object]
Server = subprocess.Popen[bytes]

PATIENCE_SECONDS = 60
GUEST_SERVER, GUEST_CLIENT = "10.77.0.1", "10.77.0.2"
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""Otherwise glibc returns large buffers after each call, and page faults take most of the time."""

_ports = itertools.count(13400)


def fresh_port() -> int:
    """Nothing else runs in our namespace or guest, so only our own ports can be taken."""
    return next(_ports)


def output_of(command: Command, stage: Stage, env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS + 10 * stage.seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as cause:
        raise ComparisonError(f"{shlex.join(words)}: {cause}") from cause
    if done.returncode != 0:
        raise ComparisonError(
            f"{shlex.join(words)} ended with status {done.returncode}\n{done.stdout}{done.stderr}"
        )
    return done.stdout


def output_of_client(
    server: Command,
    is_ready: Callable[[Server], bool],
    client: Command,
    stage: Stage,
    env: Mapping[str, str] | None = None,
) -> str:
    """Runs each on its core, and the client once the server is ready."""
    words = _on_core(stage.server_core, server)
    with (
        TemporaryFile() as complaints,
        subprocess.Popen(
            words, env={**os.environ, **(env or {})}, stdout=subprocess.PIPE, stderr=complaints
        ) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not is_ready(process):
                if process.poll() is not None or time.monotonic() > deadline:
                    complaints.seek(0)
                    said = complaints.read().decode(errors="replace")
                    raise ComparisonError(f"{shlex.join(words)} did not start\n{said}")
                time.sleep(0.01)
            return output_of(_on_core(stage.client_core, client), stage, env)
        finally:
            process.kill()


def has_announced(server: Server) -> bool:
    assert server.stdout is not None
    readable, _, _ = select.select([server.stdout], [], [], 0)
    return bool(readable) and server.stdout.readline().startswith(b"listening")


def listens_on(port: int) -> Callable[[Server], bool]:
    """Reads the kernel's tables, because a trial connection would be taken for the client."""
    listening = "0A"

    def is_ready(_: Server) -> bool:
        tables = Path("/proc/net").glob("tcp*")
        sockets = (line.split() for table in tables for line in table.read_text().splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == listening for row in sockets)

    return is_ready


def _on_core(core: int, command: Command) -> list[str]:
    return ["taskset", "-c", str(core), *map(str, command)]
