"""The path that runs traced programs in place of the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.feed import ByteBudget, Splits
from landscape_service.evaluate.output_layer import OutputLayer
from landscape_service.evaluate.path import PathRefused, summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import Prediction
from landscape_service.evaluate.regroup import BatchGroup, Regrouped, joined_batches, pooled
from landscape_service.evaluate.replica import Replica, Weights
from landscape_service.evaluate.tracer.compiler import Compiler, Slice
from landscape_service.evaluate.tracer.graphs import ROW
from landscape_service.evaluate.tracer.program import Program
from landscape_service.objective import tree
from landscape_service.objective.classification import with_quick_scores

_MOST_PREPARED = 8  # Programs at one point. Each may hold a folded copy of the weights.


class _Slicer:
    """Makes slices within a budget of bytes, and notes which weights their programs read."""

    def __init__(
        self, compiler: Compiler, plan: Plan, output_layer: OutputLayer | None, budget: float
    ) -> None:
        self._compiler, self._plan, self._budget = compiler, plan, ByteBudget(budget)
        self._output_layer = output_layer
        self.used = set(output_layer.tensor_names if output_layer else ())

    def __call__(self, inputs: Any, measured_batches: int = 0) -> Slice:
        piece = self._compiler(inputs, self._plan, self._output_layer, measured_batches)
        self.used.update(piece.program.weights.values())
        own = [value for value in piece.cached if not piece.program.shares(value)]
        if not self._budget.take(tree.byte_count(own)):
            raise PathRefused("the values to cache do not fit in memory")
        return piece


class TracedPath:
    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        splits: Splits,
        plan: Plan,
        compiler: Compiler,
        output_layer: OutputLayer | None,
        budget: float,
    ) -> None:
        """`budget` is the most that the cached values may take, in bytes."""
        objective = output_layer.objective if output_layer else with_quick_scores(replica.objective)
        self._objective, self._output_layer = objective, output_layer
        if objective.inferred.random or objective.state == "carry":
            raise PathRefused(
                "the model draws random numbers, or carries state from batch to batch"
            )
        if objective.batchnorm_split and plan.points > 1:
            raise PathRefused("BatchNorm statistics are recomputed for one point at a time")
        self._subspace, self._splits, self._device = subspace, splits, replica.device
        self._plan, self._compiler, self._weights = plan, compiler, compiler.weights
        self._slice = _Slicer(compiler, plan, output_layer, budget)
        self._groups = Regrouped(replica, splits, plan, prepare=self._slice)

    @cached_property
    def _for_statistics(self) -> list[Slice]:
        """Whole batches, since the statistics are those of each."""
        if not (source := self._objective.batchnorm_split):
            return []
        joined = joined_batches(self._splits[source], self._plan.samples)
        return [self._slice(inputs, count) for inputs, count in joined]

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        # Tracing runs the model, so it must be over before the weights are written.
        groups, measuring = list(self._groups.within(span)), self._for_statistics
        # A user's loss may read weights that the programs do not, as weight decay does.
        may_skip = self._objective.has_only_torch_losses
        used = [name for name in self._subspace.stacks if name in self._slice.used or not may_skip]

        def summary(row: Tensor, formed: Mapping[str, Tensor]) -> list[Tensor]:
            predictions = self._predict(groups, {ROW: row, **self._compiler.moving, **formed})
            return summarise(self._objective, self._device, predictions, excerpts)

        def one_of_many(row: Tensor) -> list[Tensor]:
            return summary(row, {name: self._subspace.weight(name, row) for name in used})

        if self._plan.points > 1:
            # The model holds no point's weights, so a loss that reads them must fail verification.
            with self._weights.spoilt():
                return list(torch.vmap(one_of_many)(rows))
        (row,) = rows
        move = self._weights.move_to if span is None else self._weights.stay_or_move_to
        move(row, used)
        self._weights.write(self._statistics(measuring, {ROW: row, **self._compiler.moving}))
        return [result[None] for result in summary(row, {})]

    def _statistics(self, pieces: list[Slice], weights: Mapping[str, Tensor]) -> Weights:
        measured: dict[str, list[Tensor]] = defaultdict(list)
        prepared: dict[Program, list[Any]] = {}
        for piece in pieces:
            for name, value in _run(weights, prepared, piece):
                measured[name].append(value)
        return [(name, torch.cat(values).mean(0)) for name, values in measured.items()]

    def _predict(
        self, groups: list[tuple[BatchGroup, range]], weights: Mapping[str, Tensor]
    ) -> Iterator[Prediction]:
        run = partial(_run, weights, {})
        predictions: Iterator[Prediction] = (
            each for group, wanted in groups for each in group.predictions(run, wanted)
        )
        if self._output_layer:
            predictions = map(self._output_layer.summarised, predictions)
        return pooled(self._objective, predictions)


def _run(weights: Mapping[str, Tensor], prepared: dict[Program, list[Any]], piece: Slice) -> Any:
    """A slice's outputs. `prepared` keeps what each program has made of the point's weights."""
    if (program := piece.program) not in prepared:
        if len(prepared) == _MOST_PREPARED:
            prepared.popitem()
        prepared[program] = program.per_point(weights)
    return piece.assemble(program.body(*prepared[program], *piece.cached))
