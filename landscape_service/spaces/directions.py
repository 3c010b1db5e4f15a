"""The rules that every space's directions obey."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from landscape_service.core.errors import JobError, listed
from landscape_service.core.stacks import ScaledNoise, Stack, as_tensors_if_small, dense, values_of
from landscape_service.core.tensors import is_zero, row_blocks, wide

_CACHED_ENTRIES = 1 << 18

Direction = Mapping[str, Tensor]
AnyDirection = Mapping[str, Tensor | ScaledNoise]


def stacked(origin: Direction, directions: Sequence[AnyDirection], cause: str) -> dict[str, Stack]:
    """Makes a stack for each tensor that moves. Raises with `cause` if a direction is all zero."""
    for axis, direction in zip("xy", directions, strict=False):
        if broken := [name for name, part in direction.items() if not _is_finite(part)]:
            raise JobError(
                f"The {axis} direction is NaN or infinite in {listed(broken)}. Check the weights "
                "that it is made from, or leave them out with model.vary."
            )
        if all(map(moves_nothing, direction.values())):
            raise JobError(
                f"The {axis} direction is all zero, so the picture would be flat. {cause}"
            )
    stacks: dict[str, Stack] = {}
    for name, start in origin.items():
        zeros = torch.zeros((), dtype=wide(start.dtype), device="cpu").expand_as(start)
        parts = [direction.get(name, zeros) for direction in directions]
        if not all(map(moves_nothing, parts)):
            stacks[name] = start, *(p.to(zeros) if isinstance(p, Tensor) else p for p in parts)
    return as_tensors_if_small(stacks)


def moves_nothing(part: Tensor | ScaledNoise) -> bool:
    """Whether one tensor of a direction is all zero."""
    return is_zero(part.scale if isinstance(part, ScaledNoise) else part)


def _is_finite(part: Tensor | ScaledNoise) -> bool:
    """Whether one tensor of a direction has no NaN and no infinity."""
    tensor = part.scale if isinstance(part, ScaledNoise) else part
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())  # The first is quick.


def cosine(first: AnyDirection, second: AnyDirection) -> float:
    """The cosine of the angle between two directions."""

    def dot(a: AnyDirection, b: AnyDirection) -> float:
        return sum(
            float(torch.vdot(dense(a[n], rows).flatten(), dense(b[n], rows).flatten()).real)
            for n in a
            if n in b
            for rows in row_blocks(values_of(a[n]), _CACHED_ENTRIES)
        )

    return float(dot(first, second) / ((dot(first, first) * dot(second, second)) ** 0.5 or 1))
