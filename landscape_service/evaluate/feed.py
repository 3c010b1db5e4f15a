"""Brings batches to the device: once if they fit, else in every pass."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective


class Stream(Sequence[Batch]):
    """Batches that stay where they are. On a GPU each is copied while the one before is in use."""

    def __init__(self, batches: Sequence[Batch], device: torch.device) -> None:
        self._batches, self._device = batches, device

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        # A tensor that is both input and target is sent once.
        return tree.mapped(cache(lambda tensor: tensor.to(self._device)), self._batches[index])

    def __iter__(self) -> Iterator[Batch]:
        return self._overlapped() if self._device.type == "cuda" else iter(self._batches)

    def _overlapped(self) -> Iterator[Batch]:
        computing = torch.cuda.current_stream(self._device)
        copying = torch.cuda.Stream(self._device)
        for batch in self._batches:
            # The kernels of the previous batch are queued by now, and run during this copy.
            with torch.cuda.stream(copying):
                arriving = tree.mapped(
                    lambda tensor: tensor.pin_memory().to(self._device, non_blocking=True), batch
                )
            # At most one batch ahead: the host would otherwise queue the whole split.
            computing.synchronize()
            computing.wait_stream(copying)
            for tensor in tree.tensors(arriving):
                tensor.record_stream(computing)
            yield arriving


def placed(objective: Objective, device: torch.device, budget: int) -> Objective:
    """The objective with each split resident on `device` while `budget` bytes last."""
    splits: dict[str, Sequence[Batch]] = {}
    for name, batches in objective.splits.items():
        size = sum(map(tree.byte_count, batches))
        stream = Stream(batches, device)
        if size <= budget:
            budget -= size
            splits[name] = [stream[index] for index in range(len(stream))]
        else:
            splits[name] = stream
    return replace(objective, splits=splits)
