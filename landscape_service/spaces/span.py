"""The span of some checkpoints around an anchor, with a few sets of weights in memory at most."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError, scratch_space
from landscape_service.core.grid import Floats
from landscape_service.core.scratch import scratch_array
from landscape_service.core.space import Space
from landscape_service.core.stacks import Stack, as_tensors_if_small
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import (
    as_vector,
    from_vector,
    is_zero,
    row_blocks,
    widened,
)
from landscape_service.spaces.anchor import Anchor

_BLOCK_ENTRIES = 1 << 21


class Span:
    """Each checkpoint's offset from an anchor, kept in a temporary file.

    Distances are between parameters. Buffers move too, so that each checkpoint is met in full;
    of BatchNorm's, only those that are `interpolated`.
    """

    def __init__(self, file: IO[bytes], anchor: Anchor, interpolated: Collection[str]) -> None:
        origin = anchor.parameters
        self._logarithmic = frozenset(name for name in interpolated if name.endswith("_var"))
        buffers = {n: self._encoded(n, b) for n, b in anchor.buffers(interpolated).items()}
        self._file, self._origin, self.count = file, {**origin, **buffers}, 0
        self.parameters = frozenset(origin)
        self._measured = sum(as_vector(tensor).numel() for tensor in origin.values())
        self._length = sum(as_vector(tensor).numel() for tensor in self._origin.values())
        wide = any(as_vector(tensor).dtype == torch.float64 for tensor in self._origin.values())
        self._dtype = np.dtype(np.float64 if wide else np.float32)

    def _encoded(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor as the span holds it: a variance as its logarithm, and any other as it is."""
        return tensor.clamp_min(1e-30).log() if name in self._logarithmic else tensor

    def add(self, state: Mapping[str, Tensor]) -> None:
        """Appends a checkpoint's offset from the anchor."""
        for name, start in self._origin.items():
            for rows in row_blocks(start):
                here = widened(start[rows])
                end = self._encoded(name, state[name][rows].to(here)) if name in state else here
                offset = torch.where(end == here, 0, end - here)  # A mask may hold infinities.
                if not offset.isfinite().all():
                    raise JobError(
                        f"A checkpoint has NaN or infinite values in {name}. Leave it out."
                    )
                self._file.write(as_vector(offset).numpy().astype(self._dtype).data)
        self._file.flush()
        self.count += 1

    def _blocks(self, stop: int) -> Iterator[tuple[slice, Floats]]:
        """Yields the first `stop` entries of all the offsets, some columns at a time."""
        step, size = max(_BLOCK_ENTRIES // self.count, 1), self._dtype.itemsize
        for start in range(0, stop, step):
            width = min(step, stop - start)
            starts = ((row * self._length + start) * size for row in range(self.count))
            rows = [
                np.frombuffer(os.pread(self._file.fileno(), width * size, at), self._dtype)
                for at in starts
            ]
            yield slice(start, start + width), np.stack(rows, dtype=np.float64)

    def gram(self) -> Floats:
        """The offsets' dot products with each other."""
        total = np.zeros((self.count, self.count))
        for _, block in self._blocks(self._measured):
            total += block @ block.T
        return total

    def subspace(self, mixing: Floats, space: Space) -> Subspace:
        """The subspace whose directions are `mixing @ offsets`."""
        vectors = scratch_array((len(mixing), self._length), self._dtype)
        for columns, block in self._blocks(self._length):
            vectors[:, columns] = mixing @ block
        directions = [from_vector(torch.from_numpy(vector), self._origin) for vector in vectors]
        stacks: dict[str, Stack] = {
            name: (start, *(direction[name] for direction in directions))
            for name, start in self._origin.items()
            if not all(is_zero(direction[name]) for direction in directions)
        }
        first = next(iter(self._origin))
        stacks = stacks or {first: (self._origin[first], *(each[first] for each in directions))}
        return Subspace(as_tensors_if_small(stacks), space, self._logarithmic.intersection(stacks))


@contextmanager
def span_of(
    anchor: Anchor, states: Iterable[Mapping[str, Tensor]], interpolated: Collection[str] = ()
) -> Iterator[Span]:
    """Yields the span of these checkpoints, whose temporary file is then removed."""
    with scratch_space(), tempfile.TemporaryFile() as file:
        span = Span(file, anchor, interpolated)
        for state in states:
            span.add(state)
        yield span
