"""The `hessian` space: the plane of two of the Hessian's eigenvectors."""

import logging
from functools import partial
from typing import Literal

import torch

from landscape_service.core.errors import JobError, RunError
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import from_vector, vector_like
from landscape_service.curvature.derivatives import Derivatives
from landscape_service.curvature.eigen import Eigenpairs, Lanczos, vectors_held
from landscape_service.curvature.local import HessianLayout
from landscape_service.curvature.on_workers import checked_layout, with_derivatives
from landscape_service.job.space_tables import HessianSpace
from landscape_service.objective.digests import digest
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.directions import Direction, stacked
from landscape_service.store.store import Store
from landscape_service.workers.client import Client

WRONG_HESSIAN = "an earlier release made it from second derivatives that are wrong for this loss"

_PRODUCTS_PER_RESTART = 20
_RESIDUALS = {torch.float32: 1e-3, torch.float64: 1e-9}


log = logging.getLogger(__name__)


def builder(table: HessianSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of the Hessian's eigenvectors at the model's own weights."""
    context.require_memory_for(vectors_held(context.axes))
    origin = context.loaded.origin()
    split = context.loaded.job.curved_split(table.split, "space")

    def build(client: Client) -> Subspace:
        layout = checked_layout(client, list(origin), split)
        log.info("Finding the Hessian's eigenvectors on data.%s.", split)
        options = context.axes, table.which, table.seed, table.restarts, layout.by_differences
        like = vector_like(origin.values(), torch.device("cpu"))
        pairs = with_derivatives(client, layout, like, partial(eigenpairs, *options))
        return hessian_space(pairs, origin, layout)

    def fault_in(client: Client, _: Store) -> str | None:
        layout = checked_layout(client, list(origin), split)
        return WRONG_HESSIAN if layout.by_differences else None

    return SubspaceBuilder(
        digest([context.settings(), split]), build, fault_in=fault_in, made_from=[split]
    )


def eigenpairs(
    axes: int,
    which: Literal["largest", "extremes"],
    seed: int,
    restarts: int,
    by_differences: bool,
    loss: Derivatives,
) -> Eigenpairs:
    """Finds an eigenvector for each axis. Raises if they are not finite, or do not converge."""
    if len(loss.like) < axes:
        raise JobError("One weight has only one Hessian axis. Sweep a line, or widen model.vary.")
    smallest = axes == 2 and which == "extremes"
    residual = _RESIDUALS[torch.float32 if by_differences else loss.like.dtype]
    lanczos = Lanczos(loss, 1 if smallest else axes, smallest, seed, residual)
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
    """Makes the eigenvectors the axes, each signed so that its largest entry is positive."""
    values = pairs.values.tolist()
    labels = [f"Hessian eigenvector (eigenvalue {value:.4g})" for value in values]
    facts = {"eigenvalues": values, "residuals": pairs.residuals.tolist(), "split": layout.split}
    if layout.by_differences:
        facts["by_differences"] = True
    directions = [from_vector(v * v[v.abs().argmax()].sign(), origin) for v in pairs.vectors]
    space = Space("hessian", labels, [0.0] * len(values), isometric=True, facts=facts)
    return Subspace(stacked(origin, directions, ""), space)
