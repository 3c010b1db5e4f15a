"""From a job's [space] and [grid] to a subspace and a grid."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError, listed
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import (
    named_tensors,
    statistics_names,
    vector_like,
)
from landscape_service.evaluate.curvature.eigen import vectors_held
from landscape_service.job import schema
from landscape_service.job.drawing import draw, drawing_of
from landscape_service.job.loading import LoadedJob
from landscape_service.objective.digests import digest
from landscape_service.objective.memory import require_memory, weight_bytes
from landscape_service.spaces.checkpoints import checkpoint_space
from landscape_service.spaces.curve import curve_space
from landscape_service.spaces.curve_file import Curve, read_curve
from landscape_service.spaces.file import as_direction, given_space, read_directions, with_buffers
from landscape_service.spaces.hessian import eigenpairs, hessian_space
from landscape_service.spaces.parameters import parameter_space, point_space
from landscape_service.spaces.pca import pca_space
from landscape_service.spaces.random import random_space
from landscape_service.spaces.selection import Direction
from landscape_service.spaces.span import differing_integers, span_of
from landscape_service.workers.client import Client
from landscape_service.workers.derivatives import checked_layout, with_derivatives

_MARGIN = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """Cheap to make; `build` may be costly.

    Call it before anything else uses the workers, since an inline worker moves the model.
    """

    fingerprint: str
    build: Callable[[Client], Subspace]


def space_recipe(loaded: LoadedJob[schema.SweepJob], is_drawn: bool = False) -> Recipe:
    """A space made of checkpoints also loads its anchor into the model.

    A random one that `is_drawn` is made by the workers, and never comes to the driver.
    """
    job, model, inputs, origin = loaded.job, loaded.model, loaded.inputs, loaded.origin()
    table, axes = job.space, len(job.grid.axes)
    if not axes:
        return Recipe(digest(list(origin)), lambda _: point_space(origin))
    if table.kind == "hessian" or (table.kind == "random" and not is_drawn):
        vectors = vectors_held(axes) if table.kind == "hessian" else axes
        needed, advice = weight_bytes(origin.values()) * vectors, "Move fewer with model.vary."
        require_memory(needed, torch.device("cpu"), "Making the directions", advice)
    if (given := loaded.given.directions) is not None:
        if len(given) != axes:
            raise JobError("Give one direction for each axis. For a line, pass y=None.")
        named = [as_direction(each, model, origin, "The direction") for each in given]
        return _given(loaded, named, None)
    settings = [table.model_dump(exclude={"paths", "path", "restarts"}), list(origin)]
    match table:
        case schema.RandomSpace() if is_drawn:
            drawing = drawing_of(loaded)
            return Recipe(digest(settings), lambda client: client.call(draw, drawing))
        case schema.RandomSpace(seed=seed, normalize=normalize, biases=biases):
            return Recipe(
                digest(settings),
                lambda _: random_space(model, origin, axes, seed, normalize, biases),
            )
        case schema.ParameterSpace(names=names):
            return Recipe(digest(settings), lambda _: parameter_space(model, names))
        case schema.FileSpace():
            directions = read_directions(inputs.paths(table.paths), model, origin, axes)
            return _given(loaded, directions, settings)
        case schema.HessianSpace(which=which, seed=seed, restarts=restarts):
            split = job.curved_split(table.split, "space")

            def build(client: Client) -> Subspace:
                layout = checked_layout(client, list(origin), split)
                log.info("Finding the Hessian's eigenvectors on data.%s.", split)
                find = partial(eigenpairs, axes, which, seed, restarts)
                like = vector_like(origin.values(), torch.device("cpu"))
                return hessian_space(with_derivatives(client, layout, like, find), origin, split)

            return Recipe(digest([settings, split]), build)
        case schema.CurveSpace():
            curve = load_curve(loaded, table.path, axes)
            fingerprint = digest([settings, curve.contents()])
            return Recipe(fingerprint, lambda _: curve_subspace(loaded, curve, axes))
        case _:
            return _between_checkpoints(loaded, inputs.paths(table.paths), settings)


def _between_checkpoints(
    loaded: LoadedJob[schema.SweepJob], paths: Sequence[Path], settings: Any
) -> Recipe:
    job, names = loaded.job, short_names(paths)
    is_pca, axes = job.space.kind == "pca", len(job.grid.axes)
    if len(paths) <= axes or (not is_pca and len(paths) != axes + 1):
        raise JobError(
            f"space.paths gives {len(paths)} checkpoints, and a grid with {axes} axes needs "
            f"{axes + 1}."
        )
    interpolate = job.batchnorm == "interpolate"
    read = partial(loaded.read_state, also_required=statistics_names(loaded.model) * interpolate)
    _load_anchor(loaded, read(paths[-1 if is_pca else 0]))

    def build(client: Client) -> Subspace:
        anchor = {name: tensor.detach() for name, tensor in named_tensors(loaded.model).items()}
        suspects: dict[tuple[str, ...], Path] = {}

        def states() -> Iterator[Mapping[str, Tensor]]:
            for path in paths if is_pca else paths[1:]:
                yield (state := read(path))
                if differing := differing_integers(loaded.model, anchor, state):
                    suspects.setdefault(tuple(differing), path)

        with span_of(loaded.model, loaded.origin(), states(), interpolate) as span:
            for differing, path in suspects.items():
                _require_unused(
                    client, read(path), {name: anchor[name] for name in differing}, path
                )
            if not is_pca:
                return checkpoint_space(span, names)
            log.info("Evaluating the trajectory's %d checkpoints.", len(paths))
            values = client.measure(lambda index: read(paths[index]), len(paths))
            return pca_space(span, names, list(values), axes)

    return Recipe(digest([settings, digest(map(read, paths))]), build)


def _require_unused(
    client: Client, state: Mapping[str, Tensor], integers: Mapping[str, Tensor], path: Path
) -> None:
    """A step counter does no harm. A mask would keep the landmark from being its checkpoint."""
    own, ours = client.measure([state, {**state, **integers}].__getitem__, 2)
    if not np.allclose(list(own.values()), list(ours.values()), 1e-6, 0, equal_nan=True):
        raise JobError(
            f"{path} differs from the other checkpoints in {listed(integers)}, and its loss "
            "depends on that. Integers cannot change along a line: multiply masks into the "
            "weights, or store them as floats."
        )


def _given(
    loaded: LoadedJob[schema.SweepJob], directions: list[Direction], settings: Any
) -> Recipe:
    policy = loaded.job.numerics.batchnorm
    start, moving, logarithmic = with_buffers(loaded.model, loaded.origin(), directions, policy)
    fingerprint = digest(moving if settings is None else [settings, moving])
    return Recipe(fingerprint, lambda _: given_space(start, moving, logarithmic))


def load_curve(loaded: LoadedJob[Any], given: str, axes: int = 1) -> Curve:
    curve = read_curve(path := loaded.inputs.path(given), loaded.model)
    if axes == 2 and len(curve.nodes) > 3:
        raise JobError(
            f"{path} has {len(curve.nodes) - 2} bends, and only a curve with one lies in a plane. "
            "Remove grid.y to sweep along it."
        )
    _load_anchor(loaded, curve.nodes[0])
    return curve


def curve_subspace(loaded: LoadedJob[Any], curve: Curve, axes: int = 1) -> Subspace:
    interpolate = loaded.job.batchnorm == "interpolate"
    with span_of(loaded.model, loaded.origin(), curve.nodes[1:], interpolate) as span:
        return curve_space(span, curve.kind, axes)


def _load_anchor(loaded: LoadedJob[Any], anchor: Mapping[str, Tensor]) -> None:
    """A checkpoint under [model], if there is one, keeps supplying all that does not move."""
    job, model = loaded.job, loaded.model
    fixed: set[str] = set()
    if job.model.checkpoint:
        moving = {id(model.get_parameter(name)) for name in loaded.origin()}
        parameters = model.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in parameters if id(parameter) not in moving}
        fixed.update([] if job.batchnorm == "interpolate" else statistics_names(model))
    loaded.load_state({name: tensor for name, tensor in anchor.items() if name not in fixed})


def short_names(paths: Sequence[Path]) -> list[str]:
    """As few parts from the end of each path as tell them apart."""
    for count in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-count:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def grid_over(table: schema.GridTable, space: Space) -> Grid:
    """Missing bounds cover the landmarks, on a plane with a margin."""
    axes = []
    for name, axis in zip("xy", table.axes, strict=False):
        marks = [landmark[name] for landmark in space.landmarks] or [0.0]
        margin = _MARGIN * (max(marks) - min(marks)) if table.y else 0.0
        low = min(marks) - margin if axis.min is None else axis.min
        high = max(marks) + margin if axis.max is None else axis.max
        axes.append(Axis(float(low), float(high), axis.points))
    if space.curve and (axes[0].min < 0 or axes[0].max > 1):
        raise JobError("grid.x runs along a curve, so it must lie between 0 and 1.")
    return Grid(tuple(axes))
