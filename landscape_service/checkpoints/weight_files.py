"""Reads files of tensors. Nothing in them is ever run."""

import argparse
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from landscape_service.core.errors import JobError, require_exists
from landscape_service.core.scratch import LARGE_BYTES

_IN_A_FOLDER = (
    "model.safetensors.index.json",
    "model.safetensors",
    "adapter_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "adapter_model.bin",
    "diffusion_pytorch_model.bin",
    ".metadata",
)
_LIBRARIES_FILES = ("model.", "adapter_model.", "pytorch_model.", "diffusion_pytorch_model.")
_POLICY = "policy.pth"  # In an agent that stable-baselines3 has saved.

# Inert values that training scripts keep beside the weights.
_multiarray: Any = np._core.multiarray  # type: ignore[attr-defined]
_ALLOWED: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    PosixPath,
    torch.torch_version.TorchVersion,
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefdU"},
    *(
        (getattr(_multiarray, name), f"numpy.{core}.multiarray.{name}")
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        (OrderedDict, f"{module}.AttributeDict")
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "lightning.pytorch.utilities.parsing",
            "pytorch_lightning.utilities.parsing",
        )
    ),
]


def require_file(path: Path) -> None:
    require_exists(path)
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise JobError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def saved_folder(path: Path) -> Path | None:
    """The folder that a library's `save_pretrained` wrote, if `path` is that or its weights."""
    if path.is_dir():
        return path
    return path.parent if path.name.startswith(_LIBRARIES_FILES) else None


def read_weight_file(path: Path) -> Any:
    """The contents of a torch or safetensors file, a shard index, or a folder that holds one."""
    if path.is_dir():
        return read_weight_file(_file_in(path))
    require_file(path)
    try:
        if path.suffix == ".json":
            return _read_shards(path)
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.name == ".metadata" or path.suffix == ".distcp":
            from landscape_service.checkpoints.distributed_checkpoint import (
                read_distributed_checkpoint,
            )

            return read_distributed_checkpoint(path.parent)
        with torch.serialization.safe_globals(_ALLOWED):
            source = _unzipped(path)
            is_mapped = (
                source is path and zipfile.is_zipfile(path) and path.stat().st_size > LARGE_BYTES
            )
            return torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    except JobError:
        raise
    except Exception as error:
        raise JobError(_explain(path, error)) from error


def _file_in(folder: Path) -> Path:
    """Its weights. Raises if it holds several sets, other than one set in two formats."""
    files = [folder / name for name in _IN_A_FOLDER if (folder / name).exists()]
    if not files:
        raise JobError(
            f"{folder} is a folder with none of {', '.join(_IN_A_FOLDER)}. Name the file."
        )
    # Saving one file over shards removes the shards, but leaves their index.
    first, *others = [file for file in files if not _is_stale_index(file)] or files
    for other in others:
        is_adapter = [file.name.startswith("adapter") for file in (first, other)]
        if is_adapter[0] != is_adapter[1] or first.name == f"{other.name}.index.json":
            raise JobError(
                f"{folder} holds two sets of weights, {first.name} and {other.name}. Name the "
                "file that you mean."
            )
    return first


def _is_stale_index(file: Path) -> bool:
    stem = file.name.partition(".")[0]
    return file.suffix == ".json" and not any(file.parent.glob(f"{stem}-*"))


def _unzipped(path: Path) -> Path | io.BytesIO:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if _POLICY in archive.namelist():
                return io.BytesIO(archive.read(_POLICY))
    return path


def _read_shards(index: Path) -> dict[str, Any]:
    shards = [
        index.parent / n for n in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    ]
    for shard in shards:
        if not shard.is_file() or shard.suffix == ".json":
            raise JobError(
                f"{index} lists the shard {shard.name}, which is missing. Copy it there."
            )
    return {name: tensor for shard in shards for name, tensor in read_weight_file(shard).items()}


def _explain(path: Path, error: Exception) -> str:
    needed = re.search(r"GLOBAL (\S+)|(Unsupported operand 149|TorchScript)", str(error))
    if needed:
        what = (
            f"pickled objects ({needed[1]})" if needed[1] else "a script or a newer kind of pickle"
        )
        return (
            f"{path} holds {what}, and loading that could run code. If you trust the file, "
            "save its weights alone, from a program in which its classes are defined:\n"
            f"  torch.save(torch.load({str(path)!r}, weights_only=False).state_dict(), "
            "'weights.pt')\n"
            "If it holds a dict, take the entry with the weights in place of .state_dict()."
        )
    cause = "not a torch file" if isinstance(error, pickle.UnpicklingError) else str(error)[:120]
    return (
        f"{path} cannot be read: it is truncated, damaged or no checkpoint "
        f"({type(error).__name__}: {cause}). Copy or save it again."
    )
