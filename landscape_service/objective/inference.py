"""Tries a model on its first batches, to learn how it is called and how its metrics combine."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, blame, listed
from landscape_service.objective import tree
from landscape_service.objective.batch_format import Divider, ModelCall, entry, whole_batch
from landscape_service.objective.batches import on_device
from landscape_service.objective.model_call import CallSearch
from landscape_service.objective.objective import (
    Batch,
    Combine,
    Inferred,
    Metric,
    Objective,
    Reduction,
    Score,
)
from landscape_service.objective.reduction import infer_reductions
from landscape_service.objective.scores import Custom, as_torch_loss, scalars, torch_scores
from landscape_service.objective.seeding import random_state, seeded

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]*")


def infer(objective: Objective, device: torch.device, reset: Callable[[], None]) -> Inferred:
    """`reset` puts the model on `device` and in eval mode, as it was handed over."""
    errors = []
    for on_host in _host_choices(next(iter(objective.splits.values()))[0], device):
        reset()
        try:
            with seeded():
                inferred = _Trial(objective, device, on_host).inferred()
        except JobError as error:
            errors.append(error)
            continue
        _require_names(replace(objective, tried=inferred))
        return inferred
    raise errors[0]


def _host_choices(batch: Any, device: torch.device) -> Iterator[frozenset[int]]:
    """Torch wants the lengths of sequences on the host, and they look like any labels."""
    yield frozenset()
    if device.type != "cpu":
        tensors = enumerate(tree.tensors(batch))
        lengths = [i for i, tensor in tensors if tensor.ndim == 1 and tensor.dtype == torch.int64]
        yield from dict.fromkeys(map(frozenset, [*([each] for each in lengths), lengths[:-1]]))


class _Trial:
    def __init__(self, objective: Objective, device: torch.device, on_host: frozenset[int]) -> None:
        self.objective, self.scoring, self.on_host = objective, objective.scoring, on_host
        self.placed = partial(on_device, device=device, on_host=on_host)
        self.batches = next(iter(objective.splits.values()))
        self.first = self.placed(self.batches[0])
        self.forward: Callable[[Objective, Any], Any] = ModelCall()
        self.divide: Divider = whole_batch

    def run(self, inputs: Any) -> Any:
        with torch.set_grad_enabled(self.scoring.gradients):
            outputs = self.forward(self.objective, tree.cloned(inputs))
        return tree.mapped(Tensor.detach, outputs)

    def inferred(self) -> Inferred:
        before, measure = random_state(), self.scoring.measure
        scores = self._measured(measure) if measure else self._supervised()
        is_random = random_state() != before
        with blame("Dividing the batches into inputs and targets", "Give all batches one form."):
            for split in self.objective.splits.values():
                for batch in split:
                    self.divide(batch)
        return Inferred(self.divide, self.forward, scores, is_random, self.on_host, self._notes())

    def _notes(self) -> list[str]:
        used = set(map(id, tree.tensors(self.divide(self.first))))
        entries = tree.children(self.first).items()
        unused = [repr(k) for k, v in entries if isinstance(v, Tensor) and id(v) not in used]
        note = f"Not used, as it looks like an index: entry {listed(unused)} of each batch."
        return [note] if unused else []

    def _measured(self, measure: Metric) -> list[Score]:
        marks = [tensor.requires_grad for tensor in tree.tensors(self.batches[0])]
        self.forward = partial(_measure, marks if any(marks) else [])
        advice = "" if self.scoring.gradients else "If it needs autograd, set gradients = true."
        with blame("Evaluating the measure at the model's own weights", advice):
            found = self.run(self.first)
        combine = "sum" if measure.combine == "whole" else measure.combine
        return [self._score("measure", _as_they_are, found, combine)]

    def _supervised(self) -> list[Score]:
        given, is_plain, shifted = self.scoring.metrics, False, False
        search = CallSearch(self.objective.model, self.run, self.batches, self.first)
        if "loss" not in given or isinstance(given["loss"].function, nn.CrossEntropyLoss):
            # Computed by us, it brings accuracy with it, and batches can be split.
            is_plain, shifted = search.own_cross_entropy()
        self.divide, outputs = search.choose(needs_own_loss="loss" not in given and not is_plain)
        targets = self.divide(self.first).targets
        scores: list[Score] = []
        needs_outputs = False
        advice = (
            f"The first batch is {tree.sketch(self.first)}, and its targets were taken to be "
            f"{tree.sketch(targets)}. A single batch goes in a list: [(inputs, targets)]."
        )
        for name in dict.fromkeys(["loss", *given]):
            function = self.objective.function(name)
            combine = given[name].combine if name in given else None
            is_torch_loss = is_plain if function is None else as_torch_loss(function) is function
            with blame(f"Evaluating '{name}' at the model's own weights", advice):
                if combine or not is_torch_loss:
                    custom = _fitting(Custom(name), function, outputs, targets)
                    needs_outputs |= not custom.on_logits
                    found = custom(function, outputs, targets)
                    scores.append(self._score(name, custom, found, combine))
                    continue
                score, *accuracy = torch_scores(name, function, outputs, targets, shifted)
                score.call(function, outputs, targets)
                scores += [score, *(accuracy if name == "loss" and "accuracy" not in given else [])]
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

    def _score(
        self, key: str, call: Any, found: Mapping[str, Tensor], combine: Combine | None
    ) -> Score:
        names = [name for name in found if name != "weight"]
        if not names:
            raise JobError("The loss or measure returned no metric. Return a scalar or a dict.")
        splits = self.objective.splits.values()
        reduction: Reduction
        if combine in ("sum", "whole"):
            reduction = "sum" if combine == "sum" else "whole"
        elif "weight" in found:
            reduction = "weight"
        elif combine == "mean":
            reduction = tree.rows
        elif all(len(split) == 1 for split in splits):
            reduction = "sum"
        else:
            divided = [[self.divide(batch) for batch in split] for split in splits]
            score = partial(call, self.objective.function(key))
            reductions = infer_reductions(
                self.objective.model, self._like_first, self.run, score, names, divided
            )
            return Score(key, call, reductions)
        return Score(key, call, dict.fromkeys(names, reduction))

    def _like_first(self, batch: Batch) -> Batch:
        """With each tensor on the device on which the first batch has it."""
        tensors, build = tree.flatten(batch)
        devices = [tensor.device for tensor in tree.tensors(self.divide(self.first))]
        return Batch(*build([t.to(device) for t, device in zip(tensors, devices, strict=True)]))


def _measure(requires_grad: list[bool], objective: Objective, batch: Any) -> Any:
    assert objective.scoring.measure
    if requires_grad:  # Copying a batch clears these marks.
        for tensor in compress(tree.tensors(batch), requires_grad):
            tensor.requires_grad_()
    return scalars(objective.scoring.measure.function(objective.model, batch), "loss")


def _as_they_are(function: Any, outputs: Any, targets: Any) -> Any:
    return outputs


def _fitting(custom: Custom, function: Any, outputs: Any, targets: Any) -> Custom:
    """`custom` on the model's outputs or, if it cannot take those, on their logits."""
    try:
        custom(function, outputs, targets)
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
