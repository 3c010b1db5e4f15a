"""Turns some inputs into a program and its cached values, with as few traces as will do."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs
from landscape_service.core.stacks import dense_bytes, dtype_of
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.output_layer import OutputLayer
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.tracer.graphs import copied
from landscape_service.evaluate.tracer.program import Program, rewrite_graph
from landscape_service.evaluate.tracer.shapes import Sizes, take_sizes_as_data
from landscape_service.evaluate.tracer.statistics import measure_statistics
from landscape_service.evaluate.tracer.tape import storage
from landscape_service.evaluate.tracer.trace import Assemble, Trace, trace
from landscape_service.objective import tree

_MOST_TRACES = 512  # Ends the attempt where batch after batch needs a trace of its own.
_MOST_BRANCHES = 4  # Traces for one form, where the model's code looks at the data.


@dataclass(frozen=True)
class Slice:
    """Some samples, ready to be evaluated at any point."""

    program: Program
    cached: list[object]
    """What `program.per_data` made of the samples."""
    assemble: Assemble


@dataclass(frozen=True)
class _SharedProgram:
    """A program that serves all the traces of one outline."""

    program: Program
    assemble: Assemble | None
    """Takes the place of the trace's own, where the program measures BatchNorm's statistics."""
    built_in_sizes: Sizes
    """The sizes that are constants of the program. It takes the others as data."""


class Compiler:
    """Makes slices, and keeps the traces and programs that they share.

    Traces serve every plan. Programs hold copies of weights, so only one plan's are kept.
    """

    def __init__(self, replica: Replica, subspace: Subspace, weights: InPlaceWeights) -> None:
        self._replica = replica
        self.weights = weights
        is_recomputed = replica.objective.batchnorm_split
        self._statistics = replica.recomputed_statistics if is_recomputed else []
        weights.reset()
        self.moving = _sharing_memory(replica, [*subspace.stacks, *self._statistics])
        """The model's tensors that may change from point to point, by name."""
        self._linear_stacks = {
            name: stack
            for name, stack in subspace.stacks.items()
            if name not in subspace.logarithmic
            and dtype_of(stack) == replica.tensors[name].dtype
            and dense_bytes({name: stack}) < replica.budget()
        }
        self._traces: dict[Hashable, list[Trace]] = defaultdict(list)
        self._traces_made = 0
        self._plan = Plan()
        self._programs: dict[Hashable, _SharedProgram] = {}

    def __call__(
        self,
        inputs: ModelInputs,
        plan: Plan,
        output_layer: OutputLayer | None = None,
        measured_batches: int = 0,
    ) -> Slice:
        """Makes the slice for these inputs. Its program ends before any `output_layer`.

        With `measured_batches`, the inputs are that many batches joined, and the program's outputs
        are BatchNorm's statistics of each.
        """
        traced, data = self._trace_for(inputs, output_layer)
        self._switch_to(plan)
        shared = self._program_for(traced, measured_batches)
        cached = shared.program.per_data({**data, **traced.sizes})
        return Slice(shared.program, cached, shared.assemble or traced.assemble)

    def _switch_to(self, plan: Plan) -> None:
        """Forgets the programs, unless `plan` would build the same ones."""
        rewrites = replace(plan, points=min(plan.points, 2), samples=None, cuda_graph=False)
        if rewrites != self._plan:
            self._plan = rewrites
            self._programs = {}

    def _trace_for(
        self, inputs: ModelInputs, output_layer: OutputLayer | None
    ) -> tuple[Trace, dict[str, Tensor]]:
        """A trace that holds for `inputs`, with its data. An earlier one is used if it replays."""
        form = tree.form(inputs), output_layer is None
        for known in self._traces[form]:
            data = known.tape.replay(tree.tensors(private_copy(inputs)))
            if data is not None:
                return known, data
        self._traces_made += 1
        if self._traces_made > _MOST_TRACES:
            raise PathRefused("too many batches need a trace of their own")
        traced, data = self._new_trace(private_copy(inputs), output_layer)
        if traced.tape.is_replayable:
            self._traces[form] = [traced, *self._traces[form]][:_MOST_BRANCHES]
        return traced, data

    def _new_trace(
        self, inputs: ModelInputs, output_layer: OutputLayer | None
    ) -> tuple[Trace, dict[str, Tensor]]:
        """Runs the model on `inputs`, which it may overwrite, and returns the trace and data."""
        replica = self._replica
        self.weights.reset()
        for module in replica.model.modules():
            if isinstance(module, torch.nn.RNNBase):
                # Its weights are flat already. The next reset gives it the method back.
                vars(module)["flatten_parameters"] = lambda: None
        if output_layer:
            forward = partial(output_layer.inputs_of, replica.forward, inputs)
        else:
            forward = partial(replica.forward, inputs)
        return trace(
            forward,
            inputs=tree.tensors(inputs),
            moving=self.moving,
            fixed=list(replica.tensors.values()),
            gradients=replica.objective.scoring.gradients,
        )

    def _program_for(self, traced: Trace, measured_batches: int) -> _SharedProgram:
        """The program for a trace's outline. It is built anew if a size in it turns out to vary."""
        key = traced.outline, measured_batches
        sizes = traced.sizes
        if known := self._programs.get(key):
            sizes = _in_common(known.built_in_sizes, traced.sizes)
            if sizes == known.built_in_sizes:
                return known
        self._programs[key] = self._build(traced, sizes, measured_batches)
        return self._programs[key]

    def _build(self, traced: Trace, built_in_sizes: Sizes, measured_batches: int) -> _SharedProgram:
        """Rewrites a copy of the trace's graph, and cuts it into a program."""
        graph = copied(traced.graph)
        take_sizes_as_data(graph, traced.sizes.keys() - built_in_sizes.keys())
        assemble = None
        if measured_batches:
            assemble = measure_statistics(graph, self._statistics, measured_batches)
        rewrite_graph(graph, self._plan, self._linear_stacks, self._replica.device)
        return _SharedProgram(Program(graph, self._plan.compiled), assemble, built_in_sizes)


def _sharing_memory(replica: Replica, names: list[str]) -> dict[str, Tensor]:
    """The named tensors of the model, and those that share memory with them.

    cuDNN keeps all of a recurrent layer's tensors in one piece of memory.
    """
    memories = {storage(replica.tensors[name]) for name in names}
    return {
        name: tensor
        for name, tensor in replica.tensors.items()
        if tensor.layout == torch.strided and storage(tensor) in memories
    }


def _in_common(sizes: Sizes, others: Sizes) -> Sizes:
    """Those of `sizes` that have the same value in `others`."""
    return {name: size for name, size in sizes.items() if others[name] == size}
