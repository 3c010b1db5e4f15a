"""One formula for every slice, plane and curve: weights = origin + coefficients @ directions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.space import Space
from landscape_service.core.tensors import Blocks, overlapped, row_blocks, widened

_BLOCK_ENTRIES = {"cpu": 1 << 17, "cuda": 1 << 24}

Stack = Tensor | tuple[Tensor, ...]
"""A tensor's origin, then its part of each direction. A tuple is read from where its terms lie."""


@dataclass(frozen=True)
class Subspace:
    stacks: Mapping[str, Stack]
    """For each tensor of the model that moves."""
    space: Space
    logarithmic: frozenset[str] = frozenset()
    """Stacks that hold the logarithm of their tensor."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where weights are formed."""

    @property
    def directions(self) -> int:
        return len(next(iter(self.stacks.values()))) - 1

    @property
    def is_streamed(self) -> bool:
        return isinstance(next(iter(self.stacks.values())), tuple)

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {stack[-1].dtype for stack in self.stacks.values()}

    def to(self, device: torch.device, room: float = math.inf) -> "Subspace":
        """The stacks go to a GPU if they take no more than `room` bytes there."""
        if device == self.device:
            return self
        if stack_bytes(self.stacks) > room:
            return replace(
                self, stacks={n: tuple(s) for n, s in self.stacks.items()}, device=device
            )
        return replace(
            self, stacks={n: as_tensor(s, device) for n, s in self.stacks.items()}, device=device
        )

    def rows(self, points: Floats) -> Tensor:
        """Each point's coefficients, led by the origin's 1, beside the stacks."""
        coefficients = self.space.coefficients(points, self.directions)
        is_wide = self.dtypes != {torch.float32}
        rows = np.empty((len(points), self.directions + 1), np.float64 if is_wide else np.float32)
        rows[:, 0] = 1
        for column in range(self.directions):
            rows[:, column + 1] = coefficients[:, column]
        if self.device.type == "cpu":
            return torch.from_numpy(rows)
        return torch.from_numpy(rows).pin_memory().to(self.device, non_blocking=True)

    def weight(self, name: str, row: Tensor) -> Tensor:
        mixed = affine(row, as_tensor(self.stacks[name], self.device))
        return mixed.exp() if name in self.logarithmic else mixed

    def blocks(self, name: str, row: Tensor) -> Blocks:
        """A streamed tensor is formed a little at a time, so that it needs no memory of its own."""
        if isinstance(stack := self.stacks[name], Tensor) or name in self.logarithmic:
            yield ..., self.weight(name, row)
            return
        coefficients = row[1:].to(stack[-1].dtype)
        for rows in row_blocks(stack[0], _BLOCK_ENTRIES[self.device.type]):
            start, *steps = overlapped([term[rows] for term in stack], self.device)
            block = torch.addcmul(start, steps[0], coefficients[0])
            for step, coefficient in zip(steps[1:], coefficients[1:], strict=True):
                block.addcmul_(step, coefficient)
            yield rows, block

    def weights(self, row: Tensor) -> Iterator[tuple[str, Blocks]]:
        return ((name, self.blocks(name, row)) for name in self.stacks)


def stack_bytes(stacks: Mapping[str, Stack]) -> int:
    return sum(len(s) * s[-1].numel() * max(s[-1].element_size(), 4) for s in stacks.values())


def as_tensor(stack: Stack, device: torch.device | None = None) -> Tensor:
    if isinstance(stack, Tensor):
        return stack.to(device)
    return torch.stack([widened(term.to(device)) for term in stack])


def compact(stacks: Mapping[str, Stack]) -> dict[str, Stack]:
    """As tensors, unless they are large."""
    form = tuple if stack_bytes(stacks) > LARGE_BYTES else as_tensor
    return {name: form(stack) for name, stack in stacks.items()}


def affine(row: Tensor, stack: Tensor) -> Tensor:
    """The combination of `stack`'s entries that `row`, which is (1, *coefficients), gives."""
    row = row.to(stack.dtype)
    if stack.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        # TF32 has ten bits, which would round small steps away.
        return (row.reshape(-1, *[1] * (stack.ndim - 1)) * stack).sum(0)
    return (row @ stack.reshape(len(stack), -1)).reshape(stack.shape[1:])
