"""Whether TF32, which keeps ten bits of each factor, is exact enough for one job and its grid."""

from dataclasses import dataclass

import numpy as np
import torch

from landscape_service.core.grid import Floats, Mask
from landscape_service.evaluate.path import EvaluationPath, PathRefused, ReferencePath, tally_of
from landscape_service.evaluate.plan import Plan

SHARE_OF_LOSS = 1e-3
SHARE_OF_CHANGE = 0.1


@dataclass(frozen=True)
class Arithmetic:
    """How far a job lets fast paths round otherwise than the reference."""

    steps: tuple[float, ...] = ()
    """Where TF32 may be tried: the distance between neighbouring points along each axis."""
    is_fixed: bool = False
    """Whether they must call the very kernels that the reference calls."""

    def allows(self, plan: Plan) -> bool:
        if self.is_fixed:
            return plan.rungs.keys() <= {"in_place", "cuda_graph"}
        return any(self.steps) or not plan.tf32


class TF32Check:
    """Compares a path with float32 on all the data, where TF32 is likeliest to do harm."""

    def __init__(self, reference: ReferencePath, probes: Floats, steps: tuple[float, ...]) -> None:
        self._reference, self._steps, space = reference, steps, reference.subspace.space
        self._low, self._high = probes.min(0), probes.max(0)
        landmarks = [[mark[n] for n in "xy" if n in mark] for mark in space.landmarks[:3]]
        # The loss and its change are least at the model's own weights and at checkpoints.
        self._basins = np.unique(np.clip([space.centre, *landmarks], self._low, self._high), axis=0)
        self._places = [*self._basins, *probes]
        self._exact: dict[tuple[float, ...], Floats] = {}

    @property
    def passes(self) -> int:
        """Roughly what it costs, in passes of float32."""
        return 2 * len(self._places) + 2 * len(self._steps) * len(self._basins)

    def errors(self, path: EvaluationPath, points_per_call: int) -> dict[str, float]:
        """Each column's largest relative error. Raises a refusal where a loss's is too large."""
        objective = self._reference.replica.objective
        largest = np.zeros(len(objective.columns))
        for number, place in enumerate(self._places):
            by_axis = self._neighbours(place)
            here = self._values(path, place[None], points_per_call)
            around = [self._values(path, points, points_per_call) for points in by_axis]
            change = np.min([np.abs(values - here).mean(0) for values in around], axis=0)
            # In a basin, one lucky error must not decide.
            compared = np.vstack([place, *by_axis]) if number < len(self._basins) else place[None]
            found = np.vstack([here, *around])[: len(compared)]
            error, relative = self._compare(found, compared)
            if (error > SHARE_OF_CHANGE * change)[self._is_loss].any():
                raise PathRefused(
                    "its error is over a tenth of the change between neighbouring points"
                )
            largest = np.maximum(largest, np.minimum(relative, 1))
        return dict(zip(objective.columns, largest.tolist(), strict=True))

    def watch(self, points: Floats, values: Floats) -> None:
        """Checks a point of the run whose loss is under half of any that has been checked."""
        for column in np.flatnonzero(self._is_loss):
            checked = [abs(exact[column]) for exact in self._exact.values()]
            losses = np.nan_to_num(np.abs(values[:, column]), nan=np.inf)
            if losses.min() < np.nanmin([np.inf, *checked]) / 2:
                lowest = [losses.argmin()]
                self._compare(values[lowest], points[lowest])

    @property
    def _is_loss(self) -> Mask:
        objective = self._reference.replica.objective
        return np.isin(objective.columns, objective.loss_columns)

    def _compare(self, found: Floats, points: Floats) -> tuple[Floats, Floats]:
        """The largest absolute and relative errors. Raises a refusal if a loss's is over 0.1%."""
        error, relative = _errors(found, self._float32(points))
        if (worst := relative[self._is_loss].max()) > SHARE_OF_LOSS:
            raise PathRefused(f"it moves the loss by {worst:.2%}")
        return error, relative

    def _neighbours(self, point: Floats) -> list[Floats]:
        """For each axis, the points one step away that lie within the grid."""
        found = []
        for axis in np.flatnonzero(self._steps):
            step = self._steps[axis] * np.eye(len(point))[axis]
            both = np.clip([point - step, point + step], self._low, self._high)
            found.append(both[np.abs(both - point)[:, axis] > step[axis] / 4])
        return found

    def _float32(self, points: Floats) -> Floats:
        for point in map(tuple, points):
            if point not in self._exact:
                self._exact[point] = self._values(self._reference, np.array([point]), 1)[0]
        return np.array([self._exact[tuple(point)] for point in points])

    def _values(self, path: EvaluationPath, points: Floats, per_call: int) -> Floats:
        rows = self._reference.subspace.rows(points)
        results = [path(block) for block in torch.split(rows, per_call)]
        return tally_of(results, self._reference.replica.objective).values


@np.errstate(all="ignore")
def _errors(found: Floats, exact: Floats) -> tuple[Floats, Floats]:
    """The largest absolute and relative error in each column. Two overflows agree."""
    agree = (found == exact) | ~(np.isfinite(found) | np.isfinite(exact))
    error = np.where(agree, 0, np.nan_to_num(np.abs(found - exact), nan=np.inf))
    relative = np.where(agree, 0, np.nan_to_num(error / np.abs(exact), nan=np.inf))
    return error.max(0), relative.max(0)
