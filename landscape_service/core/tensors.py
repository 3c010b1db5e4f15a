"""A model's tensors: finding them, and going through large ones a little at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.torch_internals import BatchNorm

Blocks = Iterator[tuple[Any, Tensor]]
"""Some rows of a tensor, and their values."""


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def is_extra_state(name: str) -> bool:
    """Whether this entry of a state dict is what a module's `get_extra_state` returned."""
    return name.rpartition(".")[2] == "_extra_state"


def wide(dtype: torch.dtype) -> torch.dtype:
    """Half precision as float32, in which a small step is not rounded away."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor if wide(tensor.dtype) == tensor.dtype else tensor.float()


def kind_of(module: nn.Module) -> str:
    """The name of its class, or of the one that it was scripted from."""
    return (
        module.original_name
        if isinstance(module, torch.jit.ScriptModule)
        else type(module).__name__
    )


def batchnorm_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if (
            isinstance(module, BatchNorm)
            or (isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in kind_of(module))
        )
        and getattr(module, "running_mean", None) is not None
        and getattr(module, "track_running_stats", True)
    }


def statistics_names(model: nn.Module, layers: Iterable[str] | None = None) -> list[str]:
    return [
        f"{layer}.{statistic}".removeprefix(".")
        for layer in (batchnorm_layers(model) if layers is None else layers)
        for statistic in ("running_mean", "running_var")
    ]


def as_vector(tensor: Tensor) -> Tensor:
    """Flat and real."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def vector_like(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Zeros for `as_vector` of them all, in float32 at least, that take no memory."""
    reals = [(t.numel() * (1 + t.is_complex()), t.dtype.to_real()) for t in tensors]
    dtype = torch.float64 if any(real == torch.float64 for _, real in reals) else torch.float32
    return torch.zeros((), dtype=dtype, device=device).expand(sum(size for size, _ in reals))


def from_vector(vector: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of joining `as_vector` of each tensor."""
    parts = vector.split([as_vector(tensor).numel() for tensor in like.values()])
    return {
        name: (torch.complex(part[::2], part[1::2]) if tensor.is_complex() else part)
        .reshape(tensor.shape)
        .to(wide(tensor.dtype))
        for (name, tensor), part in zip(like.items(), parts, strict=True)
    }


def row_blocks(tensor: Tensor, entries: int = 1 << 22) -> list[Any]:
    """Indices that cut it into pieces of about this size."""
    if tensor.numel() <= entries:
        return [...]
    step = max(1, entries * len(tensor) // tensor.numel())
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def is_zero(tensor: Tensor) -> bool:
    return not any(tensor[rows].any() for rows in row_blocks(tensor))


def write(tensor: Tensor, value: Tensor | Blocks) -> None:
    for rows, block in [(..., value)] if isinstance(value, Tensor) else value:
        if tensor.layout == torch.strided:
            tensor.data[rows].copy_(block)
        else:
            tensor.data = block.to(tensor, copy=True)
