"""Torch's own losses, whose reduction is known without a trial."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import Outputs, Targets
from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.objective import Criterion, Reduction, Score, ScoreCall
from landscape_service.objective.samples import Samples
from landscape_service.objective.scores import CROSS_ENTROPY, ClassLoss, TorchLoss, logits_of

_CLASSIFYING = (nn.CrossEntropyLoss, nn.NLLLoss)
_BROADCASTING = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


@dataclass(frozen=True)
class _Entries:
    """Counts the entries of the targets, over which an elementwise loss takes its mean."""

    def __call__(self, targets: Tensor) -> int:
        return targets.numel()

    def __str__(self) -> str:
        return "the entries of the targets"


def torch_scores(
    name: str,
    criterion: Criterion,
    outputs: Outputs,
    targets: Targets,
    shifted: bool,
    classes_last: bool | None,
) -> list[Score]:
    """The score of one of torch's losses, then accuracy if it comes with it.

    `classes_last` counts only where the shapes fit either axis.
    """
    logits = logits_of(outputs)
    criterion = criterion or CROSS_ENTROPY
    if criterion.reduction == "none":
        raise JobError(f'\'{name}\' has reduction = "none". Use "mean" or "sum".')

    def score(call: ScoreCall, mean: Reduction) -> Score:
        reduction = "sum" if criterion.reduction == "sum" else mean
        return Score(name, call, {name: reduction}, {name: "lower"}, is_torch_loss=True)

    if isinstance(criterion, nn.CTCLoss) and isinstance(targets, tuple) and len(targets) == 3:
        target_lengths = (2,)
        return [score(TorchLoss(name, takes_several=True), Samples(target_lengths))]
    if not isinstance(targets, Tensor):
        raise JobError(
            f"'{name}' needs one tensor of targets, but they were taken to be "
            f"{tree.sketch(targets)}. Name the batch's `inputs` and `targets`, or use [measure]. "
            "A single batch goes in a list, and single samples in a DataLoader."
        )
    if isinstance(criterion, _CLASSIFYING) and not targets.is_floating_point():
        is_last = _are_classes_last(name, logits, targets, classes_last)
        classes = ClassLoss(name, criterion.ignore_index, is_last, shifted)
        accuracy = Score(
            name,
            classes.accuracy,
            {"accuracy": "weight"},
            {"accuracy": "higher"},
            is_share=True,
            is_torch_loss=True,
        )
        return [score(classes, "weight"), accuracy]
    if isinstance(criterion, nn.CrossEntropyLoss) and targets.ndim > 2:
        _require_probabilities_on_second_axis(name, targets)
    if isinstance(criterion, _BROADCASTING) and logits.shape != targets.shape:
        raise JobError(
            f"'{name}' would broadcast outputs of shape {list(logits.shape)} against targets of "
            f"shape {list(targets.shape)}, and compare the wrong pairs. Give them the same shape, "
            "or name another entry of the batch as `targets`."
        )
    if criterion.reduction == "batchmean":
        return [score(TorchLoss(name), Samples())]
    return [score(TorchLoss(name), _Entries())]


def _require_probabilities_on_second_axis(name: str, targets: Tensor) -> None:
    """Raises if soft targets add up to one along the last axis, and not along the second."""

    def add_up_along(dim: int) -> bool:
        return torch.allclose(targets.sum(dim), targets.new_ones(()), atol=1e-3)

    if add_up_along(-1) and not add_up_along(1):
        raise JobError(
            f"'{name}' takes classes along the second axis, but the targets' probabilities add "
            "up along the last. Give [loss] a function (outputs, targets) that moves them."
        )


def _are_classes_last(
    name: str, logits: Tensor, targets: Tensor, classes_last: bool | None
) -> bool:
    """Whether classes lie along the last axis. Where the shapes fit either, `classes_last` says."""
    fits_second = logits.shape[:1] + logits.shape[2:] == targets.shape
    fits_last = logits.ndim != 2 and logits.shape[:-1] == targets.shape
    if not (fits_second and fits_last):
        return fits_last
    if classes_last is None:
        raise JobError(
            f"The outputs have the shape {list(logits.shape)}, so their classes could lie along "
            f"the second axis or the last. Give '{name}' a function (outputs, targets) that says "
            "which, such as F.cross_entropy(outputs.flatten(0, -2), targets.flatten())."
        )
    return classes_last
