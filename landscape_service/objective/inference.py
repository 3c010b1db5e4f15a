"""Decides what a job measures, from trials of its model: a loss, a measure, or both."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.errors import JobError
from landscape_service.objective import lightning, tree
from landscape_service.objective.memory import is_out_of_memory
from landscape_service.objective.model_call import AmbiguousBatch, Misplaced
from landscape_service.objective.objective import (
    Batch,
    ModelConventions,
    Objective,
    Placement,
)
from landscape_service.objective.placement import is_misplacement, placements
from landscape_service.objective.seeding import seeded
from landscape_service.objective.snapshot import StateWatch
from landscape_service.objective.trial import ModelTrial

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]*")
_FEW_TOKENS = 17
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
    if (
        _is_labelled_text(next(iter(objective.splits.values()))[0])
        and not objective.scoring.measure
    ):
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


def _first_samples(count: int | None, batch: Any) -> Any:
    return batch if count is None else tree.sliced(batch, 0, count)


def _is_labelled_text(batch: object) -> bool:
    """Whether it is a dict of tensors with an entry for each token, labels among them."""
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
        return False
    shapes = {value.shape if isinstance(value, Tensor) else () for value in batch.values()}
    return len(shapes) == 1 and len(shapes.pop()) == 2 and bool((batch["labels"] >= 0).any())


def _few_tokens(batch: Any) -> Any:
    """Of text: the sequence with the most labels, over a few tokens up to its last label."""
    if not _is_labelled_text(batch):
        return batch
    is_labelled = batch["labels"] >= 0
    row = int(is_labelled.sum(1).argmax())
    stop = max(int(is_labelled[row].nonzero()[-1]) + 1, _FEW_TOKENS)
    return tree.mapped(lambda tensor: tensor[row : row + 1, stop - _FEW_TOKENS : stop], batch)


def _with_any_placement(
    objective: Objective,
    device: torch.device,
    holders: list[str],
    reset: Callable[[Placement], None],
    shortened: Callable[[Any], Any],
) -> ModelConventions:
    errors = []
    for placement in placements(next(iter(objective.splits.values()))[0], holders, device):
        reset(placement)
        trial = partial(
            ModelTrial, objective, device, placement, StateWatch(objective.modules), shortened
        )
        try:
            with seeded():
                inferred = _inferred(trial, objective)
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


def _inferred(trial: Callable[[], ModelTrial], objective: Objective) -> ModelConventions:
    scoring = objective.scoring
    if not scoring.measure:
        try:
            return trial().supervised()
        except JobError as error:
            if (
                isinstance(error, Misplaced)
                or is_out_of_memory(error)
                or "loss" in scoring.metrics
                or not lightning.step_of(objective.model)
            ):
                raise
        measured = trial().stepped()
        return _side_by_side(trial().supervised(False), measured) if scoring.metrics else measured
    measured = trial().measured()
    has_loss = "loss" in measured.scores[0].reductions
    if "loss" in scoring.metrics and has_loss:
        raise JobError("Both [loss] and the measure give 'loss'. Rename the measure's.")
    if not has_loss and objective.wants_own_loss and "loss" not in scoring.metrics:
        try:
            return _side_by_side(trial().supervised(), measured)
        except JobError as error:  # Otherwise the model has no loss of its own.
            if isinstance(error, Misplaced) or is_out_of_memory(error):
                raise
    if scoring.metrics:
        return _side_by_side(trial().supervised("loss" in scoring.metrics), measured)
    if any(keys.inputs for keys in objective.keys.values()):
        raise JobError("A measure is given the whole batch. Remove `inputs`.")
    return measured


@dataclass(frozen=True)
class _Both:
    """Two dividers, or two forward functions. The batch, outputs and targets are then pairs."""

    parts: tuple[Any, Any]

    def __call__(self, *given: Any) -> Any:
        if len(given) == 1:
            return Batch(*zip(*(divide(*given) for divide in self.parts), strict=True))
        objective, inputs = given
        return tuple(f(objective, each) for f, each in zip(self.parts, inputs, strict=True))

    def __str__(self) -> str:
        return f"{self.parts[0]}; and {self.parts[1]}"


def _side_by_side(supervised: ModelConventions, measured: ModelConventions) -> ModelConventions:
    theirs = measured.scores[0].reductions.keys()
    ours = [score for score in supervised.scores if not (score.is_share and "accuracy" in theirs)]
    return replace(
        supervised,
        formats={k: _Both((f, measured.formats[k])) for k, f in supervised.formats.items()},
        forward=_Both((supervised.forward, measured.forward)),
        scores=[*(replace(score, part=0) for score in ours), replace(measured.scores[0], part=1)],
        random=supervised.random or measured.random,
        notes=measured.notes,
        is_lightning_step=measured.is_lightning_step,
    )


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
