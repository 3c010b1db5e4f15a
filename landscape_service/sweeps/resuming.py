"""Whether a job still computes what its store holds. Behaviour tells what no digest can."""

from collections.abc import Sequence

import numpy as np

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.grid import Floats, Integers, Mask
from landscape_service.core.tally import Tally
from landscape_service.evaluate.verify import reproduces
from landscape_service.job.data import Loader
from landscape_service.job.identity import another_job
from landscape_service.store.writable import WritableStore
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
    coordinator: SweepCoordinator, store: WritableStore, unrepeatable: dict[str, Loader]
) -> None:
    """Raises unless two stored points come out as before: one near the middle, and one far out."""
    # Curvature rests on these, and its own settings are part of the job's identity.
    cell, stored = _stored_point(store, len(coordinator.client.objective.columns))
    found = coordinator.verify(cell)
    first, objective = coordinator.first_worker, coordinator.client.objective
    if not objective.inferred.random or _has_the_same_generator(coordinator, store):
        is_same = reproduces(
            found, stored, coordinator.rounding, first.hardware in store.state.plans
        )
        _require_same_but_for_chaos(is_same, found, stored, coordinator, store, cell)
        _require_same_far_out(coordinator, store, cell)
    for split, loader in unrepeatable.items():
        if not _is_a_likely_reading(coordinator, cell, found, split, loader):
            raise another_job(
                store.location,
                f"these differ: data.{split}, by more than its draws differ from each other",
            )


def _has_the_same_generator(coordinator: SweepCoordinator, store: WritableStore) -> bool:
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
    store: WritableStore,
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
    coordinator: SweepCoordinator, store: WritableStore, checked: int
) -> None:
    """Raises unless a stored point of high loss comes out as before.

    A changed clamp or activation may show only there.
    """
    objective, rounding = coordinator.client.objective, coordinator.rounding
    is_loss = np.isin(objective.columns, objective.loss_columns)
    filled = np.flatnonzero(store.counts)[[0, -1]].tolist()
    ends = [_stored_points(store, chunk, len(is_loss)) for chunk in filled]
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
    coordinator: SweepCoordinator, cell: int, stored: Tally, split: str, loader: Loader
) -> bool:
    """Whether the stored batches' metrics and counts lie within the spread of fresh readings'."""
    objective = coordinator.client.objective
    own = [objective.columns.index(f"{split}_{metric}") for metric in objective.metrics]

    def figures(tally: Tally) -> Floats:
        return np.concatenate([tally.values[0, own], tally.counts[0, own]])

    expected, seen = figures(stored), []
    for _ in range(_MOST_READINGS):
        work = request(evaluate_on_batches, cell, split, loader.read_batches(split))
        seen.append(figures(coordinator.once(work)))
        low, high = np.min(seen, axis=0), np.max(seen, axis=0)
        slack = _RANGES * (high - low) + 2 * coordinator.first_worker.tolerance * np.abs(expected)
        if not ((expected < low - slack) | (expected > high + slack)).any():
            return True
    return False


def _stored_points(store: WritableStore, chunk: int, columns: int) -> tuple[Integers, Floats]:
    """The measured cells of one chunk, with their values in the first `columns` columns."""
    mask, arrays = store.measured(chunk) or (np.zeros(0, bool), [np.zeros(0)] * columns)
    offsets = np.flatnonzero(mask)
    values = np.stack([array[offsets] for array in arrays[:columns]], 1)
    return offsets + chunk * store.grid.chunk_size, values


def _stored_point(store: WritableStore, columns: int) -> tuple[int, list[float]]:
    """The stored point that serves best as a verification point, with its values."""
    grid, best = store.grid, None
    wanted = next(verification_cells(grid, store.header.space.centre))
    chunks = sorted(
        np.flatnonzero(store.counts).tolist(), key=lambda c: abs(c - wanted // grid.chunk_size)
    )
    for chunk in chunks:
        cells, values = _stored_points(store, chunk, columns)
        if not len(cells):
            continue
        faults = (~np.isfinite(values)).sum(1)  # Any two wrong values can both be NaN.
        ranks = 10 * faults + (cells != wanted) * unfitness_for_verifying(
            grid, store.header.space.centre, cells
        )
        best = int(cells[index := ranks.argmin()]), values[index].tolist()
        if faults[index] < columns:
            break
    if best is None:
        raise RunError(f"Part of {store.location} was damaged during the run. Run the job again.")
    return best
