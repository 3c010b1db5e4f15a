"""From a job's [space] and [grid] to a subspace and a grid."""

import logging
from functools import partial
from typing import Any

import torch

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import (
    vector_like,
)
from landscape_service.curvature.eigen import vectors_held
from landscape_service.curvature.on_workers import checked_layout, with_derivatives
from landscape_service.job import schema
from landscape_service.job.identity import settings_of
from landscape_service.job.loading import LoadedJob
from landscape_service.objective.digests import digest
from landscape_service.objective.memory import require_memory, weight_bytes
from landscape_service.spaces.builder import WRONG_HESSIAN, SubspaceBuilder
from landscape_service.spaces.directions import Direction
from landscape_service.spaces.file import as_direction, given_space, read_directions, with_buffers
from landscape_service.spaces.hessian import eigenpairs, hessian_space
from landscape_service.spaces.on_workers import draw, drawing_of, has_compact_noise
from landscape_service.spaces.parameters import parameter_space, point_space
from landscape_service.spaces.random import random_space
from landscape_service.spaces.through_checkpoints import (
    checkpoint_recipe,
    curve_recipe,
    merge_recipe,
)
from landscape_service.store.store import Store
from landscape_service.workers.client import Client

_MARGIN = 0.2

log = logging.getLogger(__name__)


def space_recipe(
    loaded: LoadedJob[schema.SweepJob], store: Store | None, directions_on_workers: bool
) -> SubspaceBuilder:
    """A space made of checkpoints also loads its anchor into the model.

    A random one that `directions_on_workers` is made by the workers, and never comes to the driver.
    `store` is the one to resume.
    """
    job, model, inputs, origin = loaded.job, loaded.model, loaded.inputs, loaded.origin()
    table, axes = job.space, len(job.grid.axes)
    if not axes:
        return SubspaceBuilder(digest(list(origin)), lambda _: point_space(origin))
    if table.kind == "hessian" or (table.kind == "random" and not directions_on_workers):
        vectors = vectors_held(axes) if table.kind == "hessian" else axes
        needed, advice = weight_bytes(origin.values()) * vectors, "Move fewer with model.vary."
        require_memory(needed, torch.device("cpu"), "Making the directions", advice)
    if (given := loaded.given.directions) is not None:
        if len(given) != axes:
            raise JobError("Give one direction for each axis. For a line, pass y=None.")
        named = [as_direction(each, model, origin, "The direction") for each in given]
        return _given(loaded, named, None)
    settings = [settings_of(table, "paths", "path", "restarts"), list(origin)]
    match table:
        case schema.RandomSpace() if directions_on_workers:
            drawing = drawing_of(loaded, store)
            return SubspaceBuilder(digest(settings), lambda client: client.call(draw, drawing))
        case schema.RandomSpace(seed=seed, normalize=normalize, biases=biases):
            options = seed, normalize, biases, None, has_compact_noise(loaded, store)
            return SubspaceBuilder(
                digest(settings), lambda _: random_space(model, origin, axes, *options)
            )
        case schema.ParameterSpace(names=names):
            return SubspaceBuilder(digest(settings), lambda _: parameter_space(model, names))
        case schema.FileSpace():
            directions = read_directions(inputs.paths(table.paths), model, origin, axes)
            return _given(loaded, directions, settings)
        case schema.HessianSpace(which=which, seed=seed, restarts=restarts):
            split = job.curved_split(table.split, "space")

            def build(client: Client) -> Subspace:
                layout = checked_layout(client, list(origin), split)
                log.info("Finding the Hessian's eigenvectors on data.%s.", split)
                find = partial(eigenpairs, axes, which, seed, restarts, layout.by_differences)
                like = vector_like(origin.values(), torch.device("cpu"))
                return hessian_space(with_derivatives(client, layout, like, find), origin, layout)

            def fault_in(client: Client, _: Store) -> str | None:
                layout = checked_layout(client, list(origin), split)
                return WRONG_HESSIAN if layout.by_differences else None

            return SubspaceBuilder(digest([settings, split]), build, fault_in=fault_in)
        case schema.CurveSpace():
            return curve_recipe(loaded, table.path, settings, axes)
        case schema.MergeSpace(seed=seed):
            return merge_recipe(loaded, inputs.paths(table.paths), settings, seed)
        case _:
            return checkpoint_recipe(loaded, inputs.paths(table.paths), settings)


def _given(
    loaded: LoadedJob[schema.SweepJob], directions: list[Direction], settings: Any
) -> SubspaceBuilder:
    policy = loaded.job.numerics.batchnorm
    start, moving, logarithmic = with_buffers(loaded.model, loaded.origin(), directions, policy)
    fingerprint = digest(moving if settings is None else [settings, moving])
    return SubspaceBuilder(fingerprint, lambda _: given_space(start, moving, logarithmic))


def grid_over(table: schema.GridTable, space: Space) -> Grid:
    """Missing bounds cover the landmarks, on a plane with a margin."""
    axes = []
    for name, axis in zip("xy", table.axes, strict=False):
        marks = [landmark[name] for landmark in space.landmarks] or [0.0]
        marks = [-1.0, 1.0] if space.kind == "merge" and not any(marks) else marks
        margin = _MARGIN * (max(marks) - min(marks)) if table.y else 0.0
        low = min(marks) - margin if axis.min is None else axis.min
        high = max(marks) + margin if axis.max is None else axis.max
        axes.append(Axis(float(low), float(high), axis.points))
    if space.curve and (axes[0].min < 0 or axes[0].max > 1):
        raise JobError("grid.x runs along a curve, so it must lie between 0 and 1.")
    return Grid(tuple(axes))
