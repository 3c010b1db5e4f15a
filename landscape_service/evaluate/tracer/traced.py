"""The path that runs traced programs in place of the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs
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
        self._compiler = compiler
        self._plan = plan
        self._budget = ByteBudget(budget)
        self._output_layer = output_layer
        self.weights_read = set(output_layer.tensor_names if output_layer else ())

    def __call__(self, inputs: ModelInputs, measured_batches: int = 0) -> Slice:
        piece = self._compiler(inputs, self._plan, self._output_layer, measured_batches)
        self.weights_read.update(piece.program.weights.values())
        unshared = [value for value in piece.cached if not piece.program.shares(value)]
        if not self._budget.take(tree.byte_count(unshared)):
            raise PathRefused("the values to cache do not fit in memory")
        return piece


class _PointRunner:
    """Runs slices at one point, and keeps what their programs make of its weights."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._prepared: dict[Program, list[object]] = {}

    def __call__(self, piece: Slice) -> Outputs:
        program = piece.program
        if program not in self._prepared:
            if len(self._prepared) == _MOST_PREPARED:
                self._prepared.popitem()
            self._prepared[program] = program.per_point(self._weights)
        return piece.assemble(program.body(*self._prepared[program], *piece.cached))


class TracedPath:
    """Evaluates points by running each slice's traced program."""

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
        """Refuses what a trace cannot stand for. `budget` limits the cached values, in bytes."""
        objective = output_layer.objective if output_layer else with_quick_scores(replica.objective)
        if objective.inferred.random or objective.state == "carry":
            raise PathRefused(
                "the model draws random numbers, or carries state from batch to batch"
            )
        if objective.batchnorm_split and plan.points > 1:
            raise PathRefused("BatchNorm statistics are recomputed for one point at a time")
        self._objective = objective
        self._output_layer = output_layer
        self._subspace = subspace
        self._splits = splits
        self._device = replica.device
        self._plan = plan
        self._compiler = compiler
        self._weights = compiler.weights
        self._slicer = _Slicer(compiler, plan, output_layer, budget)
        self._groups = Regrouped(replica, splits, plan, prepare=self._slicer)

    @cached_property
    def _statistics_slices(self) -> list[Slice]:
        """The slices that measure BatchNorm's statistics, if those are recomputed.

        They hold whole batches, since the statistics are those of each batch.
        """
        split = self._objective.batchnorm_split
        if not split:
            return []
        joined = joined_batches(self._splits[split], self._plan.samples)
        return [self._slicer(inputs, count) for inputs, count in joined]

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        """Evaluates the points in `rows` on the batches in `span`, or on all of them.

        Returns what `summarise` gives, with a leading axis of points.
        """
        # Tracing runs the model, so it must be over before the weights are written.
        groups = list(self._groups.within(span))
        statistics_slices = self._statistics_slices
        needed = self._weights_needed()

        def summary(row: Tensor, formed: Mapping[str, Tensor]) -> list[Tensor]:
            predictions = self._predict(groups, {ROW: row, **self._compiler.moving, **formed})
            return summarise(self._objective, self._device, predictions, excerpts)

        def one_of_many(row: Tensor) -> list[Tensor]:
            return summary(row, {name: self._subspace.weight(name, row) for name in needed})

        if self._plan.points > 1:
            # The model holds no point's weights, so a loss that reads them must fail verification.
            with self._weights.spoilt():
                return list(torch.vmap(one_of_many)(rows))
        (row,) = rows
        if span is None:
            self._weights.move_to(row, needed)
        else:
            self._weights.stay_or_move_to(row, needed)
        self._weights.write(
            _mean_statistics(statistics_slices, {ROW: row, **self._compiler.moving})
        )
        return [result[None] for result in summary(row, {})]

    def _weights_needed(self) -> list[str]:
        """The names of the moving weights that must be formed at each point."""
        # A user's loss may read weights that the programs do not, as weight decay does.
        if not self._objective.has_only_torch_losses:
            return list(self._subspace.stacks)
        return [name for name in self._subspace.stacks if name in self._slicer.weights_read]

    def _predict(
        self, groups: list[tuple[BatchGroup, range]], weights: Mapping[str, Tensor]
    ) -> Iterator[Prediction]:
        """The predictions for the wanted batches of each group, at one point's `weights`."""
        run = _PointRunner(weights)
        predictions: Iterator[Prediction] = (
            prediction for group, wanted in groups for prediction in group.predictions(run, wanted)
        )
        if self._output_layer:
            predictions = map(self._output_layer.summarised, predictions)
        return pooled(self._objective, predictions)


def _mean_statistics(pieces: list[Slice], weights: Mapping[str, Tensor]) -> Weights:
    """BatchNorm's statistics at one point's `weights`, averaged over the batches in `pieces`."""
    run = _PointRunner(weights)
    measured: dict[str, list[Tensor]] = defaultdict(list)
    for piece in pieces:
        for name, by_batch in run(piece):
            measured[name].append(by_batch)
    return [(name, torch.cat(values).mean(0)) for name, values in measured.items()]
