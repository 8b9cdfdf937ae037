"""Runs a case in alternating pairs, and sums them up for each placement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from .model import Case, Check, Figures, Placement, Program, Stage
from .options import Options
from .peers import cache_line_ns
from .report import Row, Verdict


@dataclass(frozen=True)
class Pair:
    ours: Figures
    peer: Figures
    placement: Placement | None
    """None if the cores moved during the pair."""


def run_case(case: Case, stage: Stage, options: Options) -> Iterator[Row]:
    if case.peer is None:
        figures = case.ours.run(stage)
        for check in case.checks:
            row = Row(case.name, check.figure, ours=figures[check.figure])
            yield _judged(row, check, figures[check.figure])
        return

    far_ns = options.far_ns if case.is_probed else None
    pairs = [
        run_pair(case.ours, case.peer, stage, far_ns, ours_first=number % 2 == 0)
        for number in range(options.pairs)
    ]
    yield from summarise(case, pairs)


def run_pair(
    ours: Program, peer: Program, stage: Stage, far_ns: float | None, ours_first: bool
) -> Pair:
    seen = set()

    def probe() -> None:
        if far_ns is None:
            seen.add(Placement.UNPROBED)
        else:
            seen.add(Placement.FAR if cache_line_ns(stage) >= far_ns else Placement.NEAR)

    runs = []
    probe()
    for program in (ours, peer) if ours_first else (peer, ours):
        runs.append(program.run(stage))
        probe()
    our_figures, peer_figures = runs if ours_first else reversed(runs)
    return Pair(our_figures, peer_figures, seen.pop() if len(seen) == 1 else None)


def summarise(case: Case, pairs: Sequence[Pair]) -> Iterator[Row]:
    if all(pair.placement is None for pair in pairs):
        yield Row(case.name, pairs=f"0/{len(pairs)}", verdict=Verdict.UNSTEADY)
    for placement in Placement:
        kept = [pair for pair in pairs if pair.placement is placement]
        for check in case.checks if kept else ():
            ours = [pair.ours[check.figure] for pair in kept]
            peer = [pair.peer[check.figure] for pair in kept]
            ratio = median(our / their for our, their in zip(ours, peer, strict=True))
            row = Row(
                case.name,
                check.figure,
                placement,
                ours=median(ours),
                peer=median(peer),
                ratio=ratio,
                pairs=f"{len(kept)}/{len(pairs)}",
            )
            yield _judged(row, check, ratio)


def _judged(row: Row, check: Check, value: float) -> Row:
    if judgement := check.judge(value, row.placement):
        row.target, is_met = judgement
        row.verdict = Verdict.MET if is_met else Verdict.MISSED
    return row
