"""One formula for every slice, plane and curve: weights = origin + coefficients @ directions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.core.space import Space
from landscape_service.core.stacks import Stack, affine, dtype_of, formed_rows
from landscape_service.core.tensors import Blocks, row_blocks

# A block fits a CPU's cache. On a GPU it hides a launch, but is small beside the model.
_BLOCK_ENTRIES = {"cpu": 1 << 17, "cuda": 1 << 24}
_LEAST_BLOCKS_ON_A_GPU = 64
_BLOCKS_AT_ONCE = 5  # Forming a block holds its sum, its terms and their copies.


@dataclass(frozen=True)
class Subspace:
    """The origin and the directions of a space, from which any point's weights are formed."""

    stacks: Mapping[str, Stack]
    """The stack of each tensor of the model that moves."""
    space: Space
    logarithmic: frozenset[str] = frozenset()
    """Stacks that hold the logarithm of their tensor."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where weights are formed."""

    @property
    def directions(self) -> int:
        """The number of directions."""
        return len(next(iter(self.stacks.values()))) - 1

    @property
    def is_formed_in_blocks(self) -> bool:
        """Whether the stacks are large ones, which are tuples of terms."""
        return isinstance(next(iter(self.stacks.values())), tuple)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes in which weights are formed."""
        return set(map(dtype_of, self.stacks.values()))

    def rows(self, points: Floats) -> Tensor:
        """One row for each point, on `device`: the origin's 1, and then the coefficients."""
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
        """One tensor's weights at the point that `row` gives."""
        stack = self.stacks[name]
        if isinstance(stack, Tensor):
            mixed = affine(row, stack)
        else:
            mixed = formed_rows(stack, row[1:].to(dtype_of(stack).to_real()), ...)
        return mixed.exp() if name in self.logarithmic else mixed

    def blocks(self, name: str, row: Tensor) -> Blocks:
        """One tensor's weights at a point, in blocks.

        A large stack's come a little at a time, and need no memory of their own.
        """
        stack = self.stacks[name]
        if isinstance(stack, Tensor) or name in self.logarithmic:
            yield ..., self.weight(name, row)
            return
        coefficients = row[1:].to(dtype_of(stack).to_real())
        for rows in row_blocks(stack[0], self._block_entries):
            yield rows, formed_rows(stack, coefficients, rows)

    def weights(self, row: Tensor) -> Iterator[tuple[str, Blocks]]:
        """The name and the `blocks` of each tensor that moves."""
        return ((name, self.blocks(name, row)) for name in self.stacks)

    @property
    def forming_bytes(self) -> int:
        """Roughly how much memory it takes to form one block."""
        largest = max(stack[0].numel() for stack in self.stacks.values())
        return _BLOCKS_AT_ONCE * torch.float32.itemsize * min(largest, self._block_entries)

    @cached_property
    def _block_entries(self) -> int:
        """How many weights are formed at a time."""
        entries = sum(stack[0].numel() for stack in self.stacks.values())
        small_enough = max(entries // _LEAST_BLOCKS_ON_A_GPU, _BLOCK_ENTRIES["cpu"])
        return min(_BLOCK_ENTRIES[self.device.type], small_enough)
