"""The usual scores, cross-entropy and accuracy, by one kernel in place of some thirty calls."""

from typing import Any

import torch
from torch import Tensor

from landscape_service.evaluate.native.reductions import classify
from landscape_service.evaluate.reference import Predictions
from landscape_service.objective.classification import is_plain_cross_entropy
from landscape_service.objective.objective import Objective
from landscape_service.objective.scores import CROSS_ENTROPY, Classes


def has_the_usual_scores(objective: Objective) -> bool:
    loss, *others = objective.inferred.scores
    return (
        isinstance(loss.call, Classes)
        and loss.reductions == {"loss": "weight"}
        and is_plain_cross_entropy(objective.function("loss") or CROSS_ENTROPY)
        and [score.call for score in others] in ([], [loss.call.accuracy])
    )


def add_up_the_usual(
    objective: Objective, predictions: Predictions, _: torch.device
) -> list[Tensor]:
    """As `add_up`, for float32 outputs on a CPU."""
    classes: Any = objective.loss_score.call
    sums = {split: torch.zeros(3, dtype=torch.float64, device="cpu") for split in objective.splits}
    for split, outputs, targets in predictions:
        logits, labels = classes.aligned(outputs, targets)
        sums[split] += classify(logits, labels, classes.ignore_index)
    by_split, metrics = torch.stack(list(sums.values())), len(objective.inferred.scores)
    return [by_split[:, :metrics].flatten(), by_split[:, 2].repeat_interleave(metrics)]
