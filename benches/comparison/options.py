"""The command line."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .cases import CASES
from .model import Case


@dataclass(frozen=True)
class Options:
    cases: Sequence[Case]
    pairs: int
    seconds: float
    cores: Sequence[int]
    far_ns: float
    verbline: str | None
    build: bool
    measure: bool
    list_only: bool
    json: bool


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="benches/compare",
        description="Runs verbline beside its peers in alternating pairs and prints the ratios.",
        epilog="Exit status: 0 if every target is met, 1 if one is not, 2 if a program failed.",
    )
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="run the cases that match any of these")
    add("--list", action="store_true", help="name the cases instead")
    add("--pairs", type=int, default=7, help="how many to run for each case (7)")
    add("--seconds", type=float, default=0.5, help="about how long each run measures (0.5)")
    add("--cores", type=int, nargs=2, metavar=("CLIENT", "SERVER"), help="(the first two allowed)")
    add("--far-ns", type=float, default=200, help="a cache line's round trip is far from (200)")
    add("--verbline", metavar="PROGRAM", help="measure this, and not the checkout's release build")
    add("--json", action="store_true", help="print the rows as JSON")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("--build-only", action="store_true", help="install and build, then stop")
    steps.add_argument("--no-build", action="store_true", help="measure what is already built")
    given = parser.parse_args(arguments)

    try:
        pattern = re.compile("|".join(given.patterns))
    except re.error as cause:
        parser.error(f"a pattern is a regular expression: {cause}")
    cases = [case for case in CASES if pattern.search(case.name)]
    if not cases:
        parser.error("no case matches; --list names them")
    if given.pairs < 1 or not 0 < given.seconds < math.inf:
        parser.error("--pairs and --seconds must be above 0")
    allowed = os.sched_getaffinity(0)
    cores = given.cores or sorted(allowed)[:2]
    if len(allowed.intersection(cores)) != 2:
        parser.error(f"a comparison needs two different cores of {sorted(allowed)}")
    return Options(
        cases=cases,
        pairs=given.pairs,
        seconds=given.seconds,
        cores=cores,
        far_ns=given.far_ns,
        verbline=given.verbline,
        build=not given.no_build,
        measure=not given.build_only,
        list_only=given.list,
        json=given.json,
    )
