"""Verifies, on all the data, what trying a few batches could only suggest."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs, Targets
from landscape_service.core.errors import JobError
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.feed import parts
from landscape_service.evaluate.path import ReferencePath
from landscape_service.evaluate.reference import Prediction, Predictions
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.verify import ON_ALL_DATA, ReferenceOutputs
from landscape_service.objective import tree
from landscape_service.objective.classification import with_quick_scores
from landscape_service.objective.objective import Batch, Score, State
from landscape_service.objective.reduction import (
    ADVICE,
    ReductionProbe,
    require_joinable,
    verify_reductions,
)
from landscape_service.objective.snapshot import StateWatch, equal

# Parts of a batch may go through other kernels than the whole, so they may differ from it by
# this many times the rounding, within these limits.
_ROUNDING_FACTOR = 20
_LEAST_ROUNDING = 1e-6
_LOOSEST_TOLERANCE = 0.05

_Heads = dict[tuple[str, int], tuple[Batch, Outputs]]
"""For each split and score, the first samples of the latest batch, with their outputs."""


class AssumptionChecker:
    """Checks how metrics add up over batches, and whether the model keeps state.

    It looks on while the reference makes its pass, which saves making another.
    """

    def __init__(self, replica: Replica, rounding: float) -> None:
        self._replica = replica
        self._tolerance = min(_ROUNDING_FACTOR * max(rounding, _LEAST_ROUNDING), _LOOSEST_TOLERANCE)
        self._watch: StateWatch | None = None
        self.has_seen_state = False

    def __enter__(self) -> "AssumptionChecker":
        self._replica.on_load = self._start_watching
        return self

    def __exit__(self, *_: object) -> None:
        self._replica.on_load = lambda: None

    def _start_watching(self) -> None:
        """Records the model as it was just loaded, unless it is already known to keep state."""
        if self.has_seen_state or self._replica.objective.state:
            return
        self._watch = StateWatch(self._replica.objective.modules)
        self._sums_at_load = self._weight_sums()

    def _weight_sums(self) -> Tensor:
        """The sum of each parameter. A write through `.data` leaves no other trace."""
        parameters = self._replica.model.parameters()
        return torch.stack([p.detach().sum().real.double() for p in parameters])

    def sees_state(self, in_weights_too: bool = True) -> bool:
        """Whether a forward pass has changed the model, now or when this was asked before."""
        if self._watch and not self.has_seen_state:
            self.has_seen_state = self._watch.has_changed()
            if in_weights_too and not self.has_seen_state:
                self.has_seen_state = not equal(self._weight_sums(), self._sums_at_load)
        return self.has_seen_state

    def observe(self, span: range | None, predictions: Predictions) -> Predictions:
        """Passes on the reference's predictions for `span`, and checks each after it is scored."""
        replica = self._replica
        objective = replica.objective
        whole_scores = [score for score in objective.inferred.scores if score.needs_whole_split]
        kept: dict[str, list[tuple[Outputs, Targets]]] = defaultdict(list)
        heads: _Heads = {}
        places = ((n, numbers[-1]) for _, numbers in parts(replica.splits, span) for n in numbers)
        for (number, last_number), prediction in zip(places, predictions, strict=True):
            yield prediction
            split, outputs, targets, own_loss = prediction
            self.sees_state(in_weights_too=number == last_number)
            has_several_batches = len(replica.splits[split]) > 1
            if has_several_batches and own_loss is not None:
                self._require_mean_over_labels(prediction, number)
            if whole_scores:
                kept[split].append((whole_scores[0].own(outputs), whole_scores[0].own(targets)))
            if has_several_batches:
                self._require_same_reductions(prediction, number, heads)
        for score in whole_scores:
            for batches in kept.values():
                require_joinable(partial(score.call, objective.function(score.key)), batches)

    def _require_same_reductions(self, prediction: Prediction, number: int, heads: _Heads) -> None:
        """Raises unless the reductions that were found by trial hold in this batch too.

        They must also hold across it and the batch before, whose head is replaced in `heads`.
        """
        split = prediction.split
        batches = self._replica.splits[split]
        where = f"batch {number} of data.{split}"
        for index, score in enumerate(self._replica.objective.inferred.scores):
            if not score.tried_on:
                continue
            batch = _part_for(score, batches[number])
            outputs = score.own(prediction.outputs)
            probe = self._probe(score, number)
            before = heads.get((split, index))
            if number > 0 and before is None:  # The batch before is in another worker's range.
                with suppress(Exception):
                    before = probe.head(_part_for(score, batches[number - 1]))
            verify_reductions(
                probe, score.reductions, batch, outputs, before, self._tolerance, where
            )
            with suppress(Exception):
                heads[split, index] = probe.head(batch, outputs)

    def _require_mean_over_labels(self, prediction: Prediction, number: int) -> None:
        """Raises unless the model's own loss is a mean over the labels in this batch too.

        Where it is no longer the cross-entropy, it may count other labels.
        """
        replica = self._replica
        objective = with_quick_scores(replica.objective)
        score = objective.loss_score
        batches = replica.splits[prediction.split]
        batch = batches[number]

        def total(outputs: Outputs, targets: Targets, own_loss: Tensor | None) -> float:
            _, loss_total, _ = next(objective.shares(score, outputs, targets, own_loss))
            return float(loss_total)

        def total_of(piece: Batch) -> float:
            outputs, own_loss = replica.forward_with_own_loss(private_copy(piece), number)
            return total(outputs, piece.targets, own_loss)

        def adds_up(pieces: list[Batch]) -> bool:
            whole = total_of(tree.joined(pieces))
            added = sum(map(total_of, pieces))
            return bool(np.isclose(whole, added, rtol=self._tolerance))

        own_total = total(prediction.outputs, prediction.targets, prediction.own_loss)
        cross_entropy = total(prediction.outputs, prediction.targets, None)
        is_cross_entropy = np.isclose(own_total, cross_entropy, self._tolerance, equal_nan=True)
        if is_cross_entropy or objective.state:
            return
        halves = tree.pieces(batch, max(tree.rows(batch) // 2, 1))
        heads = [tree.sliced(batches[0], 0, 2), tree.sliced(batch, 0, 2)]
        verdicts = [adds_up(halves)]
        if tree.form(heads[0]) == tree.form(heads[1]):
            verdicts.append(adds_up(heads))
        if not all(verdicts):
            raise JobError(
                "The model's own loss is a mean over its labels in the first batch, but not in "
                f"batch {number} of data.{prediction.split}. If it ignores another label than "
                f"-100, name that loss under [loss]. {ADVICE}"
            )

    def _probe(self, score: Score, number: int) -> ReductionProbe:
        """A probe that runs and scores parts of the batch with this number."""
        replica = self._replica

        def forward(inputs: ModelInputs) -> Outputs:
            if replica.objective.state:
                raise NotImplementedError("another pass would disturb the model's state")
            return replica.forward(private_copy(inputs), number, score.part)

        call = partial(score.call, replica.objective.function(score.key))
        return ReductionProbe(forward, call, score.tried_on)


def _part_for(score: Score, batch: Batch) -> Batch:
    """The part of a batch that this score reads."""
    return Batch(score.own(batch.inputs), score.own(batch.targets))


@contextmanager
def _with_state_rule(replica: Replica, state: State) -> Iterator[None]:
    """Has the replica reset or carry the model's state, as if the job had said so."""
    objective = replica.objective
    replica.objective = replace(objective, state=state)
    try:
        yield
    finally:
        replica.objective = objective


def require_no_state(
    reference: ReferencePath, rows: Tensor, span: range | None, rounding: float
) -> None:
    """Raises if carrying the model's state from batch to batch changes the results.

    It is for a model that has changed in a pass. A cache gives the same results, warm or cold.
    """
    if all(len(batches) == 1 for batches in reference.splits.values()):
        return
    if span:  # Its first batch needs one before it, to take state from.
        span = range(max(span.start - 1, 0), span.stop)
    replica = reference.replica
    source = replica.objective.batchnorm_split
    if source and source not in reference.splits:
        reference = replace(reference, splits={**reference.splits, source: replica.splits[source]})
    expected: ReferenceOutputs | None = None
    with _with_state_rule(replica, "reset"), suppress(Exception):
        expected = ReferenceOutputs(reference, rows, span)
    if expected is None or not expected.is_finite:  # The sweep will meet that, and say where.
        return
    try:
        with _with_state_rule(replica, "carry"):
            expected.verify(reference, 1, ON_ALL_DATA * rounding)
    except Exception as error:
        if is_device_fault(error):
            raise
        raise JobError(
            "The model keeps state from one batch to the next, and that changes its results. Set "
            'state = "reset" under [model] to start each batch afresh, or state = "carry" to go '
            "through each split in order."
        ) from error
