"""What the algorithms need of a loss, wherever it is computed."""

from typing import Protocol

import torch
from torch import Tensor


class Derivatives(Protocol):
    """The derivatives of a loss at one point.

    A vector holds the weights that may move, flat and side by side.
    """

    @property
    def like(self) -> Tensor:
        """A tensor with a vector's shape, dtype and device, but perhaps no memory of its own."""

    def gradient(self, offset: Tensor | None = None) -> tuple[float, Tensor]:
        """The loss and its gradient, at the point or at an offset from it."""

    def product(self, vector: Tensor) -> Tensor:
        """The Hessian's product with `vector`."""


def gaussian(like: Tensor, generator: torch.Generator) -> Tensor:
    """A standard normal tensor like `like`, whose values are the same on any device."""
    on_cpu = torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu")
    return on_cpu.to(like.device)
