"""A model's tensors: finding them, and going through large ones a little at a time."""

from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from landscape_service.torch_internals import BatchNorm

RowIndex = slice | EllipsisType
"""Some rows of a tensor, or all of it."""

Blocks = Iterator[tuple[RowIndex, Tensor]]
"""A tensor in pieces: some of its rows at a time, and their values."""

BatchNormLayer: TypeAlias = Any
"""One of torch's BatchNorm layers, or a scripted one, whose attributes have no static type."""


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A model's parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def is_extra_state(name: str) -> bool:
    """Whether this entry of a state dict is what a module's `get_extra_state` returned."""
    return name.rpartition(".")[2] == "_extra_state"


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: float32 for half precision, which would round a small step away."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def widened(tensor: Tensor) -> Tensor:
    """The tensor in its `wide` dtype, copied only if that differs."""
    return tensor if wide(tensor.dtype) == tensor.dtype else tensor.float()


def kind_of(module: nn.Module) -> str:
    """The name of a module's class, or of the class that it was scripted from."""
    return (
        module.original_name
        if isinstance(module, torch.jit.ScriptModule)
        else type(module).__name__
    )


def batchnorm_layers(model: nn.Module) -> dict[str, BatchNormLayer]:
    """The BatchNorm layers that keep running statistics, by name."""
    return {name: module for name, module in model.named_modules() if _keeps_statistics(module)}


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether a module is a BatchNorm layer, scripted or not, with running statistics."""
    is_scripted = isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in kind_of(module)
    if not (is_scripted or isinstance(module, BatchNorm)):
        return False
    has_mean = getattr(module, "running_mean", None) is not None
    return has_mean and bool(getattr(module, "track_running_stats", True))


def statistics_names(model: nn.Module, layers: Iterable[str] | None = None) -> list[str]:
    """The names of the running means and variances of these BatchNorm layers, or of all."""
    return [
        f"{layer}.{statistic}".removeprefix(".")
        for layer in (batchnorm_layers(model) if layers is None else layers)
        for statistic in ("running_mean", "running_var")
    ]


def as_vector(tensor: Tensor) -> Tensor:
    """A tensor as a flat, real vector. A complex entry becomes two."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def vector_like(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """A vector of zeros as long as `as_vector` of all the tensors, which takes no memory.

    It is float64 if any of them has double precision, and otherwise float32.
    """
    length = 0
    dtype = torch.float32
    for tensor in tensors:
        length += 2 * tensor.numel() if tensor.is_complex() else tensor.numel()
        if tensor.dtype.to_real() == torch.float64:
            dtype = torch.float64
    return torch.zeros((), dtype=dtype, device=device).expand(length)


def from_vector(vector: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split a vector into tensors shaped as in `like`. It undoes joining their `as_vector`."""
    parts = vector.split([as_vector(tensor).numel() for tensor in like.values()])
    tensors = {}
    for (name, tensor), part in zip(like.items(), parts, strict=True):
        values = torch.complex(part[::2], part[1::2]) if tensor.is_complex() else part
        tensors[name] = values.reshape(tensor.shape).to(wide(tensor.dtype))
    return tensors


def row_blocks(tensor: Tensor, entries: int = 1 << 22) -> list[RowIndex]:
    """Indices that cut a tensor, between rows, into pieces of about this many entries."""
    if tensor.numel() <= entries:
        return [...]
    step = max(1, entries * len(tensor) // tensor.numel())
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def is_zero(tensor: Tensor) -> bool:
    return not any(tensor[rows].any() for rows in row_blocks(tensor))


def write(tensor: Tensor, value: Tensor | Blocks) -> None:
    """Copy values, whole or in blocks, into a tensor without autograd seeing it."""
    blocks: Blocks = iter([(..., value)]) if isinstance(value, Tensor) else value
    for rows, block in blocks:
        if tensor.layout == torch.strided:
            tensor.data[rows].copy_(block)
        else:
            tensor.data = block.to(tensor, copy=True)
