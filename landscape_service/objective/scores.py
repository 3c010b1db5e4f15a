"""Losses and metrics as functions from outputs and targets to named scalars."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.batch_format import entry

JITTER = 1e-6
"""Relative, between two runs of one computation. A GPU adds some sums up in any order."""

CROSS_ENTROPY = nn.CrossEntropyLoss()
_AS_MODULE: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.ctc_loss: nn.CTCLoss,
    functional.kl_div: nn.KLDivLoss,
    functional.poisson_nll_loss: nn.PoissonNLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


@dataclass(frozen=True)
class UserLoss:
    """The user's own function, or with none the model's own loss."""

    name: str
    on_logits: bool = False

    def __call__(self, function: Any, outputs: Any, targets: Any) -> dict[str, Tensor]:
        given = entry(outputs, "logits") if self.on_logits else outputs
        # Copies, because it may change them in place.
        return scalars((function or own_loss)(tree.cloned(given), tree.cloned(targets)), self.name)


def repeats(first: Tensor, second: Tensor) -> bool:
    """Whether two scalars could be two runs of one computation."""
    tolerance = max(JITTER, torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return bool(np.isclose(float(first), float(second), tolerance, 0, equal_nan=True))


def own_loss(outputs: Any, _: Any = None) -> Any:
    return outputs if isinstance(outputs, Tensor) and outputs.ndim == 0 else entry(outputs, "loss")


def scalars(result: Any, name: str) -> dict[str, Tensor]:
    """A scalar, or a dict of them, as a dict of 0-dimensional tensors."""
    named = result if isinstance(result, Mapping) else {name: result}
    # A number joins the tensors on their device, since bringing it there later means a wait.
    device = next((value.device for value in named.values() if isinstance(value, Tensor)), None)
    found = {}
    for key, value in named.items():
        if value is None or (isinstance(value, Tensor) and value.numel() != 1):
            what = "None" if value is None else f"a tensor of shape {list(value.shape)}"
            raise JobError(f"'{key}' must be one number for a batch, but is {what}. Reduce it.")
        if not isinstance(value, Tensor):
            value = torch.full((), float(value), dtype=torch.float64, device=device)
        found[key] = value.reshape(())
    return found


def as_torch_loss(function: Any) -> Any:
    """`function` as one of torch's own loss modules, whose reduction is known, or else None."""
    plain, keywords = function, {}
    if isinstance(function, partial) and not function.args:
        plain, keywords = function.func, function.keywords
    if module := next((kind for known, kind in _AS_MODULE.items() if known is plain), None):
        return module(**keywords)
    forward = getattr(type(function), "forward", None)
    is_torch_loss = getattr(forward, "__module__", None) == nn.modules.loss.__name__
    return function if is_torch_loss else None


def logits_of(outputs: Any) -> Tensor:
    found = outputs if isinstance(outputs, Tensor) else entry(outputs, "logits")
    if not isinstance(found, Tensor):
        raise JobError(
            f"The model returns a {type(outputs).__name__} with no `logits`, but torch's losses "
            "need a tensor. Give [loss] a function (outputs, targets) that picks it out, or that "
            "passes several on, such as loss(*outputs)."
        )
    return found


@dataclass(frozen=True)
class TorchLoss:
    name: str
    takes_several: bool = False

    def __call__(self, criterion: Any, outputs: Any, targets: Any) -> dict[str, Tensor]:
        if self.takes_several:
            return {self.name: criterion(logits_of(outputs), *targets)}
        return {self.name: criterion(logits_of(outputs), targets)}


@dataclass(frozen=True)
class ClassLoss:
    """Cross-entropy or NLL on class indices, and what follows from it."""

    name: str
    ignore_index: int = CROSS_ENTROPY.ignore_index
    classes_last: bool = False
    shifted: bool = False
    """Each position predicts the next label, as in a causal language model."""

    def __call__(self, criterion: Any, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        criterion = criterion or CROSS_ENTROPY
        logits, labels = self.aligned(outputs, targets)
        counted = labels != self.ignore_index
        if getattr(criterion, "weight", None) is not None:
            counted = criterion.weight[labels * counted].double() * counted
        return {self.name: self.loss(criterion, logits, labels), "weight": counted.sum()}

    def accuracy(self, _: Any, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        logits, labels = self.aligned(outputs, targets)
        counted = labels != self.ignore_index
        right, count = self.hits(logits, labels) & counted, counted.sum()
        return {"accuracy": right.sum(dtype=torch.float64) / count, "weight": count}

    def loss(self, criterion: Any, logits: Tensor, labels: Tensor) -> Tensor:
        value: Tensor = criterion(logits, labels)
        return value

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Where the first of the highest logits is the label's, and none is NaN."""
        highest, predicted = logits.max(1)
        return (predicted == labels) & ~highest.isnan()

    def describe(self, is_mean: bool) -> str:
        axis = "last" if self.classes_last else "second"
        labels = f"labels other than {self.ignore_index}" + ", after the shift" * self.shifted
        return f"a {'mean' if is_mean else 'sum'} over {labels}, with classes on the {axis} axis"

    def labels(self, targets: Tensor) -> Tensor:
        """The label that each of the outputs is to predict."""
        if self.shifted:  # Padding the labels, unlike cutting the logits, copies nothing large.
            return functional.pad(targets.long()[..., 1:], (0, 1), value=self.ignore_index)
        return targets.long()

    def aligned(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits, labels = logits_of(outputs), self.labels(targets)
        if self.classes_last:
            return logits.reshape(-1, logits.shape[-1]), labels.flatten()
        return logits, labels
