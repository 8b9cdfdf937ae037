"""ucx_perftest and perftest, with 32-byte messages.

Both count iterations and not time, so each case says about how many fit in a second. Both print
half a round trip, in microseconds.
"""

import re
from dataclasses import dataclass

from .install import UCX_PERFTEST
from .model import ComparisonError, Figures, Stage, Tool, Venue
from .processes import GUEST_SERVER, fresh_port, listens_on, output_of_client

SERVER_DEVICE, CLIENT_DEVICE = "rxe0", "rxe0b"
"""Two devices: on one, Soft-RoCE takes a short cut and its latency varies ten times as much."""

POST_LIST = 16
"""ib_send_bw posts this many sends at once, and signals one of them."""


@dataclass(frozen=True)
class Ucx:
    """On the host the test runs over shared memory, and in the guest over the RC transport."""

    test: str
    per_second: int
    needs = (Tool.UCX,)

    def run(self, stage: Stage) -> Figures:
        port, count = fresh_port(), _iterations(self.per_second, stage)
        test = ["-p", port, "-t", self.test, "-s", 32, "-n", count, "-w", count // 10, "-f"]
        if stage.venue is Venue.GUEST:
            program = [UCX_PERFTEST, *test, "-x", "rc_verbs", "-d"]
            server = [*program, f"{SERVER_DEVICE}:1"]
            client = [*program, f"{CLIENT_DEVICE}:1", GUEST_SERVER]
            env = {}
        else:
            server = [UCX_PERFTEST, *test]
            client = [*server, "127.0.0.1"]
            env = {"UCX_TLS": "sm", "UCX_NET_DEVICES": "lo"}
        output = output_of_client(server, listens_on(port), client, stage, env)
        _, median, _, mean, _, _, _, per_second = _row_of_numbers(output)
        return (
            _round_trip(median, mean) if self.test.endswith("_lat") else {"ops_per_s": per_second}
        )


@dataclass(frozen=True)
class RawVerbs:
    """ib_send_lat or ib_send_bw, asked to send inline."""

    program: str
    per_second: int
    needs = ()

    def run(self, stage: Stage) -> Figures:
        port, count = fresh_port(), _iterations(self.per_second, stage)
        is_latency = self.program.endswith("_lat")
        batching = [] if is_latency else ["-l", POST_LIST, "-Q", POST_LIST]
        ipv4_gid = ["-x", 1]
        test = [self.program, "-p", port, "-F", "-s", 32, "-I", 64, "-n", count]
        server = [*test, *ipv4_gid, *batching, "-d", SERVER_DEVICE]
        client = [*test, *ipv4_gid, *batching, "-d", CLIENT_DEVICE, GUEST_SERVER]
        row = _row_of_numbers(output_of_client(server, listens_on(port), client, stage))
        if is_latency:
            _bytes, _count, _least, _most, median, mean, *_ = row
            return _round_trip(median, mean)
        *_, millions_per_second = row
        return {"ops_per_s": millions_per_second * 1e6}


def _iterations(per_second: int, stage: Stage) -> int:
    return POST_LIST * max(round(per_second * stage.seconds / POST_LIST), 64)


def _row_of_numbers(output: str) -> list[float]:
    rows = re.findall(r"^[ \t]*\d[\d. \t]+$", output, re.MULTILINE)
    if not rows:
        raise ComparisonError(f"no figures in this output:\n{output}")
    return [float(number) for number in rows[-1].split()]


def _round_trip(half_median_us: float, half_mean_us: float) -> Figures:
    return {"p50_ns": 2000 * half_median_us, "mean_ns": 2000 * half_mean_us}
