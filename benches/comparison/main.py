"""Builds everything, starts a worker in each venue and prints what they found."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from . import install
from .model import ComparisonError, Venue
from .options import Options, parse
from .report import Row, Verdict, table

GUEST_SECONDS_PER_RUN = 10
"""A generous allowance for starting the programs of one run on an emulated CPU."""


def main() -> int:
    options = parse(sys.argv[1:])
    if options.list_only:
        print("\n".join(case.name for case in options.cases))
        return 0
    try:
        if options.build:
            install.install_for(options.cases)
            if options.verbline is None:
                install.build_verbline()
        if not options.measure:
            return 0
        verbline = Path(options.verbline or install.built_verbline()).resolve()
    except ComparisonError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    venues = [venue for venue in Venue if any(case.venue is venue for case in options.cases)]
    rows = [row for venue in venues for row in run_worker(venue, verbline, options)]
    print(json.dumps([asdict(row) for row in rows]) if options.json else table(rows))
    verdicts = {row.verdict for row in rows}
    if Verdict.FAILED in verdicts:
        return 2
    return 1 if verdicts & {Verdict.MISSED, Verdict.UNSTEADY} else 0


def run_worker(venue: Venue, verbline: Path, options: Options) -> list[Row]:
    worker = [sys.executable, "-m", "comparison.worker", venue, str(verbline), *sys.argv[1:]]
    runs = 2 * options.pairs * len(options.cases)
    time_limit = round(60 + runs * (GUEST_SECONDS_PER_RUN + 3 * options.seconds))
    done = subprocess.run(
        [*entrance(venue), *worker],
        cwd=install.BENCHES,
        env={
            "RDMA_VM_TIMEOUT": str(time_limit),
            **os.environ,
            "VERBLINE_PEERS": str(install.CACHE),
        },
        stdout=subprocess.PIPE,
        text=True,
    )
    rows = [Row(**json.loads(line)) for line in done.stdout.splitlines()]
    if done.returncode != 0:
        rows.append(Row(f"the {venue}, with status {done.returncode}", verdict=Verdict.FAILED))
    return rows


def entrance(venue: Venue) -> list[str]:
    """The command that runs its arguments in `venue`, and ends all they started when they end."""
    if venue is Venue.GUEST:
        return [str(install.ROOT / "lab/vm")]
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "--mount-proc", "--pid", "--kill-child"]
