"""The `file` space: directions that the user made."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.state_dicts import match_state
from landscape_service.checkpoints.weight_files import read_weight_file, require_file
from landscape_service.core.aliases import Tree
from landscape_service.core.errors import JobError, listed
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import statistics_names, wide, widened
from landscape_service.job.space_tables import FileSpace
from landscape_service.objective.digests import digest
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.directions import Direction, cosine, stacked


def builder(table: FileSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of directions that are read from files."""
    loaded = context.loaded
    paths = loaded.inputs.paths(table.paths)
    directions = read_directions(paths, loaded.model, loaded.origin(), context.axes)
    return _builder_of(context, directions, context.settings())


def builder_of_live_directions(context: SpaceContext, given: Sequence[Tree]) -> SubspaceBuilder:
    """The builder of the directions that were handed to `sweep()`."""
    context.require_memory_for(context.axes)
    if len(given) != context.axes:
        raise JobError("Give one direction for each axis. For a line, pass y=None.")
    model, origin = context.loaded.model, context.loaded.origin()
    directions = [as_direction(each, model, origin, "The direction") for each in given]
    return _builder_of(context, directions, None)


def _builder_of(
    context: SpaceContext, directions: Sequence[Direction], settings: object
) -> SubspaceBuilder:
    loaded = context.loaded
    policy = loaded.job.numerics.batchnorm
    origin, steps, logarithmic = with_buffers(loaded.model, loaded.origin(), directions, policy)
    fingerprint = digest(steps if settings is None else [settings, steps])
    return SubspaceBuilder(fingerprint, lambda _: given_space(origin, steps, logarithmic))


def with_buffers(
    model: nn.Module, origin: Direction, directions: Sequence[Direction], batchnorm: str | None
) -> tuple[Direction, list[Direction], frozenset[str]]:
    """Adds the buffers that the directions move to the origin.

    Returns the origin, the directions, and the names of the tensors that now hold logarithms.
    """
    statistics, buffers = statistics_names(model), dict(model.named_buffers())
    moved = list(dict.fromkeys(name for each in directions for name in each if name not in origin))
    if integers := [name for name in moved if not buffers[name].is_floating_point()]:
        raise JobError(
            f"A direction moves {listed(integers)}, and integers cannot move. Leave them out."
        )
    if batchnorm is None and (named := [name for name in moved if name in statistics]):
        raise JobError(
            f"A direction holds BatchNorm statistics ({listed(named, 2)}). Say what becomes of "
            'them: numerics.batchnorm = "interpolate" moves them too, "stored" keeps the '
            'model\'s, and "recompute" measures them at each point.'
        )
    moved = [name for name in moved if name not in statistics or batchnorm == "interpolate"]
    start = {**origin, **{name: widened(buffers[name]).cpu() for name in moved}}
    steps = [{name: part for name, part in each.items() if name in start} for each in directions]
    variances = frozenset(name for name in moved if name in statistics and name.endswith("_var"))
    for name in variances:  # As between checkpoints, so that none is ever negative.
        logarithm = start[name].clamp_min(1e-30).log()
        for step in (each for each in steps if name in each):
            step[name] = (start[name] + step[name]).clamp_min(1e-30).log() - logarithm
        start[name] = logarithm
    return start, list(steps), variances


def given_space(
    origin: Direction, directions: Sequence[Direction], logarithmic: frozenset[str] = frozenset()
) -> Subspace:
    """Makes the space that steps along these directions as they are."""
    stacks = stacked(origin, directions, "Check the direction, and model.vary if it is set.")
    facts = {"cosine": cosine(*directions)} if len(directions) == 2 else {}
    labels = [f"direction {number + 1}" for number in range(len(directions))]
    return Subspace(
        stacks,
        Space("file", labels, [0.0] * len(directions), facts=facts),
        logarithmic.intersection(stacks),
    )


def read_directions(
    paths: Sequence[Path], model: nn.Module, origin: Direction, axes: int
) -> list[Direction]:
    """Reads a direction for each axis, from a file each or from one of Li et al.'s."""
    if len(paths) == 1 and paths[0].suffix in (".h5", ".hdf5"):
        given = [(paths[0], tensors) for tensors in _read_li_format(paths[0], axes)]
    elif len(paths) == axes:
        given = [(path, read_weight_file(path)) for path in paths]
    else:
        raise JobError(
            f"The grid has {axes} axes, but space.paths names {len(paths)} files. Give one "
            "for each."
        )
    return [as_direction(contents, model, origin, str(path)) for path, contents in given]


def as_direction(contents: Tree, model: nn.Module, origin: Direction, source: str) -> Direction:
    """Makes a direction from tensors by name, or by position in the parameters or state dict.

    It has the buffers that are not zero in it too: see `with_buffers`.
    """
    if isinstance(contents, list | tuple):
        orders = [list(dict(model.named_parameters())), list(model.state_dict())]
        names = next((order for order in orders if len(order) == len(contents)), None)
        if names is None:
            raise JobError(
                f"{source} has {len(contents)} tensors, but the model has {len(orders[0])} "
                f"parameters ({listed(orders[0])}). Give one for each."
            )
        contents = dict(zip(names, map(torch.as_tensor, contents), strict=True))
    state = match_state(contents, model, source, required=origin)
    buffers = {
        name: widened(state[name].detach()).cpu()
        for name, _ in model.named_buffers()
        if name in state and not name.endswith("num_batches_tracked") and state[name].any()
    }
    return {
        name: state[name].detach().to("cpu", wide(start.dtype)) for name, start in origin.items()
    } | buffers


def _read_li_format(path: Path, axes: int) -> list[list[Tensor]]:
    """Reads each axis's tensors from an HDF5 file of Li et al.'s tool."""
    try:
        import h5py
    except ImportError as error:
        raise JobError(f"Reading {path} needs h5py: install the `hdf5` extra.") from error
    require_file(path)
    try:
        with h5py.File(path, "r") as file:
            groups = [file[f"{axis}direction"] for axis in "xy"[:axes]]
            return [[torch.as_tensor(g[str(i)][()]) for i in range(len(g))] for g in groups]
    except (OSError, KeyError) as error:
        raise JobError(
            f"{path} is damaged, or is not a direction file with a direction for each of the "
            f"grid's {axes} axes ({error}). Name the file that holds `xdirection`."
        ) from error
