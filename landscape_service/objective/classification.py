"""Cross-entropy and accuracy for fast paths, at the shapes where torch's own calls are slow."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.objective.objective import Objective, Score
from landscape_service.objective.scores import ClassLoss
from landscape_service.torch_internals import is_vmapped

_VECTOR_WIDTH = 16
_MANY_CLASSES = 128
_PIECE = 1 << 17  # Logits that fit the cache.


def is_plain_cross_entropy(criterion: Any) -> bool:
    return (
        type(criterion) is nn.CrossEntropyLoss
        and criterion.reduction != "none"
        and criterion.weight is None
        and not criterion.label_smoothing
    )


class QuickClassLoss(ClassLoss):
    def loss(self, criterion: Any, logits: Tensor, labels: Tensor) -> Tensor:
        if not is_plain_cross_entropy(criterion) or logits.ndim < 2:
            return super().loss(criterion, logits, labels)
        rows = max(_PIECE // max(logits.shape[1:].numel(), 1), 1) if logits.is_cpu else len(logits)
        if len(logits) <= rows and not (_is_narrow(logits) or is_vmapped(logits)):
            return super().loss(criterion, logits, labels)
        counted = labels != criterion.ignore_index
        total = -_of_labels(logits, labels * counted, rows).where(counted, 0).sum()
        return total / counted.sum() if criterion.reduction == "mean" else total

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_wide = logits.ndim == 2 and logits.shape[1] >= _MANY_CLASSES
        if not (is_wide and logits.is_cpu) or is_vmapped(logits):
            return super().hits(logits, labels)
        predicted = first_highest(logits)
        highest = logits.gather(1, predicted[:, None])[:, 0]
        return (predicted == labels) & ~highest.isnan()


def first_highest(logits: Tensor) -> Tensor:
    """`argmax` of each row, which torch does not vectorise on a CPU."""
    return (
        torch.from_numpy(logits.detach().numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    )


def with_quick_scores(objective: Objective) -> Objective:
    """The same objective, with `QuickClassLoss` wherever it has `ClassLoss`."""

    def quick(score: Score) -> Score:
        classes = getattr(score.call, "__self__", score.call)
        if not isinstance(classes, ClassLoss):
            return score
        twin = QuickClassLoss(**asdict(classes))
        return replace(score, call=twin.accuracy if score.is_share else twin)

    scores = list(map(quick, objective.inferred.scores))
    return replace(objective, tried=replace(objective.inferred, scores=scores))


def _is_narrow(logits: Tensor) -> bool:
    """A CPU's softmax is vectorised along the last dimension, which few classes do not fill."""
    return (
        logits.is_cpu and logits.ndim == 2 and logits.shape[1] < _VECTOR_WIDTH <= len(logits) // 8
    )


def _of_labels(logits: Tensor, labels: Tensor, rows: int) -> Tensor:
    pieces = zip(logits.split(rows), labels.split(rows), strict=True)
    return torch.cat([_log_probabilities(*piece) for piece in pieces])


def _log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    if _is_narrow(logits):
        return logits.T.contiguous().log_softmax(0).gather(0, labels[None])[0]
    return logits.log_softmax(1).gather(1, labels.unsqueeze(1)).squeeze(1)
