"""Sends a task to the workers once, with its tensors shared through the object store."""

import bisect
import copyreg
import io
import itertools
import pickle
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray import cloudpickle
from torch.nn.utils.parametrize import is_parametrized
from torch.storage import TypedStorage

from landscape_service.core.errors import blame
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.objective.user_code import CodeBundle
from landscape_service.sweeps.worker import Task

_GROUP_BYTES = 1 << 26

Parcel = tuple[bytes, list[Any]]
"""A pickle, and its tensors' memory as NumPy arrays: Ray shares those, and would copy tensors."""


_CloudPickler: Any = cloudpickle.CloudPickler


class _Packer(_CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, TypedStorage | torch.UntypedStorage):
            return None
        storage = getattr(value, "_untyped_storage", value)
        if storage._cdata not in self._numbers:
            self._numbers[storage._cdata] = len(self.arrays)
            flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self.arrays.append(flat.cpu().numpy())
        return self._numbers[storage._cdata], getattr(value, "dtype", torch.uint8)

    def reducer_override(self, value: Any) -> Any:
        # Torch refuses to pickle these two kinds of module.
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, saved := io.BytesIO())
            return torch.jit.load, (io.BytesIO(saved.getvalue()), "cpu")
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel[0]))
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # The arrays are read-only, and only copies are written.
            self._storages = [torch.from_numpy(array).untyped_storage() for array in parcel[1]]

    def persistent_load(self, key: Any) -> Any:
        return TypedStorage(wrap_storage=self._storages[key[0]], dtype=key[1], _internal=True)


def pack(value: Any) -> Parcel:
    packer = _Packer(file := io.BytesIO())
    advice = "Remove what cannot be pickled, such as an open file or a lock, or run inline."
    with blame("Packing the model, loss and data for the workers", advice):
        packer.dump(value)
    return file.getvalue(), packer.arrays


def unpack(parcel: Parcel) -> Any:
    return _Unpacker(parcel).load()


class RemoteBatches(Sequence[Batch]):
    """Fetches one group of batches at a time, so that Ray can spill the others to disk."""

    def __init__(self, groups: Sequence[tuple[Any, int]]) -> None:
        self._references = [reference for reference, _ in groups]
        self._starts = [0, *itertools.accumulate(count for _, count in groups)]
        self._held: tuple[int, list[Batch]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        group = bisect.bisect_right(self._starts, index) - 1
        if group != self._held[0]:
            self._held = group, unpack(ray.get(self._references[group]))
        return self._held[1][index - self._starts[group]]


@dataclass(frozen=True)
class Shipment:
    """Small: all that is large is in the object store."""

    task: Any
    splits: dict[str, list[tuple[Any, int]]]
    code: CodeBundle

    @classmethod
    def of(cls, task: Task, code: CodeBundle) -> "Shipment":
        splits = {
            name: [(ray.put(pack(group)), len(group)) for group in _groups(batches)]
            for name, batches in task.objective.splits.items()
        }
        bare = replace(task, objective=replace(task.objective, splits={}))
        return cls(ray.put(pack(bare)), splits, code)

    def open(self) -> Task:
        self.code.install()
        task: Task = unpack(ray.get(self.task))
        splits = {name: RemoteBatches(groups) for name, groups in self.splits.items()}
        return replace(task, objective=replace(task.objective, splits=splits))


def _groups(batches: Sequence[Batch]) -> Iterator[list[Batch]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += tree.byte_count(batch)
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
