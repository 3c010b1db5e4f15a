"""From a job's [space] and [grid] to a subspace and a grid."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from landscape_service.core.errors import JobError, suggest
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace, statistics_names
from landscape_service.evaluate.plain import evaluate_states
from landscape_service.job import schema
from landscape_service.job.fetching import Inputs
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Objective
from landscape_service.spaces.checkpoints import checkpoint_space
from landscape_service.spaces.curve import curve_space
from landscape_service.spaces.curve_file import read_curve
from landscape_service.spaces.file import given_space, read_directions
from landscape_service.spaces.hessian import LANCZOS_VECTORS, hessian_space
from landscape_service.spaces.parameters import parameter_space
from landscape_service.spaces.pca import pca_space
from landscape_service.spaces.random import random_space
from landscape_service.spaces.selection import select
from landscape_service.spaces.span import span_of
from landscape_service.spaces.state_dicts import read_state
from landscape_service.sweeps.budget import require_room_for_directions

_MARGIN = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """Cheap to make; `build` may be costly."""

    fingerprint: str
    build: Callable[[Objective], Subspace]


def space_recipe(job: schema.SweepJob, model: nn.Module, inputs: Inputs) -> Recipe:
    """A space made of checkpoints also loads its anchor into the model."""
    table, axes = job.space, len(job.grid.axes)
    origin = select(model, job.model.vary)
    if not isinstance(table, schema.ParameterSpace):
        vectors = 2 * (LANCZOS_VECTORS + 8) if table.kind == "hessian" else 2 * (axes + 1)
        require_room_for_directions(model, list(origin), vectors)
    settings = [table.model_dump(exclude={"paths", "path", "restarts"}), list(origin)]
    match table:
        case schema.RandomSpace(seed=seed, normalize=normalize, biases=biases):
            return Recipe(
                digest(settings),
                lambda _: random_space(model, origin, axes, seed, normalize, biases),
            )
        case schema.ParameterSpace(names=names):
            return Recipe(digest(settings), lambda _: parameter_space(model, names))
        case schema.FileSpace():
            directions = read_directions(inputs.paths(table.paths), model, origin, axes)
            return Recipe(digest([settings, directions]), lambda _: given_space(origin, directions))
        case schema.HessianSpace(which=which, seed=seed, restarts=restarts):
            split = table.split or ("train" if "train" in job.data else next(iter(job.data)))
            if split not in job.data:
                raise JobError(
                    f"space.split: there is no split '{split}'. {suggest(split, job.data)}"
                )

            def build(objective: Objective) -> Subspace:
                log.info("Finding the Hessian's eigenvectors on data.%s.", split)
                return hessian_space(objective, origin, axes, split, which, seed, restarts)

            return Recipe(digest([settings, split]), build)
        case schema.CurveSpace():
            return _along_curve(job, model, inputs.path(table.path), settings)
        case _:
            return _between_checkpoints(job, model, inputs.paths(table.paths), settings)


def _between_checkpoints(
    job: schema.SweepJob, model: nn.Module, paths: Sequence[Path], settings: Any
) -> Recipe:
    is_pca, axes, interpolate = (
        job.space.kind == "pca",
        len(job.grid.axes),
        job.batchnorm == "interpolate",
    )
    if len(paths) <= axes or (not is_pca and len(paths) != axes + 1):
        raise JobError(
            f"space.paths gives {len(paths)} checkpoints, and a grid with {axes} axes needs "
            f"{axes + 1}."
        )
    moving, names = set(select(model, job.model.vary)), short_names(paths)
    statistics = set(statistics_names(model))

    def read(path: Path) -> dict[str, Tensor]:
        # With `vary`, a file may hold those parameters alone, as an adapter's does.
        required = (
            None if job.model.vary is None else moving | (statistics if interpolate else set())
        )
        return read_state(path, model, job.model.checkpoint_key, required)

    _load_anchor(job, model, read(paths[-1 if is_pca else 0]))

    def states(chosen: Sequence[Path]) -> Iterator[Mapping[str, Tensor]]:
        return map(read, chosen)

    def build(objective: Objective) -> Subspace:
        origin = select(model, job.model.vary)
        with span_of(model, origin, states(paths if is_pca else paths[1:]), interpolate) as span:
            if not is_pca:
                return checkpoint_space(span, names)
            log.info("Evaluating the trajectory's %d checkpoints.", len(paths))
            return pca_space(span, names, list(evaluate_states(objective, states(paths))), axes)

    return Recipe(digest([settings, digest(states(paths))]), build)


def _along_curve(job: schema.SweepJob, model: nn.Module, path: Path, settings: Any) -> Recipe:
    curve, axes = read_curve(path, model), len(job.grid.axes)
    if axes == 2 and len(curve.nodes) > 3:
        raise JobError(
            f"{path} has {len(curve.nodes) - 2} bends, and only a curve with one lies in a plane. "
            "Remove grid.y to sweep along it."
        )
    _load_anchor(job, model, curve.nodes[0])

    def build(_: Objective) -> Subspace:
        origin, interpolate = select(model, job.model.vary), job.batchnorm == "interpolate"
        with span_of(model, origin, curve.nodes[1:], interpolate) as span:
            return curve_space(span, curve.kind, axes)

    return Recipe(digest([settings, curve.contents()]), build)


def _load_anchor(job: schema.SweepJob, model: nn.Module, anchor: Mapping[str, Tensor]) -> None:
    """A checkpoint under [model], if there is one, keeps supplying all that does not move."""
    fixed: set[str] = set()
    if job.model.checkpoint:
        moving = {id(model.get_parameter(name)) for name in select(model, job.model.vary)}
        fixed = {
            n for n, p in model.named_parameters(remove_duplicate=False) if id(p) not in moving
        }
        fixed.update([] if job.batchnorm == "interpolate" else statistics_names(model))
    model.load_state_dict({n: t for n, t in anchor.items() if n not in fixed}, strict=False)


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
