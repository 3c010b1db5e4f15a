"""Holds the reference's results at a few points, for a fast path to reproduce."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats, Mask
from landscape_service.core.tally import Tally
from landscape_service.evaluate.device import timed
from landscape_service.evaluate.path import EvaluationPath, PathRefused, ReferencePath
from landscape_service.objective.objective import Objective

OFF_CENTRE = np.array([0.587, 0.439])
_FEWEST_FOR_A_TIE = 200
_LOOSEST_FOR_METRICS = 2**-6  # Half of it is one step of bfloat16.


def probe_points(ranges: Sequence[tuple[float, float]]) -> Floats:
    """A point inside the ranges that lies on no axis, then the corners."""
    low, high = np.array(ranges, dtype=float).reshape(-1, 2).T
    return np.array([low + (high - low) * OFF_CENTRE[: len(low)], *itertools.product(*ranges)])


class ReferenceOutputs:
    def __init__(
        self,
        reference: ReferencePath,
        rows: Tensor,
        span: range | None = None,
        is_needed: bool = True,
    ) -> None:
        """Unless it `is_needed` for verifying, it has only the tallies at `rows`."""
        centre = reference.subspace.rows(np.array([reference.subspace.space.centre]))[0]
        # Neighbours in a call must differ, or a path that mixes them up would pass.
        self._rows: list[Tensor] = []
        self._span, self._replica = span, reference.replica
        self.results: list[list[Tensor]] = []
        self.is_finite, self.seconds = True, math.inf
        for row in rows:
            # Two paths that overflow prove nothing, so such a point is also tried nearer in.
            for share in (0, 0.5, 0.9, 0.99):
                self._rows.append(torch.lerp(row, centre, share))
                call = partial(reference, self._rows[-1][None], span, is_needed)
                results, seconds = timed(self._replica.device, call)
                self.results.append(results)
                self.seconds = min(self.seconds, seconds)
                if all(excerpt.isfinite().all() for excerpt in results[2:]):
                    break
            else:
                self.is_finite = False

    def verify(self, path: EvaluationPath, points_per_call: int, tolerance: float) -> float:
        """Raises a refusal unless `path` gives every sample's outputs, and every metric.

        Returns the seconds of its quickest call.
        """
        if not self.is_finite:
            raise PathRefused("the outputs are not finite anywhere near, so nothing can be checked")
        quickest = math.inf
        for start in range(0, len(self._rows), points_per_call):
            points = slice(start, start + points_per_call)
            call = partial(path, torch.stack(self._rows[points]), self._span, True)
            found, seconds = timed(self._replica.device, call)
            quickest = min(quickest, seconds)
            for index, expected in enumerate(self.results[points]):
                one_point = [each[index:] for each in found]
                require_same(self._replica.objective, tolerance, one_point, expected)
        return quickest


def require_same(
    objective: Objective, tolerance: float, found: list[Tensor], expected: list[Tensor]
) -> None:
    """Raises a refusal unless two paths' results agree at their first point."""
    ours, theirs = [each[0] for each in found], [each[0] for each in expected]
    if len(ours) != len(theirs) or not all(
        agree(*pair, tolerance) for pair in zip(ours[2:], theirs[2:], strict=True)
    ):
        raise PathRefused("its outputs differ from the reference's")
    total, count, right_total, right_count = torch.stack([*ours[:2], *theirs[:2]]).cpu().numpy()
    tolerance = min(tolerance, _LOOSEST_FOR_METRICS)
    is_tie = _tipped_by_rounding(total, right_total, right_count, tolerance)
    is_close = np.isclose(total, right_total, tolerance / 2, 0, equal_nan=True)
    counts_alike = np.isclose(count, right_count, tolerance, 0, True) | ~objective.is_mean
    if not ((is_close | is_tie) & counts_alike).all():
        raise PathRefused("its metrics differ from the reference's")


def reproduces(
    found: Tally, expected: Sequence[float], rounding: float | Floats, is_alike: bool
) -> Mask:
    """For each column, whether a point's value is what another evaluation gave.

    `is_alike` says that both ran on the same kind of hardware.
    """
    tolerance = np.maximum(2 * rounding, 1e-7 if is_alike else 1e-3)
    counts = np.where(found.is_mean, found.counts[0], 1)
    is_tie = _tipped_by_rounding(found.totals[0], expected * counts, counts, tolerance)
    # A value near zero may be the difference of larger ones.
    is_close = np.isclose(found.values[0], expected, tolerance, tolerance / 1000, equal_nan=True)
    return np.asarray(is_close | (is_tie & (counts >= _FEWEST_FOR_A_TIE)))


@np.errstate(all="ignore")
def _tipped_by_rounding(
    ours: Floats, theirs: Floats, counts: Floats, tolerance: float | Floats
) -> Mask:
    """Whether two totals count hits, and differ by no more than a tie or two would explain."""
    are_whole = np.isclose([ours, theirs], np.rint([ours, theirs]), 2e-7, 0).all(0)
    return np.asarray(are_whole & (np.abs(ours - theirs) <= 1.5 + tolerance * counts))


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    finite = expected.isfinite()
    if not finite.any():
        return not found.isfinite().any()
    # A quantile, so that a few huge entries such as masked logits cannot excuse the rest.
    sizes = expected[finite].abs()
    some = sizes[:: len(sizes) // 10_007 + 1]
    scale = float(some.kthvalue(max(1, len(some) * 3 // 4)).values) or float(sizes.max())
    close = torch.isclose(found, expected, tolerance, tolerance * scale)
    return bool(torch.where(finite, close, ~found.isfinite()).all())
