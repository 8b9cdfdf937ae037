"""Counts what a call costs at both ends together, as the difference between two run lengths."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .install import built_model_calls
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


@dataclass(frozen=True)
class VerbsInstructions:
    """What each end's engine thread executes over the verbs transport, less the adapter model."""

    needs = (Tool.VALGRIND, Tool.MODEL_CALLS)

    def run(self, stage: Stage) -> Figures:
        program = built_model_calls()
        return _per_call(lambda calls: self._count(program, stage, calls), 128_000, 1_152_000)

    def _count(self, program: str, stage: Stage, calls: int) -> Figures:
        callgrind = ["valgrind", "--tool=callgrind", "--separate-threads=yes", "--fair-sched=yes"]
        with TemporaryDirectory() as folder:
            callgrind += ["--compress-strings=no", f"--callgrind-out-file={folder}/thread"]
            output_of([*callgrind, program, calls], stage)
            threads = [profile.read_text() for profile in Path(folder).iterdir()]
        figures: dict[str, float] = {}
        for end, landmark in (("client", "task::Delivering"), ("server", "server::Slot")):
            everything, libraries = _instructions(next(t for t in threads if landmark in t))
            figures |= {f"{end}_own": everything - libraries, f"{end}_in_all": everything}
        return figures


def _instructions(profile: str) -> tuple[int, int]:
    """All that verbline ran, and the part of it in functions of libc and postcard."""
    counts: Counter[str] = Counter()
    names = {"fn": "", "cfn": ""}
    is_call = False
    for line in profile.splitlines():
        key, _, value = line.partition("=")
        if key in names:
            names[key] = value
        elif key == "calls":
            is_call = True
        elif cost := re.fullmatch(r"[-+*\d]+ (\d+)", line):
            caller, callee = names["fn"], names["cfn"]
            if not is_call:
                counts["all"] += int(cost[1])
            elif re.match(r"<?(verbline_(core|rpc|ib)|model_calls)::", caller):
                if "verbline_ib_model::" in callee:
                    counts["all"] -= int(cost[1])
                elif re.match(r"__mem|postcard::", callee):
                    counts["libraries"] += int(cost[1])
            is_call = False
    return counts["all"], counts["libraries"]


def _per_call(count: Callable[[int], Figures], few: int, many: int) -> Figures:
    short, long = count(few), count(many)
    return {name: (long[name] - short[name]) / (many - few) for name in long}
