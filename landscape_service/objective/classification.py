"""Cross-entropy and accuracy for the shapes at which torch's own calls are slow."""

from typing import Any

import torch
from torch import Tensor, nn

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


def apply_loss(criterion: Any, logits: Tensor, targets: Any) -> Any:
    is_plain = (
        is_plain_cross_entropy(criterion)
        and isinstance(targets, Tensor)
        and targets.dtype == torch.int64
        and logits.ndim > 1
        and targets.shape == logits.shape[:1] + logits.shape[2:]
    )
    if not is_plain:
        return criterion(logits, targets)
    rows = max(_PIECE // max(logits.shape[1:].numel(), 1), 1) if logits.is_cpu else len(logits)
    if len(logits) <= rows and not (_is_narrow(logits) or is_vmapped(logits)):
        return criterion(logits, targets)
    counted = targets != criterion.ignore_index
    total = -_of_labels(logits, targets * counted, rows).where(counted, 0).sum()
    return total / counted.sum() if criterion.reduction == "mean" else total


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


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    """Where the first of the highest logits is the label's, and none is NaN."""
    if (
        logits.is_cpu
        and logits.shape[-1] >= _MANY_CLASSES
        and logits.ndim == 2
        and not is_vmapped(logits)
    ):
        predicted = torch.from_numpy(
            logits.detach().numpy().argmax(1)
        )  # Torch's is not vectorised.
        highest = logits.gather(1, predicted[:, None])[:, 0]
    else:
        highest, predicted = logits.max(1)
    return (predicted == labels) & ~highest.isnan()
