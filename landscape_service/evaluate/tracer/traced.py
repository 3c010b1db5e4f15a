"""The path that replays traced programs in place of the model."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.feed import Splits
from landscape_service.evaluate.padding import Join, slices
from landscape_service.evaluate.path import Refusal, summarise
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.reference import add_up
from landscape_service.evaluate.regroup import BatchGroup, Block, blocks, groups, pooled
from landscape_service.evaluate.replica import Replica, Weights
from landscape_service.evaluate.tracer.compiler import Compiler, Slice
from landscape_service.evaluate.tracer.graphs import ROW
from landscape_service.evaluate.tracer.program import Program
from landscape_service.evaluate.tracer.scoring import add_up_the_usual, has_the_usual_scores
from landscape_service.objective import tree


class _Prepared(NamedTuple):
    group: BatchGroup
    slices: list[Slice]
    join: Join
    targets: Sequence[Tensor]
    """Those of each slice, where that can be scored while its outputs are in the cache."""


_Work = list[tuple[_Prepared, range]]
"""Each with the batches of its split that are wanted."""


class TracedPath:
    """Prepares each batch when it is first needed, since a worker may never get some."""

    def __init__(
        self,
        replica: Replica,
        subspace: Subspace,
        splits: Splits,
        plan: Plan,
        compiler: Compiler,
        budget: float,
    ) -> None:
        """`budget` is the most that the cached values may take, in bytes."""
        objective = replica.objective
        if objective.inferred.random:
            raise Refusal("the model draws random numbers")
        if objective.state == "carry":
            raise Refusal("the model carries state from batch to batch")
        if objective.batchnorm_split and plan.points > 1:
            raise Refusal("BatchNorm statistics are recomputed for one point at a time")
        self._replica, self._subspace, self._splits = replica, subspace, splits
        self._plan, self._compiler, self._budget = plan, compiler, budget
        self._standing = compiler.standing
        self._blocks: dict[Block, list[_Prepared]] = {}
        self._every: _Work = []
        self._used: dict[str, None] = {}
        self._scores_by_kernel = (
            plan.native and plan.points == 1 and has_the_usual_scores(objective)
        )
        self.seconds_on_weights = 0.0

    def _slice(self, inputs: Any, measured_batches: int = 0) -> Slice:
        piece = self._compiler(inputs, self._plan, measured_batches)
        program = piece.program
        self._scores_by_kernel &= program.gives_float32 or bool(measured_batches)
        self._used |= dict.fromkeys(self._subspace.stacks.keys() & program.weights.values())
        self._budget -= tree.byte_count([v for v in piece.cached if not program.shares(v)])
        if self._budget < 0:
            raise Refusal("the values to cache do not fit in memory")
        return piece

    def _within(self, span: range | None, row: Tensor) -> _Work:
        if span is None and self._every:
            return self._every
        work: _Work = []
        for block, wanted in blocks(self._splits, span, self._plan.joined_samples):
            if block not in self._blocks:
                prepared = list(self._prepare(block))
                if not self._blocks and self._scores_read_weights(prepared[0], row):
                    if self._plan.points > 1:
                        raise Refusal("the loss reads the model's weights")
                    self._used |= dict.fromkeys(self._subspace.stacks)
                self._blocks[block] = prepared
            work += [(each, wanted) for each in self._blocks[block] if each.group.meets(wanted)]
        self._every = work if span is None else self._every
        return work

    def _prepare(self, block: Block) -> Iterator[_Prepared]:
        for group, inputs in groups(self._splits, block, self._replica.objective, self._plan):
            self._budget -= 2 * len(group.numbers) * tree.byte_count(group.targets[0])
            pieces, join = slices(self._replica.objective, inputs, group.joined_targets, self._plan)
            targets = () if self._plan.trimmed else group.targets_of(pieces)
            yield _Prepared(group, list(map(self._slice, pieces)), join, targets)

    @cached_property
    def _for_statistics(self) -> list[Slice]:
        """Whole batches, since the statistics are those of each."""
        objective, samples = self._replica.objective, self._plan.native and self._plan.samples
        source = {k: v for k, v in self._splits.items() if k == objective.batchnorm_split}
        return [
            self._slice(inputs, len(group.numbers))
            for block, _ in blocks(source, None, samples or None)
            for group, inputs in groups(source, block, objective)
        ]

    def _scores_read_weights(self, first: _Prepared, row: Tensor) -> bool:
        """Whether the loss has a term, such as weight decay, that bypasses the outputs."""
        replica = self._replica
        if replica.objective.has_only_torch_losses:
            return False
        work, weights = [(first, first.group.numbers[:1])], {ROW: row, **self._compiler.moving}
        # Copies, since an output may be one of the weights.
        if self._plan.points == 1:
            found = tree.cloned(list(self._predict(work, weights)))
        else:
            found = self._as_one_of_many(work, weights)
        try:
            traced, _ = self._compiler.trace(
                lambda: add_up(replica.objective, found, replica.device)
            )
        except Refusal:
            return True
        return any(node.users for node in traced.graph.nodes if "weight" in node.meta)

    def _as_one_of_many(self, work: _Work, weights: Mapping[str, Tensor]) -> Any:
        builders = []

        def leaves(row: Tensor) -> list[Tensor]:
            found, build = tree.flatten(list(self._predict(work, {**weights, ROW: row})))
            builders.append(build)
            return found

        found = torch.vmap(leaves)(weights[ROW][None])
        return builders[0]([leaf[0].clone() for leaf in found])

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        replica, work, measuring = self._replica, self._within(span, rows[0]), self._for_statistics
        started = time.perf_counter()

        def summary(weights: Mapping[str, Tensor]) -> list[Tensor]:
            predictions = pooled(replica.objective, self._predict(work, weights))
            add = add_up_the_usual if self._scores_by_kernel else add_up
            return summarise(replica, predictions, excerpts, add)

        def one_of_many(row: Tensor) -> list[Tensor]:
            weights = {name: self._subspace.weight(name, row) for name in self._used}
            self.seconds_on_weights = time.perf_counter() - started
            return summary({ROW: row, **weights})

        if self._plan.points > 1:
            self._standing.reset()
            return list(torch.vmap(one_of_many)(rows))
        (row,) = rows
        self._standing.move_to(row, self._used)
        self.seconds_on_weights = time.perf_counter() - started
        weights = {ROW: row, **self._compiler.moving}
        self._standing.write(self._statistics(measuring, weights))
        return [result[None] for result in summary(weights)]

    def _statistics(self, pieces: list[Slice], weights: Mapping[str, Tensor]) -> Weights:
        measured: dict[str, list[Tensor]] = defaultdict(list)
        prepared: dict[Program, list[Any]] = {}
        for piece in pieces:
            for name, value in self._run(piece, weights, prepared):
                measured[name].append(value)
        return [(name, torch.cat(values).mean(0)) for name, values in measured.items()]

    def _predict(
        self, work: _Work, weights: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Any, Any]]:
        prepared: dict[Program, list[Any]] = {}
        for (group, pieces, join, targets), wanted in work:
            outputs = (self._run(piece, weights, prepared) for piece in pieces)
            if targets and group.lies_in(wanted):
                yield from zip(repeat(group.split), outputs, targets)
            else:
                yield from group.predictions(join(list(outputs)), wanted)

    def _run(
        self, piece: Slice, weights: Mapping[str, Tensor], prepared: dict[Program, list[Any]]
    ) -> Any:
        if (program := piece.program) not in prepared:
            if len(prepared) == 8:  # Each may hold a folded copy of the weights.
                prepared.popitem()
            started, prepared[program] = time.perf_counter(), program.per_point(weights)
            self.seconds_on_weights += time.perf_counter() - started
        return piece.assemble(piece.body(*prepared[program], *piece.cached))
