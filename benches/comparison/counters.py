"""Counts what a call costs at both ends together, as the difference between two run lengths."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .model import ComparisonError, Figures, Stage, Tool
from .ours import Rpc
from .processes import output_of


@dataclass(frozen=True)
class SystemCalls:
    rpc: Rpc
    needs = (Tool.STRACE,)

    def run(self, stage: Stage) -> Figures:
        return _per_call(lambda calls: self._count(stage, calls), 200_000, 2_200_000)

    def _count(self, stage: Stage, calls: int) -> Figures:
        with TemporaryDirectory() as folder:
            summary = Path(folder, "summary")
            strace = ["strace", "-f", "-c", "--summary-columns=calls,name", "-o", summary]
            output_of([*strace, *self.rpc.command(stage), f"--calls={calls}"], stage)
            rows = re.findall(r"^ *(\d+) (\w+)$", summary.read_text(), re.MULTILINE)
        counts = {name: int(count) for count, name in rows}
        polls = sum(count for name, count in counts.items() if re.match("epoll_p?wait", name))
        return {"system_calls": counts["total"], "system_calls_but_epoll": counts["total"] - polls}


@dataclass(frozen=True)
class Allocations:
    rpc: Rpc
    needs = (Tool.VALGRIND,)

    def run(self, stage: Stage) -> Figures:
        return _per_call(lambda calls: self._count(stage, calls), 10_000, 110_000)

    def _count(self, stage: Stage, calls: int) -> Figures:
        # Without fair scheduling, a spinning thread keeps valgrind's lock from the others.
        valgrind = ["valgrind", "--trace-children=yes", "--fair-sched=yes", "--leak-check=no"]
        with TemporaryDirectory() as folder:
            valgrind += ["--undef-value-errors=no", f"--log-file={folder}/%p"]
            output_of([*valgrind, *self.rpc.command(stage), f"--calls={calls}"], stage)
            logs = "".join(log.read_text() for log in Path(folder).iterdir())
        totals = re.findall(r"total heap usage: ([\d,]+) allocs", logs)
        if len(totals) != 2:
            raise ComparisonError(f"valgrind did not sum up both processes\n{logs}")
        return {"allocations": sum(int(total.replace(",", "")) for total in totals)}


def _per_call(count: Callable[[int], Figures], few: int, many: int) -> Figures:
    short, long = count(few), count(many)
    return {name: (long[name] - short[name]) / (many - few) for name in long}
