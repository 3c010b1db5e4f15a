"""Joins a model, its batches and its losses into an objective, by trying them on one batch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, Literal

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, blame
from landscape_service.objective import tree
from landscape_service.objective.batch_format import Divider, ModelCall, entry, whole_batch
from landscape_service.objective.model_call import Readings, own_loss
from landscape_service.objective.objective import Batch, Objective, Rule, Score
from landscape_service.objective.reduction import infer_rules
from landscape_service.objective.scores import Custom, as_torch_loss, scalars, torch_scores
from landscape_service.objective.snapshot import best_device, borrowed, random_state, seeded

Combine = Literal["mean", "sum", "whole"]
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]*")


@dataclass(frozen=True)
class Metric:
    function: Callable[[Any, Any], Any]
    combine: Combine | None = None


@dataclass(frozen=True)
class Scoring:
    """With neither `loss` nor `measure`, the model must compute its own loss."""

    loss: Metric | None = None
    measure: Metric | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    gradients: bool = False


def bind(
    model: nn.Module, splits: Mapping[str, Sequence[Any]], scoring: Scoring
) -> tuple[Objective, Divider]:
    """The objective, and the function that turned the user's batches into its own."""
    if scoring.measure and (scoring.loss or scoring.metrics):
        raise JobError("A measure takes the place of loss and metrics: return them all from it.")
    given = [m.function for m in (scoring.loss, scoring.measure, *scoring.metrics.values()) if m]
    criteria = [function for function in given if isinstance(function, nn.Module)]
    binder = _Binder(model, splits, scoring, criteria)
    with seeded(), borrowed(binder.device, model, *criteria), torch.no_grad():
        objective = binder.objective()
    _require_names(objective)
    return objective, binder.divide


class _Binder:
    def __init__(
        self,
        model: nn.Module,
        splits: Mapping[str, Sequence[Any]],
        scoring: Scoring,
        criteria: list[nn.Module],
    ) -> None:
        self.model, self.given, self.scoring, self.criteria = model, splits, scoring, criteria
        self.device = best_device()
        self.first = next(iter(splits.values()))[0]
        self.forward: Callable[[nn.Module, Any], Any] = ModelCall()
        self.divide: Divider = whole_batch

    def run(self, inputs: Any) -> Any:
        with torch.set_grad_enabled(self.scoring.gradients):
            outputs = self.forward(self.model, self.copied(inputs))
        return tree.mapped(Tensor.detach, outputs)

    def copied(self, batch: Any) -> Any:
        return tree.mapped(lambda tensor: tensor.to(self.device, copy=True), batch)

    def objective(self) -> Objective:
        before = random_state()
        scores = (
            self._measured(self.scoring.measure) if self.scoring.measure else self._supervised()
        )
        return Objective(
            self.model,
            self.forward,
            scores,
            self._splits(),
            self.criteria,
            self.scoring.gradients,
            random=random_state() != before,
        )

    def _splits(self) -> dict[str, list[Batch]]:
        with blame("Dividing the batches into inputs and targets", "Give all batches one form."):
            return {name: list(map(self.divide, split)) for name, split in self.given.items()}

    def _measured(self, measure: Metric) -> list[Score]:
        if measure.combine == "whole":
            with blame('Joining the batches for combine = "whole"'):
                self.given = {name: [tree.joined(split)] for name, split in self.given.items()}
        marks = [tensor.requires_grad for tensor in tree.tensors(self.first)]
        self.forward = partial(_measure, measure.function, marks if any(marks) else [])
        advice = "" if self.scoring.gradients else "If it needs autograd, set gradients = true."
        with blame("Evaluating the measure at the model's own weights", advice):
            found = self.run(self.first)
        combine = "sum" if measure.combine == "whole" else measure.combine
        return [self._score(_as_they_are, found, combine)]

    def _supervised(self) -> list[Score]:
        loss, shifted = self.scoring.loss, False
        readings = Readings(self.model, self.run, next(iter(self.given.values())))
        if loss is None or isinstance(as_torch_loss(loss.function), nn.CrossEntropyLoss):
            is_plain, shifted = readings.own_cross_entropy()
            # Computed by us, it brings accuracy with it, and batches can be split.
            loss = loss or (Metric(nn.CrossEntropyLoss()) if is_plain else None)
        self.divide, outputs = readings.choose(needs_own_loss=loss is None)
        targets = self.copied(self.divide(self.first).targets)
        scores: list[Score] = []
        named = {"loss": loss or Metric(own_loss), **self.scoring.metrics}
        needs_outputs = False
        given = (
            f"The first batch is {tree.sketch(self.first)}, and its targets were taken to be "
            f"{tree.sketch(targets)}. A single batch goes in a list: [(inputs, targets)]."
        )
        for name, metric in named.items():
            criterion = None if metric.combine else as_torch_loss(metric.function)
            with blame(f"Evaluating '{name}' at the model's own weights", given):
                if criterion is None:
                    custom = _fitting(Custom(name, metric.function), outputs, targets)
                    needs_outputs |= not custom.on_logits
                    scores.append(self._score(custom, custom(outputs, targets), metric.combine))
                    continue
                self.criteria.append(criterion)
                criterion.to(self.device)
                score, *accuracy = torch_scores(name, criterion, outputs, targets, shifted)
                score.call(outputs, targets)
                scores += [score, *(accuracy if name == "loss" and "accuracy" not in named else [])]
        if not needs_outputs and entry(outputs, "logits") is not None:
            # Whatever else the model returns, such as a cache of keys, need not be kept.
            self.forward = ModelCall(logits_only=True)
            scores = [
                replace(s, call=replace(s.call, on_logits=False))
                if isinstance(s.call, Custom)
                else s
                for s in scores
            ]
        return scores

    def _score(self, call: Any, found: Mapping[str, Tensor], combine: Combine | None) -> Score:
        names = [name for name in found if name != "weight"]
        if not names:
            raise JobError("The loss or measure returned no metric. Return a scalar or a dict.")
        rule: Rule
        if combine in ("sum", "whole"):
            rule = "sum" if combine == "sum" else "whole"
        elif "weight" in found:
            rule = "weight"
        elif combine == "mean":
            rule = tree.rows
        elif all(len(split) == 1 for split in self.given.values()):
            rule = "sum"
        else:
            splits = list(self._splits().values())

            def on_device(outputs: Any, targets: Any) -> Any:
                return call(outputs, self.copied(targets))

            return Score(call, infer_rules(self.model, self.run, on_device, names, splits))
        return Score(call, dict.fromkeys(names, rule))


def _measure(function: Any, requires_grad: list[bool], model: nn.Module, batch: Any) -> Any:
    if requires_grad:  # Copying a batch clears these marks.
        for tensor in compress(tree.tensors(batch), requires_grad):
            tensor.requires_grad_()
    return scalars(function(model, batch), "loss")


def _as_they_are(outputs: Any, _: Any) -> Any:
    return outputs


def _fitting(custom: Custom, outputs: Any, targets: Any) -> Custom:
    """`custom` on the model's outputs or, if it cannot take those, on their logits."""
    try:
        custom(outputs, targets)
    except Exception:
        if entry(outputs, "logits") is None:
            raise
        return replace(custom, on_logits=True)
    return custom


def _require_names(objective: Objective) -> None:
    columns = objective.columns
    for column in columns:
        if not NAME.fullmatch(column):
            raise JobError(
                f"'{column}' cannot name an array. Use letters, digits and _ . @ - in the names "
                "of splits and metrics."
            )
        if sum(other.lower() == column.lower() for other in columns) > 1:
            raise JobError(f"Two metrics would be stored as '{column}'. Rename one.")
        if column.endswith("_estimate"):
            raise JobError(f"'{column}': names that end in _estimate are reserved. Rename it.")
