"""What the jobs of one run share: warm actors, and data that has been sent."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeAlias

ActorHandle: TypeAlias = Any
ObjectRef: TypeAlias = Any
"""Ray's handles. This module loads without Ray, so it cannot name their types."""

SentBatches = list[tuple[ObjectRef, int]]
"""Each group of a split's batches in the object store, with how many it holds."""


@dataclass
class SharedActors:
    """What the members of a matrix hand on to each other. A single job has one to itself."""

    spare: deque[tuple[ActorHandle, tuple[str, int]]] = field(default_factory=deque)
    """Actors that no job is using, each with its node and process."""
    sent: dict[int, tuple[object, SentBatches]] = field(default_factory=dict)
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
        """How long the cluster has had no place for a worker, given whether it has one now."""
        now = time.monotonic()
        if has_room or self.last_had_room is None:
            self.last_had_room = now
        return now - self.last_had_room
