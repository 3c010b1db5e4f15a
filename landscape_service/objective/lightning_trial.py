"""Tries a Lightning module's step, whose calls to `log` say how each of its metrics combines."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from landscape_service.core.aliases import UserBatch
from landscape_service.core.errors import JobError, listed
from landscape_service.objective import lightning
from landscape_service.objective.objective import (
    Combine,
    ModelConventions,
    Objective,
    Reduction,
    Score,
    weight_of,
)
from landscape_service.objective.scores import repeats, scalars
from landscape_service.objective.trial import ModelTrial

_OWN_LOSS = (
    'Name the loss under [loss], with combine = "whole" if it needs all the batches at once.'
)


def try_step(trial: ModelTrial) -> ModelConventions:
    """Finds the conventions of the module's validation or test step, which acts as a measure.

    What it logs differently for another batch index is left out, with a note.
    """
    model = trial.objective.model
    step = str(lightning.step_of(model))
    trial.on_rewind = lightning.start
    advice = "No Trainer is attached. If the step or its hooks need one, use a [measure]."
    values = trial.adopt_measure(_step_values, step, advice)
    logged = trial.run(trial.first, lambda _, batch: lightning.run_step(model, batch))
    names = logged.stored_names()
    by_index = _depending_on_batch_index(trial, values)
    if "loss" in by_index:
        raise JobError(
            f"The loss of {step} depends on the batch's index. Put the index in each batch, "
            "and use a [measure]."
        )
    if not names:
        raise JobError(f"{step} neither logs nor returns a number for each batch. {_OWN_LOSS}")
    kept = {name: stored for name, stored in names.items() if stored not in by_index}
    left_out = [*logged.left_out, *(name for name in names if name not in kept)]
    if left_out:
        trial.notes.append(f"Not measured: {listed(left_out)}. Add each under [metrics].")
    score = _score(trial, logged, kept, values)
    conventions = replace(trial.conventions([score]), is_lightning_step=True)
    if logged.is_loss_returned or "loss" not in values:
        _require_loss_as_logged(trial, conventions, logged)
    return conventions


def _step_values(objective: Objective, batch: UserBatch) -> dict[str, lightning.Scalar]:
    return lightning.run_step(objective.model, batch).values()


def _step_values_at(number: int, objective: Objective, batch: UserBatch) -> dict[str, Tensor]:
    """What the step logs when it is told that `batch` has this index."""
    return scalars(lightning.run_step(objective.model, batch, number).values(), "loss")


def _score(
    trial: ModelTrial,
    logged: lightning.Logged,
    names: Mapping[str, str],
    values: Mapping[str, Tensor],
) -> Score:
    """The score of the logged `names`. Those with no stated reduction are means over samples."""
    stated: dict[str, Reduction] = {}
    for name, stored in names.items():
        if name in logged.summed:
            stated[stored] = "sum"
        elif weight_of(stored) in values:
            stated.setdefault(stored, "weight")
    # If all are stated, "sum" is a placeholder that spares counting the samples.
    combine: Combine = "sum" if stated.keys() == set(names.values()) else "mean"
    score = trial.measure_score({stored: values[stored] for stored in names.values()}, combine)
    return replace(score, reductions={**score.reductions, **stated})


def _depending_on_batch_index(trial: ModelTrial, values: Mapping[str, Tensor]) -> set[str]:
    """The metrics that the step logs otherwise, or not at all, for another batch index."""
    count = max(map(len, trial.objective.splits.values()))
    uses_index = lightning.uses_batch_index(trial.objective.model)
    numbers = set(range(count)) if uses_index else {0, count - 1}
    differing = set()
    for number in numbers - {1}:  # `values` are those of index 1.
        with suppress(Exception):  # Such as a picture for a logger.
            other = trial.run(trial.first, partial(_step_values_at, number))
            differing |= {
                name
                for name, value in values.items()
                if name not in other or not repeats(value, other[name])
            }
    return differing


def _require_loss_as_logged(
    trial: ModelTrial, conventions: ModelConventions, step: lightning.Logged
) -> None:
    """Raises if the loss that is logged after an epoch is not what the steps add up to."""
    model = trial.objective.model
    objective = replace(trial.objective, tried=conventions)
    last = len(trial.batches) - 1
    batches = [trial.placed(trial.batches[number]) for number in sorted({0, min(1, last), last})]
    try:
        logged = trial.run(batches, lambda _, epoch: lightning.logged_at_the_end(model, epoch))
    except Exception:  # It may need a Trainer.
        logged = {"loss": math.nan} if lightning.may_log_a_loss_at_the_end(model, step) else {}
    if "loss" not in logged:
        return
    if objective.loss == "loss":
        shares = [objective.loss_share(trial.run(batch), batch) for batch in batches]
        total = float(sum(total for total, _ in shares))
        count = float(sum(count for _, count in shares))
        from_steps = total / count if objective.is_loss_a_mean else total
        if math.isclose(from_steps, logged["loss"], rel_tol=1e-5):
            return
    raise JobError(
        "The module logs its loss only after an epoch, and that is not the mean of what "
        f"{lightning.step_of(model)} returns, or cannot be run without a Trainer. {_OWN_LOSS}"
    )
