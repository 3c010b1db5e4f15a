"""Holds the reference's results at a few points, for a fast path to reproduce."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats, Mask
from landscape_service.core.tally import Tally
from landscape_service.evaluate.path import EvaluationPath, ReferencePath, Refusal

OFF_CENTRE = np.array([0.587, 0.439])
_FEWEST_FOR_A_TIE = 200


def probe_points(ranges: Sequence[tuple[float, float]]) -> Floats:
    """A point inside the ranges that lies on no axis, then the corners."""
    low, high = np.array(ranges, dtype=float).reshape(-1, 2).T
    return np.array([low + (high - low) * OFF_CENTRE[: len(low)], *itertools.product(*ranges)])


class Expectation:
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
        self._span, self._is_mean = span, reference.replica.objective.is_mean
        self.results: list[list[Tensor]] = []
        self.is_finite = True
        for row in rows:
            # Two paths that overflow prove nothing, so such a point is also tried nearer in.
            for share in (0, 0.5, 0.9, 0.99):
                self._rows.append(torch.lerp(row, centre, share))
                self.results.append(reference(self._rows[-1][None], span, excerpts=is_needed))
                if all(excerpt.isfinite().all() for excerpt in self.results[-1][2:]):
                    break
            else:
                self.is_finite = False

    def verify(self, path: EvaluationPath, points_per_call: int, tolerance: float) -> None:
        """Raise a refusal unless `path` gives every sample's outputs, and every metric."""
        if not self.is_finite:
            raise Refusal("the outputs are not finite anywhere near, so nothing can be checked")
        blocks = torch.stack(self._rows).split(points_per_call)
        calls = [path(rows, self._span, excerpts=True) for rows in blocks]
        found = [torch.cat(parts) for parts in zip(*calls, strict=True)]
        for index, expected in enumerate(self.results):
            ours, theirs = [each[index] for each in found], [each[0] for each in expected]
            if len(ours) != len(theirs) or not all(
                agree(*pair, tolerance) for pair in zip(ours[2:], theirs[2:], strict=True)
            ):
                raise Refusal("its outputs differ from the reference's")
            total, count, right_total, right_count = (
                t.cpu().numpy() for t in (*ours[:2], *theirs[:2])
            )
            is_tie = _tipped_by_rounding(total, right_total, right_count, tolerance)
            is_close = np.isclose(total, right_total, tolerance / 2, 0, equal_nan=True)
            counts_alike = np.isclose(count, right_count, tolerance, 0, True) | ~self._is_mean
            if not ((is_close | is_tie) & counts_alike).all():
                raise Refusal("its metrics differ from the reference's")


def reproduces(found: Tally, expected: Sequence[float], rounding: float, is_alike: bool) -> Mask:
    """For each column, whether a point's value is what another evaluation gave.

    `is_alike` says that both ran on the same kind of hardware.
    """
    tolerance = max(2 * rounding, 1e-7 if is_alike else 1e-3)
    counts = np.where(found.is_mean, found.counts[0], 1)
    is_tie = _tipped_by_rounding(found.totals[0], expected * counts, counts, tolerance)
    # A value near zero may be the difference of larger ones.
    is_close = np.isclose(found.values[0], expected, tolerance, tolerance / 1000, equal_nan=True)
    return np.asarray(is_close | (is_tie & (counts >= _FEWEST_FOR_A_TIE)))


@np.errstate(all="ignore")
def _tipped_by_rounding(ours: Floats, theirs: Floats, counts: Floats, tolerance: float) -> Mask:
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
