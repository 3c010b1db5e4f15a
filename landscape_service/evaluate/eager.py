"""The path that calls the model itself, with whichever rungs need no trace."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.feed import Splits
from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.numerics import casts_kept, compiled
from landscape_service.evaluate.output_layer import OutputLayer
from landscape_service.evaluate.path import PathResults, summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import Prediction
from landscape_service.evaluate.regroup import Regrouped, pooled
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.objective.classification import with_quick_scores


class EagerPath:
    """A path that puts one point's weights into the model, and runs it on regrouped batches."""

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        splits: Splits,
        plan: Plan,
        weights: InPlaceWeights | None,
        output_layer: OutputLayer | None,
        budget: float,
    ) -> None:
        """`budget` is the most that regrouped batches may take, in bytes."""
        self._replica = replica
        self._subspace = subspace
        self._splits = splits
        self._plan = plan
        self._weights = weights
        self._output_layer = output_layer
        self._objective = (
            output_layer.objective if output_layer else with_quick_scores(replica.objective)
        )
        self._groups = Regrouped(replica, splits, plan, budget)
        self._forward = compiled(replica.forward) if plan.compiled else replica.forward

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> PathResults:
        (row,) = rows
        device = self._replica.device
        with casts_kept(self._objective.precision, device):
            predictions = self._predict(row, span)
            if self._output_layer:
                predictions = map(self._output_layer.summarised, predictions)
            predictions = pooled(self._objective, predictions)
            results = summarise(self._objective, device, predictions, excerpts)
        return [result[None] for result in results]

    def _load(self, row: Tensor, is_range: bool = False, statistics: Weights = ()) -> None:
        """Puts a point's weights, and any BatchNorm statistics, into the model."""
        torch.clear_autocast_cache()
        if not self._weights:
            self._replica.load(chain(self._subspace.weights(row), statistics))
            return
        if is_range and self._objective.state is None:
            self._weights.stay_or_move_to(row)
        else:
            self._weights.move_to(row)
        self._weights.write(statistics)

    def _rewind(self, row: Tensor, statistics: Weights) -> None:
        """Undoes what the batches so far have left in the model."""
        are_weights_intact = self._objective.state is None
        if self._weights and are_weights_intact:
            self._weights.reset()
            self._weights.write(statistics)
        else:
            self._load(row, statistics=statistics)

    def _predict(self, row: Tensor, span: range | None) -> Iterator[Prediction]:
        """Runs the model at one point on the batches in `span`."""
        self._load(row, is_range=span is not None)
        statistics: Weights = ()
        if source := self._objective.batchnorm_split:
            batches = self._splits[source]
            statistics = self._replica.recompute_statistics(batches, self._plan.channels_last)
            self._rewind(row, statistics)
        last_split = None
        for group, wanted in self._groups.within(span):
            starts_afresh = group.split != last_split or self._objective.state == "reset"
            if last_split and starts_afresh:
                self._rewind(row, statistics)
            last_split = group.split
            yield from group.predictions(partial(self._outputs, group.numbers[0]), wanted)

    def _outputs(self, batch_number: int, inputs: ModelInputs) -> Outputs:
        """The model's outputs for one slice, or the output layer's inputs if that is run apart."""
        copy = private_copy(inputs, self._plan.channels_last)
        # Inference mode spares some bookkeeping, but autocast keeps no casts in it.
        needs_autograd = self._objective.scoring.gradients or self._objective.is_autocast
        with torch.inference_mode(self._plan.in_place and not needs_autograd), torch.no_grad():
            if self._output_layer:
                return self._output_layer.inputs_of(self._forward, copy, batch_number)
            return self._forward(copy, batch_number)
