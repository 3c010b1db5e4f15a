"""Reads a split's batches once, into memory that no loader can change."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from landscape_service.core.aliases import Tree, UserBatch
from landscape_service.core.errors import JobError, as_job_error, scratch_space
from landscape_service.core.tensors import wide
from landscape_service.objective import tree
from landscape_service.objective.memory import free_memory
from landscape_service.objective.seeding import seeded

DataSource: TypeAlias = Any
"""What a user's data call returns. It should be an iterable of batches, or a DataModule."""

MAX_BATCHES = 1_000_000
_SEGMENT_BYTES = 1 << 28  # How much may wait in memory before it is written to one file.
_ALIGNMENT = 64  # Of each tensor in that file, in bytes.


def iterate(source: DataSource, split: str, widens: bool = True) -> Iterator[UserBatch]:
    """Yields the batches of what a data call returned, as copies and with arrays as tensors.

    Batches whose tensors are all empty are skipped.
    """
    if not _is_iterable_of_batches(source):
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
        converted = tree.mapped(partial(_copied_as_tensor, widens), batch, Tensor | np.ndarray)
        tensors = tree.tensors(converted)
        if not tensors and not _holds_strings(batch):
            raise JobError(
                f"Batch {number} of data.{split} is {batch!r:.80}, which is neither tensors nor a "
                "list of strings. If that is one sample, wrap the samples in a DataLoader."
            )
        if not tensors or any(tensor.numel() for tensor in tensors):
            yield converted


def _is_iterable_of_batches(source: DataSource) -> bool:
    """Whether `source` can be iterated, and is neither a dataset of samples nor a single batch."""
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        return False
    if isinstance(source, tuple) and len(source) == 2 and all(map(torch.is_tensor, source)):
        return False
    return isinstance(source, Iterable) and not isinstance(source, Tensor | Mapping | str)


def _holds_strings(batch: UserBatch) -> bool:
    """Whether a batch without tensors is a container of strings, or of arrays such as of text."""
    if isinstance(batch, str):
        return False
    strings, _ = tree.flatten(batch, str | np.ndarray)
    return bool(strings)


def _copied_as_tensor(widens: bool, array: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """A compact copy on the host. An array that does not hold numbers is returned as it is."""
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biufc":
            return array
        array = torch.from_numpy(array.copy())
    dtype = wide(array.dtype) if widens else array.dtype
    # Loaders may reuse their buffers, and a slice would keep its whole dataset alive.
    copy = array.detach().to("cpu", dtype, copy=True)
    if copy.layout == torch.strided:
        copy = copy.contiguous()
    return copy.requires_grad_(array.requires_grad)


def read_batches(
    source: Callable[[], DataSource], split: str, memory: int | None = None, widens: bool = True
) -> list[UserBatch]:
    """Reads all batches in one seeded pass.

    Those past `memory` bytes, by default a quarter of what is free, are mapped from disk.
    """
    bytes_left = free_memory(torch.device("cpu")) // 4 if memory is None else memory
    batches: list[UserBatch] = []
    overflow: list[UserBatch] = []
    with seeded(), as_job_error(f"Reading data.{split}"):
        for batch in iterate(source(), split, widens):
            bytes_left -= tree.byte_count(batch)
            if bytes_left >= 0:
                batches.append(batch)
            else:
                overflow.append(batch)
            if bytes_left < -_SEGMENT_BYTES:
                batches += _on_disk(overflow)
                overflow = []
                bytes_left = -1  # Memory stays full, and the next segment starts.
        batches += _on_disk(overflow)
    if not batches:
        raise JobError(f"data.{split} is empty. Its call must yield at least one batch of samples.")
    return batches


def _on_disk(batches: list[UserBatch]) -> list[UserBatch]:
    """The same batches, with their tensors mapped from one temporary file."""
    if not batches:
        return []
    leaves, build = tree.flatten(batches)
    with scratch_space(), tempfile.TemporaryFile() as file:
        spans = []
        for leaf in leaves:
            padding = -file.tell() % _ALIGNMENT
            start = file.seek(padding, os.SEEK_CUR)
            length = file.write(raw_bytes(leaf))
            spans.append(slice(start, start + length))
        file.flush()
        mapping = np.memmap(file, dtype=np.uint8, mode="r+")
    mapped = [
        torch.from_numpy(mapping[span]).view(leaf.dtype).view(leaf.shape) if leaf.numel() else leaf
        for leaf, span in zip(leaves, spans, strict=True)
    ]
    return list(build(mapped))


def on_device(
    batch: Tree, device: torch.device, on_host: Collection[int] = (), non_blocking: bool = False
) -> Tree:
    """The batch with its tensors on `device`, except those at the positions `on_host`."""
    if all(tensor.device == device for tensor in tree.tensors(batch)):
        return batch
    tensors, build = tree.flatten(batch)
    # The cache sends a tensor once that is both input and target.
    move = cache(lambda tensor: tensor.to(device, non_blocking=non_blocking))
    return build([t if index in on_host else move(t) for index, t in enumerate(tensors)])


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's values as bytes, in row-major order."""
    dense = tensor.detach().cpu().to_dense().resolve_conj()
    return dense.contiguous().reshape(-1).view(torch.uint8).numpy().data
