"""Reads what `torch.distributed.checkpoint` saves. Its index is a pickle, and is not trusted."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import FileSystemReader

from landscape_service.core.aliases import Tree
from landscape_service.core.errors import JobError

_INDEX = ".metadata"
# What an index names besides records and dtypes. None of these runs code when it is loaded.
_INERT = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


class _IndexUnpickler(pickle.Unpickler):
    """Loads an index, and refuses every name that could run code."""

    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if _is_record(module, name) or is_dtype or (module, name) in _INERT:
            return super().find_class(module, name)
        raise JobError(
            f"The index of a distributed checkpoint names {module}.{name}, and "
            "loading that could run code."
        )


def _is_record(module: str, name: str) -> bool:
    """Whether this names a class that torch's `metadata` module defines, rather than imports."""
    if module != metadata.__name__:
        return False
    value = vars(metadata).get(name)
    return isinstance(value, type) and value.__module__ == module


class _SafeFileSystemReader(FileSystemReader):
    """Torch's reader, but with the index loaded by `_IndexUnpickler`."""

    def read_metadata(self, *args: object, **kwargs: object) -> metadata.Metadata:
        with Path(self.path, _INDEX).open("rb") as file:
            index: metadata.Metadata = _IndexUnpickler(file).load()
        return index


def read_distributed_checkpoint(folder: Path) -> dict[str, Tree]:
    """Reads a checkpoint's tensors, each in one piece, and nests them as they were saved.

    Its other entries are pickles, and are left out.
    """
    reader = _SafeFileSystemReader(folder)
    index = reader.read_metadata()
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for name, entry in index.state_dict_metadata.items()
        if isinstance(entry, metadata.TensorStorageMetadata)
    }
    if any(getattr(info, "transform_descriptors", None) for info in index.storage_data.values()):
        raise JobError(f"{folder} is saved through extensions, which would be imported by name.")
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns that there is no process group.
            dcp.load(tensors, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause, _ = next(iter(error.failures.values()))
        raise cause from None
    return _nested(tensors, index.planner_data or {})


def _nested(
    tensors: Mapping[str, Tensor], paths: Mapping[str, Sequence[object]]
) -> dict[str, Tree]:
    """Puts each tensor into nested dicts, under the keys that `paths` has for its flat name."""
    nested: dict[str, Tree] = {}
    for name, tensor in tensors.items():
        *outer_keys, last_key = map(str, paths.get(name, (name,)))
        table = nested
        for key in outer_keys:
            table = table.setdefault(key, {})
        table[last_key] = tensor
    return nested
