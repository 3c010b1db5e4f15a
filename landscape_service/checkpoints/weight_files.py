"""Reads files of tensors. Nothing in them is ever run."""

import argparse
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path, PosixPath
from types import ModuleType, SimpleNamespace

import numpy as np
import safetensors.torch
import torch

from landscape_service.core.aliases import StateValue, Tree
from landscape_service.core.errors import JobError, require_exists
from landscape_service.core.scratch import LARGE_BYTES

# The files that hold a folder's weights, in order of preference.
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
_LIBRARY_PREFIXES = ("model.", "adapter_model.", "pytorch_model.", "diffusion_pytorch_model.")
_POLICY = "policy.pth"  # In an agent that stable-baselines3 has saved.

_multiarray: ModuleType = np._core.multiarray  # type: ignore[attr-defined]
# Inert values that training scripts keep beside the weights. A pair loads its first item in place
# of the name that is its second.
_ALLOWED: list[Callable[..., object] | tuple[Callable[..., object], str]] = [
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
    """Raises if the file is missing, or is only a Git LFS pointer."""
    require_exists(path)
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise JobError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def saved_folder(path: Path) -> Path | None:
    """The folder that a library's `save_pretrained` wrote, if `path` is that or its weights."""
    if path.is_dir():
        return path
    return path.parent if path.name.startswith(_LIBRARY_PREFIXES) else None


def read_weight_file(path: Path) -> Tree:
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
            # Imported here, so that other formats do not wait for `torch.distributed.checkpoint`.
            from landscape_service.checkpoints.distributed_checkpoint import (
                read_distributed_checkpoint,
            )

            return read_distributed_checkpoint(path.parent)
        return _read_torch_file(path)
    except JobError:
        raise
    except Exception as error:
        raise JobError(_explain(path, error)) from error


def _read_torch_file(path: Path) -> Tree:
    """Reads what `torch.save` wrote, or an agent's policy. A large file is mapped into memory."""
    source: Path | io.BytesIO = path
    is_mapped = False
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if _POLICY in archive.namelist():
                source = io.BytesIO(archive.read(_POLICY))
            else:
                is_mapped = path.stat().st_size > LARGE_BYTES
    with torch.serialization.safe_globals(_ALLOWED):
        return torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)


def _file_in(folder: Path) -> Path:
    """The file with a folder's weights.

    Raises if the folder holds several sets, other than one set in two formats.
    """
    files = [folder / name for name in _IN_A_FOLDER if (folder / name).exists()]
    if not files:
        raise JobError(
            f"{folder} is a folder with none of {', '.join(_IN_A_FOLDER)}. Name the file."
        )
    # Saving one file over shards removes the shards, but leaves their index.
    current = [file for file in files if not _is_stale_index(file)]
    first, *others = current or files
    for other in others:
        only_one_is_adapter = first.name.startswith("adapter") != other.name.startswith("adapter")
        is_both_sharded_and_whole = first.name == f"{other.name}.index.json"
        if only_one_is_adapter or is_both_sharded_and_whole:
            raise JobError(
                f"{folder} holds two sets of weights, {first.name} and {other.name}. Name the "
                "file that you mean."
            )
    return first


def _is_stale_index(file: Path) -> bool:
    """Whether `file` is an index with no shards beside it."""
    stem = file.name.partition(".")[0]
    return file.suffix == ".json" and not any(file.parent.glob(f"{stem}-*"))


def _read_shards(index: Path) -> dict[str, StateValue]:
    """Reads all the files that an index lists into one state dict."""
    file_by_tensor = json.loads(index.read_bytes())["weight_map"]
    shards = [index.parent / name for name in sorted(set(file_by_tensor.values()))]
    for shard in shards:
        if not shard.is_file() or shard.suffix == ".json":
            raise JobError(
                f"{index} lists the shard {shard.name}, which is missing. Copy it there."
            )
    return {name: tensor for shard in shards for name, tensor in read_weight_file(shard).items()}


def _explain(path: Path, error: Exception) -> str:
    """The message for a file that could not be read: what is wrong with it, and what to do."""
    refusal = re.search(r"GLOBAL (\S+)|Unsupported operand 149|TorchScript", str(error))
    if refusal:
        name = refusal[1]
        what = f"pickled objects ({name})" if name else "a script or a newer kind of pickle"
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
