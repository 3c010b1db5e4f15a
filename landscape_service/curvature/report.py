"""Everything that a job's [curvature] asks for, at one point."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from landscape_service.curvature import estimates
from landscape_service.curvature.derivatives import Derivatives, gaussian
from landscape_service.curvature.eigen import Lanczos
from landscape_service.curvature.sharpness import sharpness

_MOST_PRODUCTS = 500
_MORE_FOR_EACH = 50


@dataclass(frozen=True)
class CurvatureRequest:
    split: str
    names: Sequence[str]
    """Of the parameters that may move."""
    eigenvalues: int
    smallest: bool
    trace: bool
    sharpness: float | None
    density: bool
    seed: int

    @property
    def ranks(self) -> list[str]:
        return [*map(str, range(1, self.eigenvalues + 1)), *["min"] * self.smallest]

    @property
    def metrics(self) -> list[str]:
        return [
            *(f"{kind}_{rank}" for kind in ("eigenvalue", "residual") for rank in self.ranks),
            *["eigenvalue_ratio"] * bool(self.eigenvalues and self.smallest),
            *["trace", "trace_error"] * self.trace,
            "gradient_norm",
            *["sharpness"] * bool(self.sharpness),
        ]

    @property
    def columns(self) -> list[str]:
        return [f"{self.split}_{metric}" for metric in self.metrics]


@dataclass(frozen=True)
class CurvatureReport:
    values: list[float]
    """For each of the request's columns. NaN is for what did not converge, or is not defined."""
    vectors: Tensor | None
    density: estimates.Density | None


def report(
    loss: Derivatives, request: CurvatureRequest, hint: Tensor | None = None
) -> CurvatureReport:
    found, lanczos, vectors, density = dict[str, float](), None, None, None
    here, slope = loss.gradient()
    with suppress(FloatingPointError):
        if not (math.isfinite(here) and slope.isfinite().all()):
            raise FloatingPointError
        found["gradient_norm"] = float(slope.norm())
        if ranks := request.ranks:
            lanczos = Lanczos(loss, request.eigenvalues, request.smallest, request.seed)
            pairs = lanczos.run(_MOST_PRODUCTS + _MORE_FOR_EACH * len(ranks), hint)
            values, vectors = np.where(pairs.converged, pairs.values, np.nan), pairs.vectors
            for rank, value, residual in zip(ranks, values, pairs.residuals, strict=True):
                found |= {f"eigenvalue_{rank}": float(value), f"residual_{rank}": float(residual)}
            found["eigenvalue_ratio"] = (
                float(abs(values[-1] / values[0])) if values[0] else math.nan
            )
        if request.trace:
            found["trace"], found["trace_error"] = estimates.trace(loss, request.seed, lanczos)
        del lanczos
        density = estimates.density(loss, request.seed) if request.density else None
        if request.sharpness:  # Last, since it moves the weights, and the kept graphs go.
            top = (
                vectors[0]
                if vectors is not None and request.eigenvalues
                else gaussian(slope, torch.Generator().manual_seed(request.seed))
            )
            found["sharpness"] = sharpness(loss, here, request.sharpness, [slope, top, -top])
    return CurvatureReport(
        [found.get(metric, math.nan) for metric in request.metrics], vectors, density
    )
