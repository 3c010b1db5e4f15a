"""Whether a job still computes what its store holds. Behaviour tells what no digest can."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.grid import Floats, Integers, Mask
from landscape_service.core.tally import Tally
from landscape_service.evaluate.tf32 import SHARE_OF_LOSS
from landscape_service.evaluate.verify import reproduces
from landscape_service.job.data import Loader
from landscape_service.job.identity import another_job
from landscape_service.store.store import Store
from landscape_service.sweeps.coordinator import (
    SweepCoordinator,
    unfitness_for_verifying,
    verification_cells,
)
from landscape_service.sweeps.on_worker import evaluate_on_batches
from landscape_service.workers.pool import request

_NUDGES = (-0.01, 0.01, 0.02)  # Times the rounding that is allowed.
_CHAOS = 30
_MOST_READINGS = 10
_RANGES = 1.5  # Beyond ten draws' extremes, that is about six standard deviations in all.


def require_same_values(
    coordinator: SweepCoordinator,
    store: Store,
    unrepeatable: dict[str, Loader],
    shared: Sequence[str] | None = None,
) -> None:
    """Raises unless two stored points come out as before: one near the middle, and one far out.

    A store that is resumed gives the verification point. One that is reused, on whatever grid, is
    compared in its `shared` columns, by the path that has been verified.
    """
    # Curvature rests on the other columns, and its own settings are part of the job's identity.
    names = coordinator.client.objective.columns
    stored = _StoredColumns(store, [name if name in (shared or names) else None for name in names])
    cell, values = stored.best_point()
    point = store.grid.coordinates(np.array([cell]))[0]
    if shared:
        found = coordinator.measure_at(point, store.grid.describe(cell))
    else:
        found = coordinator.verify(cell)
    first, objective = coordinator.first_worker, coordinator.client.objective
    if not objective.inferred.random or _has_the_same_generator(coordinator, store):
        is_alike = first.hardware in store.state.plans
        is_same = reproduces(found, values, stored.rounding(coordinator), is_alike)
        _require_same_but_for_chaos(
            is_same | ~stored.is_held, found, values, coordinator, store, cell
        )
        _require_same_far_out(coordinator, stored, cell)
    for split, loader in unrepeatable.items():
        if not _is_a_likely_reading(coordinator, point, found, split, loader):
            raise another_job(
                store.location,
                f"these differ: data.{split}, by more than its draws differ from each other",
            )


def _has_the_same_generator(coordinator: SweepCoordinator, store: Store) -> bool:
    """Whether the workers draw the random numbers that the store began with.

    Raises if they do not and points are missing, since those would be of another surface.
    """
    was_on_gpu = (store.header.known_point or {}).get("device") == "cuda"
    gpus = [hardware for hardware in store.state.plans if not hardware.startswith("CPU")]
    began_on = (gpus or [coordinator.first_worker.generator])[0] if was_on_gpu else "CPU"
    if began_on == coordinator.first_worker.generator:
        return True
    if not coordinator.points:
        return False
    raise JobError(
        f"The model draws random numbers. {store.location} was begun on {began_on}, and "
        f"{coordinator.first_worker.generator} draws other numbers from the same seed. Resume on "
        f"{began_on}, or run the job afresh, with another output or with --overwrite."
    )


def _require_same_but_for_chaos(
    is_same: Mask,
    found: Tally,
    stored: Sequence[float],
    coordinator: SweepCoordinator,
    store: Store,
    cell: int,
) -> None:
    """Raises if a metric differs from the stored one by more than nudging the point explains."""
    point, where = store.grid.coordinates(np.array([cell]))[0], store.grid.describe(cell)
    for nudge in _NUDGES:  # Where a network is chaotic, rounding alone explains a difference.
        if not is_same.all():
            nudged = coordinator.measure_at(
                point * (1 + nudge * coordinator.first_worker.tolerance), where
            )
            is_same |= (
                abs(found.values - stored)[0] <= _CHAOS * abs(nudged.values - found.values)[0]
            )
    rows = zip(coordinator.client.objective.columns, found.values[0], stored, is_same, strict=True)
    if changes := ", ".join(
        f"{n} = {now:.8g} where it gave {then:.8g}" for n, now, then, same in rows if not same
    ):
        raise another_job(store.location, f"at {where} the code or a library now gives {changes}")


def _require_same_far_out(
    coordinator: SweepCoordinator, held: "_StoredColumns", checked: int
) -> None:
    """Raises unless a stored point of high loss comes out as before.

    A changed clamp or activation may show only there.
    """
    objective, store, rounding = (
        coordinator.client.objective,
        held.store,
        held.rounding(coordinator),
    )
    is_loss = np.isin(objective.columns, objective.loss_columns) & held.is_held
    filled = np.flatnonzero(store.counts)[[0, -1]].tolist()
    ends = [held.points_in(chunk) for chunk in filled]
    cells, values = map(np.concatenate, zip(*ends, strict=True))
    losses = values[:, is_loss].sum(1)
    if not (usable := np.flatnonzero(np.isfinite(losses) & (cells != checked))).size:
        return
    index = usable[losses[usable].argmax()]
    cell, stored = int(cells[index]), values[index].tolist()
    found = coordinator.measure_at(
        store.grid.coordinates(cells[[index]])[0], store.grid.describe(cell)
    )
    is_same = reproduces(found, stored, rounding, is_alike=False) | ~is_loss
    _require_same_but_for_chaos(is_same, found, stored, coordinator, store, cell)


def _is_a_likely_reading(
    coordinator: SweepCoordinator, point: Floats, stored: Tally, split: str, loader: Loader
) -> bool:
    """Whether the stored batches' metrics and counts lie within the spread of fresh readings'."""
    objective = coordinator.client.objective
    own = [objective.columns.index(f"{split}_{metric}") for metric in objective.metrics]

    def figures(tally: Tally) -> Floats:
        return np.concatenate([tally.values[0, own], tally.counts[0, own]])

    expected, seen = figures(stored), []
    for _ in range(_MOST_READINGS):
        work = request(evaluate_on_batches, point, split, loader.read_batches(split))
        seen.append(figures(coordinator.once(work)))
        low, high = np.min(seen, axis=0), np.max(seen, axis=0)
        slack = _RANGES * (high - low) + 2 * coordinator.first_worker.tolerance * np.abs(expected)
        if not ((expected < low - slack) | (expected > high + slack)).any():
            return True
    return False


@dataclass(frozen=True)
class _StoredColumns:
    """A store's values, in the order of the job's columns."""

    store: Store
    names: Sequence[str | None]
    """None for a column that is not compared. It reads as zero."""

    @property
    def is_held(self) -> Mask:
        return np.array([name is not None for name in self.names])

    def rounding(self, coordinator: SweepCoordinator) -> Floats:
        """How far each column may differ, given any error that TF32 left in it."""
        errors = self.store.state.tf32_errors or {}
        least = SHARE_OF_LOSS if errors else 0.0
        own = [max(least, errors.get(name or "", 0.0)) for name in self.names]
        return np.maximum(coordinator.rounding, own)

    def points_in(self, chunk: int) -> tuple[Integers, Floats]:
        """The measured cells of one chunk, with their values."""
        mask, arrays = self.store.measured(chunk) or (np.zeros(0, bool), [])
        offsets = np.flatnonzero(mask)
        values = np.zeros((len(offsets), len(self.names)))
        for name, array in zip(self.store.header.metrics, arrays, strict=False):
            if name in self.names:
                values[:, self.names.index(name)] = array[offsets]
        return offsets + chunk * self.store.grid.chunk_size, values

    def best_point(self) -> tuple[int, list[float]]:
        """The stored point that serves best as a verification point, with its values."""
        grid, centre = self.store.grid, self.store.header.space.centre
        wanted = next(verification_cells(grid, centre))
        filled = np.flatnonzero(self.store.counts).tolist()
        best = None
        for chunk in sorted(filled, key=lambda chunk: abs(chunk - wanted // grid.chunk_size)):
            cells, values = self.points_in(chunk)
            if not len(cells):
                continue
            faults = (~np.isfinite(values)).sum(1)  # Any two wrong values can both be NaN.
            ranks = 10 * faults + (cells != wanted) * unfitness_for_verifying(grid, centre, cells)
            index = ranks.argmin()
            best = int(cells[index]), values[index].tolist()
            if faults[index] < self.is_held.sum():
                break
        if best is None:
            raise RunError(
                f"Part of {self.store.location} was damaged during the run. Run the job again."
            )
        return best
