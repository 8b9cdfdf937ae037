"""How pairs become verdicts."""

import unittest
from unittest.mock import Mock, patch

from .model import Case, Check, Placement
from .pairs import Pair, run_pair, summarise
from .report import Verdict

NEAR, FAR = Placement.NEAR, Placement.FAR
CASE = Case("case", Mock(), Mock(), (Check("rate", at_least=1, at_least_when_far=2),))


def pair(ours: float, peer: float, placement: Placement | None) -> Pair:
    return Pair({"rate": ours}, {"rate": peer}, placement)


class Pairs(unittest.TestCase):
    def test_each_placement_has_its_own_median_ratio_and_target(self) -> None:
        near = [pair(3, 2, NEAR), pair(1, 4, NEAR), pair(8, 1, NEAR)]
        rows = summarise(CASE, [*near, pair(3, 2, FAR), pair(100, 1, None)])
        self.assertEqual(
            [(row.placement, row.ratio, row.pairs, row.verdict) for row in rows],
            [(NEAR, 1.5, "3/5", Verdict.MET), (FAR, 1.5, "1/5", Verdict.MISSED)],
        )

    def test_a_case_with_no_steady_pair_is_not_met(self) -> None:
        rows = summarise(CASE, [pair(9, 1, None)])
        self.assertEqual([row.verdict for row in rows], [Verdict.UNSTEADY])

    def test_a_pair_keeps_its_sides_and_notices_a_move_in_either_order(self) -> None:
        ours, peer = Mock(run=lambda _: {"rate": 1}), Mock(run=lambda _: {"rate": 2})
        for ours_first in (True, False):
            for probes, placement in ([90, 90, 90], NEAR), ([400] * 3, FAR), ([90, 400, 90], None):
                with patch("comparison.pairs.cache_line_ns", side_effect=probes):
                    outcome = run_pair(ours, peer, Mock(), 200, ours_first)
                self.assertEqual(outcome, pair(1, 2, placement))
