"""What the scheduler needs from a set of workers, wherever they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Ready:
    """The worker has the model."""

    worker: int


@dataclass(frozen=True)
class Done:
    """The worker has finished the oldest call that it was given."""

    worker: int
    result: Any
    seconds: float


@dataclass(frozen=True)
class Lost:
    worker: int
    cause: str


Event = Ready | Done | Lost


class Pool(Protocol):
    @property
    def starting(self) -> int:
        """How many workers have a place, or are sure to get one, and are not ready yet."""

    def submit(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        """Queue `function(worker, *args)`. What is large belongs in `function`: it is sent once."""

    def poll(self, timeout: float) -> list[Event]:
        """Wait for news, and start workers where there is room for more."""

    def dismiss(self, worker: int, keep_place: bool = False) -> None:
        """Nothing more is heard from it. With `keep_place`, no other starts where it was."""

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        """Tell the pool how much is left to do, so that it can grow and shrink."""

    def close(self) -> None: ...
