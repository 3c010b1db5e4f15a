"""Draws a split's batches once, into memory that no loader can change."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from landscape_service.core.errors import JobError, as_job_error, scratch_space
from landscape_service.core.tensors import wide
from landscape_service.objective import tree
from landscape_service.objective.memory import free_memory
from landscape_service.objective.seeding import seeded

MAX_BATCHES = 1_000_000
_SEGMENT_BYTES = 1 << 28
_ALIGNMENT = 64


def iterate(source: Any, split: str, widens: bool = True) -> Iterator[Any]:
    """The batches of what a data call returned, with arrays as tensors."""
    unbatched = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
    one_batch = isinstance(source, tuple) and len(source) == 2 and all(map(torch.is_tensor, source))
    if (
        unbatched
        or one_batch
        or isinstance(source, Tensor | Mapping | str)
        or not isinstance(source, Iterable)
    ):
        raise JobError(
            f"data.{split} is a {type(source).__name__}, not an iterable of batches. Wrap a "
            "dataset in a DataLoader, or put one batch in a list: [(inputs, targets)]."
        )
    for number, batch in enumerate(source):
        if number == MAX_BATCHES:
            raise JobError(
                f"data.{split} has more than {MAX_BATCHES:,} batches, which is the limit. "
                "If it never ends, cut it with itertools.islice."
            )
        converted = tree.mapped(partial(_as_tensor, widens), batch, Tensor | np.ndarray)
        tensors = tree.tensors(converted)
        if not tensors and (isinstance(batch, str) or not tree.flatten(batch, str | np.ndarray)[0]):
            raise JobError(
                f"Batch {number} of data.{split} is {batch!r:.80}, which is neither tensors nor a "
                "list of strings. If that is one sample, wrap the samples in a DataLoader."
            )
        if not tensors or any(tensor.numel() for tensor in tensors):
            yield converted


def _as_tensor(widens: bool, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return (
            _as_tensor(widens, torch.from_numpy(array.copy()))
            if array.dtype.kind in "biufc"
            else array
        )
    # Loaders may reuse their buffers, and a slice would keep its whole dataset alive.
    copy = array.detach().to("cpu", wide(array.dtype) if widens else array.dtype, copy=True)
    dense = copy.contiguous() if copy.layout == torch.strided else copy
    return dense.requires_grad_(array.requires_grad)


def read_batches(
    source: Callable[[], Any], split: str, memory: int | None = None, widens: bool = True
) -> list[Any]:
    """One seeded pass. Batches past `memory` bytes go to disk, and are mapped back from there."""
    room = free_memory(torch.device("cpu")) // 4 if memory is None else memory
    batches: list[Any] = []
    overflow: list[Any] = []
    with seeded(), as_job_error(f"Reading data.{split}"):
        for batch in iterate(source(), split, widens):
            room -= tree.byte_count(batch)
            (batches if room >= 0 else overflow).append(batch)
            if room < -_SEGMENT_BYTES:
                batches += _on_disk(overflow)
                room, overflow = -1, []
        batches += _on_disk(overflow)
    if not batches:
        raise JobError(f"data.{split} is empty. Its call must yield at least one batch of samples.")
    return batches


def _on_disk(batches: list[Any]) -> list[Any]:
    if not batches:
        return []
    leaves, build = tree.flatten(batches)
    with scratch_space(), tempfile.TemporaryFile() as file:
        spans = []
        for leaf in leaves:
            start = file.seek(-file.tell() % _ALIGNMENT, 1)
            spans.append(slice(start, start + file.write(raw_bytes(leaf))))
        file.flush()
        mapping = np.memmap(file, dtype=np.uint8, mode="r+")
    mapped = [
        torch.from_numpy(mapping[span]).view(leaf.dtype).view(leaf.shape) if leaf.numel() else leaf
        for leaf, span in zip(leaves, spans, strict=True)
    ]
    return list(build(mapped))


def on_device(
    batch: Any, device: torch.device, on_host: Collection[int] = (), non_blocking: bool = False
) -> Any:
    """`on_host` are the positions of tensors that stay where they are."""
    if all(tensor.device == device for tensor in tree.tensors(batch)):
        return batch
    tensors, build = tree.flatten(batch)
    # The cache sends a tensor once that is both input and target.
    move = cache(lambda tensor: tensor.to(device, non_blocking=non_blocking))
    return build([t if index in on_host else move(t) for index, t in enumerate(tensors)])


def raw_bytes(tensor: Tensor) -> memoryview:
    dense = tensor.detach().cpu().to_dense().resolve_conj()
    return dense.contiguous().reshape(-1).view(torch.uint8).numpy().data
