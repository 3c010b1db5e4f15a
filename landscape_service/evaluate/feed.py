"""Brings batches to the device: once while they fit, else in every pass."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from landscape_service.core.aliases import UserBatch
from landscape_service.evaluate.geometric import graphs_in
from landscape_service.objective import tree
from landscape_service.objective.batches import on_device
from landscape_service.objective.objective import Batch, ModelConventions

UserSplits = Mapping[str, Sequence[UserBatch]]
"""Each split's batches, as the user's loader yielded them."""
Splits = Mapping[str, Sequence[Batch]]
"""Each split's batches, on the device and divided into inputs and targets."""
Item = TypeVar("Item")


@dataclass
class ByteBudget:
    """Bytes that are still free, for several splits to draw on."""

    left: float

    def take(self, size: int) -> bool:
        """Takes that many bytes if they are there, and says whether they were."""
        fits = size <= self.left
        if fits:
            self.left -= size
        return fits


class DeviceBatches(Sequence[Batch]):
    """A split's batches, divided and moved when they are first asked for."""

    def __init__(
        self,
        batches: Sequence[UserBatch],
        split: str,
        inferred: ModelConventions,
        device: torch.device,
        room_on_device: ByteBudget,
        room_to_lock: ByteBudget,
    ) -> None:
        """Batches that the device has no room for are page-locked, while there is room for that."""
        self._batches = batches
        self._device = device
        self._on_host = inferred.placement.on_host
        self._divide = inferred.formats[split]
        self._room_on_device = room_on_device
        self._room_to_lock = room_to_lock
        self._resident: dict[int, Batch] = {}
        self.locked: dict[int, UserBatch] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        """The `Batch` with this number. A slice, which `Sequence` promises, is never asked for."""
        if index in self._resident:
            return self._resident[index]
        if index in self.locked:
            return self._sent(self.locked[index], is_locked=True)
        batch = self._batches[index]
        size = tree.byte_count(batch)
        if self._room_on_device.take(size):
            self._resident[index] = self._sent(batch)
            return self._resident[index]
        if self._device.type == "cuda" and self._room_to_lock.take(size):
            self.locked[index] = _page_locked(batch)
            return self._sent(self.locked[index], is_locked=True)
        return self._sent(batch)

    def _sent(self, batch: UserBatch, is_locked: bool = False) -> Batch:
        """Copies a batch to the device, and divides it.

        Unless it is locked the copy waits, which tells a CUDA graph in time not to capture it.
        """
        return self._divide(on_device(batch, self._device, self._on_host, non_blocking=is_locked))


def _page_locked(batch: UserBatch) -> UserBatch:
    """A copy of the batch in page-locked memory. A tensor that it holds twice is locked once."""

    @cache
    def lock(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cuda else tensor.pin_memory()

    return tree.mapped(lock, batch)


def is_streamed(batches: Sequence[Batch]) -> bool:
    """Whether some of these batches are sent from page-locked memory in every pass."""
    return isinstance(batches, DeviceBatches) and bool(batches.locked)


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Makes each item on a second CUDA stream, while the kernels for the one before it run.

    The host never waits, so a CUDA graph can capture it. An item's memory is safe to use again,
    because the second stream waits for all earlier kernels before it makes the next.
    """
    computing = torch.cuda.current_stream()
    copying = _copying_stream(torch.cuda.current_device())

    def fetch() -> Item | None:
        copying.wait_stream(computing)
        with torch.cuda.stream(copying):
            return next(items, None)

    try:
        following = fetch()
        while (item := following) is not None:
            computing.wait_stream(copying)
            following = fetch()
            yield item
    finally:
        computing.wait_stream(copying)  # A capture cannot end while the streams are apart.


@cache
def _copying_stream(device: int) -> torch.cuda.Stream:
    """A GPU's one stream for copies. Torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def sample_count(splits: Splits) -> int:
    return sum(tree.rows(batch) for batches in splits.values() for batch in batches)


def batch_count(splits: Mapping[str, Sized]) -> int:
    return sum(map(len, splits.values()))


def parts(splits: Splits, span: range | None) -> Iterator[tuple[str, range]]:
    """Each split with its batches' numbers in `span`, which counts through all the splits."""
    offset = 0
    for name, batches in splits.items():
        numbers = range(len(batches))
        if span is not None:
            start = max(span.start - offset, 0)
            stop = max(span.stop - offset, 0)
            numbers = numbers[start:stop]
        yield name, numbers
        offset += len(batches)


def first_batches(splits: Splits) -> Splits:
    """The first batch of each split."""
    return {name: [batches[0]] for name, batches in splits.items()}


def first_samples(splits: Splits, count: int) -> Splits:
    """Whole batches up to `count` samples of each split, or the start of a first that is longer."""

    def head(batches: Sequence[Batch]) -> list[Batch]:
        taken = []
        samples = 0
        for batch in batches:
            samples += tree.rows(batch)
            if samples > count:
                break
            taken.append(batch)
        return taken or [start_of(batches[0], count)]

    return {name: head(batches) for name, batches in splits.items()}


def start_of(batch: Batch, count: int) -> Batch:
    """A batch's first `count` samples. Its targets may have several rows for each sample."""
    if graphs_in(batch.inputs) is not None:  # Edges would lead to nodes that are cut off.
        return batch
    samples = tree.rows(batch)

    def cut(targets: Tensor) -> Tensor:
        if targets.ndim == 0 or samples == 0:
            return targets
        rows_per_sample, left_over = divmod(len(targets), samples)
        return targets if left_over else targets[: rows_per_sample * count]

    return Batch(tree.sliced(batch.inputs, 0, count), tree.mapped(cut, batch.targets))
