"""The ends of the Hessian's spectrum, by Lanczos iteration with thick restarts.

Lanczos sees a repeated eigenvalue only once, and close ones only late. So when the wanted values
seem to have converged, a short second run searches the rest of the space for any that was missed.
SciPy's `eigsh` does neither that nor stop as soon as it could, and keeps its vectors on the host.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats, Mask
from landscape_service.curvature.derivatives import Derivatives, gaussian

TOLERANCE = 1e-3
_SEARCH_STEPS = 16
_MARGIN = 0.05
"""Of an eigenvalue. If the search finds nothing this near, a larger residual is good enough."""
_MISS = 0.03
"""A random start has less than this of its usual part along an eigenvector once in 40."""
_HINT = 10.0  # How much more of a neighbour's eigenvector a start has than of any other.


def vectors_held(wanted: int) -> int:
    """A basis, and the Hessian's product with it."""
    return 2 * (2 * wanted + 2 * _SEARCH_STEPS)


@dataclass(frozen=True)
class Eigenpairs:
    """The largest first. The smallest, if it was asked for, is last."""

    values: Floats
    residuals: Floats
    converged: Mask
    vectors: Tensor


class Lanczos:
    def __init__(
        self,
        loss: Derivatives,
        largest: int,
        smallest: bool,
        seed: int,
        residual: float | None = None,
    ) -> None:
        """Values converge to 0.1%. Where the vectors matter, give the relative `residual` too."""
        self._loss, self._largest, self._smallest, self._residual = (
            loss,
            largest,
            smallest,
            residual,
        )
        self._generator, size = torch.Generator().manual_seed(seed), len(loss.like)
        room = min(size, vectors_held(largest + smallest) // 2)
        self._basis, self._images = loss.like.new_empty(room, size), loss.like.new_empty(room, size)
        self._projected, self._count, self._products = np.zeros((room, room)), 0, 0
        self._noise = 30 * torch.finfo(loss.like.dtype).eps

    @property
    def basis(self) -> Tensor:
        return self._basis[: self._count]

    @property
    def trace(self) -> float:
        """Within the basis."""
        return float(np.trace(self._projected[: self._count, : self._count]))

    def _extend(self, vector: Tensor) -> float:
        """Adds its part outside the basis, and returns that part's length."""
        length = before = float(vector.norm())
        for _ in range(2 if self._count else 0):
            vector = vector - (self.basis @ vector) @ self.basis
            length = float(vector.norm())
            if length > 0.7 * before:
                break
        if not length > self._noise * before:  # The basis is invariant.
            self._extend(gaussian(vector, self._generator))
            return 0.0
        at, self._count, self._products = self._count, self._count + 1, self._products + 1
        self._basis[at] = vector / length
        self._images[at] = self._loss.product(self._basis[at])
        column = (self.basis @ self._images[at]).cpu().numpy()
        if not np.isfinite(column).all():
            raise FloatingPointError
        self._projected[at, : at + 1] = self._projected[: at + 1, at] = column
        return length

    def _ritz(self) -> tuple[Floats, Floats, list[int]]:
        """The values, their coefficients as rows, and which of them are wanted."""
        values, columns = np.linalg.eigh(self._projected[: self._count, : self._count])
        wanted = list(range(self._count))[::-1][: self._largest] + [0] * self._smallest
        return values, columns.T, wanted

    def _mixed(self, coefficients: Floats, vectors: Tensor) -> Tensor:
        return torch.from_numpy(coefficients.copy()).to(vectors) @ vectors[: self._count]

    def _residual_of(self, value: float, coefficients: Floats) -> Tensor:
        return self._mixed(coefficients, self._images) - self._mixed(
            value * coefficients, self._basis
        )

    def _scales(self, values: Floats, wanted: list[int]) -> Floats:
        """What each error is relative to. Values near zero lie too densely to be told apart."""
        floors = np.array([0.01] * (len(wanted) - self._smallest) + [0.1] * self._smallest)
        return np.asarray(np.maximum(np.abs(values[wanted]), floors * np.abs(values).max()))

    def _edges(self, gaps: Floats) -> list[tuple[int, float]]:
        """For each end, its sign and the value that leaves each wanted one its gap."""
        values, _, wanted = self._ritz()
        count = len(wanted) - self._smallest
        upper = [(1, float((values[wanted] - gaps)[:count].min()))] if count else []
        return upper + [(-1, float(values[0] + gaps[-1]))] * self._smallest

    def _residuals(self) -> Floats:
        values, coefficients, wanted = self._ritz()
        return np.array(
            [float(self._residual_of(values[i], coefficients[i]).norm()) for i in wanted]
        )

    def _limits(self, margin: float) -> Floats:
        """On each residual. An error is at most residual^2 / gap, and at most the residual."""
        values, _, wanted = self._ritz()
        if self._residual:
            return np.full(len(wanted), self._residual * np.abs(values).max())
        scales = self._scales(values, wanted)
        innermost = np.isin(range(len(wanted)), [len(wanted) - 1, len(wanted) - 1 - self._smallest])
        errors, ends = TOLERANCE * scales, self._edges(margin * scales * innermost)
        edges = [ends[0][1]] * (len(wanted) - self._smallest) + [ends[-1][1]] * self._smallest
        gaps = np.abs(values[wanted] - edges) * bool(margin)
        return np.asarray(np.maximum(errors, np.sqrt(errors * gaps)))

    def _restart(self, room: int) -> None:
        """Leaves at least this much room."""
        if self._count + room <= len(self._basis) or len(self._basis) == len(self._loss.like):
            return
        values, coefficients, _ = self._ritz()
        spare = len(self._basis) - _SEARCH_STEPS - 2 - self._largest - self._smallest
        low = (1 + (spare // 2 if self._largest else spare)) * self._smallest
        high = len(self._basis) - _SEARCH_STEPS - 2 - low
        kept = [*range(low), *range(self._count - high, self._count)]
        for vectors in (self._basis, self._images):
            vectors[: len(kept)] = self._mixed(coefficients[kept], vectors)
        self._count = len(kept)
        self._projected[: self._count, : self._count] = np.diag(values[kept])

    def _converge(self, margin: float, most: int) -> bool:
        while self._count < len(self._loss.like):
            self._restart(1)
            values, coefficients, wanted = self._ritz()
            following = (
                self._images[self._count - 1]
                if self._count < self._largest + self._smallest
                else None
            )
            # The innermost values are the slowest, so they are looked at first.
            for index, limit in list(zip(wanted, self._limits(margin), strict=True))[::-1]:
                if following is None:
                    residual = self._residual_of(values[index], coefficients[index])
                    following = residual if float(residual.norm()) > limit else None
            if following is None:
                return True
            if self._products >= most:
                return False
            self._extend(following)
        return True

    def _nothing_beyond(self, margin: float) -> bool:
        """Lanczos from a fresh start, outside the basis. Its vectors join the basis.

        An eigenvector at an edge would be amplified by the sum of squares of the run's polynomials
        there. Once that is large and none has shown, there is none.
        """
        values, _, wanted = self._ritz()
        gaps = self._residuals() ** 2 / (TOLERANCE * self._scales(values, wanted))
        ends, size = self._edges(gaps * bool(margin)), len(self._loss.like)
        self._restart(_SEARCH_STEPS)
        start = self._count
        while self._count < min(size, start + _SEARCH_STEPS):
            fresh = self._count == start
            self._extend(
                gaussian(self._loss.like, self._generator)
                if fresh
                else self._images[self._count - 1]
            )
            block = self._projected[start : self._count, start : self._count]
            found, image = np.linalg.eigvalsh(block), self._images[self._count - 1]
            if any((sign * (found - edge)).max() >= 0 for sign, edge in ends):
                return False
            outside = float((image - (self.basis @ image) @ self.basis).norm())
            steps = np.log(np.maximum([*np.abs(np.diag(block, 1)), outside], 1e-300)).sum()
            growth = min(np.log(np.abs(edge - found)).sum() for _, edge in ends) - steps
            if growth > math.log(size**0.5 / _MISS):
                return True
        return self._count == size

    def run(self, most_products: int, hint: Tensor | None = None) -> Eigenpairs:
        """`hint` are a neighbouring point's vectors. Raises FloatingPointError at a NaN."""
        start = gaussian(self._loss.like, self._generator)
        self._extend(start if hint is None else start + _HINT * hint.to(start).sum(0))
        margin, is_complete = 0.0 if self._residual else _MARGIN, False
        while self._converge(margin, most_products) and not is_complete:
            values, _, wanted = self._ritz()
            is_clear, after = self._nothing_beyond(margin), self._ritz()
            change = np.abs(after[0][after[2]] - values[wanted])
            is_unchanged = (change <= TOLERANCE * self._scales(values, wanted)).all()
            if is_clear and is_unchanged and not self._residual:
                is_complete = True
                break
            is_complete, margin = is_clear or (not margin and bool(is_unchanged)), margin * is_clear
        values, coefficients, wanted = self._ritz()
        residuals = self._residuals()
        is_exact = self._count == len(self._loss.like)
        converged = np.asarray(is_exact | is_complete | (residuals <= self._limits(0.0)))
        if not (is_complete or is_exact):  # Below an unsettled value, the ranks are not known.
            converged[: self._largest] = np.logical_and.accumulate(converged[: self._largest])
        if self._residual:
            converged &= is_exact | (residuals <= self._limits(0.0))
        return Eigenpairs(
            values[wanted], residuals, converged, self._mixed(coefficients[wanted], self._basis)
        )
