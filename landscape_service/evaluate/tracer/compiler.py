"""Turns some inputs into a program and its cached values, with as few traces as will do."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, fx

from landscape_service.core.subspace import Stack, Subspace
from landscape_service.evaluate.feed import Room
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.standing import StandingWeights
from landscape_service.evaluate.tracer import shapes
from landscape_service.evaluate.tracer.graphs import copied
from landscape_service.evaluate.tracer.program import Program
from landscape_service.evaluate.tracer.statistics import measure_statistics
from landscape_service.evaluate.tracer.trace import Trace, trace
from landscape_service.objective import tree

_MOST_FORMS = 512
_MOST_MIXING = 4  # Programs, each of which keeps its own packed weights.
_REPLAY_BYTES = 1 << 26
_MOST_BRANCHES = 4  # Traces for one form, where the model's code looks at the data.


@dataclass(frozen=True)
class Slice:
    program: Program
    body: Callable[..., Sequence[Any]]
    cached: list[Any]
    assemble: Callable[[Sequence[Tensor]], Any]


@dataclass(frozen=True)
class _Built:
    program: Program
    assemble: Callable[[Sequence[Tensor]], Any] | None
    sizes: dict[str, Any]
    """Those that are built in."""
    graph: fx.Graph
    size: int
    """The trace that it comes from, and the bytes of that trace's inputs."""


class Compiler:
    """Traces serve every plan. Programs hold copies of weights, so only one plan's are kept."""

    def __init__(self, replica: Replica, subspace: Subspace, standing: StandingWeights) -> None:
        self._replica, self.standing = replica, standing
        is_recomputed = replica.objective.batchnorm_split
        self._statistics = replica.recomputed_statistics if is_recomputed else []
        self.moving = {k: replica.tensors[k] for k in (*subspace.stacks, *self._statistics)}
        self._linear = {
            name: stack
            for name, stack in subspace.stacks.items()
            if name not in subspace.logarithmic and _is_at_hand(stack, replica.tensors[name])
        }
        self._traces: dict[Hashable, list[Trace]] = defaultdict(list)
        self._plan, self._room = Plan(), Room(_REPLAY_BYTES)
        self._programs: dict[Hashable, _Built] = {}
        self.trace_seconds = 0.0
        """What the last input of a new form took."""
        self.rows_per_trace = math.inf
        """Where a trace is unlikely to serve other inputs of its form."""

    def trace(self, function: Callable[[], Any], inputs: Any = ()) -> tuple[Trace, dict[str, Any]]:
        fixed, objective = list(self._replica.tensors.values()), self._replica.objective
        given = tree.tensors(inputs)
        return trace(function, given, self.moving, fixed, objective.scoring.gradients)

    def __call__(self, inputs: Any, plan: Plan, measured_batches: int = 0) -> Slice:
        """With `measured_batches`, the outputs are BatchNorm's statistics of so many."""
        started = time.perf_counter()
        traced, data, is_new = self._traced(inputs)
        if (rewrites := replace(plan, points=min(plan.points, 2), samples=None)) != self._plan:
            self._plan, self._programs, self._room = rewrites, {}, Room(_REPLAY_BYTES)
        key, size = (traced.outline, measured_batches), tree.byte_count(inputs)
        built, building = self._programs.get(key), time.perf_counter()
        # Kernels are chosen by size. A check on a few samples has to meet those of the sweep.
        if not built or size > 2 * built.size:
            fixed = _in_common(built.sizes if built else traced.sizes, traced.sizes)
            built = self._build(traced.graph, size, fixed, measured_batches)
        elif (fixed := _in_common(built.sizes, traced.sizes)) != built.sizes:
            built = self._build(built.graph, built.size, fixed, measured_batches)
        self._programs[key] = built
        started += time.perf_counter() - building
        cached = built.program.per_data(data | traced.sizes)
        self.trace_seconds = time.perf_counter() - started if is_new else self.trace_seconds
        return Slice(
            built.program,
            built.program.body(cached, self._room),
            cached,
            built.assemble or traced.assemble,
        )

    def _traced(self, inputs: Any) -> tuple[Trace, dict[str, Any], bool]:
        """With its data, and whether it had to be recorded."""
        form = tree.form(inputs)
        for known in self._traces.get(form, ()):
            if (data := known.tape.replay(tree.tensors(private_copy(inputs)))) is not None:
                return known, data, False
        own = private_copy(inputs)
        self.standing.reset()
        traced, data = self.trace(partial(self._replica.forward, own), own)
        if traced.tape.is_replayable and len(self._traces) < _MOST_FORMS:
            self._traces[form] = [traced, *self._traces[form]][:_MOST_BRANCHES]
        if not (traced.tape.is_replayable and traced.tape.has_fixed_shapes):
            self.rows_per_trace = tree.rows(inputs)
        return traced, data, True

    def _build(self, traced: fx.Graph, size: int, sizes: dict[str, Any], batches: int) -> _Built:
        graph, assemble = copied(traced), None
        shapes.take_sizes_as_data(graph, shapes.sizes(traced).keys() - sizes.keys())
        if batches:
            assemble = measure_statistics(graph, self._statistics, batches, self._plan.native)
        program = Program(graph, self._plan, self._linear, len(self._programs) < _MOST_MIXING)
        return _Built(program, assemble, sizes, traced, size)


def _in_common(sizes: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    return {name: size for name, size in sizes.items() if others[name] == size}


def _is_at_hand(stack: Stack, tensor: Tensor) -> bool:
    return all((term.device, term.dtype) == (tensor.device, tensor.dtype) for term in stack)
