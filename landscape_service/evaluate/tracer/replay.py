"""Runs part of a graph again without the Python around its kernels, much as a CUDA graph does.

It only puts new addresses into the recorded launches. Views that only kernels read are left out,
and torch's own operations run as ever.
"""

from collections.abc import Collection, Sequence
from contextvars import copy_context
from typing import Any

from torch import fx

from landscape_service.evaluate.feed import Room
from landscape_service.evaluate.native.memory import LINE, floats
from landscape_service.evaluate.tracer.graphs import Part
from landscape_service.evaluate.tracer.recording import (
    Allocation,
    LayoutChanged,
    Recording,
    Step,
    Values,
)

_GAP = 5 * LINE  # So that equal places in two tensors share no set of the cache.
_STEP_BYTES = 2000  # About.
_ARENA = "arena"

_Schedule = list[tuple[Step, list[Any]]]
"""Each step with what it is the last to use."""


class Replay:
    """For inputs that are always laid out alike. The first call records, if there is `room`."""

    def __init__(self, part: Part, room: Room) -> None:
        self._part, self._room = part, room
        self._may_record = True
        self._schedule: _Schedule = []
        self._sizes: dict[Any, int] = {}

    def __call__(self, *given: Any) -> Sequence[Any]:
        values: Values = dict(zip(self._part.inputs, given, strict=True))
        try:
            if self._schedule:
                self._repeat(values)
            elif self._may_record and self._room.left > 0:
                self._record(values)
            else:
                return self._part.function(*given)
        except LayoutChanged:
            self._schedule, self._may_record = [], False
            return self._part.function(*given)
        return [values[node] for node in self._part.results]

    def _record(self, values: Values) -> None:
        recording = copy_context().run(Recording, self._part, values)
        self._room.left -= sum(t.nbytes for t in recording.tables)
        self._room.left -= _STEP_BYTES * len(recording.steps)
        # A result outlives the call, so it has memory of its own.
        for each in (returned := recording.allocations_behind(self._part.results)):
            each.holder, self._sizes[each] = each, each.size
        schedule = _scheduled(recording.steps, [*self._part.results, *returned])
        self._sizes[_ARENA] = _arena_size(schedule)
        self._schedule = [(s, [n for n in last if isinstance(n, fx.Node)]) for s, last in schedule]

    def _repeat(self, values: Values) -> None:
        for holder, size in self._sizes.items():
            values[holder] = floats(size)
        for step, finished in self._schedule:
            step.run(values)
            for node in finished:
                del values[node]


def _scheduled(steps: Sequence[Step], results: Collection[Any]) -> _Schedule:
    """Found backwards, so that each thing's first mention is its last use."""
    needed, kept = set(results), []
    for step in reversed(steps):
        if step.only_for is None or step.only_for in needed:
            kept.append((step, [each for each in step.uses if each not in needed]))
            needed.update(step.uses)
    return kept[::-1]


def _arena_size(schedule: _Schedule) -> int:
    """Gives each allocation that has no holder the arena's first gap, while it is in use."""
    live: list[Allocation] = []
    size = 0
    for step, finished in schedule:
        for new in step.uses:
            if not isinstance(new, Allocation) or new.holder is not None:
                continue
            for other in sorted(live, key=lambda each: each.start):
                if new.start + new.size + _GAP <= other.start:
                    break
                new.start = (other.start + other.size + _GAP) // LINE * LINE
            live.append(new)
            new.holder, size = _ARENA, max(size, new.start + new.size)
        live = [each for each in live if each not in finished]
    return size
