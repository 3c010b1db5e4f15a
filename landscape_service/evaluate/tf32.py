"""Whether TF32, which keeps ten bits of each factor, is exact enough for one job and its grid."""

from dataclasses import dataclass

import numpy as np
import torch

from landscape_service.core.grid import Floats
from landscape_service.evaluate.path import EvaluationPath, ReferencePath, Refusal, tally_of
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
    """Compares a path with float32 on all the data: at the centre, off it, and at the corners."""

    def __init__(self, reference: ReferencePath, probes: Floats, steps: tuple[float, ...]) -> None:
        self._reference, self._steps = reference, steps
        self._low, self._high = probes.min(0), probes.max(0)
        centre = np.clip(reference.subspace.space.centre, self._low, self._high)
        self._places = [centre, *probes]
        self._exact: dict[tuple[float, ...], Floats] = {}

    @property
    def passes(self) -> int:
        """Roughly what it costs, in passes of float32."""
        return 2 * len(self._places) + 2 * len(self._steps)

    def errors(self, path: EvaluationPath, points_per_call: int) -> dict[str, float]:
        """Each column's largest relative error. Raises a refusal where a loss's is too large."""
        objective = self._reference.replica.objective
        is_loss = np.isin(objective.columns, objective.loss_columns)
        largest = np.zeros(len(is_loss))
        for number, place in enumerate(self._places):
            by_axis = self._neighbours(place)
            here = self._values(path, place[None], points_per_call)
            around = [self._values(path, points, points_per_call) for points in by_axis]
            change = np.min([np.abs(values - here).mean(0) for values in around], axis=0)
            # The change is least at the centre, so there one lucky error must not decide.
            compared = np.vstack([place, *by_axis]) if number == 0 else place[None]
            found = np.vstack([here, *around])[: len(compared)]
            error, relative = _errors(found, self._float32(compared))
            if (relative > SHARE_OF_LOSS)[is_loss].any():
                raise Refusal(f"it moves the loss by {relative[is_loss].max():.2%}")
            if (error > SHARE_OF_CHANGE * change)[is_loss].any():
                raise Refusal("its error is over a tenth of the change between neighbouring points")
            largest = np.maximum(largest, np.minimum(relative, 1))
        return dict(zip(objective.columns, largest.tolist(), strict=True))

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
