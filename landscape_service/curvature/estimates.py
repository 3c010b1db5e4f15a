"""The trace and the spectral density, from random vectors, each with its standard error."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.curvature.derivatives import Derivatives
from landscape_service.curvature.eigen import Lanczos

_FEWEST_PROBES, _MOST_PROBES = 24, 100
_TRACE_ERROR = 0.01
_RUNS, _STEPS = 8, 64
_BANDWIDTH = 0.01  # Of the spectrum's width.
_DENSITY_POINTS = 1024


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator, device="cpu").to(like).mul_(2).sub_(1)


def _dense(loss: Derivatives) -> Floats:
    units = torch.eye(len(loss.like), dtype=loss.like.dtype, device=loss.like.device)
    return torch.stack(list(map(loss.product, units))).double().cpu().numpy()


def trace(loss: Derivatives, seed: int, lanczos: Lanczos | None) -> tuple[float, float]:
    """Hutchinson's. What Lanczos has seen is known exactly, and most noise would be there."""
    if len(loss.like) <= _MOST_PROBES:
        return float(np.trace(_dense(loss))), 0.0
    generator, samples = torch.Generator().manual_seed(seed + 1), list[float]()
    while True:
        probe = _signs(loss.like, generator)
        if lanczos:
            probe -= (lanczos.basis @ probe) @ lanczos.basis
        samples.append(float(probe @ loss.product(probe)) + (lanczos.trace if lanczos else 0))
        if len(samples) >= _FEWEST_PROBES:
            mean, error = np.mean(samples), np.std(samples, ddof=1) / len(samples) ** 0.5
            if len(samples) == _MOST_PROBES or not error > _TRACE_ERROR * abs(mean):
                return float(mean), float(error)


@dataclass(frozen=True)
class Density:
    """Of the eigenvalues, smoothed by a Gaussian. Its integral is 1."""

    eigenvalues: Floats
    values: Floats
    errors: Floats
    bandwidth: float


def density(loss: Derivatives, seed: int) -> Density:
    """By stochastic Lanczos quadrature, or exactly where that takes no more products."""
    if (size := len(loss.like)) <= _RUNS * _STEPS:
        runs = [(np.linalg.eigvalsh(_dense(loss)), np.full(size, 1 / size))] * 2
    else:
        generator = torch.Generator().manual_seed(seed + 2)
        runs = [_quadrature(loss, _signs(loss.like, generator)) for _ in range(_RUNS)]
    nodes = np.concatenate([run[0] for run in runs])
    width = _BANDWIDTH * float(np.ptp(nodes) or np.abs(nodes).max())
    grid = np.linspace(nodes.min() - 5 * width, nodes.max() + 5 * width, _DENSITY_POINTS)
    bumps = (np.exp(-(((grid[:, None] - at) / width) ** 2) / 2) @ weights for at, weights in runs)
    each = np.array(list(bumps)) / (width * np.sqrt(2 * np.pi))
    return Density(grid, each.mean(0), each.std(0, ddof=1) / len(runs) ** 0.5, width)


def _quadrature(loss: Derivatives, start: Tensor) -> tuple[Floats, Floats]:
    """Three vectors do, since an eigenvalue that rounding repeats shares its weight."""
    vector, before = start / start.norm(), torch.zeros_like(start)
    diagonal, beside = list[float](), [0.0]
    for _ in range(_STEPS):
        image = loss.product(vector) - beside[-1] * before
        diagonal.append(float(vector @ image))
        beside.append(float(image.sub_(vector, alpha=diagonal[-1]).norm()))
        if not beside[-1] > 1e-6 * max(map(abs, diagonal)):
            break
        vector, before = image / beside[-1], vector
    nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside[1:-1], -1))
    return nodes, vectors[0] ** 2
