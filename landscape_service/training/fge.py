"""Fast geometric ensembling (Garipov et al. 2018): a checkpoint at each low point of the rate."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from landscape_service.objective.objective import Batch, Objective
from landscape_service.training.loop import BatchLoss
from landscape_service.training.schedules import cyclical_rate, lowest_step


class FastGeometricEnsembling:
    rate_key = "train.lr1"

    def __init__(
        self,
        objective: Objective,
        moving: Collection[str],
        high: float,
        low: float,
        cycle: int,
        weight_decay: float,
    ) -> None:
        """`cycle` is in steps."""
        self._model, self._loss = objective.model, BatchLoss(objective)
        self._high, self._low, self._cycle = high, low, cycle
        self.weight_decay = weight_decay
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name in moving)
        self.tensors: dict[str, Tensor] = {name: self._model.get_parameter(name) for name in moving}

    def rate(self, step: int) -> float:
        return cyclical_rate(self._high, self._low, step, self._cycle)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        loss = self._loss(batch)
        return loss, loss

    def files(self, step: int) -> dict[str, Any]:
        if step % self._cycle != lowest_step(self._cycle):
            return {}
        return {f"member_{step // self._cycle + 1}.pt": self._model.state_dict()}

    def final_files(self) -> dict[str, Any]:
        return {}

    def outcome(self) -> tuple[str, dict[str, Tensor]]:
        return "the end of training", self._model.state_dict()
