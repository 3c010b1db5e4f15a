"""Tries a model on one batch, to settle how it is called and what its own loss is."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, blame
from landscape_service.objective import tree
from landscape_service.objective.batch_format import Divider, dividers, entry
from landscape_service.objective.reduction import disturbed
from landscape_service.objective.scores import Classes, own_loss

_FORMS = (
    "A batch is (inputs, targets), or a dict of the model's arguments and `labels`. For any other "
    "form, use [measure]."
)


@dataclass(frozen=True)
class CallSearch:
    model: nn.Module
    run: Callable[[Any], Any]
    batches: Sequence[Any]
    first: Any
    """The first batch, on the model's device."""

    def _labelled(self) -> Divider | None:
        """The reading that hands the model its labels, if it takes any."""
        found = dividers(self.model, self.batches)
        return next((d for d in found if "labels" in d(self.first).inputs[1]), None)

    def choose(self, needs_own_loss: bool) -> tuple[Divider, Any]:
        """The first way to call the model that works, and its outputs."""
        errors: list[Exception] = []
        ran = False
        for divide in dividers(self.model, self.batches):
            try:
                outputs, ran = self.run(divide(self.first).inputs), True
            except Exception as error:
                errors.append(error)
                continue
            if not needs_own_loss or own_loss(outputs) is not None:
                return self._with_labels_if_they_matter(divide, outputs)
        if ran:
            raise JobError(
                "The job has no [loss], and the model returns no `loss` of its own. Add [loss] or "
                "[measure], or put `labels` in the batches of a Hugging Face model."
            )
        form = tree.sketch(self.first)
        if errors:
            with blame(f"Calling the model on the first batch, {form},", _FORMS):
                raise errors[0]
        raise JobError(f"The first batch, {form}, does not fit the model's forward(). {_FORMS}")

    def _with_labels_if_they_matter(self, divide: Divider, outputs: Any) -> tuple[Divider, Any]:
        """A decoder may run without its labels, and then decode something else."""
        logits = entry(outputs, "logits")
        if (labelled := self._labelled()) and isinstance(logits, Tensor):
            with suppress(Exception):
                theirs = self.run(labelled(self.first).inputs)
                if not torch.equal(entry(theirs, "logits"), logits):
                    return labelled, theirs
        return divide, outputs

    def own_cross_entropy(self) -> tuple[bool, bool]:
        """Whether the model's own loss is its logits' cross-entropy, and shifts the labels."""
        is_plain = shifted = False
        if labelled := self._labelled():
            (args, kwargs), labels = labelled(self.first)
            with suppress(Exception), disturbed(self.model, 0.1):
                outputs = self.run((args, kwargs))
                if labels.ndim == 2 and not labels.is_floating_point():
                    # Nothing predicts the first label of a causal model.
                    other = torch.cat([(labels[:, :1] == 0).to(labels), labels[:, 1:]], 1)
                    changed = self.run((args, kwargs | {"labels": other}))
                    shifted = bool(own_loss(changed) == own_loss(outputs))
                ours = Classes("loss", classes_last=True, shifted=shifted)
                value = float(ours(None, outputs, labels)["loss"])
                is_plain = math.isclose(value, float(own_loss(outputs)), rel_tol=1e-5)
        return is_plain, shifted
