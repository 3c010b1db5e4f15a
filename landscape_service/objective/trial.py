"""Runs a model on a few batches, to find how each of its scores combines.

A measure is tried here. `supervised_trial` and `lightning_trial` try the other kinds of score.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import ModelInputs, Outputs, Targets, UserBatch
from landscape_service.core.errors import JobError, as_job_error, listed
from landscape_service.core.tensors import widened
from landscape_service.objective import tree
from landscape_service.objective.batch_format import places_of
from landscape_service.objective.batches import on_device
from landscape_service.objective.model_call import ModelCall
from landscape_service.objective.objective import (
    Batch,
    BatchKeys,
    Better,
    Combine,
    Criterion,
    Divider,
    Forward,
    ModelConventions,
    Objective,
    Placement,
    Reduction,
    Score,
    ScoreCall,
)
from landscape_service.objective.reduction import ADVICE, ReductionProbe, infer_reductions
from landscape_service.objective.samples import Samples, find_samples
from landscape_service.objective.scores import as_torch_loss, own_loss, scalars
from landscape_service.objective.seeding import random_state, seed_all
from landscape_service.objective.snapshot import StateWatch


@dataclass(frozen=True)
class _WholeBatch:
    """Leaves a batch undivided: all of it is both the inputs and the targets."""

    receiver: str

    def __call__(self, batch: UserBatch) -> Batch:
        return Batch(batch, batch)

    def __str__(self) -> str:
        return f"{self.receiver}, on the whole batch"


@dataclass(frozen=True)
class _MeasureCall:
    """Runs a measure or a Lightning step on a whole batch. Its outputs are named scalars."""

    measure: Forward
    name: str
    """What a lone scalar is called."""
    requires_grad: list[bool]
    """Which of a batch's tensors the user has marked so. Empty if none."""

    def __call__(self, objective: Objective, batch: UserBatch) -> dict[str, Tensor]:
        if self.requires_grad:  # Copying a batch clears these marks.
            for tensor in compress(tree.tensors(batch), self.requires_grad):
                tensor.requires_grad_()
        return scalars(self.measure(objective, batch), self.name)


class ModelTrial:
    """One attempt to run a model, which gathers what becomes its `ModelConventions`."""

    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        placement: Placement,
        watch: StateWatch,
        shortened: Callable[[UserBatch], UserBatch],
    ) -> None:
        """It tries what `shortened` leaves of a split's first batch."""
        self.objective = objective
        self.scoring = objective.scoring
        self.watch = watch
        self._device = device
        self._placement = placement
        self._shortened = shortened
        self.split, self.batches = next(iter(objective.splits.items()))
        self.first = self.first_of(self.batches)
        may_read_cache = any(
            metric.function is not own_loss and as_torch_loss(metric.function) is None
            for metric in self.scoring.metrics.values()
        )
        self.forward: Forward = ModelCall(drops_cache=not may_read_cache)
        self.formats: dict[str, Divider] = {}
        self.is_random = False
        self.notes: list[str] = []
        self.on_rewind: Callable[[nn.Module], None] = lambda _: None

    def placed(self, batch: UserBatch) -> UserBatch:
        """The batch on the model's device, except what the placement leaves on the host."""
        return on_device(batch, self._device, self._placement.on_host)

    def first_of(self, batches: Sequence[UserBatch]) -> UserBatch:
        """The first of a split's batches as it is tried: shortened, and on the device."""
        return self.placed(self._shortened(batches[0]))

    def keys_of(self, split: str) -> BatchKeys:
        return self.objective.keys.get(split, BatchKeys())

    def run(self, inputs: ModelInputs, forward: Forward | None = None) -> Outputs:
        """Runs the model, always from the same state and seed, so that two runs can be compared."""
        self.watch.rewind()  # Not afterwards: a loss may read what the pass has left behind.
        self.on_rewind(self.objective.model)
        seed_all(0)
        before = random_state()
        forward = forward or self.forward
        with torch.set_grad_enabled(self.scoring.gradients):
            outputs = forward(self.objective, tree.cloned(inputs))
        self.is_random |= random_state() != before
        return tree.mapped(lambda output: widened(output.detach()), outputs)

    def conventions(self, scores: Sequence[Score]) -> ModelConventions:
        """What the trial has found so far, with these scores."""
        return ModelConventions(
            self.formats, self.forward, scores, self.is_random, self._placement, self.notes
        )

    def try_measure(self) -> ModelConventions:
        """Finds the conventions of the user's measure."""
        measure = self.scoring.measure
        assert measure
        advice = "" if self.scoring.gradients else "If it needs autograd, set gradients = true."
        values = self.adopt_measure(_users_measure, "the measure", advice)
        combine = "sum" if measure.combine == "whole" else measure.combine
        return self.conventions([self.measure_score(values, combine)])

    def adopt_measure(self, measure: Forward, who: str, advice: str) -> dict[str, Tensor]:
        """Makes `measure` the forward function, on whole batches, and runs it on the first.

        `who` names it in messages, and `advice` follows its error.
        """
        self.formats = dict.fromkeys(self.objective.splits, _WholeBatch(who))
        marks = [tensor.requires_grad for tensor in tree.tensors(self.batches[0])]
        name = "measure" if "loss" in self.scoring.metrics else "loss"
        self.forward = _MeasureCall(measure, name, marks if any(marks) else [])
        with as_job_error(f"Evaluating {who} at the model's own weights", advice):
            values: dict[str, Tensor] = self.run(self.first)
        return values

    def measure_score(self, values: Mapping[str, Tensor], combine: Combine | None) -> Score:
        """The score of an adopted measure, which gave `values` on the first batch."""
        return self.score("measure", _outputs_as_they_are, values, combine)

    def score(
        self, key: str, call: ScoreCall, values: Mapping[str, Tensor], combine: Combine | None
    ) -> Score:
        """The score of a call that gave `values` on the first batch, with its reductions.

        They follow from `combine` or from a returned "weight", or else are found by trial.
        """
        names = [name for name in values if name != "weight"]
        if not names:
            raise JobError("The loss or measure returned no metric. Return a scalar or a dict.")
        function = self.objective.function(key)
        score = Score(key, call, {}, _better(function, names))
        long_splits = [name for name, split in self.objective.splits.items() if len(split) > 1]
        reduction: Reduction
        if combine == "sum":
            reduction = "sum"
        elif combine == "whole":
            reduction = "whole"
        elif "weight" in values:
            reduction = "weight"
        elif not long_splits:
            reduction = "sum"  # One batch's value stays as it is.
        elif combine == "mean":
            reduction = self._samples(key, long_splits)
        else:
            try:
                return self._with_tried_reductions(score, names, long_splits)
            except JobError:
                if hasattr(function, "higher_is_better"):
                    reduction = "whole"  # That is what `compute` means in torchmetrics.
                elif self.is_random:
                    raise JobError(
                        f"{listed(names)}: random numbers are drawn, so parts of a batch cannot "
                        f"show how its value combines over several batches. {ADVICE}"
                    ) from None
                else:
                    raise
        return replace(score, reductions=dict.fromkeys(names, reduction))

    def _batches_of(self, splits: Sequence[str]) -> list[tuple[Divider, UserBatch]]:
        """Every batch of these splits, each with the function that divides it."""
        return [
            (self.formats[split], batch)
            for split in splits
            for batch in self.objective.splits[split]
        ]

    def _samples(self, key: str, splits: Sequence[str]) -> Samples:
        """Finds how to count the samples of these splits' batches, or raises."""
        pairs = self._batches_of(splits)
        batches = [batch for _, batch in pairs]
        targets = [divide(batch).targets for divide, batch in pairs]
        named = None
        if key == "measure":  # It gets the whole batch, so `targets` only says what to count.
            places = places_of(self.first, "targets", self.keys_of(self.split).targets)
            named = places[0] if places else None
        if samples := find_samples(batches, targets, named):
            return samples
        raise JobError(
            f"A batch such as {tree.sketch(self.first)} has entries of several lengths, so its "
            "number of samples is not clear. Name an entry with one item a sample as `targets`, "
            'return that number as "weight" in a dict, or set combine = "sum" or "whole".'
        )

    def _with_tried_reductions(
        self, score: Score, names: Sequence[str], splits: Sequence[str]
    ) -> Score:
        """The score, with the reductions that scoring batches and their parts reveals."""
        pairs = self._batches_of(splits)

        def placed_batch(index: int) -> Batch:
            divide, batch = pairs[index]
            return divide(self.placed(batch))

        samples = self._samples(score.key, splits)
        bound_score = partial(score.call, self.objective.function(score.key))
        reductions = infer_reductions(
            self.objective.model,
            is_half=bool(self.objective.half_weights),
            probe=ReductionProbe(self.run, bound_score, samples),
            names=names,
            batches=[divide(batch) for divide, batch in pairs],
            on_device=placed_batch,
        )
        return replace(score, reductions=reductions, tried_on=samples)


def _better(function: Criterion, names: Sequence[str]) -> dict[str, Better]:
    """Which way is better, for those of a function's metrics of which that is known."""
    better: dict[str, Better] = {}
    is_higher = getattr(function, "higher_is_better", None)  # As torchmetrics says it.
    if is_higher is not None:
        better = dict.fromkeys(names, "higher" if is_higher else "lower")
    if "loss" in names:
        better["loss"] = "lower"
    return better


def _users_measure(objective: Objective, batch: UserBatch) -> Outputs:
    """Calls the objective's measure. Conventions hold this, and not the user's own function."""
    measure = objective.scoring.measure
    assert measure
    return measure.function(objective.model, batch)


def _outputs_as_they_are(
    function: Criterion, outputs: Mapping[str, Tensor], targets: Targets
) -> Mapping[str, Tensor]:
    """The score of a measure, whose outputs are the named scalars already."""
    return outputs
