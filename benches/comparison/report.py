"""The results, as a Markdown table."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from .model import Placement


class Verdict(StrEnum):
    NO_TARGET = ""
    MET = "met"
    MISSED = "MISSED"
    UNSTEADY = "CORES MOVED"
    FAILED = "FAILED"


@dataclass
class Row:
    case: str
    figure: str = ""
    placement: Placement = Placement.UNPROBED
    ours: float | None = None
    peer: float | None = None
    ratio: float | None = None
    pairs: str = ""
    target: str = ""
    verdict: Verdict = Verdict.NO_TARGET


HEADINGS = ("case", "figure", "cores", "verbline", "peer", "ratio", "pairs", "target", "verdict")


def table(rows: Sequence[Row]) -> str:
    lines = [HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(row: Row) -> tuple[str, ...]:
    numbers = map(_number, (row.ours, row.peer, row.ratio))
    return row.case, row.figure, row.placement, *numbers, row.pairs, row.target, row.verdict


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 1e6:
        return f"{value / 1e6:,.2f} M"
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.2f}" if value >= 0.1 else f"{value:.5f}"
