"""Which parameters move, and the rules that every space's directions obey."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, listed, suggest
from landscape_service.core.subspace import Stack, compact
from landscape_service.core.tensors import is_zero, wide

Direction = Mapping[str, Tensor]


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `vary` names this tensor, or a module that holds it."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def select(model: nn.Module, vary: Sequence[str] | None = None) -> dict[str, Tensor]:
    """The parameters that `vary` matches under any of their names, in their own dtypes."""
    real = {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if (parameter.is_floating_point() or parameter.is_complex()) and parameter.numel()
    }
    if not real:
        raise JobError("The model has no floating-point parameters, so nothing can move.")
    if vary is not None and not vary:
        raise JobError("model.vary is empty, so nothing would move. Remove it, or name parameters.")
    chosen: set[int] = set()
    for pattern in ["*"] if vary is None else vary:
        names = [n for n in real if matches(n, pattern)]
        if not names:
            raise JobError(
                f"model.vary: '{pattern}' matches no parameter. {suggest(pattern, real)}"
            )
        chosen |= {id(real[name]) for name in names}
    return {
        n: p.detach() if p.is_meta else p.detach().cpu()
        for n, p in model.named_parameters()
        if id(p) in chosen
    }


def stacked(origin: Direction, directions: Sequence[Direction], cause: str) -> dict[str, Stack]:
    """The stack of each tensor that some direction moves. `cause` explains one that is all zero."""
    for axis, direction in zip("xy", directions, strict=False):
        if broken := [name for name, part in direction.items() if not _is_finite(part)]:
            raise JobError(
                f"The {axis} direction is NaN or infinite in {listed(broken)}. Check the weights "
                "that it is made from, or leave them out with model.vary."
            )
        if all(map(is_zero, direction.values())):
            raise JobError(
                f"The {axis} direction is all zero, so the picture would be flat. {cause}"
            )
    stacks: dict[str, Stack] = {}
    for name, start in origin.items():
        zeros = torch.zeros((), dtype=wide(start.dtype), device="cpu").expand_as(start)
        parts = [direction.get(name, zeros).to(zeros) for direction in directions]
        if not all(map(is_zero, parts)):
            stacks[name] = start, *parts
    return compact(stacks)


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())  # The first is quick.


def cosine(first: Direction, second: Direction) -> float:
    def dot(a: Direction, b: Direction) -> float:
        return sum(float(torch.vdot(a[n].flatten(), b[n].flatten()).real) for n in a if n in b)

    return float(dot(first, second) / ((dot(first, first) * dot(second, second)) ** 0.5 or 1))
