"""The path that replays traced programs in place of the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace, statistics_names
from landscape_service.evaluate.feed import Splits, parts
from landscape_service.evaluate.path import Refusal, summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import add_up
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.standing import StandingWeights
from landscape_service.evaluate.tracer.program import Program
from landscape_service.evaluate.tracer.rewrite import ROW
from landscape_service.evaluate.tracer.trace import Trace, trace
from landscape_service.objective import tree


@dataclass(frozen=True)
class _Slice:
    program: Program
    cached: list[Any]
    assemble: Callable[[Sequence[Tensor]], Any]


@dataclass(frozen=True)
class _TracedBatch:
    split: str
    slices: list[_Slice]
    targets: Any


class TracedPath:
    """Traces each batch when it is first needed, since a worker may never get some."""

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        splits: Splits,
        plan: Plan,
        standing: StandingWeights,
        budget: float,
    ) -> None:
        """`budget` is the most that the cached values may take, in bytes."""
        objective = replica.objective
        if objective.inferred.random:
            raise Refusal("the model draws random numbers")
        if objective.state == "carry":
            raise Refusal("the model carries state from batch to batch")
        if objective.batchnorm_split and (plan.points > 1 or plan.cuda_graph):
            raise Refusal("BatchNorm statistics are recomputed for one point at a time")
        self._replica, self._subspace, self._splits = replica, subspace, splits
        self._plan, self._standing, self._budget = plan, standing, budget
        recomputed = statistics_names(replica.model) if objective.batchnorm_split else []
        self._moving = {name: replica.tensors[name] for name in (*subspace.stacks, *recomputed)}
        self._programs: dict[str, Program] = {}
        self._batches: dict[tuple[str, int], _TracedBatch] = {}
        self._every: list[_TracedBatch] = []
        self._used = dict.fromkeys(subspace.stacks if recomputed else ())

    def _trace(self, function: Callable[[], Any]) -> Trace:
        fixed = list(self._replica.tensors.values())
        return trace(function, self._moving, fixed, self._replica.objective.scoring.gradients)

    def _within(self, span: range | None, row: Tensor) -> list[_TracedBatch]:
        if span is None and self._every:
            return self._every
        keys = [(split, n) for split, numbers in parts(self._splits, span) for n in numbers]
        for key in keys:
            if key not in self._batches:
                is_first, self._batches[key] = not self._batches, self._prepare(*key)
                if is_first and self._scores_read_weights(self._batches[key], row):
                    if self._plan.points > 1:
                        raise Refusal("the loss reads the model's weights")
                    self._used |= dict.fromkeys(self._subspace.stacks)
        batches = [self._batches[key] for key in keys]
        self._every = batches if span is None else self._every
        return batches

    def _prepare(self, split: str, number: int) -> _TracedBatch:
        stacks, slices = self._subspace.stacks, []
        linear = {k: stack for k, stack in stacks.items() if k not in self._subspace.logarithmic}
        inputs, targets = self._splits[split][number]
        self._budget -= tree.byte_count(targets)
        for piece in tree.pieces(inputs, self._plan.samples):
            self._standing.reset()
            traced = self._trace(partial(self._replica.forward, private_copy(piece)))
            structure, data = traced.structure(), traced.take_data()
            if structure not in self._programs:
                self._programs[structure] = Program(traced.graph, self._plan, linear)
                self._used |= dict.fromkeys(
                    stacks.keys() & self._programs[structure].weights.values()
                )
            program = self._programs[structure]
            cached = program.per_data(data)
            self._budget -= sum(tree.byte_count(v) for v in cached if not program.shares(v))
            if self._budget < 0:
                raise Refusal("the values to cache do not fit in memory")
            slices.append(_Slice(program, cached, traced.assemble))
        return _TracedBatch(split, slices, targets)

    def _scores_read_weights(self, batch: _TracedBatch, row: Tensor) -> bool:
        """Whether the loss has a term, such as weight decay, that bypasses the outputs."""
        replica = self._replica
        # Copies, since an output may be one of the weights.
        predictions = tree.cloned(list(_predict([batch], {ROW: row, **self._moving})))
        try:
            graph = self._trace(
                lambda: add_up(replica.objective, predictions, replica.device)
            ).graph
        except Refusal:
            return True
        return any(node.users for node in graph.nodes if "weight" in node.meta)

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        replica, batches = self._replica, self._within(span, rows[0])

        def one_of_many(row: Tensor) -> list[Tensor]:
            weights = {name: self._subspace.weight(name, row) for name in self._used}
            return summarise(replica, _predict(batches, {ROW: row, **weights}), excerpts)

        if self._plan.points > 1:
            self._standing.reset()
            return list(torch.vmap(one_of_many)(rows))
        (row,) = rows
        self._standing.move_to(row, self._used)
        if source := replica.objective.batchnorm_split:
            found = replica.recompute_statistics(self._splits[source], self._plan.channels_last)
            self._standing.reset()
            self._standing.write(found)
        predictions = _predict(batches, {ROW: row, **self._moving})
        return [result[None] for result in summarise(replica, predictions, excerpts)]


def _predict(
    batches: list[_TracedBatch], weights: dict[str, Tensor]
) -> Iterator[tuple[str, Any, Any]]:
    prepared: dict[Program, list[Any]] = {}
    for batch in batches:
        outputs = []
        for piece in batch.slices:
            program = piece.program
            if program not in prepared:
                # Batches of many shapes must not each keep a folded copy of the weights.
                if len(prepared) == 4:
                    prepared.popitem()
                prepared[program] = program.per_point(weights)
            outputs.append(piece.assemble(program.body(*prepared[program], *piece.cached)))
        yield batch.split, tree.joined(outputs), batch.targets
