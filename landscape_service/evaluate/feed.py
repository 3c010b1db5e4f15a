"""Brings batches to the device: once while they fit, else in every pass."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch

from landscape_service.core.tensors import overlapped
from landscape_service.objective import tree
from landscape_service.objective.batches import on_device
from landscape_service.objective.objective import Batch, Inferred

Splits = Mapping[str, Sequence[Batch]]


@dataclass
class Room:
    """Bytes that are still free, for several splits to draw on."""

    left: float


class Feed(Sequence[Batch]):
    """A split's batches, divided and moved when they are first asked for."""

    def __init__(
        self,
        batches: Sequence[Any],
        split: str,
        inferred: Inferred,
        device: torch.device,
        room: Room,
    ) -> None:
        self._batches, self._inferred, self._device, self._room = batches, inferred, device, room
        self._divide = inferred.formats[split]
        self._resident: dict[int, Batch] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        if index in self._resident:
            return self._resident[index]
        given = self._batches[index]
        fits = (size := tree.byte_count(given)) <= self._room.left
        if not fits and self._device.type == "cuda":
            given = self._overlapped(given)
        batch = self._divide(on_device(given, self._device, self._inferred.on_host))
        if fits:
            self._resident[index] = batch
            self._room.left -= size
        return batch

    def _overlapped(self, batch: Any) -> Any:
        """The kernels of the previous batch are queued by now, and run during this copy."""
        tensors, build = tree.flatten(batch)
        sent = [i for i in range(len(tensors)) if i not in self._inferred.on_host]
        moved = dict(zip(sent, overlapped([tensors[i] for i in sent], self._device), strict=True))
        return build([moved.get(index, tensor) for index, tensor in enumerate(tensors)])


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
    total = tree.rows(batch)

    def cut(targets: torch.Tensor) -> torch.Tensor:
        divides = targets.ndim and total and len(targets) % total == 0
        return targets[: len(targets) // total * count] if divides else targets

    return Batch(tree.sliced(batch.inputs, 0, count), tree.mapped(cut, batch.targets))
