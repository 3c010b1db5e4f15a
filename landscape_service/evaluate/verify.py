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
from landscape_service.evaluate.path import EvaluationPath, PathRefused, PathResults, ReferencePath
from landscape_service.objective.objective import Objective

OFF_CENTRE = np.array([0.587, 0.439])
"""Where the first probe lies, as a share of each axis's range."""
ON_ALL_DATA = 4
"""How many times worse the worst rounding may be on all the data than on a few samples."""

_STEPS_TO_THE_CENTRE = 0, 0.5, 0.9, 0.99  # Shares of the way, for a probe that overflows.
_FEWEST_FOR_A_TIE = 200  # Among fewer items, a hit more or less is not put down to rounding.
_LOOSEST_FOR_METRICS = 2**-6  # Half of it is one step of bfloat16.
# The least relative tolerance between two workers, on the same hardware and on different kinds.
_LEAST_TOLERANCE_ALIKE = 1e-7
_LEAST_TOLERANCE_UNALIKE = 1e-3
_ENTRIES_FOR_A_SCALE = 10_007  # About this many entries are sampled to find an output's scale.


def probe_points(ranges: Sequence[tuple[float, float]]) -> Floats:
    """A point inside the ranges that lies on no axis, then the corners."""
    low, high = np.array(ranges, dtype=float).reshape(-1, 2).T
    off_centre = low + (high - low) * OFF_CENTRE[: len(low)]
    return np.array([off_centre, *itertools.product(*ranges)])


class ReferenceOutputs:
    """The reference's tallies and excerpts at some points, and the time of its quickest pass."""

    def __init__(
        self,
        reference: ReferencePath,
        rows: Tensor,
        span: range | None = None,
        with_excerpts: bool = True,
    ) -> None:
        """Without excerpts it has only the tallies at `rows`, and cannot verify a path."""
        self._replica = reference.replica
        self._span = span
        # Neighbours in a call must differ, or a path that mixes them up would pass.
        self._rows: list[Tensor] = []
        self.results: list[PathResults] = []
        self.is_finite = True
        """Whether finite outputs were found at, or on the way in from, every point."""
        self.seconds = math.inf
        subspace = reference.subspace
        centre = subspace.rows(np.array([subspace.space.centre]))[0]
        for row in rows:
            # Two paths that overflow prove nothing, so such a point is also tried nearer in.
            for share in _STEPS_TO_THE_CENTRE:
                _, _, *excerpts = self._add(
                    reference, torch.lerp(row, centre, share), with_excerpts
                )
                if all(excerpt.isfinite().all() for excerpt in excerpts):
                    break
            else:
                self.is_finite = False

    def _add(self, reference: ReferencePath, row: Tensor, with_excerpts: bool) -> PathResults:
        """Evaluates one more point, and keeps its results."""
        call = partial(reference, row[None], self._span, with_excerpts)
        results, seconds = timed(self._replica.device, call)
        self._rows.append(row)
        self.results.append(results)
        self.seconds = min(self.seconds, seconds)
        return results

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
            results, seconds = timed(self._replica.device, call)
            quickest = min(quickest, seconds)
            for index, expected in enumerate(self.results[points]):
                from_this_point = [result[index:] for result in results]
                require_same(self._replica.objective, tolerance, from_this_point, expected)
        return quickest


def require_same(
    objective: Objective, tolerance: float, found: PathResults, expected: PathResults
) -> None:
    """Raises a refusal unless two paths' results agree at their first point."""
    ours = [result[0] for result in found]
    theirs = [result[0] for result in expected]
    excerpt_pairs = zip(ours[2:], theirs[2:], strict=True)
    if len(ours) != len(theirs) or not all(agree(*pair, tolerance) for pair in excerpt_pairs):
        raise PathRefused("its outputs differ from the reference's")
    total, count, right_total, right_count = torch.stack([*ours[:2], *theirs[:2]]).cpu().numpy()
    tolerance = min(tolerance, _LOOSEST_FOR_METRICS)
    is_tie = _tipped_by_rounding(total, right_total, right_count, tolerance)
    is_close = np.isclose(total, right_total, rtol=tolerance / 2, atol=0, equal_nan=True)
    is_count_close = np.isclose(count, right_count, rtol=tolerance, atol=0, equal_nan=True)
    is_count_unused = ~objective.is_mean
    if not ((is_close | is_tie) & (is_count_close | is_count_unused)).all():
        raise PathRefused("its metrics differ from the reference's")


def reproduces(
    found: Tally, expected: Sequence[float], rounding: float | Floats, is_alike: bool
) -> Mask:
    """For each column, whether a point's value is what another evaluation gave.

    `is_alike` says that both ran on the same kind of hardware.
    """
    least_tolerance = _LEAST_TOLERANCE_ALIKE if is_alike else _LEAST_TOLERANCE_UNALIKE
    tolerance = np.maximum(2 * rounding, least_tolerance)
    counts = np.where(found.is_mean, found.counts[0], 1)
    is_tie = _tipped_by_rounding(found.totals[0], expected * counts, counts, tolerance)
    # A value near zero may be the difference of larger ones.
    is_close = np.isclose(
        found.values[0], expected, rtol=tolerance, atol=tolerance / 1000, equal_nan=True
    )
    return np.asarray(is_close | (is_tie & (counts >= _FEWEST_FOR_A_TIE)))


@np.errstate(all="ignore")
def _tipped_by_rounding(
    ours: Floats, theirs: Floats, counts: Floats, tolerance: float | Floats
) -> Mask:
    """Whether two totals count hits, and differ by no more than a tie or two would explain."""
    both = [ours, theirs]
    are_whole_numbers = np.isclose(both, np.rint(both), rtol=2e-7, atol=0).all(0)
    are_near = np.abs(ours - theirs) <= 1.5 + tolerance * counts
    return np.asarray(are_whole_numbers & are_near)


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two tensors are the same but for rounding, and overflow in the same places."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    is_finite = expected.isfinite()
    if not is_finite.any():
        return not found.isfinite().any()
    scale = _typical_size(expected[is_finite])
    is_close = torch.isclose(found, expected, rtol=tolerance, atol=tolerance * scale)
    return bool(torch.where(is_finite, is_close, ~found.isfinite()).all())


def _typical_size(values: Tensor) -> float:
    """The upper quartile of the values' magnitudes, or the largest if that is zero.

    With a quantile, a few huge entries such as masked logits cannot excuse the rest.
    """
    sizes = values.abs()
    sampled = sizes[:: len(sizes) // _ENTRIES_FOR_A_SCALE + 1]
    rank = max(1, len(sampled) * 3 // 4)
    return float(sampled.kthvalue(rank).values) or float(sizes.max())
