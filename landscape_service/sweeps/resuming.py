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
from landscape_service.sweeps.evaluation import Evaluation, check_cells, unfitness
from landscape_service.sweeps.task import evaluate_draw

_NUDGES = (-0.01, 0.01, 0.02)  # Times the rounding that is allowed.
_CHAOS = 30
_MOST_DRAWS = 10
_RANGES = 1.5  # Beyond ten draws' extremes, that is about six standard deviations in all.


def require_same_values(
    evaluation: Evaluation, store: WritableStore, unrepeatable: dict[str, Loader]
) -> None:
    """Measures stored points again: one near the middle, in every metric, and one far out."""
    # Curvature rests on these, and its own settings are part of the job's identity.
    cell, stored = _stored_point(store, len(evaluation.client.objective.columns))
    found, first, objective = (
        evaluation.check(cell)[1],
        evaluation.first,
        evaluation.client.objective,
    )
    if not objective.inferred.random or _has_the_same_generator(evaluation, store):
        is_same = reproduces(
            found, stored, evaluation.rounding, first.hardware in store.state.plans
        )
        _require(is_same, found, stored, evaluation, store, cell)
        _require_same_far_out(evaluation, store, cell)
    for split, loader in unrepeatable.items():
        if not _is_a_likely_draw(evaluation, cell, found, split, loader):
            raise another_job(
                store.location,
                f"these differ: data.{split}, by more than its draws differ from each other",
            )


def _has_the_same_generator(evaluation: Evaluation, store: WritableStore) -> bool:
    """Raises if it has not and points are missing, since they would be of another surface."""
    was_on_gpu = (store.header.known_point or {}).get("device") == "cuda"
    gpus = [hardware for hardware in store.state.plans if not hardware.startswith("CPU")]
    began_on = (gpus or [evaluation.first.generator])[0] if was_on_gpu else "CPU"
    if began_on == evaluation.first.generator:
        return True
    if not evaluation.points:
        return False
    raise JobError(
        f"The model draws random numbers. {store.location} was begun on {began_on}, and "
        f"{evaluation.first.generator} draws other numbers from the same seed. Resume on "
        f"{began_on}, or run the job afresh, with another output or with --overwrite."
    )


def _require(
    is_same: Mask,
    found: Tally,
    stored: Sequence[float],
    evaluation: Evaluation,
    store: WritableStore,
    cell: int,
) -> None:
    point, where = store.grid.coordinates(np.array([cell]))[0], store.grid.describe(cell)
    for nudge in _NUDGES:  # Where a network is chaotic, rounding alone explains a difference.
        if not is_same.all():
            nudged = evaluation.at(point * (1 + nudge * evaluation.first.tolerance), where)
            is_same |= (
                abs(found.values - stored)[0] <= _CHAOS * abs(nudged.values - found.values)[0]
            )
    rows = zip(evaluation.client.objective.columns, found.values[0], stored, is_same, strict=True)
    if changes := ", ".join(
        f"{n} = {now:.8g} where it gave {then:.8g}" for n, now, then, same in rows if not same
    ):
        raise another_job(store.location, f"at {where} the code or a library now gives {changes}")


def _require_same_far_out(evaluation: Evaluation, store: WritableStore, checked: int) -> None:
    """A changed clamp or activation may show only where the loss is high."""
    objective, rounding = evaluation.client.objective, evaluation.rounding
    is_loss = np.isin(objective.columns, objective.loss_columns)
    filled = np.flatnonzero(store.counts)[[0, -1]].tolist()
    ends = [_stored_points(store, chunk, len(is_loss)) for chunk in filled]
    cells, values = map(np.concatenate, zip(*ends, strict=True))
    losses = values[:, is_loss].sum(1)
    if not (usable := np.flatnonzero(np.isfinite(losses) & (cells != checked))).size:
        return
    index = usable[losses[usable].argmax()]
    cell, stored = int(cells[index]), values[index].tolist()
    found = evaluation.at(store.grid.coordinates(cells[[index]])[0], store.grid.describe(cell))
    is_same = reproduces(found, stored, rounding, is_alike=False) | ~is_loss
    _require(is_same, found, stored, evaluation, store, cell)


def _is_a_likely_draw(
    evaluation: Evaluation, cell: int, stored: Tally, split: str, loader: Loader
) -> bool:
    """Whether the stored draw's metrics and counts lie within the spread of fresh draws'."""
    objective = evaluation.client.objective
    own = [objective.columns.index(f"{split}_{metric}") for metric in objective.metrics]

    def figures(tally: Tally) -> Floats:
        return np.concatenate([tally.values[0, own], tally.counts[0, own]])

    expected, seen = figures(stored), []
    for _ in range(_MOST_DRAWS):
        call = evaluation.client.bound(evaluate_draw, cell, split, loader.draw(split))
        seen.append(figures(evaluation.once(call)))
        low, high = np.min(seen, axis=0), np.max(seen, axis=0)
        slack = _RANGES * (high - low) + 2 * evaluation.first.tolerance * np.abs(expected)
        if not ((expected < low - slack) | (expected > high + slack)).any():
            return True
    return False


def _stored_points(store: WritableStore, chunk: int, columns: int) -> tuple[Integers, Floats]:
    mask, arrays = store.measured(chunk) or (np.zeros(0, bool), [np.zeros(0)] * columns)
    offsets = np.flatnonzero(mask)
    values = np.stack([array[offsets] for array in arrays[:columns]], 1)
    return offsets + chunk * store.grid.chunk_size, values


def _stored_point(store: WritableStore, columns: int) -> tuple[int, list[float]]:
    """The stored point that serves best as a check point, with its values."""
    grid, best = store.grid, None
    wanted = next(check_cells(grid, store.header.space.centre))
    chunks = sorted(
        np.flatnonzero(store.counts).tolist(), key=lambda c: abs(c - wanted // grid.chunk_size)
    )
    for chunk in chunks:
        cells, values = _stored_points(store, chunk, columns)
        if not len(cells):
            continue
        faults = (~np.isfinite(values)).sum(1)  # Any two wrong values can both be NaN.
        ranks = 10 * faults + (cells != wanted) * unfitness(grid, store.header.space.centre, cells)
        best = int(cells[index := ranks.argmin()]), values[index].tolist()
        if faults[index] < columns:
            break
    if best is None:
        raise RunError(f"Part of {store.location} was damaged during the run. Run the job again.")
    return best
