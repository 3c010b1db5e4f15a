"""Holds the reference's results at a few points, for a fast path to reproduce."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.evaluate.numerics import rounding
from landscape_service.evaluate.path import EagerPath, Path, Refusal
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.objective.objective import Objective

_OFF_CENTRE = np.array([0.587, 0.439])


def probe_points(ranges: Sequence[tuple[float, float]]) -> Floats:
    """A point inside the ranges that lies on no axis, then the corners."""
    low, high = np.array(ranges, dtype=float).T
    return np.array([low + (high - low) * _OFF_CENTRE[: len(low)], *itertools.product(*ranges)])


class Witness:
    def __init__(self, replica: Replica, objective: Objective, rows: Tensor) -> None:
        reference = EagerPath(replica, objective, Plan())
        self._objective = objective
        self._dtype = next(iter(replica.stacks.values())).dtype
        # Neighbours in a call must differ, or a path that mixes them up would pass.
        self._rows: list[Tensor] = []
        self._expected: list[list[Tensor]] = []
        for row in rows:
            # Two paths that overflow prove nothing, so such a point is also tried nearer in.
            for share in (0, 0.5, 0.9, 0.99):
                self._rows.append(torch.lerp(row, replica.origin_row, share))
                self._expected.append(reference(self._rows[-1][None], sketch=True))
                if all(excerpt.isfinite().all() for excerpt in self._expected[-1][1:]):
                    break
            else:
                raise Refusal("the outputs are not finite anywhere near, so nothing can be checked")

    def confirm(self, path: Path, points_per_call: int) -> None:
        """Raise a refusal unless `path` gives every sample's outputs, and the metrics."""
        calls = [path(rows, sketch=True) for rows in torch.stack(self._rows).split(points_per_call)]
        found = [torch.cat(parts) for parts in zip(*calls, strict=True)]
        # Rounding can tip a tie, which moves accuracy by a whole sample.
        smooth = sorted(set(range(found[0].shape[1])) - set(self._objective.share_columns))
        tolerance = rounding(self._objective.precision, self._dtype)
        for index, (values, *excerpts) in enumerate(self._expected):
            if len(found) != len(excerpts) + 1 or not all(
                _agree(ours[index], theirs[0], tolerance)
                for ours, theirs in zip(found[1:], excerpts, strict=True)
            ):
                raise Refusal("its outputs differ from the reference's")
            close = torch.isclose(found[0][index], values[0], tolerance / 2, 0, equal_nan=True)
            if not close[smooth].all():
                raise Refusal("its metrics differ from the reference's")


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    finite = expected.isfinite()
    if not finite.any():
        return not found.isfinite().any()
    # A quantile, so that a few huge entries such as masked logits cannot excuse the rest.
    sizes = expected[finite].abs()
    scale = float(sizes.kthvalue(max(1, len(sizes) * 3 // 4)).values) or float(sizes.max())
    close = torch.isclose(found, expected, tolerance, tolerance * scale)
    return bool(torch.where(finite, close, ~found.isfinite()).all())
