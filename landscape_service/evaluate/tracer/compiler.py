"""Turns some inputs into a program and its cached values, with as few traces as will do."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.stacks import dense_bytes, dtype_of
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.output_layer import OutputLayer
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.tracer import shapes
from landscape_service.evaluate.tracer.graphs import copied
from landscape_service.evaluate.tracer.program import Program, rewrite_graph
from landscape_service.evaluate.tracer.statistics import measure_statistics
from landscape_service.evaluate.tracer.tape import storage
from landscape_service.evaluate.tracer.trace import Trace, trace
from landscape_service.objective import tree

_MOST_TRACES = 512
_MOST_BRANCHES = 4  # Traces for one form, where the model's code looks at the data.


@dataclass(frozen=True)
class Slice:
    program: Program
    cached: list[Any]
    assemble: Callable[[Sequence[Tensor]], Any]


@dataclass(frozen=True)
class _Built:
    program: Program
    assemble: Callable[[Sequence[Tensor]], Any] | None
    sizes: dict[str, Any]
    """Those that are built in."""


class Compiler:
    """Traces serve every plan. Programs hold copies of weights, so only one plan's are kept."""

    def __init__(self, replica: Replica, subspace: Subspace, weights: InPlaceWeights) -> None:
        self._replica, self.weights = replica, weights
        is_recomputed = replica.objective.batchnorm_split
        self._statistics = replica.recomputed_statistics if is_recomputed else []
        weights.reset()
        # cuDNN keeps all of a recurrent layer's tensors in one piece of memory.
        memories = {storage(replica.tensors[k]) for k in (*subspace.stacks, *self._statistics)}
        dense = {k: t for k, t in replica.tensors.items() if t.layout == torch.strided}
        self.moving = {name: t for name, t in dense.items() if storage(t) in memories}
        self._linear = {
            name: stack
            for name, stack in subspace.stacks.items()
            if name not in subspace.logarithmic
            and dtype_of(stack) == replica.tensors[name].dtype
            and dense_bytes({name: stack}) < replica.budget()
        }
        self._traces: dict[Hashable, list[Trace]] = defaultdict(list)
        self._traces_made, self._plan = 0, Plan()
        self._programs: dict[Hashable, _Built] = {}

    def __call__(
        self,
        inputs: Any,
        plan: Plan,
        output_layer: OutputLayer | None = None,
        measured_batches: int = 0,
    ) -> Slice:
        """The program for these inputs. It ends before any `output_layer`.

        With `measured_batches`, its outputs are BatchNorm's statistics of so many.
        """
        traced, data = self._traced(inputs, output_layer)
        rewrites = replace(plan, points=min(plan.points, 2), samples=None, cuda_graph=False)
        if rewrites != self._plan:
            self._plan, self._programs = rewrites, {}
        built = self._programs.get(key := (traced.outline, measured_batches))
        fixed = _in_common(built.sizes if built else traced.sizes, traced.sizes)
        if not built or fixed != built.sizes:
            built = self._programs[key] = self._build(traced, fixed, measured_batches)
        cached = built.program.per_data(data | traced.sizes)
        return Slice(built.program, cached, built.assemble or traced.assemble)

    def _traced(
        self, inputs: Any, output_layer: OutputLayer | None
    ) -> tuple[Trace, dict[str, Any]]:
        """A trace that holds for `inputs`, with its data."""
        form = tree.form(inputs), output_layer is None
        for known in self._traces[form]:
            if (data := known.tape.replay(tree.tensors(private_copy(inputs)))) is not None:
                return known, data
        self._traces_made += 1
        if self._traces_made > _MOST_TRACES:
            raise PathRefused("too many batches need a trace of their own")
        own, replica = private_copy(inputs), self._replica
        self.weights.reset()
        for module in replica.model.modules():
            if isinstance(module, torch.nn.RNNBase):  # Until the next reset. They are flat already.
                vars(module)["flatten_parameters"] = lambda: None
        given = tree.tensors(own), self.moving, list(replica.tensors.values())
        needs_gradients = replica.objective.scoring.gradients
        forward = partial(replica.forward, own)
        if output_layer:
            forward = partial(output_layer.inputs_of, replica.forward, own)
        traced, data = trace(forward, *given, needs_gradients)
        if traced.tape.is_replayable:
            self._traces[form] = [traced, *self._traces[form]][:_MOST_BRANCHES]
        return traced, data

    def _build(self, traced: Trace, sizes: dict[str, Any], batches: int) -> _Built:
        graph, assemble = copied(traced.graph), None
        shapes.take_sizes_as_data(graph, traced.sizes.keys() - sizes.keys())
        if batches:
            assemble = measure_statistics(graph, self._statistics, batches)
        rewrite_graph(graph, self._plan, self._linear, self._replica.device)
        return _Built(Program(graph, self._plan.compiled), assemble, sizes)


def _in_common(sizes: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    return {name: size for name, size in sizes.items() if others[name] == size}
