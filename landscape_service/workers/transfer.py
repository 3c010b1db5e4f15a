"""Sends objects to the workers once, with its tensors shared through the object store."""

import bisect
import copyreg
import io
import itertools
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from ray import cloudpickle
from ray.exceptions import ObjectStoreFullError, OutOfDiskError
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.parametrize import is_parametrized
from torch.storage import TypedStorage

from landscape_service.core.aliases import Tree, UserBatch
from landscape_service.core.errors import RunError, as_job_error
from landscape_service.objective import module_globals, tree
from landscape_service.objective.objective import Objective
from landscape_service.objective.user_code import CodeBundle
from landscape_service.torch_internals import typed, untyped
from landscape_service.workers.shared_actors import ObjectRef, SentBatches, SharedActors

_GROUP_BYTES = 1 << 26
_VERSIONS_KEPT = 4  # Of each split, in a matrix that varies the data.

Parcel = tuple[bytes, list[NDArray[np.uint8]]]
"""A pickle, and its tensors' memory as NumPy arrays: Ray shares those, and would copy tensors."""


_CloudPickler: Any = cloudpickle.CloudPickler


class _Packer(_CloudPickler):  # type: ignore[misc]
    """A pickler that sets the memory of tensors aside, as arrays."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.arrays: list[NDArray[np.uint8]] = []
        self.on_gpu: list[torch.Tensor] = []
        self._numbers: dict[StorageWeakRef, int] = {}

    def persistent_id(self, value: object) -> tuple[int, torch.dtype] | None:
        if not isinstance(value, TypedStorage | torch.UntypedStorage):
            return None
        key = StorageWeakRef(storage := untyped(value))
        if key not in self._numbers:
            self._numbers[key] = len(self.arrays)
            flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self.arrays.append(flat.cpu().numpy())
        return self._numbers[key], getattr(value, "dtype", torch.uint8)

    def reducer_override(self, value: object) -> object:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            self.on_gpu.append(value)
        # Torch refuses to pickle these two kinds of module.
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, saved := io.BytesIO())
            return torch.jit.load, (io.BytesIO(saved.getvalue()), "cpu")
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    """An unpickler whose tensors use the parcel's arrays as their memory."""

    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel[0]))
        with warnings.catch_warnings(action="ignore"):  # Read-only, and only copies are written.
            self._storages = [torch.from_numpy(array).untyped_storage() for array in parcel[1]]

    def persistent_load(self, key: tuple[int, torch.dtype]) -> TypedStorage:
        number, dtype = key
        return typed(self._storages[number], dtype)


def pack(value: object, on_gpu: list[torch.Tensor] | None = None) -> Parcel:
    """Pickles a value. Its tensors arrive on the host, and `on_gpu` collects the others."""
    packer = _Packer(file := io.BytesIO())
    advice = "Remove what cannot be pickled, such as an open file or a lock, or run inline."
    with as_job_error("Packing the model, loss and data for the workers", advice):
        packer.dump(value)
    if on_gpu is not None:
        on_gpu += packer.on_gpu
    return file.getvalue(), packer.arrays


def put(value: object) -> ObjectRef:
    """Puts a value into Ray's object store, and explains a lack of room."""
    try:
        return ray.put(value)
    except (ObjectStoreFullError, OutOfDiskError) as error:
        raise RunError(
            "Ray has no room for the job's weights, directions and data, in shared memory or on "
            "disk. Enlarge /dev/shm or the object store, or free some disk, and run the job again. "
            f"Ray said: {str(error).strip().splitlines()[0]}"
        ) from error


def unpack(parcel: Parcel) -> Tree:
    return _Unpacker(parcel).load()


def fetch(reference: ObjectRef) -> Tree:
    """Gets a parcel from Ray's object store, and unpacks it."""
    return unpack(cast(Parcel, ray.get(reference)))


class RemoteBatches(Sequence[UserBatch]):
    """Fetches one group of batches at a time, so that Ray can spill the others to disk."""

    def __init__(self, groups: SentBatches) -> None:
        self._references = [reference for reference, _ in groups]
        self._starts = [0, *itertools.accumulate(count for _, count in groups)]
        self._held: tuple[int, list[UserBatch]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> UserBatch:
        if not 0 <= index < len(self):
            raise IndexError(index)
        group = bisect.bisect_right(self._starts, index) - 1
        if group != self._held[0]:
            self._held = group, fetch(self._references[group])
        return self._held[1][index - self._starts[group]]


@dataclass(frozen=True)
class SentObjective:
    """An objective on its way to the workers. All that is large is in the object store."""

    bare: ObjectRef
    """The objective without its data, and the globals of the user's modules."""
    splits: dict[str, SentBatches]
    code: CodeBundle

    @classmethod
    def of(
        cls, objective: Objective, code: CodeBundle, shared_actors: SharedActors
    ) -> "SentObjective":
        splits = {name: _sent(batches, shared_actors) for name, batches in objective.splits.items()}
        for key in list(shared_actors.sent)[: -_VERSIONS_KEPT * len(splits)]:
            del shared_actors.sent[key]
        bare, on_gpu = replace(objective, splits={}), list[torch.Tensor]()
        shared = module_globals.to_send(code.sources, objective.model)
        parcel = pack((bare, shared), on_gpu)
        if on_gpu:  # Packing has only now shown which they are.
            parcel = pack((replace(bare, on_gpu=on_gpu), shared))
        return cls(put(parcel), splits, code)

    def open(self) -> Objective:
        """Rebuilds the objective on a worker."""
        self.code.install()
        with as_job_error(
            "Unpacking the model and loss on a worker", "Every node needs their libraries."
        ):
            objective, shared = fetch(self.bare)
        self.code.after_import.append(
            lambda module: module_globals.restore(module, shared.get(module.__name__, {}))
        )
        for name in shared.keys() & sys.modules.keys():
            self.code.after_import[-1](sys.modules[name])
        splits = {name: RemoteBatches(groups) for name, groups in self.splits.items()}
        return cast(Objective, replace(objective, splits=splits))


def _sent(batches: Sequence[UserBatch], shared_actors: SharedActors) -> SentBatches:
    """Puts a split into the object store, unless another job has."""
    if id(batches) in shared_actors.sent:
        _, groups = shared_actors.sent.pop(id(batches))  # So that it counts as the latest.
    else:
        groups = [(put(pack(group)), len(group)) for group in _groups(batches)]
    shared_actors.sent[id(batches)] = batches, groups
    return list(groups)


def _groups(batches: Sequence[UserBatch]) -> Iterator[list[UserBatch]]:
    """Divides batches into runs of about 64 MB."""
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += tree.byte_count(batch)
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
