"""Cuts a traced graph into stages, so that each value is computed as seldom as possible."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.core.subspace import Stack
from landscape_service.evaluate.feed import Room
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer import layout, linearity, rewrite
from landscape_service.evaluate.tracer.attention import fuse_attention
from landscape_service.evaluate.tracer.fusion import fuse_elementwise
from landscape_service.evaluate.tracer.graphs import Part, dependencies, prune
from landscape_service.evaluate.tracer.lowering import use_native_kernels
from landscape_service.evaluate.tracer.messages import fuse_message_passing
from landscape_service.evaluate.tracer.onednn import use_onednn
from landscape_service.evaluate.tracer.pushdown import push_selections_up
from landscape_service.evaluate.tracer.recording import layout_of
from landscape_service.evaluate.tracer.replay import Replay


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

    def __init__(
        self, graph: fx.Graph, plan: Plan, stacks: Mapping[str, Stack], may_mix: bool
    ) -> None:
        """Unless it `may_mix`, it keeps no packed copies of the `stacks`."""
        prune(graph)
        if plan.native and plan.points == 1:
            fuse_attention(graph)
        push_selections_up(graph)
        if plan.linear and stacks:
            linearity.cache_linear_layers(graph, stacks, plan)
        rewrite.fold_batchnorm(graph)
        rewrite.pool_before_activations(graph)
        layout.spell_out_padding(graph)
        if plan.channels_last:
            layout.signals_as_images(graph)
            if plan.points > 1:
                layout.points_as_channels(graph)
        if plan.native and plan.points == 1:
            fuse_message_passing(graph)
            rewrite.spell_out_batchnorm(graph)
        if plan.native:
            use_native_kernels(graph, plan)
        if plan.native and plan.points == 1 and stacks and may_mix:
            linearity.mix_packed_weights(graph, stacks)
        if plan.channels_last:
            layout.use_channels_last(graph)
        if plan.onednn:
            use_onednn(graph, plan.points > 1)
        if plan.native:
            fuse_elementwise(graph, plan.points > 1)
        rewrite.reuse_memory(graph)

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
        self.gives_float32 = all(node.meta.get("dtype") == torch.float32 for node in results)
        needed = _sources(body, results)
        moving = [node for node in needed if "weight" in depends[node]]
        still = [node for node in needed if "weight" not in depends[node]]
        self._moving, self._still = [n.name for n in moving], [n.name for n in still]
        self._body = Part([*moving, *still], body, results)
        self._compiled = plan.compiled and torch.compile(self._body.function, dynamic=False)
        self._has_kernels = plan.points == 1 and any("native" in node.meta for node in body)
        self._replays: dict[Hashable, Replay] = {}

    def body(self, cached: Sequence[Any], room: Room) -> Callable[..., Sequence[Any]]:
        """For what `per_point` gives, followed by `cached`. `room` is that for replays."""
        if self._compiled or not self._has_kernels:
            return self._compiled or self._body.function
        layouts = layout_of([value for value in cached if not self.shares(value)])
        return self._replays.setdefault(layouts, Replay(self._body, room))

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
    return _Stage(*names, Part(inputs, steps, outputs).function)
