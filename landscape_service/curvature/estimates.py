"""The trace and the spectral density, from random vectors, each with its standard error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.curvature.derivatives import Derivatives
from landscape_service.curvature.eigen import Lanczos

# The trace takes probes until its standard error is this share of it, within these bounds.
_TRACE_ERROR = 0.01
_FEWEST_PROBES = 24
_MOST_PROBES = 100

# The density is the mean of this many Lanczos runs, of this many steps each.
_RUNS = 8
_STEPS = 64
_BREAKDOWN = 1e-6  # A run ends where its next vector is this short, relative to its diagonal.
_BANDWIDTH = 0.01  # Of the spectrum's width.
_DENSITY_POINTS = 1024


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """A tensor of -1 and 1 like `like`, whose values are the same on any device."""
    bits = torch.randint(2, like.shape, generator=generator, device="cpu")
    return bits.to(like).mul_(2).sub_(1)


def _dense_hessian(loss: Derivatives) -> Floats:
    """The whole Hessian, from one product for each weight."""
    units = torch.eye(len(loss.like), dtype=loss.like.dtype, device=loss.like.device)
    rows = [loss.product(unit) for unit in units]
    return torch.stack(rows).double().cpu().numpy()


def trace(
    loss: Derivatives, seed: int, lanczos: Lanczos | None, sizes: Sequence[int] = ()
) -> tuple[Floats, Floats]:
    """The whole trace, then that of each block of these `sizes`, and their standard errors.

    All come from the same products. Most noise would come from the basis of `lanczos`, where the
    Hessian is known exactly, so the probes leave that out.
    """

    def sums(diagonal: Tensor) -> Floats:
        blocks = [diagonal, *diagonal.split(list(sizes))] if sizes else [diagonal]
        return torch.stack([block.sum() for block in blocks]).double().cpu().numpy()

    if len(loss.like) <= _MOST_PROBES:
        exact = sums(torch.from_numpy(np.diag(_dense_hessian(loss)).copy()))
        return exact, np.zeros_like(exact)
    generator = torch.Generator().manual_seed(seed + 1)
    known_part = sums(lanczos.known_diagonal()) if lanczos else 0.0
    samples: list[Floats] = []
    while True:
        probe = _random_signs(loss.like, generator)
        if lanczos:
            image = lanczos.outside_basis(loss.product(lanczos.outside_basis(probe)))
        else:
            image = loss.product(probe)
        samples.append(sums(probe * image) + known_part)
        if len(samples) >= _FEWEST_PROBES:
            means = np.mean(samples, axis=0)
            errors = np.std(samples, axis=0, ddof=1) / len(samples) ** 0.5
            if len(samples) == _MOST_PROBES or not errors[0] > _TRACE_ERROR * abs(means[0]):
                return means, errors


@dataclass(frozen=True)
class Density:
    """The density of the Hessian's eigenvalues, smoothed by a Gaussian. Its integral is 1."""

    eigenvalues: Floats
    """Where it is sampled."""
    values: Floats
    errors: Floats
    bandwidth: float


def density(loss: Derivatives, seed: int) -> Density:
    """The spectral density, by stochastic Lanczos quadrature or, if that is no cheaper, exactly."""
    size = len(loss.like)
    if size <= _RUNS * _STEPS:
        exact = np.linalg.eigvalsh(_dense_hessian(loss)), np.full(size, 1 / size)
        runs = [exact, exact]  # Two equal runs give a standard error of zero.
    else:
        generator = torch.Generator().manual_seed(seed + 2)
        runs = [_quadrature(loss, _random_signs(loss.like, generator)) for _ in range(_RUNS)]
    all_nodes = np.concatenate([nodes for nodes, _ in runs])
    width = _BANDWIDTH * float(np.ptp(all_nodes) or np.abs(all_nodes).max())
    grid = np.linspace(all_nodes.min() - 5 * width, all_nodes.max() + 5 * width, _DENSITY_POINTS)
    by_run = np.array([_smoothed(nodes, weights, grid, width) for nodes, weights in runs])
    errors = by_run.std(0, ddof=1) / len(runs) ** 0.5
    return Density(grid, by_run.mean(0), errors, width)


def _smoothed(nodes: Floats, weights: Floats, grid: Floats, width: float) -> Floats:
    """The weighted sum, on `grid`, of a normal density around each node."""
    distances = (grid[:, None] - nodes) / width
    bumps = np.exp(-(distances**2) / 2)
    return np.asarray(bumps @ weights / (width * np.sqrt(2 * np.pi)))


def _quadrature(loss: Derivatives, start: Tensor) -> tuple[Floats, Floats]:
    """The nodes and weights of the spectrum as one Lanczos run from `start` sees it.

    It holds only three vectors, since an eigenvalue that rounding repeats shares its weight.
    """
    vector = start / start.norm()
    previous = torch.zeros_like(start)
    diagonal: list[float] = []
    off_diagonal = [0.0]
    for _ in range(_STEPS):
        image = loss.product(vector) - off_diagonal[-1] * previous
        diagonal.append(float(vector @ image))
        image.sub_(vector, alpha=diagonal[-1])
        off_diagonal.append(float(image.norm()))
        if not off_diagonal[-1] > _BREAKDOWN * max(map(abs, diagonal)):
            break
        previous = vector
        vector = image / off_diagonal[-1]
    lower_triangle = np.diag(diagonal) + np.diag(off_diagonal[1:-1], -1)
    nodes, eigenvectors = np.linalg.eigh(lower_triangle)
    return nodes, eigenvectors[0] ** 2
