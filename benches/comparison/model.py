"""What a case is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Protocol

Figures = Mapping[str, float]
"""The results of one run, under the names that `verbline bench --json` uses."""


class ComparisonError(Exception):
    """A program failed, or cannot be run here."""


class Venue(StrEnum):
    """Where a case runs."""

    HOST = "host"
    GUEST = "guest"


class Placement(StrEnum):
    """How long a cache line takes between the two cores."""

    NEAR = "near"
    FAR = "far"
    UNPROBED = "-"


class Tool(Enum):
    """What has to be installed or built before a program runs."""

    RUST_PEERS = "rust-peers"
    MODEL_CALLS = "model_calls"
    GRPC_EXAMPLE = "verbline-grpc"
    UCX = "ucx"
    STRACE = "strace"
    VALGRIND = "valgrind"


@dataclass(frozen=True)
class Stage:
    """What every run has in common."""

    venue: Venue
    verbline: str
    seconds: float
    client_core: int
    server_core: int


class Program(Protocol):
    """One side of a comparison."""

    @property
    def needs(self) -> tuple[Tool, ...]: ...

    def run(self, stage: Stage) -> Figures: ...


@dataclass(frozen=True)
class Check:
    """A figure to show, and any target: for the ratio to the peer, or with no peer for itself."""

    figure: str
    at_most: float | None = None
    at_least: float | None = None
    at_least_when_far: float | None = None

    def judge(self, value: float, placement: Placement) -> tuple[str, bool] | None:
        """The target in words and whether `value` meets it, if there is a target."""
        if self.at_most is not None:
            return f"<= {self.at_most:g}", value <= self.at_most
        least = self.at_least
        if placement is Placement.FAR and self.at_least_when_far is not None:
            least = self.at_least_when_far
        return None if least is None else (f">= {least:g}", value >= least)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Program
    peer: Program | None
    checks: tuple[Check, ...]
    venue: Venue = Venue.HOST

    @property
    def needs(self) -> set[Tool]:
        # The probe of the placement is one of the Rust peers.
        probe = [Tool.RUST_PEERS] if self.is_probed else []
        return {*self.ours.needs, *(self.peer.needs if self.peer else ()), *probe}

    @property
    def is_probed(self) -> bool:
        """In the guest a round trip takes hundreds of times longer than a far cache line."""
        return self.peer is not None and self.venue is Venue.HOST
