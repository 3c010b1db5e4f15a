"""Losses and metrics as functions from outputs and targets to named scalars."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from landscape_service.core.aliases import Outputs, Targets, UserFunction
from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.batch_format import entry
from landscape_service.objective.objective import Criterion, Score

JITTER = 1e-6
"""The relative difference between two runs of one computation. A GPU adds up in any order."""

CROSS_ENTROPY = nn.CrossEntropyLoss()
_AS_MODULE: dict[UserFunction, type[nn.Module]] = {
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
    """Calls the user's own function or, with none, reads the model's own loss."""

    name: str
    on_logits: bool = False
    """Whether the function takes the outputs' `logits`, and not the outputs themselves."""

    def __call__(
        self, function: Criterion, outputs: Outputs, targets: Targets
    ) -> dict[str, Tensor]:
        function = function or own_loss
        if self.on_logits:
            outputs = entry(outputs, "logits")
        # Copies, because it may change them in place.
        return scalars(function(tree.cloned(outputs), tree.cloned(targets)), self.name)


def repeats(first: Tensor, second: Tensor) -> bool:
    """Whether two scalars could be two runs of one computation."""
    tolerance = max(JITTER, torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return bool(np.isclose(float(first), float(second), rtol=tolerance, atol=0, equal_nan=True))


def own_loss(outputs: Outputs, _: Targets = None) -> Outputs:
    """The loss among a model's outputs: a lone scalar, or their `loss`. None if there is none."""
    return outputs if isinstance(outputs, Tensor) and outputs.ndim == 0 else entry(outputs, "loss")


def scalars(result: SupportsFloat | Mapping[str, SupportsFloat], name: str) -> dict[str, Tensor]:
    """A dict of scalars, or one scalar under `name`, as a dict of 0-dimensional tensors."""
    named = result if isinstance(result, Mapping) else {name: result}
    # A number joins the tensors on their device, since bringing it there later means a wait.
    device = next((value.device for value in named.values() if isinstance(value, Tensor)), None)
    tensors = {}
    for key, value in named.items():
        if value is None or (isinstance(value, Tensor) and value.numel() != 1):
            what = "None" if value is None else f"a tensor of shape {list(value.shape)}"
            raise JobError(f"'{key}' must be one number for a batch, but is {what}. Reduce it.")
        if not isinstance(value, Tensor):
            value = torch.full((), float(value), dtype=torch.float64, device=device)
        tensors[key] = value.reshape(())
    return tensors


def as_torch_loss(function: Criterion) -> Criterion:
    """`function` as one of torch's own loss modules, whose reduction is known, or else None."""
    plain = function
    keywords = {}
    if isinstance(function, partial) and not function.args:
        plain = function.func
        keywords = function.keywords
    for known, module in _AS_MODULE.items():  # The user's function may not be hashable.
        if known is plain:
            return module(**keywords)
    forward = getattr(type(function), "forward", None)
    is_torch_loss = getattr(forward, "__module__", None) == nn.modules.loss.__name__
    return function if is_torch_loss else None


def logits_in(outputs: Outputs) -> Outputs:
    """The outputs themselves if they are a tensor, or else their `logits`, or None."""
    return outputs if isinstance(outputs, Tensor) else entry(outputs, "logits")


def logits_of(outputs: Outputs) -> Tensor:
    """The tensor that torch's losses take from the outputs. Raises if there is none."""
    logits = logits_in(outputs)
    if not isinstance(logits, Tensor):
        raise JobError(
            f"The model returns a {type(outputs).__name__} with no `logits`, but torch's losses "
            "need a tensor. Give [loss] a function (outputs, targets) that picks it out, or that "
            "passes several on, such as loss(*outputs)."
        )
    return logits


@dataclass(frozen=True)
class TorchLoss:
    """Calls one of torch's loss modules on the logits and the targets."""

    name: str
    takes_several: bool = False
    """Whether the targets are several arguments, as those of CTC are."""

    def __call__(
        self, criterion: Criterion, outputs: Outputs, targets: Targets
    ) -> dict[str, Tensor]:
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

    def __call__(
        self, criterion: Criterion, outputs: Outputs, targets: Tensor
    ) -> dict[str, Tensor]:
        """The loss, and as "weight" the number of counted labels or their classes' weights."""
        criterion = criterion or CROSS_ENTROPY
        logits, labels = self.aligned(outputs, targets)
        weights = counted = labels != self.ignore_index
        if getattr(criterion, "weight", None) is not None:
            valid_labels = labels * counted  # An ignored label becomes class 0.
            weights = criterion.weight[valid_labels].double() * counted
        return {self.name: self.loss(criterion, logits, labels), "weight": weights.sum()}

    def accuracy(self, _: Criterion, outputs: Outputs, targets: Tensor) -> dict[str, Tensor]:
        """The share of the counted labels that are predicted, and their number as "weight"."""
        logits, labels = self.aligned(outputs, targets)
        counted = labels != self.ignore_index
        right = self.hits(logits, labels) & counted
        count = counted.sum()
        return {"accuracy": right.sum(dtype=torch.float64) / count, "weight": count}

    def loss(self, criterion: Criterion, logits: Tensor, labels: Tensor) -> Tensor:
        """The criterion's value on logits and labels that are already aligned."""
        value: Tensor = criterion(logits, labels)
        return value

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Marks the rows in which the first highest logit is the label's, and none is NaN."""
        highest, predicted = logits.max(1)
        return (predicted == labels) & ~highest.isnan()

    def describe(self, is_mean: bool) -> str:
        """Says which labels count, and along which axis the classes lie."""
        reduction = "mean" if is_mean else "sum"
        labels = describe_labels(self.ignore_index, self.shifted)
        axis = "last" if self.classes_last else "second"
        return f"a {reduction} over {labels}, with classes on the {axis} axis"

    def labels(self, targets: Tensor) -> Tensor:
        """The label that each of the outputs is to predict."""
        if self.shifted:  # Padding the labels, unlike cutting the logits, copies nothing large.
            return functional.pad(targets.long()[..., 1:], (0, 1), value=self.ignore_index)
        return targets.long()

    def aligned(self, outputs: Outputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and labels as torch's losses take them, with classes on the second axis."""
        logits = logits_of(outputs)
        labels = self.labels(targets)
        if self.classes_last:
            return logits.reshape(-1, logits.shape[-1]), labels.flatten()
        return logits, labels


def class_loss_of(score: Score) -> ClassLoss | None:
    """The `ClassLoss` whose loss or accuracy a score is, if there is one."""
    owner = getattr(score.call, "__self__", score.call)
    return owner if isinstance(owner, ClassLoss) else None


def describe_labels(ignore_index: int, shifted: bool) -> str:
    """Says which labels a mean is over."""
    shift = ", after the shift" if shifted else ""
    return f"labels other than {ignore_index}{shift}"
