"""The path that replays traced programs in place of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from landscape_service.evaluate.path import Refusal, Results, summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, affine, private_copy
from landscape_service.evaluate.tracer.program import Program
from landscape_service.evaluate.tracer.rewrite import ROW
from landscape_service.evaluate.tracer.trace import Trace, trace
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective


@dataclass(frozen=True)
class _Slice:
    program: Program
    cached: list[Any]
    assemble: Callable[[Sequence[Tensor]], Any]


class TracedPath:
    def __init__(self, replica: Replica, objective: Objective, plan: Plan, budget: float) -> None:
        """`budget` is the most that the cached values may take, in bytes."""
        if objective.random:
            raise Refusal("the model draws random numbers")
        if plan.points > 1 and replica.recomputed:
            raise Refusal("BatchNorm statistics are recomputed for one point at a time")
        self._replica, self._objective, self._plan, self._budget = replica, objective, plan, budget
        self._programs: dict[str, Program] = {}
        self._splits = [
            [(self._prepare(batch), batch.targets) for batch in batches]
            for batches in objective.splits.values()
        ]
        used = {name for program in self._programs.values() for name in program.weights.values()}
        if self._scores_read_weights():
            if plan.points > 1:
                raise Refusal("the loss reads the model's weights")
            used |= replica.stacks.keys()
        self._used = [name for name in replica.stacks if name in used or replica.recomputed]

    def _trace(self, function: Callable[[], Any]) -> Trace:
        replica = self._replica
        fixed = list(replica.tensors.values())
        return trace(function, replica.moving, fixed, self._objective.gradients)

    def _prepare(self, batch: Batch) -> list[_Slice]:
        replica, slices = self._replica, []
        linear = {k: stack for k, stack in replica.stacks.items() if k not in replica.logarithmic}
        for piece in tree.pieces(batch.inputs, self._plan.samples):
            replica.undo_forward_passes()
            traced = self._trace(partial(replica.forward, private_copy(piece)))
            structure, data = traced.structure(), traced.take_data()
            if structure not in self._programs:
                self._programs[structure] = Program(traced.graph, self._plan, linear)
            program = self._programs[structure]
            cached = program.per_data(data)
            self._budget -= sum(tree.byte_count(v) for v in cached if not program.shares(v))
            if self._budget < 0:
                raise Refusal("the values to cache do not fit in memory")
            slices.append(_Slice(program, cached, traced.assemble))
        return slices

    def _scores_read_weights(self) -> bool:
        """Whether the loss has a term, such as weight decay, that bypasses the outputs."""
        replica = self._replica
        slices, targets = self._splits[0][0]
        weights = {ROW: replica.origin_row, **replica.moving}
        (result,) = self._results([(slices, targets)], weights, {})
        # Copies, since an output may be one of the weights.
        results = [tree.cloned(result)]
        try:
            graph = self._trace(lambda: self._objective.tally(results)).graph
        except Refusal:
            return True
        return any(node.users for node in graph.nodes if "weight" in node.meta)

    def __call__(self, rows: Tensor, sketch: bool = False) -> list[Tensor]:
        replica, objective = self._replica, self._objective
        if self._plan.points > 1:
            return list(torch.vmap(partial(self._one_of_many, sketch=sketch))(rows))
        (row,) = rows
        replica.move_to(row, self._used)
        if objective.batchnorm_split:
            batches = objective.splits[objective.batchnorm_split]
            replica.recompute_statistics(batches, self._plan.channels_last)
        return [result[None] for result in self._measure({ROW: row, **replica.moving}, sketch)]

    def _one_of_many(self, row: Tensor, sketch: bool) -> list[Tensor]:
        weights = {name: affine(row, self._replica.stacks[name]) for name in self._used}
        weights |= {name: weights[name].exp() for name in self._replica.logarithmic & set(weights)}
        return self._measure({ROW: row, **weights}, sketch)

    def _measure(self, weights: dict[str, Tensor], sketch: bool) -> list[Tensor]:
        prepared: dict[Program, list[Any]] = {}
        splits = (self._results(batches, weights, prepared) for batches in self._splits)
        return summarise(self._objective, splits, sketch)

    @staticmethod
    def _results(
        batches: list[tuple[list[_Slice], Any]],
        weights: dict[str, Tensor],
        prepared: dict[Program, list[Any]],
    ) -> Results:
        for slices, targets in batches:
            outputs = []
            for piece in slices:
                program = piece.program
                if program not in prepared:
                    # Batches of many shapes must not each keep a folded copy of the weights.
                    if len(prepared) == 4:
                        prepared.popitem()
                    prepared[program] = program.per_point(weights)
                outputs.append(piece.assemble(program.body(*prepared[program], *piece.cached)))
            yield tree.joined(outputs), targets
