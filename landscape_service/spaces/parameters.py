"""The `parameters` space: axes that are the values of single weights."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, suggest
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import widened
from landscape_service.job.space_tables import ParameterSpace
from landscape_service.objective.digests import digest
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder

_ENTRY = re.compile(r"\s*([^\[\]\s]+)\s*((?:\[\s*-?\d+\s*(?:,\s*-?\d+\s*)*\]\s*)*)")


def builder(table: ParameterSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of an axis for each named weight."""
    model = context.loaded.model
    return SubspaceBuilder(
        digest(context.settings()), lambda _: parameter_space(model, table.names)
    )


def builder_of_no_axes(context: SpaceContext) -> SubspaceBuilder:
    """The builder for a job with no grid, which looks only at the model's own weights."""
    origin = context.loaded.origin()
    return SubspaceBuilder(digest(list(origin)), lambda _: point_space(origin))


def parameter_space(model: nn.Module, names: Sequence[str]) -> Subspace:
    """Makes the space whose coordinates are the values of the weights that `names` give."""
    stacks: dict[str, Tensor] = {}
    centre = []
    for axis, text in enumerate(names, start=1):
        name, weight, index = _locate(model, text)
        if name not in stacks:
            stacks[name] = torch.stack([weight, *[torch.zeros_like(weight)] * len(names)])
        entries = stacks[name].movedim(0, -1)[index]
        if entries[1:].any():
            raise JobError(f"space.names gives the weight {text} twice. Name two different ones.")
        centre.append(float(weight[index]))
        entries[0], entries[axis] = 0, 1
    return Subspace(stacks, Space("parameters", list(names), centre))


def point_space(origin: Mapping[str, Tensor]) -> Subspace:
    """Makes the space with no axis at all, whose one point is the model's own weights."""
    name = min(origin, key=lambda name: origin[name].numel())
    return Subspace({name: widened(origin[name])[None].clone()}, Space("point", [], []))


def _locate(model: nn.Module, text: str) -> tuple[str, Tensor, tuple[int, ...]]:
    """Reads a name such as `weight[0, 1]`, into a parameter's name, its values and an index."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if not (parsed := _ENTRY.fullmatch(text)):
        raise JobError(f"space.names: '{text}' is not a name and an index, such as weight[0, 1].")
    if (parameter := parameters.get(parsed[1])) is None:
        raise JobError(
            f"space.names: no parameter is '{parsed[1]}'. {suggest(parsed[1], parameters)}"
        )
    index, shape = tuple(map(int, re.findall(r"-?\d+", parsed[2]))), parameter.shape
    inside = len(index) <= len(shape) and all(
        -n <= i < n for i, n in zip(index, shape, strict=False)
    )
    if not inside or shape[len(index) :].numel() != 1 or not parameter.is_floating_point():
        raise JobError(
            f"space.names: '{text}' is not one real weight of {parsed[1]}, whose shape is "
            f"{list(shape)}. Give an index in range for each dimension."
        )
    first_name = next(name for name, other in parameters.items() if other is parameter)
    return first_name, widened(parameter.detach()).cpu(), index + (0,) * (len(shape) - len(index))
