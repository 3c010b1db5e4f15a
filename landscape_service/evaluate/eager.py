"""The path that calls the model itself, with standing weights or regrouped batches."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.feed import Splits
from landscape_service.evaluate.padding import slices
from landscape_service.evaluate.path import summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.regroup import BatchGroup, blocks, groups, pooled
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.evaluate.standing import StandingWeights


class EagerPath:
    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        splits: Splits,
        plan: Plan,
        standing: StandingWeights | None,
    ) -> None:
        self._replica, self._subspace, self._splits = replica, subspace, splits
        self._plan, self._standing = plan, standing
        self.seconds_on_weights = 0.0

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        (row,) = rows
        predictions = pooled(self._replica.objective, self._predict(row, span))
        return [result[None] for result in summarise(self._replica, predictions, excerpts)]

    def _load(self, row: Tensor, statistics: Weights = ()) -> None:
        started = time.perf_counter()
        if self._standing:
            self._standing.move_to(row, statistics=statistics)
        else:
            self._replica.load(chain(self._subspace.weights(row), statistics))
        self.seconds_on_weights = time.perf_counter() - started

    def _predict(self, row: Tensor, span: range | None) -> Iterator[tuple[str, Any, Any]]:
        replica, plan = self._replica, self._plan
        statistics: Weights = ()
        if source := replica.objective.batchnorm_split:
            self._load(row)
            statistics = replica.recompute_statistics(self._splits[source], plan.channels_last)
        loaded_for = None
        for block, wanted in blocks(self._splits, span, plan.joined_samples):
            for group, inputs in groups(self._splits, block, replica.objective, plan):
                if not group.meets(wanted):
                    continue
                if block.split != loaded_for or replica.objective.state == "reset":
                    self._load(row, statistics)
                loaded_for = block.split
                yield from group.predictions(self._outputs(inputs, group), wanted)

    def _outputs(self, inputs: Any, group: BatchGroup) -> Any:
        replica, plan = self._replica, self._plan
        pieces, join = slices(replica.objective, inputs, group.joined_targets, plan)
        copies = (private_copy(piece, plan.channels_last) for piece in pieces)
        is_inference = plan.standing and not replica.objective.scoring.gradients
        with torch.inference_mode(is_inference), torch.no_grad():
            return join([replica.forward(each, group.numbers[0]) for each in copies])
