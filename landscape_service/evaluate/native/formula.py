"""A chain of elementwise operations in one pass over memory, alone or at the end of a layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.functions import COSTLY, ELEMENTWISE
from landscape_service.evaluate.native.language import (
    Buffer,
    Index,
    Pointer,
    Value,
    loop,
    shared_loop,
    spread,
    vectors,
)
from landscape_service.evaluate.native.memory import floats
from landscape_service.torch_internals import into_vmap, is_vmapped, out_of_vmap

_ENTRIES_AT_ONCE = 1 << 13


class Slot(NamedTuple):
    """Counts through the operands, and then through the steps' results."""

    number: int


class Step(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, eq=False)
class Formula:
    steps: tuple[Step, ...]

    def __call__(self, *operands: Value) -> Value:
        values = list(operands)
        for operation, args, kwargs in self.steps:
            given = [values[a.number] if isinstance(a, Slot) else a for a in args]
            values.append(ELEMENTWISE[operation](*given, **dict(kwargs)))
        return values[-1]

    @property
    def is_costly(self) -> bool:
        return any(step.operation in COSTLY for step in self.steps)


formula_of = cache(Formula)
"""Equal steps give one object, which is quick to look kernels up by."""
IDENTITY = formula_of(())


class Output(NamedTuple):
    """Where a layer's values go, by way of a formula whose first operand they are."""

    target: Buffer
    formula: Formula
    others: Sequence[Buffer]

    @classmethod
    def of(
        cls, target: Tensor, formula: Formula = IDENTITY, others: Sequence[Tensor] = ()
    ) -> "Output":
        return cls(target, formula, [_laid_out_as(target, each) for each in others])

    def finished(self, offset: Value, value: Value) -> Value:
        return self.formula(value, *((each + offset).load(value.lanes) for each in self.others))

    @property
    def _waits(self) -> bool:
        """Such a formula would push a product's sums out of the registers, or keep them waiting."""
        return self.formula.is_costly or len(self.others) > 1

    def prefetch(self, offset: Value) -> None:
        for each in self.target, *self.others:
            (each + offset).prefetch()

    def begin(self, offset: Value, value: Value) -> None:
        (self.target + offset).store(value if self._waits else self.finished(offset, value))

    def complete(self, start: Value, stop: Value) -> None:
        for offset, lanes in vectors(stop, start) if self._waits else ():
            place = self.target + offset
            # Otherwise LLVM may mask out the lanes that stay as they are, which is slow.
            place.store(self.finished(offset, place.load(lanes)), is_volatile=True)


def _laid_out_as(target: Tensor, operand: Tensor) -> Tensor:
    is_alike = operand.shape == target.shape and operand.stride() == target.stride()
    return operand if is_alike else torch.empty_like(target).copy_(operand)


def elementwise(formula: Formula, *operands: Tensor, in_place: bool = False) -> Tensor:
    """The operands broadcast. The result is laid out like the first that has its size.

    `in_place` says that the first has that size, and may be overwritten.
    """
    if any(map(is_vmapped, operands)):
        rank = max(each.ndim for each in operands)
        plain = [
            out_of_vmap(each[(None,) * (rank - each.ndim)]) if is_vmapped(each) else each
            for each in operands
        ]
        return into_vmap(elementwise(formula, *plain), 0)
    walk = _walk(tuple([(each.shape, each.stride()) for each in operands]))
    target = operands[0]
    if not (in_place and target.stride() == walk.strides):
        target = floats(math.prod(walk.shape)).as_strided(walk.shape, walk.strides)
    if walk.crossing:
        return elementwise(
            formula,
            *(
                _laid_out_as(target, each) if index in walk.crossing else each
                for index, each in enumerate(operands)
            ),
        )
    _elementwise((target, *operands), walk.axes, walk.at_once, walk.advance, formula)
    return target


class _Walk(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    axes: list[list[int]]
    """The length of each, and then the result's stride and the operands'."""
    at_once: int
    """Of the outermost axis."""
    advance: tuple[bool, ...]
    """Whether each operand does along the innermost axis."""
    crossing: set[int]
    """The operands whose neighbours along that axis are not neighbours in memory."""


@lru_cache(4096)
def _walk(layouts: tuple[tuple[torch.Size, tuple[int, ...]], ...]) -> _Walk:
    """Through the result's memory in order, over as few axes as will do."""
    shape = np.broadcast_shapes(*(lengths for lengths, _ in layouts))
    operands = [
        [0] * (len(shape) - len(lengths))
        + [stride * (length != 1) for length, stride in zip(lengths, strides, strict=True)]
        for lengths, strides in layouts
    ]
    leader = max(operands, key=np.count_nonzero)
    order = sorted(range(len(shape)), key=lambda dim: (leader[dim] or math.inf, -dim))
    strides, size = [0] * len(shape), 1
    axes: list[list[int]] = []
    for dim in order:
        strides[dim], size = size, size * shape[dim]
        steps = [strides[dim], *(each[dim] for each in operands)]
        if axes and steps == [axes[0][0] * step for step in axes[0][1:]]:
            axes[0][0] *= shape[dim]
        elif shape[dim] != 1:
            axes.insert(0, [shape[dim], *steps])
    axes = axes or [[1] * (len(operands) + 2)]
    at_once = max(1, _ENTRIES_AT_ONCE * axes[0][0] // max(size, 1))
    inner = axes[-1][2:]
    crossing = {index for index, step in enumerate(inner) if step > 1 and size}
    return _Walk(shape, tuple(strides), axes, at_once, tuple(map(bool, inner)), crossing)


@kernel
def _elementwise(
    tensors: list[Pointer],
    axes: list[list[Value]],
    at_once: Value,
    advance: list[bool],
    formula: Formula,
) -> None:
    def walk(places: Sequence[Pointer], axis: int, start: Index, stop: Value) -> None:
        if axis < len(axes) - 1:
            for index in loop(stop, 1, start):
                inner = [p + index * step for p, step in zip(places, axes[axis][1:], strict=True)]
                walk(inner, axis + 1, 0, axes[axis + 1][0])
            return
        for index, lanes in vectors(stop, start):
            operands = [
                (place + index).load(lanes) if advances else spread(place.load(), lanes)
                for place, advances in zip(places[1:], advance, strict=True)
            ]
            (places[0] + index).store(formula(*operands))

    for start, stop in shared_loop(axes[0][0], at_once):
        walk(tensors, 0, start, stop)
