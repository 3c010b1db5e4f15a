"""What the driver needs from a set of workers, wherever they run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from landscape_service.core.grid import Floats, Integers


@dataclass(frozen=True)
class Ready:
    worker: int
    hardware: str
    choice: Mapping[str, Any]
    """The worker's plan and the reason for it, as the store records them."""
    seconds_per_point: float
    points_per_call: int = 1


@dataclass(frozen=True)
class Done:
    """The worker has finished the oldest tile that it was given."""

    worker: int
    values: Floats
    seconds: float


@dataclass(frozen=True)
class Lost:
    worker: int
    cause: str


Event = Ready | Done | Lost


class Pool(Protocol):
    def submit(self, worker: int, tile: Integers) -> None: ...

    def poll(self, timeout: float) -> list[Event]:
        """Wait for news, and start workers where there is room for more."""

    def dismiss(self, worker: int) -> None:
        """End a worker at once. Nothing more is heard from it."""

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        """Tell the pool how much is left to do, so that it can grow and shrink."""
