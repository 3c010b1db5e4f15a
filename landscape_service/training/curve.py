"""Trains the bends of a curve between two fixed ends (Garipov et al. 2018)."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.checkpoints.curve_file import FILE, Curve
from landscape_service.core.curves import CurveKind, blend
from landscape_service.core.errors import JobError, listed
from landscape_service.core.tensors import batchnorm_layers, named_tensors, statistics_names
from landscape_service.objective.objective import Batch, Objective
from landscape_service.spaces.anchor import is_discrete
from landscape_service.training.loop import BatchLoss
from landscape_service.training.schedules import curve_rate

State = Mapping[str, Tensor]


def require_distinct_ends(model: nn.Module, ends: Sequence[State], moving: Collection[str]) -> None:
    """Raises unless the two ends differ, and only in parameters that may move."""
    first, last = ends[0], ends[1]
    differing = [
        name
        for name, _ in model.named_parameters()
        if not torch.equal(first[name], last[name].to(first[name]))
    ]
    if fixed := [name for name in differing if name not in moving]:
        raise JobError(
            f"The ends differ in {listed(fixed)}, which model.vary leaves out. Widen it."
        )
    if not differing:
        raise JobError("The two endpoints have identical weights. Give two different checkpoints.")


class CurveTraining:
    """The training method that lowers the loss at a random point of the curve in each step.

    A point is given by t, which runs from 0 at the first end to 1 at the last.
    """

    rate_key = "train.lr"
    weight_decay = 0.0  # A curve decays its point, in the loss. SGD would decay the bends.

    def __init__(
        self,
        objective: Objective,
        kind: CurveKind,
        ends: Sequence[State],
        moving: Collection[str],
        bends: int,
        lr: float,
        weight_decay: float,
        steps: int,
        interpolate: bool = False,
    ) -> None:
        """Starts the bends evenly spaced on the straight line between the ends.

        With `interpolate`, the outcome has BatchNorm statistics from between those of the ends.
        """
        self._kind = kind
        self._bend_count = bends
        self._lr = lr
        self._weight_decay = weight_decay
        self._steps = steps
        self._interpolates_statistics = interpolate
        self._loss = BatchLoss(objective)
        self._statistics = statistics_names(objective.model)
        self._ends = {
            name: [end[name].to(like) for end in ends]
            for name, like in named_tensors(objective.model).items()
            if name in ends[0] and (like.is_floating_point() or like.is_complex())
        }
        self._discrete_ends = [
            {name: value for name, value in end.items() if is_discrete(name, value)} for end in ends
        ]
        self._bend_positions = np.linspace(0, 1, bends + 2)[1:-1].tolist()
        self.tensors: dict[str, Tensor] = {}
        for name in moving:
            initial = [self._between_ends(name, t) for t in self._bend_positions]
            self.tensors[name] = torch.stack(initial).requires_grad_()
        self._straight = self._straight_buffers(objective.model, moving)

    def _straight_buffers(self, model: nn.Module, moving: Collection[str]) -> list[str]:
        """The names of the buffers that go straight from end to end.

        They differ between the ends, and training does not set them: an input's scale, or the
        statistics of a BatchNorm that stays frozen. This leaves the model in training mode.
        """
        model.train()
        unfrozen = [name for name, layer in batchnorm_layers(model).items() if layer.training]
        set_by_training = {*moving, *statistics_names(model, unfrozen)}
        return [
            name
            for name, (first, last) in self._ends.items()
            if name not in set_by_training and not torch.equal(first, last)
        ]

    def _between_ends(self, name: str, t: float) -> Tensor:
        """Interpolates a tensor between the ends: linearly, or geometrically for a variance."""
        first, last = self._ends[name]
        if name in self._statistics and name.endswith("_var"):
            return first ** (1 - t) * last**t
        return torch.where(first == last, first, torch.lerp(first, last, t))

    def rate(self, step: int) -> float:
        return curve_rate(self._lr, step, self._steps)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss at a random point of the curve, without and with weight decay."""
        t = float(torch.rand((), device="cpu"))
        return self.loss_at(t, batch)

    def point(self, t: float) -> dict[str, Tensor]:
        """The moving weights at `t`, differentiable in the bends."""
        shares = blend(self._kind, self._bend_count + 2, np.array([t]))[0].tolist()
        first_share, *bend_shares, last_share = shares
        point = {}
        for name, bends in self.tensors.items():
            first, last = self._ends[name]
            weight = (first_share * first).add_(last, alpha=last_share)
            for share, bend in zip(bend_shares, bends, strict=True):
                weight = weight.add(bend, alpha=share)
            point[name] = weight
        return point

    def loss_at(self, t: float, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss at `t`, without and with weight decay."""
        point = self.point(t)
        buffers = {name: self._between_ends(name, t) for name in self._straight}
        state = {f"model.{name}": tensor for name, tensor in (point | buffers).items()}
        loss = torch.func.functional_call(self._loss, state, (batch,))
        if not self._weight_decay:
            return loss, loss
        squares = sum(weight.abs().square().sum() for weight in point.values())
        return loss, loss + self._weight_decay / 2 * squares

    def files(self, step: int) -> dict[str, object]:
        """No files: a curve is saved only when it is finished."""
        return {}

    def outcome(self) -> tuple[str, dict[str, Tensor]]:
        """The weights at the middle of the curve, with words that say so."""
        names = list(self._straight)
        if self._interpolates_statistics:
            names += self._statistics
        buffers = {name: self._between_ends(name, 0.5) for name in names}
        return "the middle of the curve", self.point(0.5) | buffers

    def final_files(self) -> dict[str, object]:
        """The curve's file, which holds a whole state for each end and each bend."""
        first_discrete, last_discrete = self._discrete_ends
        nodes: list[State] = []
        nodes.append(first_discrete | {name: pair[0] for name, pair in self._ends.items()})
        for index, t in enumerate(self._bend_positions):
            between = {name: self._between_ends(name, t) for name in self._ends}
            trained = {name: bends[index] for name, bends in self.tensors.items()}
            nodes.append(first_discrete | between | trained)
        nodes.append(last_discrete | {name: pair[1] for name, pair in self._ends.items()})
        return {FILE: Curve(self._kind, nodes).contents()}
