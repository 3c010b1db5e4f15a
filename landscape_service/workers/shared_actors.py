"""What the jobs of one run share: warm actors, and data that has been sent."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any


@dataclass
class SharedActors:
    spare: deque[tuple[Any, tuple[str, int]]] = field(default_factory=deque)
    """Actors that no job is using, each with its node and process."""
    sent: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Each list of batches with where it was put, by its id."""
    local: tuple[int, float, float] | None = None
    """On an embedded cluster: the number of workers, and each one's CPUs and GPUs."""
    places: int = 1
    """How many workers there is room for, as last seen."""
    last_had_room: float | None = None
    running: int = 1
    """The jobs that share those places."""
    waiting: int = 0
    """The jobs that are still to come."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Signals reach only the main thread, which passes them on by this."""

    def seconds_without_room(self, has_room: bool) -> float:
        now = time.monotonic()
        self.last_had_room = now if has_room else self.last_had_room or now
        return now - self.last_had_room
