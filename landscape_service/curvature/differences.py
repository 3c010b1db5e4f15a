"""Hessian products from differences of gradients, for when autograd's own are absent or wrong."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor, nn

from landscape_service.core.tensors import as_vector
from landscape_service.curvature.derivatives import gaussian
from landscape_service.curvature.local import HessianLayout, LocalDerivatives, Sums, tied_parameters
from landscape_service.evaluate.replica import Replica, Weights

# Shares of the weights' norm. The first seldom crosses a kink, and float64 leaves it seven digits.
# The second is for when it does, and the rest for a loss that rounds badly, as a low one does.
_STEPS = 1e-8, 1e-10, 1e-7, 1e-6
_NUDGE = 1e-6  # Leaves a kink that lies exactly at the weights, as with a zero bias.
_AGREEMENT = 1e-4  # The relative gap between the two sides' differences that accepts a step.
_ROUNDING = 1e-14  # The relative rounding that is allowed for in a float64 gradient.


class Estimate(NamedTuple):
    """A Hessian product from differences, and how far to trust it."""

    sums: Sums
    error: float
    """How far the differences on the two sides of the weights lie apart."""


class Differences(LocalDerivatives):
    """Derivatives whose Hessian products are central differences of float64 gradients."""

    def __init__(
        self, replica: Replica, layout: HessianLayout, weights: Callable[[], Weights] = tuple
    ) -> None:
        super().__init__(replica, layout, weights, is_float64=True)

    def sums(self, indices: range, vector: Tensor | None, offset: Tensor | None = None) -> Sums:
        """The pieces' Hessian product with `vector`, or without a vector their gradient."""
        if vector is None:
            total = self.gradient(indices, offset)
        else:
            base = _NUDGE * self.random_step if offset is None else offset
            products = (self.product_of(index, vector, base).sums for index in indices)
            total = reduce(add, products)
        return replace(total, vector=total.vector.to(self.like))

    def gradient(self, indices: range, offset: Tensor | None) -> Sums:
        """The pieces' loss and gradient in float64, at `offset` from the weights."""
        loss = count = 0.0
        total = torch.zeros_like(self._movable)
        with self.at(offset):
            for index in indices:
                share, items = self.loss_of(self.layout.pieces[index])
                for tensor in self.tensors.values():
                    tensor.grad = None  # A measure may have left some.
                if share.requires_grad and items > 0:
                    # Unlike `autograd.grad`, this passes through a reentrant checkpoint.
                    share.backward()
                    self.add_parts(total, [tensor.grad for tensor in self.tensors.values()])
                loss += float(share.detach())
                count += float(items)
        return Sums(loss, count, total)

    def product_of(self, index: int, vector: Tensor, base: Tensor) -> Estimate:
        """One piece's product, by the step over which the gradient changes most evenly.

        A kink and rounding both make it change otherwise on one side than on the other.
        """
        piece = range(index, index + 1)
        here = self.gradient(piece, base)
        vector = vector.to(self._movable) * self._movable
        scale = float(self.random_step.norm() / vector.norm()) if vector.any() else 1.0
        estimates = []
        for share in _STEPS:
            step = share * scale
            forward = (self.gradient(piece, base + step * vector).vector - here.vector) / step
            backward = (here.vector - self.gradient(piece, base - step * vector).vector) / step
            mean = (forward + backward) / 2
            error = float((forward - backward).norm())
            estimates.append(Estimate(replace(here, vector=mean), error))
            allowed = _AGREEMENT * mean.norm() + _ROUNDING * here.vector.norm() / step
            if not error > allowed:  # A NaN ends the search too.
                return estimates[-1]
        return min(estimates, key=lambda estimate: estimate.error)

    @cached_property
    def random_step(self) -> Tensor:
        """A seeded vector about as long as the weights."""
        with self.at():
            weights = torch.cat([as_vector(tensor.detach()) for tensor in self.tensors.values()])
        size = float(weights.square().mean().sqrt()) or 1.0
        return size * self._movable * gaussian(weights, torch.Generator().manual_seed(0))

    @cached_property
    def _movable(self) -> Tensor:
        """A vector of ones, but with zeros for an embedding's padding row, which torch holds."""
        ones = torch.ones(len(self.like), dtype=torch.float64, device=self.like.device)
        parts = dict(zip(map(id, self.tensors.values()), ones.split(self.sizes), strict=True))
        model = self.replica.model
        untied = parts.keys() - tied_parameters(model)
        for module in model.modules():
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_table and module.padding_idx is not None and id(module.weight) in untied:
                rows = parts[id(module.weight)].view(module.num_embeddings, -1)
                rows[module.padding_idx] = 0
        return ones
