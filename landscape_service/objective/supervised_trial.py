"""Tries a loss and metrics that are functions of the model's outputs and a batch's targets."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from landscape_service.core.aliases import Outputs, Targets, UserBatch
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.objective import tree
from landscape_service.objective.batch_format import WHOLE_BATCH, BatchFormat, entries, entry
from landscape_service.objective.model_call import CallSearch, LossValue, ModelCall, NoLoss, OwnLoss
from landscape_service.objective.objective import (
    BatchKeys,
    Combine,
    Criterion,
    Divider,
    ModelConventions,
    Score,
)
from landscape_service.objective.scores import UserLoss, as_torch_loss, logits_in, own_loss
from landscape_service.objective.seeding import random_state
from landscape_service.objective.torch_losses import torch_scores
from landscape_service.objective.trial import ModelTrial


def try_supervised(trial: ModelTrial, with_loss: bool = True) -> ModelConventions:
    """Finds how the batches divide, and the scores of the metrics and, `with_loss`, of the loss."""
    metrics = trial.scoring.metrics
    names = list(dict.fromkeys(["loss", *metrics] if with_loss else metrics))
    keys = trial.keys_of(trial.split)
    search = CallSearch(trial.objective, trial.run, trial.batches, trial.first, keys)
    models_loss = OwnLoss()
    if "loss" not in metrics or isinstance(metrics["loss"].function, nn.CrossEntropyLoss):
        # Computed by us, it brings accuracy with it, and batches can be split.
        models_loss = search.inspect_own_loss()
    finder = _ScoreFinder(trial, models_loss)
    first_value = partial(finder.value, names[0])
    form, outputs = search.choose(first_value)
    _settle_formats(trial, form, first_value)

    inputs, targets = form(trial.first)
    classes_last = True if models_loss.is_cross_entropy else _are_classes_last(trial, form, outputs)
    scores: list[Score] = []
    for name in names:
        with finder.explaining_errors(name, targets):
            if trial.watch.has_seen_state:  # A score may read what a pass leaves in the model.
                outputs = trial.run(inputs)
            scores += finder.scores(name, outputs, targets, classes_last)

    user_losses = [score.call for score in scores if isinstance(score.call, UserLoss)]
    if all(loss.on_logits for loss in user_losses) and entry(outputs, "logits") is not None:
        # Whatever else the model returns, such as a cache of keys, need not be kept.
        trial.forward = ModelCall(logits_only=True)
        scores = [_on_bare_logits(score) for score in scores]
    return trial.conventions(scores)


class _ScoreFinder:
    """Turns the job's loss and metrics into scores, by trying each on the first batch."""

    def __init__(self, trial: ModelTrial, models_loss: OwnLoss) -> None:
        self._trial = trial
        self._objective = trial.objective
        self._models_loss = models_loss

    def value(self, name: str, outputs: Outputs, targets: Targets) -> float:
        """The first scalar that a metric gives, by which readings of a batch are compared."""
        with self.explaining_errors(name, targets):
            score = self._drafts(name, outputs, targets, classes_last=True)[0]
            values = score.call(self._objective.function(name), outputs, targets)
            return float(next(iter(values.values()), 0))

    def scores(
        self, name: str, outputs: Outputs, targets: Targets, classes_last: bool | None
    ) -> list[Score]:
        """A metric's score with its reductions. The loss may bring accuracy as a second one."""
        before = random_state()
        score, *accuracy = self._drafts(name, outputs, targets, classes_last)
        values = score.call(self._objective.function(name), outputs, targets)
        self._trial.is_random |= random_state() != before
        if not score.reductions:
            score = self._trial.score(name, score.call, values, self._combine(name))
        if name == "loss" and "accuracy" not in self._objective.scoring.metrics:
            return [score, *accuracy]
        return [score]

    def explaining_errors(self, name: str, targets: Targets) -> AbstractContextManager[None]:
        """Reports a metric's exception as a fault of the job, with how the batch was read."""
        advice = (
            f"The first batch is {tree.sketch(self._trial.first)}, and its targets were taken to "
            f"be {tree.sketch(targets)}. If they are not, name the batch's `inputs` and `targets`. "
            "A single batch goes in a list: [(inputs, targets)]."
        )
        return as_job_error(f"Evaluating '{name}' at the model's own weights", advice)

    def _combine(self, name: str) -> Combine | None:
        metric = self._objective.scoring.metrics.get(name)
        return metric.combine if metric else None

    def _drafts(
        self, name: str, outputs: Outputs, targets: Targets, classes_last: bool | None
    ) -> list[Score]:
        """The scores that a metric yields, with no reductions where those are still to be found."""
        function = self._objective.function(name)
        if function is None:
            is_torch_loss = self._models_loss.is_cross_entropy
        else:
            is_torch_loss = as_torch_loss(function) is function
        if is_torch_loss and not self._combine(name):
            is_shifted = self._models_loss.is_shifted
            return torch_scores(name, function, outputs, targets, is_shifted, classes_last)
        if (function is None or function is own_loss) and own_loss(outputs) is None:
            raise NoLoss(
                "The job names no loss, and the model returns no `loss` of its own. Add a "
                "[loss] with a `call`, or a [measure], or put `labels` in the batches of a "
                "Hugging Face model."
            )
        return [Score(name, _user_loss(name, function, outputs, targets), {})]


def _user_loss(name: str, function: Criterion, outputs: Outputs, targets: Targets) -> UserLoss:
    """A call of `function` on the model's outputs or, if it cannot take those, on their logits."""
    on_outputs = UserLoss(name)
    try:
        on_outputs(function, outputs, targets)
    except Exception:
        if entry(outputs, "logits") is None:
            raise
        return UserLoss(name, on_logits=True)
    return on_outputs


def _on_bare_logits(score: Score) -> Score:
    """The same score, for a forward function that has picked out the logits already."""
    if isinstance(score.call, UserLoss):
        return replace(score, call=replace(score.call, on_logits=False))
    return score


def _settle_formats(trial: ModelTrial, form: BatchFormat, loss: LossValue) -> None:
    """Sets each split's format: `form`, unless its entries or its keys differ from the first's."""
    is_taken_apart = WHOLE_BATCH not in (form.inputs, form.targets)
    for split, batches in trial.objective.splits.items():
        keys = trial.keys_of(split)
        has_same_entries = entries(batches[0]).keys() == entries(trial.first).keys()
        has_same_keys = keys in (BatchKeys(), trial.keys_of(trial.split))
        if has_same_entries and has_same_keys:
            trial.formats[split] = form
        else:
            search = CallSearch(trial.objective, trial.run, batches, trial.first_of(batches), keys)
            trial.formats[split], _ = search.choose(loss)
        is_positional = is_taken_apart and isinstance(batches[0], list | tuple)
        _require_one_form(split, batches, trial.formats[split], is_positional)


def _require_one_form(
    split: str, batches: Sequence[UserBatch], divide: Divider, is_positional: bool
) -> None:
    """Raises unless every batch divides and, if it is read by position, has the first's length."""
    with as_job_error(
        f"Dividing data.{split} into inputs and targets", "Give all batches one form."
    ):
        for number, batch in enumerate(batches):
            divide(batch)
            if is_positional and len(batch) != len(batches[0]):
                raise JobError(
                    f"Batch {number} of data.{split} is {tree.sketch(batch)}, and the "
                    f"first is {tree.sketch(batches[0])}. Give all batches one form."
                )


def _are_classes_last(trial: ModelTrial, form: BatchFormat, outputs: Outputs) -> bool | None:
    """Whether classes lie along the last axis of logits whose shape fits either. None if unknown.

    On an input of another length, the axis of the classes is the one that keeps its size.
    """
    logits = logits_in(outputs)
    if not isinstance(logits, Tensor) or logits.ndim < 3 or len(set(logits.shape[1:])) > 1:
        return None
    size = logits.shape[1]
    of_other_length = [
        batch.inputs
        for batch in map(form, trial.batches)
        if isinstance(batch.targets, Tensor) and batch.targets.shape[1:2] != (size,)
    ]
    candidates = []
    if of_other_length:
        candidates.append(tree.mapped(lambda tensor: tensor.to(logits.device), of_other_length[0]))
    first_inputs = form(trial.first).inputs
    for dim in (1, -1):
        candidates.append(tree.mapped(partial(_one_shorter, dim=dim, size=size), first_inputs))
    for inputs in candidates:
        with suppress(Exception):
            shape = logits_in(trial.run(inputs)).shape
            second_keeps_size = shape[1] == size
            last_keeps_size = shape[-1] == size
            if second_keeps_size != last_keeps_size:
                return bool(last_keeps_size)
    return None


def _one_shorter(tensor: Tensor, dim: int, size: int) -> Tensor:
    """The tensor without its last entry along `dim`, if it has `size` there."""
    if tensor.ndim > 1 and tensor.shape[dim] == size:
        return tensor.narrow(dim, 0, size - 1)
    return tensor
