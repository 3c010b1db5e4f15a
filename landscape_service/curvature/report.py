"""Everything that a job's [curvature] asks for, at one point."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.layers import column_for
from landscape_service.curvature import estimates
from landscape_service.curvature.derivatives import Derivatives, Preconditioned, gaussian
from landscape_service.curvature.eigen import Eigenpairs, Lanczos
from landscape_service.curvature.sharpness import sharpness

# Lanczos gives up after this many products, and this many more for each wanted eigenvalue.
_MOST_PRODUCTS = 500
_MORE_FOR_EACH = 50


@dataclass(frozen=True)
class CurvatureRequest:
    """Which measures of curvature to take, on which split."""

    split: str
    names: Sequence[str]
    """The parameters that may move."""
    eigenvalues: int
    """How many of the largest eigenvalues to find."""
    smallest: bool
    trace: bool
    sharpness: float | None
    """The radius within which to seek the worst rise of the loss."""
    density: bool
    seed: int
    layers: Mapping[str, int] = field(default_factory=dict)
    """How many entries of a vector each layer has, if their traces are wanted."""
    scale: Tensor | None = None
    """The preconditioner, by which the matrix is multiplied on both sides."""

    @property
    def ranks(self) -> list[str]:
        """The labels of the wanted eigenvalues: "1", "2" and so on, and "min"."""
        ranks = [str(rank) for rank in range(1, self.eigenvalues + 1)]
        if self.smallest:
            ranks.append("min")
        return ranks

    @property
    def metrics(self) -> list[str]:
        """The names of the values that a report holds, in order."""
        metrics = [f"eigenvalue_{rank}" for rank in self.ranks]
        metrics += [f"residual_{rank}" for rank in self.ranks]
        if self.eigenvalues and self.smallest:
            metrics.append("eigenvalue_ratio")
        if self.trace:
            metrics += ["trace", "trace_error"]
        metrics.append("gradient_norm")
        if self.sharpness:
            metrics.append("sharpness")
        return [*metrics, *self.trace_names("")[1:], *self.trace_names("_error")[1:]]

    def trace_names(self, ending: str) -> list[str]:
        """The names of the whole trace and of each layer's, or with "_error" of their errors."""
        return [
            f"trace{ending}",
            *(column_for(f"layer_trace{ending}", name) for name in self.layers),
        ]

    @property
    def columns(self) -> list[str]:
        """The metrics' names in a store, which begin with the split."""
        return [f"{self.split}_{metric}" for metric in self.metrics]


@dataclass(frozen=True)
class CurvatureReport:
    """The curvature at one point."""

    values: list[float]
    """A value for each of the request's columns: NaN if it did not converge, or is not defined."""
    vectors: Tensor | None
    """The eigenvectors, in the order of the request's ranks."""
    density: estimates.Density | None


def report(
    loss: Derivatives, request: CurvatureRequest, hint: Tensor | None = None
) -> CurvatureReport:
    """Measures all that `request` asks for. `hint` holds a neighbouring point's eigenvectors."""
    if request.scale is not None:
        loss = Preconditioned(loss, request.scale)
    measured: dict[str, float] = {}
    lanczos = vectors = density = None
    loss_here, slope = loss.gradient()
    with suppress(FloatingPointError):  # What has not been measured by then is NaN.
        if not (math.isfinite(loss_here) and slope.isfinite().all()):
            raise FloatingPointError
        measured["gradient_norm"] = float(slope.norm())
        if ranks := request.ranks:
            lanczos = Lanczos(loss, request.eigenvalues, request.smallest, request.seed)
            pairs = lanczos.run(_MOST_PRODUCTS + _MORE_FOR_EACH * len(ranks), hint)
            vectors = pairs.vectors
            measured |= _eigenvalue_metrics(pairs, ranks)
        if request.trace:
            traces, errors = estimates.trace(
                loss, request.seed, lanczos, [*request.layers.values()]
            )
            measured.update(zip(request.trace_names(""), traces.tolist(), strict=True))
            measured.update(zip(request.trace_names("_error"), errors.tolist(), strict=True))
        del lanczos  # This frees its basis.
        if request.density:
            density = estimates.density(loss, request.seed)
        if request.sharpness:  # Last, since it moves the weights, and the kept graphs go.
            if vectors is not None and request.eigenvalues:
                direction = vectors[0]
            else:
                direction = gaussian(slope, torch.Generator().manual_seed(request.seed))
            starts = [slope, direction, -direction]
            measured["sharpness"] = sharpness(loss, loss_here, request.sharpness, starts)
    values = [measured.get(metric, math.nan) for metric in request.metrics]
    return CurvatureReport(values, vectors, density)


def _eigenvalue_metrics(pairs: Eigenpairs, ranks: Sequence[str]) -> dict[str, float]:
    """Each rank's eigenvalue and residual by name, and the last value's ratio to the first."""
    values = np.where(pairs.converged, pairs.values, np.nan)
    metrics = {}
    for rank, value, residual in zip(ranks, values, pairs.residuals, strict=True):
        metrics[f"eigenvalue_{rank}"] = float(value)
        metrics[f"residual_{rank}"] = float(residual)
    metrics["eigenvalue_ratio"] = float(abs(values[-1] / values[0])) if values[0] else math.nan
    return metrics
