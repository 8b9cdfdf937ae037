"""Runs the cases of one venue from inside it, and prints a line of JSON for each row."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

from .model import ComparisonError, Stage, Venue
from .options import parse
from .pairs import run_case
from .report import Row, Verdict


def main(venue: Venue, verbline: str, arguments: list[str]) -> None:
    settle_in(venue)
    # The guest has two cores of its own, whichever the host lends it.
    options = parse([*arguments, "--cores", "0", "1"] if venue is Venue.GUEST else arguments)
    client_core, server_core = options.cores
    stage = Stage(venue, verbline, options.seconds, client_core, server_core)
    for case in (case for case in options.cases if case.venue is venue):
        print(case.name, file=sys.stderr, flush=True)
        try:
            rows = list(run_case(case, stage, options))
        except ComparisonError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            rows = [Row(case.name, verdict=Verdict.FAILED)]
        for row in rows:
            print(json.dumps(asdict(row)), flush=True)


def settle_in(venue: Venue) -> None:
    """The peers listen on every address, so nothing runs where another host could reach them."""
    is_isolated = "VERBLINE_LAB" in os.environ if venue is Venue.GUEST else _is_new_namespace()
    if not is_isolated:
        sys.exit("error: run benches/compare, which isolates the peers first")
    if venue is Venue.HOST:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        # What a killed peer leaves there goes with the namespace.
        subprocess.run(["mount", "-t", "tmpfs", "shm", "/dev/shm"], check=True)


def _is_new_namespace() -> bool:
    return os.getpid() == 1 and not subprocess.check_output(["ip", "-oneline", "address"])


if __name__ == "__main__":
    main(Venue(sys.argv[1]), sys.argv[2], sys.argv[3:])
