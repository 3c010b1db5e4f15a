"""Moves a model from point to point without restoring all of it, where that comes to the same."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import Blocks, row_blocks, write
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.replica import SMALL_TENSOR, Replica, Weights
from landscape_service.objective.snapshot import Snapshot, equal
from landscape_service.torch_internals import copy_all, version


class _WrittenPoint(NamedTuple):
    """The point that the model is at, and the tensors that were written for it."""

    row: Tensor
    names: set[str]


class InPlaceWeights:
    """Writes each point's weights straight into the model's memory.

    It refuses a model whose `.to()` or `.eval()` touches the weights, since it calls neither.
    """

    def __init__(self, replica: Replica, subspace: Subspace, row: Tensor) -> None:
        """`row` is a point at which to see whether `.to()` and `.eval()` touch the weights."""
        self._replica = replica
        self._subspace = subspace
        replica.load(subspace.weights(row))
        self._snapshot = Snapshot(replica.objective.modules)
        self._loads_seen = replica.loads
        moving = {id(replica.tensors[name]) for name in subspace.stacks}
        still = [tensor for tensor in self._snapshot.tensors if id(tensor) not in moving]
        if not self._is_as_written(still, row):
            raise PathRefused("the model derives tensors from its weights outside its forward pass")

        # Of the tensors that do not move, small ones are copied back at every reset, and large
        # ones only if their version has changed.
        self._small = [tensor.data for tensor in still if tensor.numel() <= SMALL_TENSOR]
        self._small_backups = [tensor.clone() for tensor in self._small]
        self._large = [tensor for tensor in still if tensor.numel() > SMALL_TENSOR]
        self._large_versions = list(map(version, self._large))

        self._memory = {name: replica.tensors[name].data for name in subspace.stacks}
        self._products = self._direct_products()
        self._dtypes = subspace.dtypes
        self._written: _WrittenPoint | None = None
        self.seconds_to_move = replica.seconds_to_load

    def _is_as_written(self, still: list[Tensor], row: Tensor) -> bool:
        """Whether the `still` tensors are the originals, and the others hold the point `row`."""
        replica = self._replica
        if not all(id(tensor) in replica.originals for tensor in still):
            return False
        if not all(map(self._is_original, still)):
            return False
        # Forming a large model again is slow, and verifying the path would show the same.
        if self._subspace.is_formed_in_blocks:
            return True
        weights = self._subspace.weights(row)
        return all(_holds(replica.tensors[name], blocks) for name, blocks in weights)

    def _is_original(self, tensor: Tensor) -> bool:
        """Whether a tensor has the values that it was handed over with."""
        original = self._replica.originals[id(tensor)]
        return _holds(tensor, ((rows, original[rows]) for rows in row_blocks(original)))

    def _direct_products(self) -> dict[str, tuple[Tensor, Tensor]]:
        """For each weight that one `torch.mv` can write: its stack as a matrix, and its memory."""
        products = {}
        for name, stack in self._subspace.stacks.items():
            if not isinstance(stack, Tensor) or name in self._subspace.logarithmic:
                continue
            memory = self._memory[name]
            if stack.dtype == memory.dtype and memory.is_contiguous():
                products[name] = stack.reshape(len(stack), -1).T, memory.view(-1)
        return products

    def reset(self) -> None:
        """Undoes what forward passes did: what they cached or counted belongs to the last point."""
        was_reloaded = self._loads_seen != self._replica.loads
        self._loads_seen = self._replica.loads
        if was_reloaded:
            self._written = None
        if was_reloaded or not self._snapshot.is_current():
            self._snapshot.restore()
        copy_all(self._small, self._small_backups)
        for index, tensor in enumerate(self._large):
            if was_reloaded or version(tensor) != self._large_versions[index]:
                tensor.data.copy_(self._replica.originals[id(tensor)])
                self._large_versions[index] = version(tensor)

    def reclaim(self) -> None:
        """Undoes whatever else has been loaded, before a CUDA graph writes the weights."""
        self._written = None
        if self._loads_seen != self._replica.loads:
            self.reset()

    def move_to(self, row: Tensor, names: Collection[str] | None = None) -> None:
        """Writes one point's weights, or those in `names`, always from the origin."""
        started = time.perf_counter()
        self.reset()
        self._written = None
        if names is None:
            names = self._memory.keys()
        row_by_dtype = {dtype: row.to(dtype) for dtype in self._dtypes}
        for name in names:
            if name in self._products:
                matrix, flat_memory = self._products[name]
                torch.mv(matrix, row_by_dtype[matrix.dtype], out=flat_memory)
            else:
                write(self._memory[name], self._subspace.blocks(name, row))
        self.seconds_to_move = time.perf_counter() - started

    def stay_or_move_to(self, row: Tensor, names: Collection[str] | None = None) -> None:
        """Moves to a point, unless the last range of batches has left its weights in place."""
        self.reset()
        wanted = set(self._memory if names is None else names)
        written = self._written
        if written and wanted <= written.names and torch.equal(row, written.row):
            return
        self.move_to(row, names)
        self._written = _WrittenPoint(row, wanted)

    @contextmanager
    def spoilt(self) -> Iterator[None]:
        """Fills every weight that moves with NaN inside the block, and with zero afterwards."""
        self.reset()
        self._written = None
        for memory in self._memory.values():
            memory.fill_(torch.nan)
        try:
            yield
        finally:
            for memory in self._memory.values():
                memory.zero_()

    def write(self, values: Weights) -> None:
        """Writes other tensors of the model, such as BatchNorm's statistics."""
        for name, value in values:
            write(self._replica.tensors[name], value)

    def require_no_hidden_writes(self) -> None:
        """Refuses a model that has changed a large tensor in a way that `reset` misses.

        Some kernels, and `.data`, write to a tensor and leave its version as it was.
        """
        self.reset()
        if not all(map(self._is_original, self._large)):
            raise PathRefused("the model writes to weights that do not move")


def _holds(tensor: Tensor, blocks: Blocks) -> bool:
    """Whether a tensor's rows equal these blocks."""
    return all(equal(tensor[rows], block.to(tensor)) for rows, block in blocks)
