"""ucx_perftest and perftest.

Both count iterations and not time, so each case says about how many fit in a second. Both print
microseconds: half the round trip of a message, and the whole of a read.
"""

import re
from dataclasses import dataclass
from typing import Literal

from .install import UCX_PERFTEST
from .model import ComparisonError, Figures, Stage, Tool, Venue
from .peers import fastest
from .processes import GUEST_SERVER, Command, fresh_port, listens_on, output_of_client

SERVER_DEVICE, CLIENT_DEVICE = "rxe0", "rxe0b"
"""Two devices: on one, Soft-RoCE takes a short cut and its latency varies ten times as much."""

POST_LIST = 16
"""ib_send_bw posts this many sends at once, and signals one of them."""

FEWEST_MESSAGES, FEWEST_TRANSFERS = 64 * POST_LIST, 16

TRANSFERS_IN_FLIGHT = 4
"""Of ib_read_bw and ib_write_bw."""

GETS_IN_FLIGHT = (1, 16)
"""UCX runs with each, and the faster counts."""


@dataclass(frozen=True)
class Ucx:
    """32-byte messages: on the host over shared memory, and in the guest over the RC transport."""

    test: str
    per_second: int
    needs = (Tool.UCX,)

    def run(self, stage: Stage) -> Figures:
        count = _iterations(self.per_second, FEWEST_MESSAGES, stage)
        median, mean, per_second = _run_ucx(["-t", self.test, "-s", 32], count, "sm", stage)
        if self.test.endswith("_lat"):
            return _latency(2 * median, 2 * mean)
        return {"ops_per_s": per_second}


@dataclass(frozen=True)
class UcxGet:
    """ucp_get on the host."""

    transport: Literal["sm", "tcp"]
    size: int
    per_second: int
    needs = (Tool.UCX,)

    def run(self, stage: Stage) -> Figures:
        return fastest(self._run_with(in_flight, stage) for in_flight in GETS_IN_FLIGHT)

    def _run_with(self, in_flight: int, stage: Stage) -> Figures:
        count = _iterations(self.per_second, FEWEST_TRANSFERS, stage)
        test = ["-t", "ucp_get", "-s", self.size, "-O", in_flight]
        *_, per_second = _run_ucx(test, count, self.transport, stage)
        return {"ops_per_s": per_second}


@dataclass(frozen=True)
class RawVerbs:
    """ib_send_lat or ib_send_bw with 32-byte messages, asked to send inline."""

    program: str
    per_second: int
    needs = ()

    def run(self, stage: Stage) -> Figures:
        count = _iterations(self.per_second, FEWEST_MESSAGES, stage)
        test = [self.program, "-s", 32, "-I", 64, "-n", count]
        if self.program.endswith("_lat"):
            _bytes, _count, _least, _most, median, mean, *_ = _run_perftest(test, stage)
            return _latency(2 * median, 2 * mean)
        *_, millions_per_second = _run_perftest([*test, "-l", POST_LIST, "-Q", POST_LIST], stage)
        return {"ops_per_s": millions_per_second * 1e6}


@dataclass(frozen=True)
class RawReadLatency:
    """ib_read_lat."""

    per_second: int
    size: int = 32
    needs = ()

    def run(self, stage: Stage) -> Figures:
        count = _iterations(self.per_second, FEWEST_MESSAGES, stage)
        test = ["ib_read_lat", "-s", self.size, "-n", count]
        _bytes, _count, _least, _most, median, mean, *_ = _run_perftest(test, stage)
        return _latency(median, mean)


@dataclass(frozen=True)
class RawBandwidth:
    program: Literal["ib_read_bw", "ib_write_bw"]
    per_second: int
    size: int = 1 << 20
    needs = ()

    def run(self, stage: Stage) -> Figures:
        count = _iterations(self.per_second, FEWEST_TRANSFERS, stage)
        test = [self.program, "-s", self.size, "-t", TRANSFERS_IN_FLIGHT, "-n", count]
        # The column of messages per second has too few digits for large transfers.
        _bytes, _count, _peak, mib_per_second, _ = _run_perftest(test, stage)
        return {"ops_per_s": mib_per_second * (1 << 20) / self.size}


def _run_ucx(test: Command, count: int, on_host: str, stage: Stage) -> tuple[float, float, float]:
    """The median and mean times, and the rate."""
    port = fresh_port()
    program = [UCX_PERFTEST, "-p", port, *test, "-n", count, "-w", count // 10, "-f"]
    if stage.venue is Venue.GUEST:
        program += ["-x", "rc_verbs", "-d"]
        server = [*program, f"{SERVER_DEVICE}:1"]
        client = [*program, f"{CLIENT_DEVICE}:1", GUEST_SERVER]
        env = {}
    else:
        server, client = program, [*program, "127.0.0.1"]
        env = {"UCX_TLS": on_host, "UCX_NET_DEVICES": "lo"}
    output = output_of_client(server, listens_on(port), client, stage, env)
    _, median, _, mean, _, _, _, per_second = _row_of_numbers(output)
    return median, mean, per_second


def _run_perftest(test: Command, stage: Stage) -> list[float]:
    port, ipv4_gid = fresh_port(), ["-x", 1]
    program = [*test, "-p", port, "-F", *ipv4_gid, "-d"]
    server, client = [*program, SERVER_DEVICE], [*program, CLIENT_DEVICE, GUEST_SERVER]
    return _row_of_numbers(output_of_client(server, listens_on(port), client, stage))


def _iterations(per_second: int, fewest: int, stage: Stage) -> int:
    return max(POST_LIST * round(per_second * stage.seconds / POST_LIST), fewest)


def _row_of_numbers(output: str) -> list[float]:
    rows = re.findall(r"^[ \t]*\d[\d. \t]+$", output, re.MULTILINE)
    if not rows:
        raise ComparisonError(f"no figures in this output:\n{output}")
    return [float(number) for number in rows[-1].split()]


def _latency(median_us: float, mean_us: float) -> Figures:
    return {"p50_ns": 1000 * median_us, "mean_ns": 1000 * mean_us}
