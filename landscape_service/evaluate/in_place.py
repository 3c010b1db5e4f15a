"""Moves a model from point to point without restoring all of it, where that comes to the same."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import Blocks, row_blocks, write
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.replica import SMALL_TENSOR, Replica, Weights
from landscape_service.objective.snapshot import Snapshot, equal
from landscape_service.torch_internals import copy_all, version


class InPlaceWeights:
    def __init__(self, replica: Replica, subspace: Subspace, row: Tensor) -> None:
        """`row` is a point at which to see whether `.to()` and `.eval()` touch the weights."""
        self._replica, self._subspace = replica, subspace
        replica.load(subspace.weights(row))
        self._snapshot, self._loads = Snapshot(replica.objective.modules), replica.loads
        moving = {id(replica.tensors[name]) for name in subspace.stacks}
        still = [tensor for tensor in self._snapshot.tensors if id(tensor) not in moving]
        # Forming a large model again is slow, and verifying the path would show the same.
        compared = () if subspace.is_formed_in_blocks else subspace.weights(row)
        if not (
            all(id(tensor) in replica.originals for tensor in still)
            and all(map(self._is_original, still))
            and all(_holds(replica.tensors[name], blocks) for name, blocks in compared)
        ):
            raise PathRefused("the model derives tensors from its weights outside its forward pass")
        self._small = [tensor.data for tensor in still if tensor.numel() <= SMALL_TENSOR]
        self._backups = [tensor.clone() for tensor in self._small]
        self._large = [tensor for tensor in still if tensor.numel() > SMALL_TENSOR]
        self._versions = list(map(version, self._large))
        self._memory = {name: replica.tensors[name].data for name in subspace.stacks}
        self._products = {
            name: (stack.reshape(len(stack), -1).T, self._memory[name].view(-1))
            for name, stack in subspace.stacks.items()
            if isinstance(stack, Tensor)
            and stack.dtype == self._memory[name].dtype
            and self._memory[name].is_contiguous()
            and name not in subspace.logarithmic
        }
        self._dtypes = subspace.dtypes
        self._held: tuple[Tensor, set[str]] | None = None
        """The point that the model is at, and the tensors that were written for it."""
        self.seconds_to_move = replica.seconds_to_load

    def _is_original(self, tensor: Tensor) -> bool:
        original = self._replica.originals[id(tensor)]
        return _holds(tensor, ((rows, original[rows]) for rows in row_blocks(original)))

    def reset(self) -> None:
        """Undo what forward passes did: what they cached or counted belongs to the last point."""
        is_stale, self._loads = self._loads != self._replica.loads, self._replica.loads
        if is_stale:
            self._held = None
        if is_stale or not self._snapshot.is_current():
            self._snapshot.restore()
        copy_all(self._small, self._backups)
        for index, tensor in enumerate(self._large):
            if is_stale or version(tensor) != self._versions[index]:
                tensor.data.copy_(self._replica.originals[id(tensor)])
                self._versions[index] = version(tensor)

    def reclaim(self) -> None:
        """Before a CUDA graph writes the weights: undoes what anything else has loaded since."""
        self._held = None
        if self._loads != self._replica.loads:
            self.reset()

    def move_to(self, row: Tensor, names: Collection[str] | None = None) -> None:
        """Writes one point's weights, or those in `names`, always from the origin."""
        started = time.perf_counter()
        self.reset()
        self._held, names = None, self._memory if names is None else names
        rows = {dtype: row.to(dtype) for dtype in self._dtypes}
        for name in names:
            if name in self._products:
                matrix, flat = self._products[name]
                torch.mv(matrix, rows[matrix.dtype], out=flat)
            else:
                write(self._memory[name], self._subspace.blocks(name, row))
        self.seconds_to_move = time.perf_counter() - started

    def stay_or_move_to(self, row: Tensor, names: Collection[str] | None = None) -> None:
        """For a range of a point's batches: the range before may have left its weights in place."""
        self.reset()
        wanted = set(self._memory if names is None else names)
        if not (self._held and wanted <= self._held[1] and torch.equal(row, self._held[0])):
            self.move_to(row, names)
            self._held = row, wanted

    @contextmanager
    def spoilt(self) -> Iterator[None]:
        """Meanwhile, every weight that moves is NaN."""
        self.reset()
        self._held = None
        for memory in self._memory.values():
            memory.fill_(torch.nan)
        try:
            yield
        finally:
            for memory in self._memory.values():
                memory.zero_()

    def write(self, values: Weights) -> None:
        for name, value in values:
            write(self._replica.tensors[name], value)

    def require_no_hidden_writes(self) -> None:
        """After a pass: some kernels, and `.data`, write to a tensor and leave its version."""
        self.reset()
        if not all(map(self._is_original, self._large)):
            raise PathRefused("the model writes to weights that do not move")


def _holds(tensor: Tensor, blocks: Blocks) -> bool:
    return all(equal(tensor[rows], block.to(tensor)) for rows, block in blocks)
