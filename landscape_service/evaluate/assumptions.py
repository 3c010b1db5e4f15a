"""Verifies, on all the data, what trying a few batches could only suggest."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import JobError
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.feed import parts
from landscape_service.evaluate.path import ReferencePath
from landscape_service.evaluate.reference import Prediction, Predictions
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.verify import ReferenceOutputs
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

_LOOSER = 20  # Than rounding. Parts of a batch may go through other kernels than the whole.


class AssumptionChecker:
    """Looks on while the reference makes its pass, which saves making another."""

    def __init__(self, replica: Replica, rounding: float) -> None:
        self._replica, self._tolerance = replica, min(_LOOSER * max(rounding, 1e-6), 0.05)
        self._watch: StateWatch | None = None
        self.has_seen_state = False

    def __enter__(self) -> "AssumptionChecker":
        self._replica.on_load = self._start_watching
        return self

    def __exit__(self, *_: object) -> None:
        self._replica.on_load = lambda: None

    def _start_watching(self) -> None:
        if not (self.has_seen_state or self._replica.objective.state):
            self._watch, self._weights = (
                StateWatch(self._replica.objective.modules),
                self._weight_sums(),
            )

    def _weight_sums(self) -> Tensor:
        """A write through `.data` leaves no other trace."""
        parameters = self._replica.model.parameters()
        return torch.stack([p.detach().sum().real.double() for p in parameters])

    def sees_state(self, in_weights_too: bool = True) -> bool:
        if self._watch and not self.has_seen_state:
            self.has_seen_state = self._watch.has_changed() or (
                in_weights_too and not equal(self._weight_sums(), self._weights)
            )
        return self.has_seen_state

    def observe(self, span: range | None, predictions: Predictions) -> Predictions:
        replica, objective = self._replica, self._replica.objective
        tried = [score for score in objective.inferred.scores if score.tried_on]
        heads: dict[tuple[str, int], tuple[Batch, Any]] = {}
        on_whole = [score for score in objective.inferred.scores if score.needs_whole_split]
        kept: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        numbers = ((n, each[-1]) for _, each in parts(replica.splits, span) for n in each)
        for (number, last), prediction in zip(numbers, predictions, strict=True):
            yield prediction
            split, outputs, targets, own_loss = prediction
            self.sees_state(in_weights_too=number == last)
            if own_loss is not None and len(replica.splits[split]) > 1:
                self._require_mean_over_labels(prediction, number)
            kept[split] += [(score.own(outputs), score.own(targets)) for score in on_whole[:1]]
            for index, score in enumerate(tried if len(replica.splits[split]) > 1 else ()):
                batch, own = _own(score, replica.splits[split][number]), score.own(outputs)
                probe = self._probe(score, number)
                where = f"batch {number} of data.{split}"
                before = heads.get((split, index))
                if number and not before:  # The batch before belongs to another worker's range.
                    with suppress(Exception):
                        before = probe.head(_own(score, replica.splits[split][number - 1]))
                verify_reductions(
                    probe, score.reductions, batch, own, before, self._tolerance, where
                )
                with suppress(Exception):
                    heads[split, index] = probe.head(batch, own)
        for score, batches in product(on_whole, kept.values()):
            require_joinable(partial(score.call, objective.function(score.key)), batches)

    def _require_mean_over_labels(self, prediction: Prediction, number: int) -> None:
        """Where the model's own loss is no longer the cross-entropy, it may count other labels."""
        replica, objective = self._replica, with_quick_scores(self._replica.objective)
        score, batch = objective.loss_score, replica.splits[prediction.split][number]

        def total(outputs: Any, targets: Any, own_loss: Tensor | None) -> float:
            return float(next(objective.shares(score, outputs, targets, own_loss))[1])

        def total_of(part: Batch) -> float:
            outputs, own_loss = replica.forward_with_own_loss(private_copy(part), number)
            return total(outputs, part.targets, own_loss)

        own, stand_in = total(*prediction[1:]), total(prediction.outputs, prediction.targets, None)
        if np.isclose(own, stand_in, self._tolerance, equal_nan=True) or objective.state:
            return
        cases = [tree.pieces(batch, max(tree.rows(batch) // 2, 1))]
        heads = [tree.sliced(each, 0, 2) for each in (replica.splits[prediction.split][0], batch)]
        cases += [heads] if tree.form(heads[0]) == tree.form(heads[1]) else []
        totals = [(total_of(tree.joined(parts)), sum(map(total_of, parts))) for parts in cases]
        if not all(np.isclose(whole, added, self._tolerance) for whole, added in totals):
            raise JobError(
                "The model's own loss is a mean over its labels in the first batch, but not in "
                f"batch {number} of data.{prediction.split}. If it ignores another label than "
                f"-100, name that loss under [loss]. {ADVICE}"
            )

    def _probe(self, score: Score, number: int) -> ReductionProbe:
        replica = self._replica

        def forward(inputs: Any) -> Any:
            if replica.objective.state:
                raise NotImplementedError("another pass would disturb the model's state")
            return replica.forward(private_copy(inputs), number, score.part)

        return ReductionProbe(
            forward, partial(score.call, replica.objective.function(score.key)), score.tried_on
        )


def _own(score: Score, batch: Batch) -> Batch:
    return Batch(score.own(batch.inputs), score.own(batch.targets))


@contextmanager
def _under(replica: Replica, state: State) -> Iterator[None]:
    before, replica.objective = replica.objective, replace(replica.objective, state=state)
    try:
        yield
    finally:
        replica.objective = before


def require_no_state(
    reference: ReferencePath, rows: Tensor, span: range | None, rounding: float
) -> None:
    """For a model that has changed in a pass. A cache gives the same results, warm or cold."""
    if all(len(batches) == 1 for batches in reference.splits.values()):
        return
    span = span and range(max(span.start - 1, 0), span.stop)
    replica = reference.replica
    source = replica.objective.batchnorm_split
    if source and source not in reference.splits:
        reference = replace(reference, splits={**reference.splits, source: replica.splits[source]})
    expected: ReferenceOutputs | None = None
    with _under(replica, "reset"), suppress(Exception):
        expected = ReferenceOutputs(reference, rows, span)
    if expected is None or not expected.is_finite:  # The sweep will meet that, and say where.
        return
    try:
        with _under(replica, "carry"):
            expected.verify(reference, 1, 4 * rounding)
    except Exception as error:
        if is_device_fault(error):
            raise
        raise JobError(
            "The model keeps state from one batch to the next, and that changes its results. Set "
            'state = "reset" under [model] to start each batch afresh, or state = "carry" to go '
            "through each split in order."
        ) from error
