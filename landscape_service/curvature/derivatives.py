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


class Preconditioned:
    """A loss's derivatives, with its matrix scaled on both sides. Its gradient is as it was."""

    def __init__(self, loss: Derivatives, scale: Tensor) -> None:
        self._loss = loss
        self._scale = scale.to(loss.like)
        self.like = loss.like

    def gradient(self, offset: Tensor | None = None) -> tuple[float, Tensor]:
        return self._loss.gradient(offset)

    def product(self, vector: Tensor) -> Tensor:
        return self._scale * self._loss.product(self._scale * vector)
