"""Local cubic interpolation from one level of an axis to the next.

A global spline would carry a cliff's ringing, or a NaN, across the whole picture.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import make_interp_spline
from scipy.sparse import csr_array

from landscape_service.core.grid import Floats, Integers, Mask

_BITS = np.array([1, 2, 4])


@dataclass(frozen=True)
class Stencil:
    weights: Any
    """A sparse matrix [fine nodes, coarse nodes]."""
    left: Integers
    right: Integers
    """The coarse nodes on either side of each fine one. They are equal where it is one of them."""

    @classmethod
    def between(cls, coarse: Integers, fine: Integers) -> "Stencil":
        left, right = np.searchsorted(coarse, fine, "right") - 1, np.searchsorted(coarse, fine)
        width = (columns := _sources(left, len(coarse))).shape[1]
        # Gaps differ by one at most, so there are only a few patterns.
        offsets = coarse[columns] - fine[:, None]
        gaps = np.diff(offsets)
        keys = (
            offsets[:, 0] * 8 + (gaps - np.diff(coarse).min(initial=fine[-1])) @ _BITS[: width - 1]
        )
        _, examples, which = np.unique(keys, return_index=True, return_inverse=True)
        table = np.array([_weights_at_zero(pattern) for pattern in offsets[examples]])
        starts = np.arange(len(fine) + 1) * width
        shape = len(fine), len(coarse)
        matrix = csr_array((table[which].ravel(), columns.ravel(), starts), shape=shape)
        matrix.eliminate_zeros()
        return cls(matrix, left, right)

    def around(self, places: Integers) -> tuple[Integers, Floats, Mask]:
        """For some fine nodes: coarse ones, their weights, and which of them are adjacent."""
        left, right = self.left[places, None], self.right[places, None]
        coarse = _sources(left[:, 0], self.weights.shape[1])
        weights = self.weights[places[:, None], coarse].toarray()
        return coarse, weights, (coarse == left) | (coarse == right)

    def window(self, span: slice) -> tuple["Stencil", slice]:
        """The stencil of some fine nodes, and the coarse nodes that it needs, with a margin."""
        start = max(int(self.left[span.start]) - 3, 0)
        needed = slice(start, min(int(self.right[span.stop - 1]) + 4, self.weights.shape[1]))
        inside = Stencil(
            self.weights[span, needed], self.left[span] - start, self.right[span] - start
        )
        return inside, needed


def _sources(left: Integers, count: int) -> Integers:
    """The four coarse nodes, of `count`, that each cubic goes through."""
    width = min(4, count)
    return np.asarray(np.clip(left - 1, 0, count - width)[:, None] + np.arange(width))


def _weights_at_zero(offsets: Integers) -> NDArray[Any]:
    if 0 in offsets:
        return np.asarray(offsets == 0, dtype=float)
    return np.asarray(make_interp_spline(offsets, np.eye(len(offsets)), k=len(offsets) - 1)(0))


def interpolated(values: NDArray[Any], down: Stencil, across: Stencil) -> NDArray[Any]:
    return np.asarray(down.weights @ (across.weights @ values.T).T)


def largest_around(values: NDArray[Any], down: Stencil, across: Stencil) -> NDArray[Any]:
    """For each fine node, the largest value at the corners of the coarse cell that holds it."""
    columns = np.maximum(values[:, across.left], values[:, across.right])
    return np.asarray(np.maximum(columns[down.left], columns[down.right]))
