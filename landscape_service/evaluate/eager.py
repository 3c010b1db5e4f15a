"""The path that calls the model itself, on standing weights or on slices of each batch."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.feed import Splits, parts
from landscape_service.evaluate.path import summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, Weights, private_copy
from landscape_service.evaluate.standing import StandingWeights
from landscape_service.objective import tree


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

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        (row,) = rows
        return [r[None] for r in summarise(self._replica, self._predict(row, span), excerpts)]

    def _load(self, row: Tensor, statistics: Weights = ()) -> None:
        if self._standing:
            self._standing.move_to(row, statistics=statistics)
        else:
            self._replica.load(chain(self._subspace.weights(row), statistics))

    def _predict(self, row: Tensor, span: range | None) -> Iterator[tuple[str, Any, Any]]:
        replica, plan = self._replica, self._plan
        statistics: Weights = ()
        if source := replica.objective.batchnorm_split:
            self._load(row)
            statistics = replica.recompute_statistics(self._splits[source], plan.channels_last)
        for split, numbers in parts(self._splits, span):
            for number in numbers:
                if number == numbers[0] or replica.objective.state == "reset":
                    self._load(row, statistics)
                inputs, targets = self._splits[split][number]
                copies = (
                    private_copy(p, plan.channels_last) for p in tree.pieces(inputs, plan.samples)
                )
                yield split, tree.joined([replica.forward(c, number) for c in copies]), targets
