"""Whether TF32, which keeps ten bits of each factor, is exact enough for one job and its grid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from landscape_service.core.grid import Floats, Mask
from landscape_service.evaluate.path import EvaluationPath, PathRefused, ReferencePath, tally_of
from landscape_service.evaluate.plan import ColumnErrors, Plan

SHARE_OF_LOSS = 1e-3
"""The most that TF32 may move a loss, relative to that loss."""
SHARE_OF_CHANGE = 0.1
"""The most that TF32 may move a loss, relative to its change between neighbouring points."""
_MOST_LANDMARKS = 3  # Each costs several passes over all the data.


@dataclass(frozen=True)
class Arithmetic:
    """How far a job lets fast paths round otherwise than the reference."""

    steps: tuple[float, ...] = ()
    """Where TF32 may be tried: the distance between neighbouring points along each axis."""
    is_fixed: bool = False
    """Whether they must call the very kernels that the reference calls."""

    def allows(self, plan: Plan) -> bool:
        """Whether the job permits every rung of this plan."""
        if self.is_fixed:
            return plan.rungs.keys() <= {"in_place", "cuda_graph"}
        return any(self.steps) or not plan.tf32


class TF32Check:
    """Compares a path with float32 on all the data, where TF32 is likeliest to do harm."""

    def __init__(self, reference: ReferencePath, probes: Floats, steps: tuple[float, ...]) -> None:
        self._reference = reference
        self._steps = steps
        self._low = probes.min(0)
        self._high = probes.max(0)
        space = reference.subspace.space
        landmarks = [
            [mark[axis] for axis in "xy" if axis in mark]
            for mark in space.landmarks[:_MOST_LANDMARKS]
        ]
        # The loss and its change are least at the model's own weights and at checkpoints.
        self._basins = np.unique(np.clip([space.centre, *landmarks], self._low, self._high), axis=0)
        self._places = [*self._basins, *probes]
        self._exact: dict[tuple[float, ...], Floats] = {}
        """The values in float32 at each point that has been compared."""

    @property
    def passes(self) -> int:
        """Roughly what `errors` costs, in passes of float32 over all the data."""
        return 2 * len(self._places) + 2 * len(self._steps) * len(self._basins)

    def errors(self, path: EvaluationPath, points_per_call: int) -> ColumnErrors:
        """Each column's largest relative error. Raises a refusal where a loss's is too large."""
        objective = self._reference.replica.objective
        largest = np.zeros(len(objective.columns))
        for number, place in enumerate(self._places):
            neighbours = self._neighbours(place)
            here = self._values(path, place[None], points_per_call)
            around = [self._values(path, points, points_per_call) for points in neighbours]
            change_by_axis = [np.abs(values - here).mean(0) for values in around]
            least_change = np.min(change_by_axis, axis=0)
            if number < len(self._basins):  # In a basin, one lucky error must not decide.
                points = np.vstack([place, *neighbours])
                error, relative = self._compare(np.vstack([here, *around]), points)
            else:
                error, relative = self._compare(here, place[None])
            if (error > SHARE_OF_CHANGE * least_change)[self._is_loss].any():
                raise PathRefused(
                    "its error is over a tenth of the change between neighbouring points"
                )
            largest = np.maximum(largest, np.minimum(relative, 1))
        return dict(zip(objective.columns, largest.tolist(), strict=True))

    def allows(self, errors: Mapping[str, float]) -> bool:
        """Whether losses that are off by these relative errors would do on this grid."""
        columns = self._reference.replica.objective.columns
        relative = np.array([errors.get(column, 0.0) for column in columns])
        for place in self._places:
            here = self._float32(place[None])
            around = [self._float32(points) for points in self._neighbours(place)]
            least_change = np.min([np.abs(values - here).mean(0) for values in around], axis=0)
            if (relative * np.abs(here[0]) > SHARE_OF_CHANGE * least_change)[self._is_loss].any():
                return False
        return True

    def watch(self, points: Floats, values: Floats) -> None:
        """Checks a point of the run whose loss is under half of any that has been checked."""
        for column in np.flatnonzero(self._is_loss):
            checked = [abs(exact[column]) for exact in self._exact.values()]
            losses = np.nan_to_num(np.abs(values[:, column]), nan=np.inf)
            lowest_checked = np.nanmin([np.inf, *checked])
            if losses.min() < lowest_checked / 2:
                lowest = [losses.argmin()]
                self._compare(values[lowest], points[lowest])

    @property
    def _is_loss(self) -> Mask:
        """Whether each column is a loss."""
        objective = self._reference.replica.objective
        return np.isin(objective.columns, objective.loss_columns)

    def _compare(self, values: Floats, points: Floats) -> tuple[Floats, Floats]:
        """Each column's largest absolute and relative error against float32 at these points.

        Raises a refusal if a loss's is over `SHARE_OF_LOSS`.
        """
        error, relative = _errors(values, self._float32(points))
        worst = relative[self._is_loss].max()
        if worst > SHARE_OF_LOSS:
            raise PathRefused(f"it moves the loss by {worst:.2%}")
        return error, relative

    def _neighbours(self, point: Floats) -> list[Floats]:
        """For each axis, the points one step away that lie within the grid."""
        neighbours = []
        for axis in np.flatnonzero(self._steps):
            step = self._steps[axis] * np.eye(len(point))[axis]
            both = np.clip([point - step, point + step], self._low, self._high)
            distances = np.abs(both - point)[:, axis]
            neighbours.append(both[distances > step[axis] / 4])
        return neighbours

    def _float32(self, points: Floats) -> Floats:
        """The reference's values at these points, each computed only once."""
        for point in map(tuple, points):
            if point not in self._exact:
                self._exact[point] = self._values(self._reference, np.array([point]), 1)[0]
        return np.array([self._exact[tuple(point)] for point in points])

    def _values(self, path: EvaluationPath, points: Floats, per_call: int) -> Floats:
        """A path's values [points, columns], on all the data."""
        rows = self._reference.subspace.rows(points)
        results = [path(block) for block in torch.split(rows, per_call)]
        return tally_of(results, self._reference.replica.objective).values


@np.errstate(all="ignore")
def _errors(values: Floats, exact: Floats) -> tuple[Floats, Floats]:
    """The largest absolute and relative error in each column. Two overflows agree."""
    agree = (values == exact) | ~(np.isfinite(values) | np.isfinite(exact))
    error = np.where(agree, 0, np.nan_to_num(np.abs(values - exact), nan=np.inf))
    relative = np.where(agree, 0, np.nan_to_num(error / np.abs(exact), nan=np.inf))
    return error.max(0), relative.max(0)
