"""Brings batches to the device: once while they fit, else in every pass."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from landscape_service.evaluate.geometric import graphs_in
from landscape_service.objective import tree
from landscape_service.objective.batches import on_device
from landscape_service.objective.objective import Batch, ModelConventions

Splits = Mapping[str, Sequence[Batch]]
Item = TypeVar("Item")


@dataclass
class ByteBudget:
    """Bytes that are still free, for several splits to draw on."""

    left: float

    def take(self, size: int) -> bool:
        """Takes that many bytes, if they are there."""
        fits = size <= self.left
        self.left -= size if fits else 0
        return fits


class DeviceBatches(Sequence[Batch]):
    """A split's batches, divided and moved when they are first asked for."""

    def __init__(
        self,
        batches: Sequence[Any],
        split: str,
        inferred: ModelConventions,
        device: torch.device,
        on_device: ByteBudget,
        locked: ByteBudget,
    ) -> None:
        """Batches that the device has no room for are page-locked, as far as `locked` goes."""
        self._batches, self._on_host, self._device = batches, inferred.placement.on_host, device
        self._divide, self._room, self._room_to_lock = inferred.formats[split], on_device, locked
        self._resident: dict[int, Batch] = {}
        self.locked: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        if index in self._resident:
            return self._resident[index]
        if index in self.locked:
            return self._sent(self.locked[index], is_locked=True)
        given = self._batches[index]
        size = tree.byte_count(given)
        if self._room.take(size):
            self._resident[index] = self._sent(given)
            return self._resident[index]
        if self._device.type == "cuda" and self._room_to_lock.take(size):
            lock = cache(lambda tensor: tensor if tensor.is_cuda else tensor.pin_memory())
            self.locked[index] = tree.mapped(lock, given)
            return self[index]
        return self._sent(given)

    def _sent(self, batch: Any, is_locked: bool = False) -> Batch:
        """Any other copy waits, which tells a CUDA graph in time that it cannot capture it."""
        return self._divide(on_device(batch, self._device, self._on_host, non_blocking=is_locked))


def is_streamed(batches: Sequence[Batch]) -> bool:
    return isinstance(batches, DeviceBatches) and bool(batches.locked)


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Makes each item on a second CUDA stream, while the kernels for the one before it run.

    The host never waits, so a CUDA graph can capture it. An item's memory is safe to use again,
    because the second stream waits for all earlier kernels before it makes the next.
    """
    computing, copying = torch.cuda.current_stream(), _copying_stream(torch.cuda.current_device())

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
    """Always the same, since torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def sample_count(splits: Splits) -> int:
    return sum(tree.rows(batch) for batches in splits.values() for batch in batches)


def batch_count(splits: Mapping[str, Sized]) -> int:
    return sum(map(len, splits.values()))


def parts(splits: Splits, span: range | None) -> Iterator[tuple[str, range]]:
    """Each split's batches within `span`, which counts through one split after another."""
    start = 0
    for name, batches in splits.items():
        numbers = range(len(batches))
        yield (
            name,
            numbers
            if span is None
            else numbers[max(span.start - start, 0) : max(span.stop - start, 0)],
        )
        start += len(batches)


def first_samples(splits: Splits, count: int) -> Splits:
    """Whole batches up to `count` samples of each split, or the start of a first that is longer."""

    def head(batches: Sequence[Batch]) -> list[Batch]:
        taken, left = [], count
        for batch in batches:
            if (left := left - tree.rows(batch)) < 0:
                break
            taken.append(batch)
        return taken or [start_of(batches[0], count)]

    return {name: head(batches) for name, batches in splits.items()}


def start_of(batch: Batch, count: int) -> Batch:
    """Its first samples, for a trial. Targets may be flattened, with several rows for a sample."""
    if graphs_in(batch.inputs) is not None:  # Edges would lead to nodes that are cut off.
        return batch
    total = tree.rows(batch)

    def cut(targets: torch.Tensor) -> torch.Tensor:
        divides = targets.ndim and total and len(targets) % total == 0
        return targets[: len(targets) // total * count] if divides else targets

    return Batch(tree.sliced(batch.inputs, 0, count), tree.mapped(cut, batch.targets))
