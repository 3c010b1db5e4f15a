"""Trains the bends of a curve between two fixed ends (Garipov et al. 2018)."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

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
    differing = [
        n
        for n, _ in model.named_parameters()
        if not torch.equal(ends[0][n], ends[1][n].to(ends[0][n]))
    ]
    if fixed := [name for name in differing if name not in moving]:
        raise JobError(
            f"The ends differ in {listed(fixed)}, which model.vary leaves out. Widen it."
        )
    if not differing:
        raise JobError("The two endpoints have identical weights. Give two different checkpoints.")


class CurveTraining:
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
        """`interpolate` is about BatchNorm's statistics, when the outcome is measured."""
        self._interpolate = interpolate
        self._kind, self._lr, self._weight_decay, self._steps = kind, lr, weight_decay, steps
        self._loss, self._bends = BatchLoss(objective), bends
        self._statistics = statistics_names(objective.model)
        self._ends = {
            name: [end[name].to(like) for end in ends]
            for name, like in named_tensors(objective.model).items()
            if name in ends[0] and (like.is_floating_point() or like.is_complex())
        }
        self._discrete = [{n: v for n, v in end.items() if is_discrete(n, v)} for end in ends]
        self._places = np.linspace(0, 1, bends + 2)[1:-1].tolist()
        self.tensors = {
            name: torch.stack([self._between(name, t) for t in self._places]).requires_grad_()
            for name in moving
        }
        # Other buffers that differ go straight from end to end: an input's scale, or the
        # statistics of a BatchNorm that stays frozen in training.
        objective.model.train()
        layers = batchnorm_layers(objective.model)
        learnt = statistics_names(objective.model, [n for n in layers if layers[n].training])
        self._straight = [
            name
            for name, pair in self._ends.items()
            if name not in (*moving, *learnt) and not torch.equal(*pair)
        ]

    def _between(self, name: str, t: float) -> Tensor:
        first, last = self._ends[name]
        if name in self._statistics and name.endswith("_var"):
            return first ** (1 - t) * last**t
        return torch.where(first == last, first, torch.lerp(first, last, t))

    def rate(self, step: int) -> float:
        return curve_rate(self._lr, step, self._steps)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.loss_at(float(torch.rand((), device="cpu")), batch)

    def point(self, t: float) -> dict[str, Tensor]:
        first, *inner, last = blend(self._kind, self._bends + 2, np.array([t]))[0].tolist()
        point = {}
        for name, bends in self.tensors.items():
            start, end = self._ends[name]
            point[name] = (first * start).add_(end, alpha=last)
            for share, bend in zip(inner, bends, strict=True):
                point[name] = point[name].add(bend, alpha=share)
        return point

    def loss_at(self, t: float, batch: Batch) -> tuple[Tensor, Tensor]:
        point = self.point(t)
        given = point | {name: self._between(name, t) for name in self._straight}
        loss = torch.func.functional_call(
            self._loss, {f"model.{k}": v for k, v in given.items()}, (batch,)
        )
        if not self._weight_decay:
            return loss, loss
        squares = sum(weight.abs().square().sum() for weight in point.values())
        return loss, loss + self._weight_decay / 2 * squares

    def files(self, step: int) -> dict[str, Any]:
        return {}

    def outcome(self) -> tuple[str, dict[str, Tensor]]:
        others = [*self._straight, *self._statistics * self._interpolate]
        return "the middle of the curve", self.point(0.5) | {
            n: self._between(n, 0.5) for n in others
        }

    def final_files(self) -> dict[str, Any]:
        def bend(index: int, t: float) -> dict[str, Tensor]:
            between = {name: self._between(name, t) for name in self._ends}
            trained = {name: bends[index] for name, bends in self.tensors.items()}
            return between | trained

        ends = [{name: pair[side] for name, pair in self._ends.items()} for side in (0, 1)]
        first, last = self._discrete
        bends = [first | each for each in map(bend, range(self._bends), self._places)]
        return {FILE: Curve(self._kind, [first | ends[0], *bends, last | ends[1]]).contents()}
