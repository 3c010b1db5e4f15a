"""What the algorithms need of a loss, wherever it is computed."""

from typing import Protocol

import torch
from torch import Tensor


class Derivatives(Protocol):
    """Of the loss at one point. A vector has the weights that may move, flat and side by side."""

    @property
    def like(self) -> Tensor:
        """Has a vector's shape, dtype and device, but perhaps no memory of its own."""

    def gradient(self, offset: Tensor | None = None) -> tuple[float, Tensor]:
        """The loss and its gradient, there or at an offset from there."""

    def product(self, vector: Tensor) -> Tensor:
        """With the Hessian."""


def gaussian(like: Tensor, generator: torch.Generator) -> Tensor:
    """The same on any device."""
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(
        like.device
    )
