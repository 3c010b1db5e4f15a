"""The plane of two of the Hessian's eigenvectors."""

from typing import Literal

import torch

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import from_vector
from landscape_service.curvature.derivatives import Derivatives
from landscape_service.curvature.eigen import Eigenpairs, Lanczos
from landscape_service.curvature.local import HessianLayout
from landscape_service.spaces.directions import Direction, stacked

_PRODUCTS_PER_RESTART = 20
_RESIDUALS = {torch.float32: 1e-3, torch.float64: 1e-9}


def eigenpairs(
    axes: int,
    which: Literal["largest", "extremes"],
    seed: int,
    restarts: int,
    by_differences: bool,
    loss: Derivatives,
) -> Eigenpairs:
    if len(loss.like) < axes:
        raise JobError("One weight has only one Hessian axis. Sweep a line, or widen model.vary.")
    smallest = axes == 2 and which == "extremes"
    residual = _RESIDUALS[torch.float32 if by_differences else loss.like.dtype]
    lanczos = Lanczos(loss, axes - smallest, smallest, seed, residual)
    try:
        pairs = lanczos.run(restarts * _PRODUCTS_PER_RESTART)
    except FloatingPointError:
        raise JobError(
            "The Hessian is not finite at the model's weights, so it has no axes."
        ) from None
    if not pairs.converged.all():
        raise RunError(
            f"The Hessian's eigenvectors did not converge (residuals {pairs.residuals} for "
            f"eigenvalues {pairs.values}). Raise space.restarts, or move fewer parameters."
        )
    return Eigenpairs(pairs.values, pairs.residuals, pairs.converged, pairs.vectors.cpu())


def hessian_space(pairs: Eigenpairs, origin: Direction, layout: HessianLayout) -> Subspace:
    values = pairs.values.tolist()
    labels = [f"Hessian eigenvector (eigenvalue {value:.4g})" for value in values]
    facts = {"eigenvalues": values, "residuals": pairs.residuals.tolist(), "split": layout.split}
    if layout.by_differences:
        facts["by_differences"] = True
    directions = [from_vector(v * v[v.abs().argmax()].sign(), origin) for v in pairs.vectors]
    space = Space("hessian", labels, [0.0] * len(values), isometric=True, facts=facts)
    return Subspace(stacked(origin, directions, ""), space)
