"""One formula for every slice, plane and curve: weights = origin + coefficients @ directions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.grid import Floats
from landscape_service.core.space import Space
from landscape_service.torch_internals import BatchNorm


@dataclass(frozen=True)
class Subspace:
    stacks: Mapping[str, Tensor]
    """For each tensor of the model that moves: its origin, then its part of each direction."""
    space: Space
    logarithmic: frozenset[str] = frozenset()
    """Stacks that hold the logarithm of their tensor."""

    @property
    def directions(self) -> int:
        return len(next(iter(self.stacks.values()))) - 1

    def to(self, device: torch.device) -> "Subspace":
        return replace(self, stacks={name: s.to(device) for name, s in self.stacks.items()})

    def rows(self, points: Floats) -> Tensor:
        """Each point's coefficients, led by the origin's 1, beside the stacks."""
        coefficients = self.space.coefficients(points, self.directions)
        is_wide = any(stack.dtype != torch.float32 for stack in self.stacks.values())
        rows = np.empty((len(points), self.directions + 1), np.float64 if is_wide else np.float32)
        rows[:, 0] = 1
        for column in range(self.directions):
            rows[:, column + 1] = coefficients[:, column]
        return torch.from_numpy(rows).to(next(iter(self.stacks.values())).device)

    def weight(self, name: str, row: Tensor) -> Tensor:
        mixed = affine(row, self.stacks[name])
        return mixed.exp() if name in self.logarithmic else mixed

    def weights(self, row: Tensor) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that they never take the memory of a second model."""
        return ((name, self.weight(name, row)) for name in self.stacks)


def affine(row: Tensor, stack: Tensor) -> Tensor:
    """The combination of `stack`'s entries that `row`, which is (1, *coefficients), gives."""
    row = row.to(stack.dtype)
    if stack.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        # TF32 has ten bits, which would round small steps away.
        return (row.reshape(-1, *[1] * (stack.ndim - 1)) * stack).sum(0)
    return (row @ stack.reshape(len(stack), -1)).reshape(stack.shape[1:])


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def widened(tensor: Tensor) -> Tensor:
    """Half precision as float32, in which a small step is not rounded away."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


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


def statistics_names(model: nn.Module) -> list[str]:
    return [
        f"{layer}.{statistic}".removeprefix(".")
        for layer in batchnorm_layers(model)
        for statistic in ("running_mean", "running_var")
    ]


def as_vector(tensor: Tensor) -> Tensor:
    """Flat and real."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def from_vector(vector: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of joining `as_vector` of each tensor."""
    parts = vector.split([as_vector(tensor).numel() for tensor in like.values()])
    return {
        name: (torch.complex(part[::2], part[1::2]) if tensor.is_complex() else part)
        .reshape(tensor.shape)
        .to(tensor.dtype)
        for (name, tensor), part in zip(like.items(), parts, strict=True)
    }
