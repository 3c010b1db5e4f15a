"""Products with the Gauss-Newton matrix, J^T H J.

J is the Jacobian of the model's outputs in its weights, and H the loss's Hessian in those outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from landscape_service.core.aliases import Outputs
from landscape_service.core.errors import JobError
from landscape_service.curvature.differences import Differences, Estimate
from landscape_service.curvature.local import LocalDerivatives, PieceGradient, Sums
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective

_HIDDEN_OUTPUTS = (
    "The Gauss-Newton matrix divides the loss into a model and a function of its outputs, and {} "
    'hides those outputs. Name a [loss] of outputs and targets, or set curvature.of = "hessian".'
)
_STEP = 1e-8  # A share of the weights' norm. Float64 leaves a difference over it seven digits.


def require_visible_outputs(objective: Objective) -> None:
    """Raises if the loss is computed by a call that also runs the model."""
    if objective.loss_score.key == "measure":
        is_step = objective.inferred.is_lightning_step
        raise JobError(_HIDDEN_OUTPUTS.format("a Lightning step" if is_step else "a [measure]"))


@dataclass(frozen=True)
class _LossInOutputs:
    """One piece's loss as a function of the outputs, which is cut off from the model."""

    loss: Tensor
    count: Tensor | int
    outputs: list[Tensor]
    """Those that the loss and the weights are joined by, with their graph."""
    copies: list[Tensor]
    """The loss's own copy of each."""
    slopes: list[Tensor]
    """The loss's gradient in each copy."""


def _loss_in_outputs(local: LocalDerivatives, index: int, create_graph: bool) -> _LossInOutputs:
    """Runs the model on a piece, and differentiates the loss in its outputs."""
    originals: list[Tensor] = []
    copies: dict[int, Tensor] = {}

    def copy_of(output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        if id(output) not in copies:
            originals.append(output)
            copies[id(output)] = output.detach().requires_grad_()
        return copies[id(output)].clone()  # A loss may change its input in place.

    def cut_off(outputs: Outputs) -> Outputs:
        return tree.mapped(copy_of, outputs)

    loss, count = local.loss_of(local.layout.pieces[index], cut_off)
    if not (local.has_items(index, count) and loss.requires_grad):
        return _LossInOutputs(loss.detach(), count, [], [], [])
    wanted = [*copies.values(), *local.tensors.values()]
    slopes = torch.autograd.grad(loss, wanted, create_graph=create_graph, allow_unused=True)
    if any(slope is not None for slope in slopes[len(copies) :]):
        raise JobError(_HIDDEN_OUTPUTS.format("a loss that reads the weights itself"))
    used = [
        (output, slope)
        for output, slope in zip(originals, slopes, strict=False)
        if slope is not None
    ]
    outputs = [output for output, _ in used]
    return _LossInOutputs(
        loss.detach(), count, outputs, [copies[id(o)] for o in outputs], [s for _, s in used]
    )


def _pulled_back(
    outputs: Sequence[Tensor | None],
    vectors: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """The product of `vectors` with the Jacobian of `outputs` in `inputs`. None stands for zero."""
    pairs = [
        (output, vector)
        for output, vector in zip(outputs, vectors, strict=True)
        if output is not None and vector is not None and output.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    moving, along = zip(*pairs, strict=True)
    return torch.autograd.grad(
        moving, inputs, along, retain_graph=True, create_graph=create_graph, allow_unused=True
    )


@dataclass(frozen=True)
class _LinearisedPiece(PieceGradient):
    """A piece's gradient, J^T u, as a function of u: the loss's gradient in the outputs."""

    scored: _LossInOutputs
    output_slopes: list[Tensor]


class GaussNewton(LocalDerivatives):
    """Derivatives whose products are the Gauss-Newton matrix's, by autograd."""

    def _differentiated(self, index: int, create_graph: bool) -> PieceGradient:
        scored = _loss_in_outputs(self, index, create_graph)
        leaves = [slope.detach().requires_grad_() for slope in scored.slopes]
        slopes = _pulled_back(scored.outputs, leaves, [*self.tensors.values()], create_graph)
        return _LinearisedPiece(scored.loss, scored.count, slopes, scored, leaves)

    def _product(
        self, gradient: PieceGradient, steps: list[Tensor], keeps_graph: bool
    ) -> Sequence[Tensor | None]:
        assert isinstance(gradient, _LinearisedPiece)
        scored = gradient.scored
        # J^T u is linear in u, so its derivative along a step is J times that step.
        changes = _pulled_back(gradient.slopes, steps, gradient.output_slopes)
        bent = _pulled_back(scored.slopes, changes, scored.copies)
        return _pulled_back(scored.outputs, bent, [*self.tensors.values()])


class GaussNewtonByDifferences(Differences):
    """The same products in float64, where autograd has no true second derivative."""

    def product_of(self, index: int, vector: Tensor, base: Tensor) -> Estimate:
        """One piece's product, from how the loss's gradient in the outputs changes over a step."""
        vector = vector.to(self._movable) * self._movable
        step = _STEP * float(self.random_step.norm() / vector.norm()) if vector.any() else _STEP
        sides = []
        for sign in (1, -1):
            with self.at(base + sign * step * vector):
                sides.append(_loss_in_outputs(self, index, create_graph=False).slopes)
        bent = [(ahead - behind) / (2 * step) for ahead, behind in zip(*sides, strict=True)]
        total = torch.zeros_like(self._movable)
        with self.at(base):
            scored = _loss_in_outputs(self, index, create_graph=False)
            self.add_parts(total, _pulled_back(scored.outputs, bent, [*self.tensors.values()]))
        return Estimate(Sums(float(scored.loss), float(scored.count), total), error=0.0)
