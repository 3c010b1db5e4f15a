"""Decides what a job measures, from trials of its model: a loss, a measure, or both."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from landscape_service.core.aliases import UserBatch
from landscape_service.core.errors import JobError
from landscape_service.objective import lightning, tree
from landscape_service.objective.lightning_trial import try_step
from landscape_service.objective.memory import is_out_of_memory
from landscape_service.objective.model_call import AmbiguousBatch, Misplaced
from landscape_service.objective.objective import (
    Batch,
    Divider,
    ModelConventions,
    Objective,
    PairedForward,
    Placement,
)
from landscape_service.objective.placement import is_misplacement, placements
from landscape_service.objective.seeding import seeded
from landscape_service.objective.snapshot import StateWatch
from landscape_service.objective.supervised_trial import try_supervised
from landscape_service.objective.trial import ModelTrial

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]*")
_FEW_TOKENS = 17  # The length of the text that is tried first, since a whole batch may be costly.
_SAMPLES_TRIED = None, 7, 1  # Each is tried if the one before runs out of memory.


def infer(
    objective: Objective,
    device: torch.device,
    holders: list[str],
    reset: Callable[[Placement], None],
) -> ModelConventions:
    """Tries the model, with one placement of its tensors after another until one works.

    `holders` have tensors that are neither parameters nor buffers. `reset` puts the model on
    `device` and in eval mode, as it was handed over.
    """
    attempt = partial(_with_any_placement, objective, device, holders, reset)
    if _is_labelled_text(_first_batch(objective)) and not objective.scoring.measure:
        with suppress(JobError, torch.OutOfMemoryError):  # The whole batch will show the cause.
            return attempt(_few_tokens)
    for samples in _SAMPLES_TRIED:
        try:
            return attempt(partial(_first_samples, samples))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    raise JobError(
        f"The model ran out of memory on {device}, even on one sample. Use shorter samples or a "
        'larger GPU, or for a model in half precision set numerics.precision = "native".'
    )


def _first_batch(objective: Objective) -> UserBatch:
    first_split = next(iter(objective.splits.values()))
    return first_split[0]


def _first_samples(count: int | None, batch: UserBatch) -> UserBatch:
    return batch if count is None else tree.sliced(batch, 0, count)


def _is_labelled_text(batch: object) -> bool:
    """Whether it is a dict of tensors with an entry for each token, labels among them."""
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
        return False
    shapes = {value.shape if isinstance(value, Tensor) else () for value in batch.values()}
    if len(shapes) != 1:
        return False
    (shape,) = shapes
    return len(shape) == 2 and bool((batch["labels"] >= 0).any())


def _few_tokens(batch: UserBatch) -> UserBatch:
    """Cuts a batch of text to a few tokens: the last labelled ones of its most labelled row."""
    if not _is_labelled_text(batch):
        return batch
    is_labelled = batch["labels"] >= 0
    row = int(is_labelled.sum(1).argmax())
    last_label = int(is_labelled[row].nonzero()[-1])
    stop = max(last_label + 1, _FEW_TOKENS)
    return tree.mapped(lambda tensor: tensor[row : row + 1, stop - _FEW_TOKENS : stop], batch)


def _with_any_placement(
    objective: Objective,
    device: torch.device,
    holders: list[str],
    reset: Callable[[Placement], None],
    shortened: Callable[[UserBatch], UserBatch],
) -> ModelConventions:
    """The conventions under the first placement that works, on what `shortened` leaves of a batch.

    If none works, it raises the first error that is not about a tensor's device, if there is one.
    """
    errors = []
    for placement in placements(_first_batch(objective), holders, device):
        reset(placement)
        watch = StateWatch(objective.modules)
        new_trial = partial(ModelTrial, objective, device, placement, watch, shortened)
        try:
            with seeded():
                if objective.scoring.measure:
                    inferred = _with_measure(new_trial, objective)
                else:
                    inferred = _without_measure(new_trial, objective)
        except AmbiguousBatch:  # Another placement could only hide one of the readings.
            raise
        except JobError as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
            continue
        _require_names(replace(objective, tried=inferred))
        return inferred
    raise next((error for error in errors if not is_misplacement(error)), errors[0])


def _without_measure(new_trial: Callable[[], ModelTrial], objective: Objective) -> ModelConventions:
    """The conventions of a loss on the model's outputs or, failing that, of its Lightning step."""
    metrics = objective.scoring.metrics
    try:
        return try_supervised(new_trial())
    except JobError as error:
        if _is_inconclusive(error) or "loss" in metrics or not lightning.step_of(objective.model):
            raise
    stepped = try_step(new_trial())
    if not metrics:
        return stepped
    return _side_by_side(try_supervised(new_trial(), with_loss=False), stepped)


def _with_measure(new_trial: Callable[[], ModelTrial], objective: Objective) -> ModelConventions:
    """The conventions of the user's measure, and of any loss and metrics beside it."""
    metrics = objective.scoring.metrics
    measured = new_trial().try_measure()
    measure_gives_loss = "loss" in measured.scores[0].reductions
    job_names_loss = "loss" in metrics
    if measure_gives_loss and job_names_loss:
        raise JobError("Both [loss] and the measure give 'loss'. Rename the measure's.")
    if objective.wants_own_loss and not (measure_gives_loss or job_names_loss):
        try:
            return _side_by_side(try_supervised(new_trial()), measured)
        except JobError as error:  # Otherwise the model has no loss of its own.
            if _is_inconclusive(error):
                raise
    if metrics:
        return _side_by_side(try_supervised(new_trial(), with_loss=job_names_loss), measured)
    if any(keys.inputs for keys in objective.keys.values()):
        raise JobError("A measure is given the whole batch. Remove `inputs`.")
    return measured


def _is_inconclusive(error: JobError) -> bool:
    """Whether a trial failed for a device or for memory, which says nothing about the model."""
    return isinstance(error, Misplaced) or is_out_of_memory(error)


@dataclass(frozen=True)
class _PairedDivider:
    """Divides a batch for a loss and for a measure. The inputs and the targets are then pairs."""

    supervised: Divider
    measured: Divider

    def __call__(self, batch: UserBatch) -> Batch:
        first = self.supervised(batch)
        second = self.measured(batch)
        return Batch((first.inputs, second.inputs), (first.targets, second.targets))

    def __str__(self) -> str:
        return f"{self.supervised}; and {self.measured}"


def _side_by_side(supervised: ModelConventions, measured: ModelConventions) -> ModelConventions:
    """Conventions that evaluate both. The measure's accuracy replaces the one that a loss adds."""
    measure_score = measured.scores[0]
    measure_gives_accuracy = "accuracy" in measure_score.reductions
    supervised_scores = [
        replace(score, part=0)
        for score in supervised.scores
        if not (score.is_share and measure_gives_accuracy)
    ]
    formats = {
        split: _PairedDivider(divide, measured.formats[split])
        for split, divide in supervised.formats.items()
    }
    return replace(
        supervised,
        formats=formats,
        forward=PairedForward((supervised.forward, measured.forward)),
        scores=[*supervised_scores, replace(measure_score, part=1)],
        random=supervised.random or measured.random,
        notes=measured.notes,
        is_lightning_step=measured.is_lightning_step,
    )


def _require_names(objective: Objective) -> None:
    """Raises unless each column can name an array of its own in a store."""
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
