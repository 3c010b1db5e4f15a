"""Local cubic interpolation from one level of an axis to the next.

A global spline would carry a cliff's ringing, or a NaN, across the whole picture.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import make_interp_spline
from scipy.sparse import csr_array

from landscape_service.core.grid import Floats, Integers, Mask

_BITS = np.array([1, 2, 4])  # One for each gap between a cubic's four nodes.
_MARGIN = 3  # The coarse nodes that a window needs on each side, for cubics and for neighbours.

_Scalar = TypeVar("_Scalar", bound=np.generic)


@dataclass(frozen=True)
class Stencil:
    """How each node of a finer level is interpolated from the coarser one, along one axis."""

    weights: csr_array
    """[fine nodes, coarse nodes]"""
    left: Integers
    right: Integers
    """The coarse nodes on either side of each fine one. They are equal where it is one of them."""

    @classmethod
    def between(cls, coarse: Integers, fine: Integers) -> "Stencil":
        """The stencil between two levels, given as their nodes' sorted positions."""
        left = np.searchsorted(coarse, fine, "right") - 1
        right = np.searchsorted(coarse, fine)
        sources = _sources(left, len(coarse))
        width = sources.shape[1]
        offsets = coarse[sources] - fine[:, None]
        # Gaps differ by one at most, so the offsets form only a few patterns, each solved once.
        # A pattern's key is its first offset, and a bit for each gap that is a long one.
        shortest_gap = np.diff(coarse).min(initial=fine[-1])
        long_gaps = np.diff(offsets) - shortest_gap
        keys = offsets[:, 0] * 2 ** len(_BITS) + long_gaps @ _BITS[: width - 1]
        _, examples, pattern_of = np.unique(keys, return_index=True, return_inverse=True)
        by_pattern = np.array([_weights_at_zero(pattern) for pattern in offsets[examples]])
        row_starts = np.arange(len(fine) + 1) * width
        entries = by_pattern[pattern_of].ravel(), sources.ravel(), row_starts
        weights = csr_array(entries, shape=(len(fine), len(coarse)))
        weights.eliminate_zeros()
        return cls(weights, left, right)

    def around(self, places: Integers) -> tuple[Integers, Floats, Mask]:
        """The coarse nodes that some fine ones come from, their weights, and which are adjacent."""
        left = self.left[places, None]
        right = self.right[places, None]
        coarse = _sources(left[:, 0], self.weights.shape[1])
        weights = self.weights[places[:, None], coarse].toarray()
        return coarse, weights, (coarse == left) | (coarse == right)

    def window(self, span: slice) -> tuple["Stencil", slice]:
        """The stencil of some fine nodes, and the coarse nodes that it needs, with a margin."""
        start = max(int(self.left[span.start]) - _MARGIN, 0)
        stop = min(int(self.right[span.stop - 1]) + 1 + _MARGIN, self.weights.shape[1])
        needed = slice(start, stop)
        inside = Stencil(
            self.weights[span, needed], self.left[span] - start, self.right[span] - start
        )
        return inside, needed


def _sources(left: Integers, count: int) -> Integers:
    """The four coarse nodes, of `count`, that each cubic goes through."""
    width = min(4, count)
    first = np.clip(left - 1, 0, count - width)
    return np.asarray(first[:, None] + np.arange(width))


def _weights_at_zero(offsets: Integers) -> Floats:
    """The weight of each node in the value at 0 of the polynomial through nodes at `offsets`."""
    if 0 in offsets:
        return np.asarray(offsets == 0, dtype=float)
    polynomials = make_interp_spline(offsets, np.eye(len(offsets)), k=len(offsets) - 1)
    return np.asarray(polynomials(0))


def interpolated(values: Floats, down: Stencil, across: Stencil) -> Floats:
    """Interpolates a coarse level's values [rows, columns] to the finer level."""
    return np.asarray(down.weights @ (across.weights @ values.T).T)


def largest_around(values: NDArray[_Scalar], down: Stencil, across: Stencil) -> NDArray[_Scalar]:
    """For each fine node, the largest value at the corners of the coarse cell that holds it."""
    columns = np.maximum(values[:, across.left], values[:, across.right])
    return np.asarray(np.maximum(columns[down.left], columns[down.right]))
