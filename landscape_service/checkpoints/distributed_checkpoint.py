"""Reads what `torch.distributed.checkpoint` saves. Its index is a pickle, and is not trusted."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import FileSystemReader

from landscape_service.core.errors import JobError

INDEX = ".metadata"
_INERT = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_record = (
            module == metadata.__name__
            and getattr(vars(metadata).get(name), "__module__", "") == module
        )
        is_record = is_record and isinstance(vars(metadata)[name], type)
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_record or is_dtype or (module, name) in _INERT:
            return super().find_class(module, name)
        raise JobError(
            f"The index of a distributed checkpoint names {module}.{name}, and "
            "loading that could run code."
        )


class _Reader(FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, INDEX).open("rb") as file:
            return _IndexReader(file).load()


def read_distributed_checkpoint(folder: Path) -> dict[str, Any]:
    """Its tensors, whole, and nested as they were saved. Its other entries are pickles too."""
    index = (reader := _Reader(folder)).read_metadata()
    flat = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for name, entry in index.state_dict_metadata.items()
        if isinstance(entry, metadata.TensorStorageMetadata)
    }
    if any(getattr(info, "transform_descriptors", None) for info in index.storage_data.values()):
        raise JobError(f"{folder} is saved through extensions, which would be imported by name.")
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns that there is no process group.
            dcp.load(flat, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise next(iter(error.failures.values()))[0] from None
    nested: dict[str, Any] = {}
    for name, tensor in flat.items():
        *steps, last = map(str, (index.planner_data or {}).get(name, (name,)))
        table = nested
        for step in steps:
            table = table.setdefault(step, {})
        table[last] = tensor
    return nested
