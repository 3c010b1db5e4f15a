"""Cross-entropy and accuracy for fast paths, at the shapes where torch's own calls are slow."""

from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from landscape_service.objective.objective import Criterion, Objective, Score
from landscape_service.objective.scores import ClassLoss, class_loss_of
from landscape_service.torch_internals import is_vmapped

_VECTOR_WIDTH = 16  # Fewer classes than this do not fill a CPU's vector.
_FEWEST_NARROW_ROWS = 8 * _VECTOR_WIDTH  # From here on, such logits are transposed.
_MANY_CLASSES = 128  # From here on, a CPU uses NumPy's vectorised argmax.
_CACHED_LOGITS = 1 << 17  # How many logits fit a CPU's cache.


def is_plain_cross_entropy(criterion: Criterion) -> bool:
    """Whether it is torch's cross-entropy, reduced, with no class weights and no smoothing."""
    return (
        type(criterion) is nn.CrossEntropyLoss
        and criterion.reduction != "none"
        and criterion.weight is None
        and not criterion.label_smoothing
    )


class QuickClassLoss(ClassLoss):
    """A `ClassLoss` that computes the same values by other calls, where those are quicker."""

    def loss(self, criterion: Criterion, logits: Tensor, labels: Tensor) -> Tensor:
        if not is_plain_cross_entropy(criterion) or logits.ndim < 2:
            return super().loss(criterion, logits, labels)
        rows = _rows_at_once(logits)
        if len(logits) <= rows and not (_is_narrow(logits) or is_vmapped(logits)):
            return super().loss(criterion, logits, labels)
        counted = labels != criterion.ignore_index
        valid_labels = labels * counted  # An ignored label becomes class 0.
        log_probabilities = _log_probabilities_in_pieces(logits, valid_labels, rows)
        total = -log_probabilities.where(counted, 0).sum()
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
    if logits.is_cpu:
        return torch.from_numpy(logits.detach().numpy().argmax(1))
    return logits.argmax(1)


def with_quick_scores(objective: Objective) -> Objective:
    """The same objective, with `QuickClassLoss` wherever it has `ClassLoss`."""

    def quick(score: Score) -> Score:
        classes = class_loss_of(score)
        if classes is None:
            return score
        twin = QuickClassLoss(**asdict(classes))
        return replace(score, call=twin.accuracy if score.is_share else twin)

    scores = list(map(quick, objective.inferred.scores))
    return replace(objective, tried=replace(objective.inferred, scores=scores))


def _rows_at_once(logits: Tensor) -> int:
    """How many rows to score together: on a CPU, as many as fit the cache."""
    if not logits.is_cpu:
        return len(logits)
    row_size = max(logits.shape[1:].numel(), 1)
    return max(_CACHED_LOGITS // row_size, 1)


def _is_narrow(logits: Tensor) -> bool:
    """Whether a CPU has many rows of few classes, whose softmax is quicker when transposed.

    It is vectorised along the last dimension, which few classes do not fill.
    """
    if not logits.is_cpu or logits.ndim != 2:
        return False
    rows, classes = logits.shape
    return classes < _VECTOR_WIDTH and rows >= _FEWEST_NARROW_ROWS


def _log_probabilities_in_pieces(logits: Tensor, labels: Tensor, rows: int) -> Tensor:
    pieces = zip(logits.split(rows), labels.split(rows), strict=True)
    return torch.cat([_log_probabilities(*piece) for piece in pieces])


def _log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-probability that the logits give to each label."""
    if _is_narrow(logits):
        return logits.T.contiguous().log_softmax(0).gather(0, labels[None])[0]
    return logits.log_softmax(1).gather(1, labels.unsqueeze(1)).squeeze(1)
