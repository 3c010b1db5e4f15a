"""A stack holds one tensor's origin, and then its part of each direction.

A small stack is one tensor. A large one is a tuple of terms, each as compact as it can be.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.tensors import RowIndex, wide, widened


@dataclass(frozen=True)
class ScaledNoise:
    """A random direction: integers of 8 bits, times a scale for each filter."""

    values: Tensor
    scale: Tensor
    """The scales, which broadcast against `values`."""

    def scale_of(self, rows: RowIndex) -> Tensor:
        """The scales that broadcast against these rows of `values`."""
        return self.scale[rows] if self.scale.ndim and len(self.scale) > 1 else self.scale


@dataclass(frozen=True)
class Endpoint:
    """A checkpoint in its published dtype, which stands for its offset from the origin."""

    values: Tensor
    loading: Tensor
    """How much of that offset each direction holds."""


Term = Tensor | ScaledNoise | Endpoint
LargeStack = tuple[Tensor, *tuple[Term, ...]]
Stack = Tensor | LargeStack


def values_of(term: Term) -> Tensor:
    """The tensor that takes the term's memory, and has the shape of the weights."""
    return term if isinstance(term, Tensor) else term.values


def dense(term: Tensor | ScaledNoise, rows: RowIndex = ...) -> Tensor:
    """Some rows of a term, in float32 at least."""
    if isinstance(term, Tensor):
        return widened(term[rows])
    return term.values[rows] * term.scale_of(rows)


def placed(term: Term, place: Callable[[Tensor], Tensor], device: torch.device) -> Term:
    """The term with its values wherever `place` puts them, and the rest of it on `device`."""
    if isinstance(term, Tensor):
        return place(term)
    if isinstance(term, ScaledNoise):
        return replace(term, values=place(term.values), scale=term.scale.to(device))
    return replace(term, values=place(term.values), loading=term.loading.to(device))


def dtype_of(stack: Stack) -> torch.dtype:
    """The dtype in which a stack's weights are formed."""
    return wide(stack[0].dtype)


def formed_rows(
    stack: LargeStack, coefficients: Tensor, rows: RowIndex, with_origin: bool = True
) -> Tensor:
    """Some rows of origin + coefficients @ directions, on the device of the coefficients."""

    def fetched(values: Tensor) -> Tensor:
        is_pinned = values.device != coefficients.device and values.is_pinned()
        return values[rows].to(coefficients.device, non_blocking=is_pinned)

    origin = fetched(stack[0])
    total = origin.to(dtype_of(stack), copy=True)
    if not with_origin:
        total.zero_()
    for term, coefficient in zip(stack[1:], coefficients, strict=True):
        step = fetched(values_of(term))
        if isinstance(term, ScaledNoise):
            coefficient = coefficient * term.scale_of(rows)
        elif isinstance(term, Endpoint):
            step = widened(step) - origin
            coefficient = (coefficients * term.loading).sum()
        total.addcmul_(step, coefficient)
    return total


def as_tensor(stack: Stack, device: torch.device | None = None) -> Tensor:
    """The whole stack as one tensor, in float32 at least."""
    if isinstance(stack, Tensor):
        return stack.to(device)
    device = device or stack[0].device
    units = torch.eye(len(stack) - 1, dtype=dtype_of(stack).to_real(), device=device)
    directions = [formed_rows(stack, unit, ..., with_origin=False) for unit in units]
    return torch.stack([widened(stack[0].to(device)), *directions])


def as_terms(stack: Stack) -> LargeStack:
    """A stack in the form of a large one: a tuple of terms."""
    if isinstance(stack, tuple):
        return stack
    origin, *directions = stack.unbind()
    return origin, *directions


def dense_bytes(stacks: Mapping[str, Stack]) -> int:
    """The memory that the stacks would take as tensors."""
    return sum(len(s) * s[0].numel() * dtype_of(s).itemsize for s in stacks.values())


def held_bytes(stacks: Mapping[str, Stack]) -> int:
    """The memory that the stacks take as they are."""
    return sum(values_of(term).nbytes for stack in stacks.values() for term in stack)


def as_tensors_if_small(stacks: Mapping[str, Stack]) -> dict[str, Stack]:
    """The stacks as tensors if together they are small, and otherwise all as tuples of terms."""
    if dense_bytes(stacks) > LARGE_BYTES:
        return {name: as_terms(stack) for name, stack in stacks.items()}
    return {name: as_tensor(stack) for name, stack in stacks.items()}


def affine(row: Tensor, stack: Tensor) -> Tensor:
    """The combination of `stack`'s entries that `row`, which is (1, *coefficients), gives."""
    row = row.to(stack.dtype)
    if stack.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        # TF32 has ten bits, which would round small steps away.
        return (row.reshape(-1, *[1] * (stack.ndim - 1)) * stack).sum(0)
    return (row @ stack.reshape(len(stack), -1)).reshape(stack.shape[1:])
