"""Cuts a traced graph into stages, so that each value is computed as seldom as possible."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from landscape_service.core.stacks import Stack
from landscape_service.evaluate.numerics import compiled
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer import layout, linearity, onednn, rewrite
from landscape_service.evaluate.tracer.attention import fuse_attention
from landscape_service.evaluate.tracer.graphs import (
    as_function,
    dependencies,
    passed_arguments,
    prune,
)
from landscape_service.evaluate.tracer.messages import fuse_message_passing
from landscape_service.evaluate.tracer.pushdown import push_selections_up


def rewrite_graph(
    graph: fx.Graph, plan: Plan, stacks: Mapping[str, Stack], device: torch.device
) -> None:
    """Applies every rewrite that suits the plan. `stacks` are the weights that move linearly."""
    prune(graph)
    if plan.points == 1:  # Under `vmap`, torch would loop over the points for these two.
        fuse_attention(graph)
        fuse_message_passing(graph)
    push_selections_up(graph)
    if plan.cached_products and stacks:
        linearity.cache_linear_layers(graph, stacks, plan, device)
    rewrite.fold_batchnorm(graph)
    rewrite.pool_before_activations(graph)
    if plan.channels_last:
        layout.signals_as_images(graph)
        layout.use_channels_last(graph)
    rewrite.pool_without_indices(graph)
    if onednn.HAS_AVX512 and device.type == "cpu" and plan.points == 1 and not plan.compiled:
        onednn.use_onednn(graph)
    rewrite.reuse_memory(graph)


@dataclass(frozen=True)
class _Stage:
    """Some steps of a graph as a function, with the names of the nodes that it takes and gives."""

    inputs: list[str]
    outputs: list[str]
    function: Callable[..., Sequence[object]]

    def extend(self, values: Mapping[str, object]) -> dict[str, object]:
        """Runs the stage on `values`, and returns them together with its outputs."""
        results = self.function(*(values[name] for name in self.inputs))
        return {**values, **dict(zip(self.outputs, results, strict=True))}


class Program:
    """A graph, cut into stages by what each value depends on.

    The caller runs `per_data` for each slice, `per_point` for each point, and `body` for each pair.
    What depends on neither is computed here, once.
    """

    def __init__(self, graph: fx.Graph, is_compiled: bool) -> None:
        depends = dependencies(graph)
        steps = [node for node in graph.nodes if node.op == "call_function"]

        def depending_on(*roles: str) -> list[fx.Node]:
            return [node for node in steps if depends[node] == set(roles)]

        self._data_stage = _stage(depending_on("data"))
        self._point_stage = _stage(depending_on("weight"))
        fixed = {node.name: node.meta["fixed"] for node in graph.nodes if "fixed" in node.meta}
        self._constants = _stage(depending_on()).extend(fixed)
        self._constant_ids = set(map(id, self._constants.values()))
        self.weights: dict[str, str] = {
            node.name: node.meta["weight"] for node in graph.nodes if "weight" in node.meta
        }
        """The name of the moving tensor that each of the graph's placeholders for one reads."""

        body = depending_on("data", "weight")
        (results,) = passed_arguments(graph.output_node())
        needed = _sources(body, results)
        moving = [node for node in needed if "weight" in depends[node]]
        still = [node for node in needed if "weight" not in depends[node]]
        self._moving_names = _names(moving)
        self._still_names = _names(still)
        function = as_function([*moving, *still], body, results)
        self.body = compiled(function) if is_compiled else function
        """Computes the outputs from what `per_point` gave, followed by what `per_data` gave."""

    def shares(self, value: object) -> bool:
        """Whether `value` is the same object for every slice."""
        return id(value) in self._constant_ids

    def per_data(self, data: Mapping[str, object]) -> list[object]:
        """Computes the inputs of `body` that do not move, which a slice keeps."""
        values = self._data_stage.extend({**self._constants, **data})
        return [values[name] for name in self._still_names]

    def per_point(self, weights: Mapping[str, Tensor]) -> list[object]:
        """Computes the inputs of `body` that depend on the point's weights alone."""
        inputs = {node: weights[name] for node, name in self.weights.items()}
        values = self._point_stage.extend({**self._constants, **inputs})
        return [values[name] for name in self._moving_names]


def _names(nodes: Sequence[fx.Node]) -> list[str]:
    return [node.name for node in nodes]


def _sources(steps: list[fx.Node], results: Sequence[fx.Node]) -> list[fx.Node]:
    """The values from elsewhere that `steps` and `results` need."""
    inside = set(steps)
    read = [source for step in steps for source in step.all_input_nodes]
    return [node for node in dict.fromkeys([*read, *results]) if node not in inside]


def _stage(steps: list[fx.Node]) -> _Stage:
    """A stage that runs `steps`, and returns those of their values that are read elsewhere."""
    inside = set(steps)
    inputs = _sources(steps, [])
    outputs = [step for step in steps if not inside.issuperset(step.users)]
    return _Stage(_names(inputs), _names(outputs), as_function(inputs, steps, outputs))
