"""Finds a range for an axis with no limits, so that the picture shows a basin and its walls."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from landscape_service.console.progress import announced
from landscape_service.core.errors import as_job_error
from landscape_service.core.grid import Axis, Floats, Grid
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.path import ReferencePath, tally_of
from landscape_service.evaluate.residency import on_worker
from landscape_service.job.schema import GridTable
from landscape_service.objective.scores import ClassLoss
from landscape_service.spaces.transport import unpacked
from landscape_service.workers.client import Client
from landscape_service.workers.worker import Worker

_BATCHES_TRIED = 4  # Of each split.
_FIRST_REACH, _GROWTH, _MOST_STEPS = 0.25, 4.0, 8  # They span 4e-6 to 16,384.
_BISECTIONS = 2  # They leave a factor of 1.4, as between two round numbers.
_ROUND_NUMBERS = 1, 1.5, 2, 3, 5, 7, 10
_LEAST_RISE_IN_NATS = 2.0  # A well-trained classifier's loss is near zero, and says no scale.
_RISE_OF_OTHER_LOSSES = 9  # Times the loss at the centre.

log = logging.getLogger(__name__)


def open_axes(table: GridTable) -> list[int]:
    """The numbers of the axes that have no limits."""
    return [number for number, axis in enumerate(table.axes) if axis.min is None]


def with_ranges_found(grid: Grid, axes: Sequence[int], subspace: Subspace, client: Client) -> Grid:
    """Gives each of these axes a range that is symmetric about zero. `subspace` is packed."""
    with announced("Finding a range for the axes"):
        reaches = client.call(_find_reaches, subspace, axes)
    found = list(grid.axes)
    for number, reach in zip(axes, reaches, strict=True):
        log.info("The %s axis runs from %g to %g.", "xy"[number], -reach, reach)
        found[number] = Axis(-reach, reach, found[number].points)
    return replace(grid, axes=tuple(found))


def _find_reaches(worker: Worker, packed: Subspace, axes: Sequence[int]) -> list[float]:
    """Finds how far along each axis the loss on a few batches has clearly risen."""
    replica, objective = worker.replica, worker.replica.objective
    subspace = on_worker(unpacked(packed, worker), replica)
    few = {name: list(islice(batches, _BATCHES_TRIED)) for name, batches in replica.splits.items()}
    reference = ReferencePath(replica, subspace, few)
    column = objective.columns.index(objective.loss_columns[0])

    def loss_at(point: Floats) -> float:
        return float(tally_of([reference(subspace.rows(point[None]))], objective).values[0, column])

    units = np.eye(len(subspace.space.centre))
    with as_job_error("Evaluating the model to find a range", "Or give min and max under [grid]."):
        at_centre = loss_at(np.zeros(len(units)))
        rise = _clear_rise(at_centre, isinstance(objective.loss_score.call, ClassLoss))

        def reach_along(directions: Sequence[Floats]) -> float:
            def change(reach: float) -> float:
                return float(
                    np.mean([abs(loss_at(reach * each) - at_centre) for each in directions])
                )

            return _round_number(_first_reach(change, rise)) if math.isfinite(at_centre) else 1.0

        if subspace.space.kind == "random":  # Its axes are alike, and so get one range.
            return [reach_along([units[axes[0]], -units[axes[-1]]])] * len(axes)
        return [reach_along([units[axis], -units[axis]]) for axis in axes]


def _clear_rise(at_centre: float, is_cross_entropy: bool) -> float:
    """The change of the loss that counts as a wall of the basin."""
    if is_cross_entropy:
        return max(_LEAST_RISE_IN_NATS, at_centre)
    if at_centre > 0:
        return _RISE_OF_OTHER_LOSSES * at_centre
    return abs(at_centre) or 1.0


def _first_reach(change: Callable[[float], float], rise: float) -> float:
    """Finds about the least reach at which `change` is `rise` or more, or is not a number.

    A loss that levels off below that gets the reach at which it has made half of its change.
    """
    changes = {_FIRST_REACH: change(_FIRST_REACH)}
    is_inside = changes[_FIRST_REACH] < rise
    reach = _FIRST_REACH
    for _ in range(_MOST_STEPS):
        reach = reach * _GROWTH if is_inside else reach / _GROWTH
        changes[reach] = change(reach)
        if (changes[reach] < rise) != is_inside:
            break
    else:
        if not is_inside:
            return reach
        rise = max(changes.values()) / 2
    outer = min(reach for reach, found in changes.items() if not found < rise)
    inner = outer / _GROWTH
    for _ in range(_BISECTIONS):
        middle = math.sqrt(inner * outer)
        if change(middle) < rise:
            inner = middle
        else:
            outer = middle
    return outer


def _round_number(value: float) -> float:
    """The nearest number such as 0.15, 0.2 or 0.3, on a logarithmic scale."""
    exponent = math.floor(math.log10(value))
    candidates = [float(f"{digits}e{exponent}") for digits in _ROUND_NUMBERS]
    return min(candidates, key=lambda candidate: abs(math.log(candidate / value)))
