"""Fast geometric ensembling (Garipov et al. 2018): a checkpoint at each low point of the rate."""

from collections.abc import Collection

from torch import Tensor

from landscape_service.objective.objective import Batch, Objective
from landscape_service.training.loop import BatchLoss
from landscape_service.training.schedules import cyclical_rate, lowest_step


class FastGeometricEnsembling:
    """The training method that cycles the learning rate, and saves a member in each cycle."""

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
        """The rate goes from `high` to `low` and back in `cycle` steps."""
        self._model = objective.model
        self._loss = BatchLoss(objective)
        self._high = high
        self._low = low
        self._cycle = cycle
        self.weight_decay = weight_decay
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name in moving)
        self.tensors: dict[str, Tensor] = {name: self._model.get_parameter(name) for name in moving}

    def rate(self, step: int) -> float:
        return cyclical_rate(self._high, self._low, step, self._cycle)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss and what is minimised, which are the same: SGD applies the weight decay."""
        loss = self._loss(batch)
        return loss, loss

    def files(self, step: int) -> dict[str, object]:
        """A member's checkpoint if the rate is lowest at this step, and otherwise nothing."""
        cycles_done, step_in_cycle = divmod(step, self._cycle)
        if step_in_cycle != lowest_step(self._cycle):
            return {}
        return {f"member_{cycles_done + 1}.pt": self._model.state_dict()}

    def final_files(self) -> dict[str, object]:
        """No files: the members have been saved on the way."""
        return {}

    def outcome(self) -> tuple[str, dict[str, Tensor]]:
        """The weights at the end of training, with words that say so."""
        return "the end of training", self._model.state_dict()
