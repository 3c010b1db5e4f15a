"""Cuts a traced graph into stages, so that each value is computed as seldom as possible."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.core.stacks import Stack
from landscape_service.evaluate.numerics import compiled
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer import layout, linearity, onednn, rewrite
from landscape_service.evaluate.tracer.attention import fuse_attention
from landscape_service.evaluate.tracer.graphs import as_function, dependencies, prune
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
    inputs: list[str]
    outputs: list[str]
    function: Callable[..., Sequence[Any]]

    def extend(self, values: Mapping[str, Any]) -> dict[str, Any]:
        results = self.function(*(values[name] for name in self.inputs))
        return {**values, **dict(zip(self.outputs, results, strict=True))}


class Program:
    """Runs `per_data` for each slice, `per_point` for each point, and `body` for each pair."""

    def __init__(self, graph: fx.Graph, is_compiled: bool) -> None:
        depends = dependencies(graph)
        steps = [node for node in graph.nodes if node.op == "call_function"]
        once, per_data, per_point, body = (
            [node for node in steps if depends[node] == set(roles)]
            for roles in ((), ("data",), ("weight",), ("data", "weight"))
        )
        self._data_stage, self._point_stage = _stage(per_data), _stage(per_point)
        fixed = {node.name: node.meta["fixed"] for node in graph.nodes if "fixed" in node.meta}
        self._fixed = _stage(once).extend(fixed)
        self._shared = set(map(id, self._fixed.values()))
        self.weights = {n.name: n.meta["weight"] for n in graph.nodes if "weight" in n.meta}

        results: Any = graph.output_node().args[0]
        needed = _sources(body, results)
        moving = [node for node in needed if "weight" in depends[node]]
        still = [node for node in needed if "weight" not in depends[node]]
        self._moving, self._still = [n.name for n in moving], [n.name for n in still]
        function = as_function([*moving, *still], body, results)
        self.body = compiled(function) if is_compiled else function
        """Takes what `per_point` gives, followed by what `per_data` gave."""

    def shares(self, value: Any) -> bool:
        """Whether `value` is the same object for every slice."""
        return id(value) in self._shared

    def per_data(self, data: Mapping[str, Tensor]) -> list[Any]:
        """What a slice keeps."""
        values = self._data_stage.extend({**self._fixed, **data})
        return [values[name] for name in self._still]

    def per_point(self, weights: Mapping[str, Tensor]) -> list[Any]:
        given = {node: weights[name] for node, name in self.weights.items()}
        values = self._point_stage.extend({**self._fixed, **given})
        return [values[name] for name in self._moving]


def _sources(steps: list[fx.Node], results: Sequence[fx.Node]) -> list[fx.Node]:
    """The values from elsewhere that `steps` and `results` need."""
    inside = set(steps)
    used = [*(source for step in steps for source in step.all_input_nodes), *results]
    return list(dict.fromkeys(node for node in used if node not in inside))


def _stage(steps: list[fx.Node]) -> _Stage:
    inside = set(steps)
    inputs, outputs = _sources(steps, []), [s for s in steps if not inside.issuperset(s.users)]
    names = [n.name for n in inputs], [n.name for n in outputs]
    return _Stage(*names, as_function(inputs, steps, outputs))
