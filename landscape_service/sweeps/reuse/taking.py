"""Takes over what an older store holds: whole points at once, and others as they are completed."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from landscape_service.console.progress import announced
from landscape_service.core.errors import listed
from landscape_service.core.grid import Grid
from landscape_service.core.tally import Tally
from landscape_service.objective.objective import Objective
from landscape_service.store.metadata import SPECTRUM
from landscape_service.store.store import Store
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps import on_worker
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.reuse.values import OlderValues
from landscape_service.workers.pool import request
from landscape_service.workers.scheduler import Computation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Takeover:
    """The values that a new store takes from an older one."""

    values: OlderValues
    points: int
    """How many of the new grid's points the older store has."""
    spans: list[range] | None
    """The batches that those points lack, counted through all the splits. None if they lack their
    curvature, and so are measured like any other.
    """
    share_saved: float
    """Of the batches of each of those points."""

    @classmethod
    def of(cls, values: OlderValues, objective: Objective) -> "Takeover":
        """Works out what the older store's points still need."""
        lengths = [len(batches) for batches in objective.splits.values()]
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        spans = [
            range(*bound)
            for split, bound in zip(objective.splits, bounds, strict=True)
            if not all(f"{split}_{metric}" in values.shared for metric in objective.metrics)
        ]
        if not values.is_shared[len(objective.columns) :].all():
            return cls(values, values.count(), None, 0.0)
        return cls(values, values.count(), spans, 1 - sum(map(len, spans)) / sum(lengths))

    @property
    def passes_saved(self) -> float:
        return self.points * self.share_saved

    def describe(self, grid: Grid) -> str:
        """Says what is taken over."""
        text = f"{self.points:,} of {grid.size:,} points"
        if self.values.is_whole:
            return text
        lacking = [name for name in self.values.columns if name not in self.values.shared]
        return f"{text}, which still need {listed(lacking, 4)}"

    def completing(self, coordinator: SweepCoordinator) -> Computation[Tally] | None:
        """The computation of only the batches that the older store's points lack, if any."""
        if not (spans := self.spans):
            return None
        computation = coordinator.computation(
            lambda tile: request(
                on_worker.evaluate_spans, tile.cells, _within(spans, tile.batches)
            ),
            lambda speed: speed.on_share_of_data(1 - self.share_saved),
        )
        computation.batches = min(computation.batches, sum(map(len, spans)))
        return computation


def _within(spans: Sequence[range], part: range | None) -> list[range]:
    """The spans, or a `part` of them if their batches are counted one after another."""
    if part is None:
        return list(spans)
    starts = itertools.accumulate(map(len, spans), initial=0)
    pieces = (
        span[max(part.start - start, 0) : max(part.stop - start, 0)]
        for span, start in zip(spans, starts, strict=False)
    )
    return list(filter(None, pieces))


def holds_on_the_new_grid(older: Store, coordinator: SweepCoordinator) -> bool:
    """Whether the errors that TF32 left in a store are small beside the new grid's steps."""
    errors = older.state.tf32_errors
    if not errors or any(choice.plan.tf32 for choice in coordinator.verified.values()):
        return True  # In the second case, the new run has proved TF32 exact enough itself.
    if not any(coordinator.task.arithmetic.steps):  # The job asks for a precision of its own.
        return False
    return coordinator.once(request(on_worker.allows_tf32_errors, errors))


def take_over(takeover: Takeover, store: WritableStore, coordinator: SweepCoordinator) -> None:
    """Writes the older store's whole points, chunk by chunk. It may be repeated after a kill."""
    values, older = takeover.values, takeover.values.store
    errors = (older.state.tf32_errors or {}).items()
    coordinator.allow_for({name: error for name, error in errors if name in values.shared})
    if coordinator.tf32_errors:
        store.update(replace(store.state, tf32_errors=dict(coordinator.tf32_errors)))
    record_reuse(takeover, store, takeover.points if values.is_whole else 0)
    if takeover.points and takeover.spans is not None and older.spectral and store.has_curvature:
        _copy_spectrum(older, store)
    if not values.is_whole:
        cells = np.array([coordinator.verification_point.cell])
        if not store.has_curvature and len(values.at(cells)[0]):  # It has been stored already.
            completed = values.completed(cells, coordinator.verification_point.tally.values)
            store.put(int(cells[0]) // store.grid.chunk_size, [(cells, completed)])
        return
    with announced(f"Taking over the values of {older.location}"):
        for chunk in store.grid.chunks:
            cells, shared = values.in_chunk(chunk)
            if len(cells):
                store.put(chunk, [(cells, shared)])


def record_reuse(takeover: Takeover, store: WritableStore, points: int | None = None) -> None:
    """Notes in the store how many points have the older one's values. By default it counts them."""
    values = takeover.values
    if points is None:
        offsets = ((c, values.in_chunk(c)[0] % store.grid.chunk_size) for c in store.grid.chunks)
        points = sum(int(store.mask(chunk)[each].sum()) for chunk, each in offsets)
    name = values.store.public_name
    source = {
        "store": name,
        "points": points,
        "columns": list(values.shared),
        "share_saved": takeover.share_saved,
    }
    others = [each for each in store.state.reused if each["store"] != name]
    store.update(replace(store.state, reused=[*others, source]))


def _copy_spectrum(older: Store, store: WritableStore) -> None:
    """Copies the densities of a report with no grid."""
    read = {name: older.chunks(name).read((0,)) for name in older.spectral}
    arrays = {name: array for name, array in read.items() if array is not None}
    bandwidth = older.metadata.attributes(SPECTRUM)["bandwidth"]
    store.put_spectrum(arrays.pop(SPECTRUM), arrays, bandwidth)
