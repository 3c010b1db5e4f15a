"""Rewrites of a traced graph that change its cost and, rounding aside, not its value.

The graph has no side effects, so a rewrite need only check that it is the sole user of each value
that it replaces.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.core.subspace import affine
from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    dependencies,
    insert_before,
    is_plain_sum,
    operation,
    prune,
    sole_user,
    substitute,
)

ROW = "(row)"
"""The name under which the point's coefficients enter a graph, like one more weight."""

_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
_WEIGHT_AND_BIAS = {
    **dict.fromkeys([aten.linear, *_CONVOLUTIONS], (1, 2)),
    **dict.fromkeys([aten.matmul, aten.mm], (1,)),
    aten.addmm: (2, 0),
}
_REARRANGEMENTS = {aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape}
_LEAST_FAN_IN = 64  # Below this, a convolution costs less than reading its cached products.


def _placeholder(graph: fx.Graph, **meta: Any) -> fx.Node:
    with graph.inserting_before():
        node = graph.placeholder(f"added_{len(graph.nodes)}")
    node.meta.update(meta)
    return node


def cache_linear_layers(graph: fx.Graph, stacks: Mapping[str, Tensor]) -> None:
    """x W(c) = c @ [x W0, x D1, ...] where x does not move, so K + 1 products serve all points."""
    depends = dependencies(graph)
    count = len(next(iter(stacks.values())))
    row = _placeholder(graph, weight=ROW)

    def terms(node: Any) -> list[fx.Node] | None:
        """The origin's and each direction's part of a value that is affine in the point."""
        if "weight" not in depends[node]:
            return [node, *[insert_before(node.next, torch.zeros_like, node)] * (count - 1)]
        if (name := node.meta.get("weight")) in stacks:
            return [_placeholder(graph, fixed=term) for term in stacks[name]]
        if operation(node) in _REARRANGEMENTS and (inner := terms(node.args[0])):
            return [insert_before(node, node.target, term, *node.args[1:]) for term in inner]
        return None

    for node in list(depends):
        slots = _WEIGHT_AND_BIAS.get(operation(node))
        if slots is None or len(depends[node]) < 2:
            continue
        args = arguments(node)
        inputs = [a for i, a in enumerate(args) if i not in slots and isinstance(a, fx.Node)]
        if any("weight" in depends[source] for source in inputs):
            continue
        if operation(node) in _CONVOLUTIONS and args[1].meta["shape"][1:].numel() < _LEAST_FAN_IN:
            continue
        parts: dict[int, Any] = {slot: terms(args[slot]) for slot in slots if args[slot]}
        if all(parts.values()):
            calls = [
                [parts[i][k] if i in parts else a for i, a in enumerate(args)] for k in range(count)
            ]
            products = [insert_before(node, node.target, *call, **node.kwargs) for call in calls]
            for product in products:
                product.meta.update(node.meta)
            substitute(node, affine, row, insert_before(node, torch.stack, products))
            depends = dependencies(graph)
    prune(graph)


def fold_batchnorm(graph: fx.Graph) -> None:
    """Merge an eval-mode BatchNorm into the weights of the layer that feeds only it."""
    for node in list(graph.nodes):
        if operation(node) is not aten.batch_norm:
            continue
        layer, scale, shift, mean, variance, training, _, epsilon, _ = arguments(node)
        if training or len(layer.users) > 1:
            continue
        if operation(layer) not in {aten.linear, *_CONVOLUTIONS}:
            continue
        source, weight, bias, *rest = arguments(layer)
        # Only then is BatchNorm's channel the layer's output unit.
        if len(layer.meta["shape"]) == len(weight.meta["shape"]):
            gain = insert_before(node, _gain, scale, variance, epsilon)
            scaled = insert_before(node, _scaled_weight, weight, gain)
            scaled.meta.update(shape=weight.meta["shape"])
            shifted = insert_before(
                node, _shifted_bias, bias, mean, gain, shift, layer.meta["dtype"]
            )
            substitute(node, layer.target, source, scaled, shifted, *rest)
    prune(graph)


def _gain(scale: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    gain = torch.rsqrt(variance + epsilon)
    return gain if scale is None else gain * scale


def _scaled_weight(weight: Tensor, gain: Tensor) -> Tensor:
    return (weight * gain.reshape(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)


def _shifted_bias(
    bias: Tensor | None, mean: Tensor, gain: Tensor, shift: Tensor | None, dtype: torch.dtype
) -> Tensor:
    centred = (-mean if bias is None else bias - mean) * gain
    return (centred if shift is None else centred + shift).to(dtype)


def use_channels_last(graph: fx.Graph) -> None:
    """A convolution takes the layout of its weight, and the layers after it keep it."""
    for node in list(graph.nodes):
        if operation(node) is aten.conv2d and len(node.meta["shape"]) == 4:
            node.update_arg(1, insert_before(node, _channels_last, node.args[1]))


def _channels_last(tensor: Tensor) -> Tensor:
    # Spelled out, since vmap knows no other memory format.
    inner = tensor.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    return inner.permute(0, 3, 1, 2)


def reuse_memory(graph: fx.Graph) -> None:
    """Let ReLUs and sums overwrite a fresh value that nothing else reads. Do this last."""
    depends = dependencies(graph)
    fresh = {aten.linear, aten.addmm, aten.add, aten.add_, aten.batch_norm, *_CONVOLUTIONS}
    for node in graph.nodes:
        if node.target is not aten.relu.default and not is_plain_sum(node):
            continue
        source: Any = node.args[0]
        is_fresh = operation(source) in fresh or source.target is affine or source.meta.get("fresh")
        if is_fresh and sole_user(source) and depends[source] == depends[node]:
            node.target = aten.relu_.default if len(node.args) == 1 else aten.add_.Tensor
