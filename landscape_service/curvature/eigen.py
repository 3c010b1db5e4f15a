"""The ends of the Hessian's spectrum, by Lanczos iteration with thick restarts.

Lanczos sees a repeated eigenvalue only once, and close ones only late. So when the wanted values
seem to have converged, a short second run searches the rest of the space for any that was missed.
SciPy's `eigsh` does neither that nor stop as soon as it could, and keeps its vectors on the host.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats, Mask
from landscape_service.curvature.derivatives import Derivatives, gaussian

TOLERANCE = 1e-3
"""The relative error within which an eigenvalue has converged."""
_SEARCH_STEPS = 16
"""The most products that one search for a missed eigenvalue takes."""
_MARGIN = 0.05
"""A share of an eigenvalue. If the search finds no other this near, a larger residual will do."""
_MISS = 0.03
"""A random start has less than this of its usual part along an eigenvector once in 40."""
_HINT = 10.0
"""How much more of a neighbour's eigenvector a start has than of any other."""
_NOISE_IN_EPSILONS = 30
"""A vector lies within the basis if no more than this much rounding is left outside."""
_LITTLE_CANCELLATION = 0.7
"""A vector that keeps this share of its length needs no second orthogonalisation."""

# Values near zero lie too densely to be told apart. So the errors of the largest values, and of
# the smallest, are relative to at least these shares of the spectral radius.
_FLOOR_OF_LARGEST = 0.01
_FLOOR_OF_SMALLEST = 0.1


def vectors_held(wanted: int) -> int:
    """How many vectors Lanczos holds for `wanted` eigenvalues: a basis, and its products."""
    return 2 * (2 * wanted + 2 * _SEARCH_STEPS)


@dataclass(frozen=True)
class Eigenpairs:
    """Eigenvalues and their vectors, the largest first. The smallest, if asked for, is last."""

    values: Floats
    residuals: Floats
    converged: Mask
    vectors: Tensor


class _RitzPairs(NamedTuple):
    """The eigenpairs of the Hessian within the basis, in ascending order."""

    values: Floats
    coefficients: Floats
    """A row for each value: its vector, in terms of the basis."""
    wanted: list[int]
    """The indices of those that were asked for, in the order of `Eigenpairs`."""

    @property
    def wanted_values(self) -> Floats:
        return self.values[self.wanted]

    @property
    def spectral_radius(self) -> float:
        return float(np.abs(self.values).max())


class _SpectrumEdge(NamedTuple):
    """A value beyond which the spectrum should hold only wanted eigenvalues."""

    sign: int
    """1 at the upper end of the spectrum, and -1 at the lower."""
    value: float


class Lanczos:
    """Finds the `largest` eigenvalues of a loss's Hessian and, if asked, the smallest one."""

    def __init__(
        self,
        loss: Derivatives,
        largest: int,
        smallest: bool,
        seed: int,
        residual: float | None = None,
    ) -> None:
        """Values converge to 0.1%. Where the vectors matter, give the relative `residual` too."""
        self._loss = loss
        self._largest = largest
        self._smallest = smallest
        self._wanted_count = largest + int(smallest)
        self._residual = residual
        self._generator = torch.Generator().manual_seed(seed)
        self._noise = _NOISE_IN_EPSILONS * torch.finfo(loss.like.dtype).eps
        self._dimension = len(loss.like)
        self._capacity = min(self._dimension, vectors_held(self._wanted_count) // 2)
        self._basis = loss.like.new_empty(self._capacity, self._dimension)
        self._images = loss.like.new_empty(self._capacity, self._dimension)
        """The Hessian's product with each vector of the basis."""
        self._projected = np.zeros((self._capacity, self._capacity))
        """The Hessian within the basis."""
        self._count = 0
        """How many vectors the basis has now."""
        self._products = 0

    @property
    def basis(self) -> Tensor:
        """The orthonormal vectors found so far, as rows."""
        return self._basis[: self._count]

    def known_diagonal(self) -> Tensor:
        """The diagonal of the Hessian, less that of its part that lies outside the basis."""
        diagonal = torch.zeros_like(self._basis[0])
        for vector, image in zip(self.basis, self._images, strict=False):
            diagonal.addcmul_(vector, image + self.outside_basis(image))
        return diagonal

    @property
    def _spans_all(self) -> bool:
        """Whether the basis spans the whole space, which makes its eigenvalues exact."""
        return self._count == self._dimension

    def run(self, most_products: int, hint: Tensor | None = None) -> Eigenpairs:
        """Iterates until the wanted pairs have converged, or `most_products` are spent.

        `hint` holds a neighbouring point's eigenvectors. Raises FloatingPointError at a NaN.
        """
        start = gaussian(self._loss.like, self._generator)
        if hint is not None:
            start = start + _HINT * hint.to(start).sum(0)
        self._extend(start)
        is_complete = self._converge_and_search(most_products)
        ritz = self._ritz()
        residuals = self._residuals()
        return Eigenpairs(
            values=ritz.wanted_values,
            residuals=residuals,
            converged=self._converged(residuals, is_complete),
            vectors=self._combined(ritz.coefficients[ritz.wanted], self._basis),
        )

    def _converge_and_search(self, most_products: int) -> bool:
        """Converges and searches for missed values in turn. Returns whether none is missing."""
        margin = 0.0 if self._residual else _MARGIN
        is_complete = False
        while self._converge(margin, most_products) and not is_complete:
            before = self._ritz()
            is_clear = self._finds_nothing_beyond(margin)
            change = np.abs(self._ritz().wanted_values - before.wanted_values)
            is_unchanged = bool((change <= TOLERANCE * self._scales(before)).all())
            if is_clear and is_unchanged and not self._residual:
                return True
            is_complete = is_clear or (is_unchanged and not margin)
            if not is_clear:
                margin = 0.0
        return is_complete

    def _converged(self, residuals: Floats, is_complete: bool) -> Mask:
        """Which of the wanted pairs have converged."""
        if self._spans_all or (is_complete and not self._residual):
            return np.ones(len(residuals), dtype=bool)
        converged = residuals <= self._residual_limits(0.0)
        if not is_complete:  # Below an unsettled value, the ranks are not known.
            converged[: self._largest] = np.logical_and.accumulate(converged[: self._largest])
        return converged

    def _converge(self, margin: float, most_products: int) -> bool:
        """Extends the basis until every residual is within its limit. Returns whether they are."""
        while not self._spans_all:
            self._make_room(1)
            direction = self._next_direction(margin)
            if direction is None:
                return True
            if self._products >= most_products:
                return False
            self._extend(direction)
        return True

    def _next_direction(self, margin: float) -> Tensor | None:
        """The vector to extend the basis by, or None if every residual is within its limit."""
        if self._count < self._wanted_count:
            return self._images[self._count - 1]
        ritz = self._ritz()
        limits = self._residual_limits(margin)
        # The innermost values are the slowest, so they are looked at first.
        for index, limit in zip(ritz.wanted[::-1], limits[::-1], strict=True):
            residual = self._residual_vector(ritz, index)
            if float(residual.norm()) > limit:
                return residual
        return None

    def _finds_nothing_beyond(self, margin: float) -> bool:
        """Searches outside the basis for a missed eigenvalue. Returns whether it rules one out.

        The search is Lanczos from a fresh start, and its vectors join the basis. An eigenvector at
        an edge would be amplified by the sum of squares of the run's polynomials there. Once that
        is large and none has shown, there is none.
        """
        # With gaps this wide to the rest of the spectrum, the residuals are small enough.
        gaps = self._residuals() ** 2 / (TOLERANCE * self._scales(self._ritz()))
        if not margin:
            gaps *= 0
        edges = self._edges(gaps)
        enough_growth = math.log(self._dimension**0.5 / _MISS)
        self._make_room(_SEARCH_STEPS)
        start = self._count
        while self._count < min(self._dimension, start + _SEARCH_STEPS):
            if self._count == start:
                self._extend(gaussian(self._loss.like, self._generator))
            else:
                self._extend(self._images[self._count - 1])
            block = self._projected[start : self._count, start : self._count]
            values = np.linalg.eigvalsh(block)
            if any((edge.sign * (values - edge.value)).max() >= 0 for edge in edges):
                return False
            if self._log_growth(block, values, edges) > enough_growth:
                return True
        return self._spans_all

    def _log_growth(self, block: Floats, values: Floats, edges: list[_SpectrumEdge]) -> float:
        """The logarithm of the least that a search has amplified an eigenvector at an edge.

        `block` is the Hessian within the search's vectors, and `values` are its eigenvalues.
        """
        next_coupling = float(self.outside_basis(self._images[self._count - 1]).norm())
        couplings = [*np.abs(np.diag(block, 1)), next_coupling]
        log_couplings = np.log(np.maximum(couplings, 1e-300)).sum()
        log_distances = min(np.log(np.abs(edge.value - values)).sum() for edge in edges)
        return float(log_distances - log_couplings)

    def outside_basis(self, vector: Tensor) -> Tensor:
        """The part of a vector that is orthogonal to the basis."""
        return vector - (self.basis @ vector) @ self.basis

    def _extend(self, vector: Tensor) -> None:
        """Adds a vector's new part to the basis, or a random one if it has none, with a product."""
        length = full_length = float(vector.norm())
        if self._count:
            for _ in range(2):
                vector = self.outside_basis(vector)
                length = float(vector.norm())
                if length > _LITTLE_CANCELLATION * full_length:
                    break
        if not length > self._noise * full_length:  # The basis is invariant.
            self._extend(gaussian(vector, self._generator))
            return
        row = self._count
        self._count += 1
        self._products += 1
        self._basis[row] = vector / length
        self._images[row] = self._loss.product(self._basis[row])
        column = (self.basis @ self._images[row]).cpu().numpy()
        if not np.isfinite(column).all():
            raise FloatingPointError
        self._projected[row, : row + 1] = column
        self._projected[: row + 1, row] = column

    def _make_room(self, room: int) -> None:
        """Restarts from the outermost Ritz vectors, unless `room` more vectors already fit."""
        if self._count + room <= self._capacity or self._capacity == self._dimension:
            return
        ritz = self._ritz()
        kept_count = self._capacity - _SEARCH_STEPS - 2
        spare = kept_count - self._wanted_count
        if not self._smallest:
            from_bottom = 0
        elif self._largest:
            from_bottom = 1 + spare // 2
        else:
            from_bottom = 1 + spare
        from_top = kept_count - from_bottom
        kept = [*range(from_bottom), *range(self._count - from_top, self._count)]
        for vectors in (self._basis, self._images):
            vectors[: len(kept)] = self._combined(ritz.coefficients[kept], vectors)
        self._count = len(kept)
        self._projected[: self._count, : self._count] = np.diag(ritz.values[kept])

    def _ritz(self) -> _RitzPairs:
        values, columns = np.linalg.eigh(self._projected[: self._count, : self._count])
        descending = list(reversed(range(self._count)))
        wanted = descending[: self._largest]
        if self._smallest:
            wanted.append(0)
        return _RitzPairs(values, columns.T, wanted)

    def _combined(self, coefficients: Floats, vectors: Tensor) -> Tensor:
        """Linear combinations of the basis's vectors, or of their images."""
        return torch.from_numpy(coefficients.copy()).to(vectors) @ vectors[: self._count]

    def _residual_vector(self, ritz: _RitzPairs, index: int) -> Tensor:
        """H v - value * v, for one Ritz pair."""
        coefficients = ritz.coefficients[index]
        image = self._combined(coefficients, self._images)
        return image - self._combined(ritz.values[index] * coefficients, self._basis)

    def _residuals(self) -> Floats:
        """The length of each wanted pair's residual."""
        ritz = self._ritz()
        return np.array([float(self._residual_vector(ritz, index).norm()) for index in ritz.wanted])

    def _scales(self, ritz: _RitzPairs) -> Floats:
        """What each wanted value's error is relative to: its size, or a floor near zero."""
        floors = np.full(len(ritz.wanted), _FLOOR_OF_LARGEST)
        if self._smallest:
            floors[-1] = _FLOOR_OF_SMALLEST
        return np.asarray(np.maximum(np.abs(ritz.wanted_values), floors * ritz.spectral_radius))

    def _edges(self, gaps: Floats) -> list[_SpectrumEdge]:
        """The edges that leave each wanted value its gap: one for each wanted end, upper first."""
        ritz = self._ritz()
        edges = []
        if self._largest:
            upper_count = len(ritz.wanted) - int(self._smallest)
            lowered = (ritz.wanted_values - gaps)[:upper_count]
            edges.append(_SpectrumEdge(1, float(lowered.min())))
        if self._smallest:
            edges.append(_SpectrumEdge(-1, float(ritz.values[0] + gaps[-1])))
        return edges

    def _residual_limits(self, margin: float) -> Floats:
        """The largest residual that each wanted pair may have, if no other lies within `margin`.

        A value's error is at most residual^2 / gap, and at most the residual.
        """
        ritz = self._ritz()
        if self._residual:
            return np.full(len(ritz.wanted), self._residual * ritz.spectral_radius)
        scales = self._scales(ritz)
        errors = TOLERANCE * scales
        if not margin:
            return errors
        # The innermost wanted value of each end has the margin, and the rest lie further out.
        innermost = [-1]
        if self._largest and self._smallest:
            innermost.append(-2)
        margins = np.zeros(len(scales))
        margins[innermost] = margin * scales[innermost]
        edges = self._edges(margins)
        own_edge = np.full(len(scales), edges[0].value)
        if self._smallest:
            own_edge[-1] = edges[-1].value
        gaps = np.abs(ritz.wanted_values - own_edge)
        return np.asarray(np.maximum(errors, np.sqrt(errors * gaps)))
