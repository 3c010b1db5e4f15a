"""Rewrites of a traced graph that change its cost and, rounding aside, not its value.

The graph has no side effects, so a rewrite need only check that it is the sole user of each value
that it replaces.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.core.subspace import Stack, affine
from landscape_service.evaluate.tracer.graphs import (
    ROW,
    arguments,
    aten,
    dependencies,
    insert_before,
    is_plain_sum,
    operation,
    placeholder,
    prune,
    sole_user,
    substitute,
)

_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
_WEIGHT_AND_BIAS = {
    **dict.fromkeys([aten.linear, *_CONVOLUTIONS], (1, 2)),
    **dict.fromkeys([aten.matmul, aten.mm], (1,)),
    aten.addmm: (2, 0),
}
_REARRANGEMENTS = {aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute, aten.reshape}
_MAX_POOLS = {aten.max_pool1d, aten.max_pool2d, aten.max_pool3d}
_RISING = {aten.relu, aten.relu6, aten.leaky_relu, aten.elu, aten.tanh, aten.sigmoid}
_LEAST_FAN_IN = 64  # Below this, a layer costs less than reading its cached products.


def cache_linear_layers(graph: fx.Graph, stacks: Mapping[str, Stack], is_vmapped: bool) -> None:
    """x W(c) = c @ [x W0, x D1, ...] where x does not move, so K + 1 products serve all points."""
    if not stacks:
        return
    depends, count = dependencies(graph), len(next(iter(stacks.values())))
    row = placeholder(graph, weight=ROW)

    @cache
    def terms(node: Any) -> list[fx.Node] | None:
        """The origin's and each direction's part of a value that is affine in the point."""
        if "weight" not in depends[node]:
            return [node, *[insert_before(node.next, torch.zeros_like, node)] * (count - 1)]
        if (name := node.meta.get("weight")) in stacks:
            return [placeholder(graph, fixed=term) for term in stacks[name]]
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
        is_convolution = operation(node) in _CONVOLUTIONS
        units = node.meta["shape"][1] if is_convolution else node.meta["shape"][-1:].numel()
        is_narrow = args[slots[0]].meta["shape"].numel() < _LEAST_FAN_IN * units
        if is_narrow and (is_convolution or not is_vmapped):  # Many points share one reading.
            continue
        parts: dict[int, Any] = {slot: terms(args[slot]) for slot in slots if args[slot]}
        if all(parts.values()):
            calls = [
                [parts[i][k] if i in parts else a for i, a in enumerate(args)] for k in range(count)
            ]
            products = [insert_before(node, node.target, *call, **node.kwargs) for call in calls]
            for product in products:
                product.meta.update(node.meta)
            stack = insert_before(node, torch.stack, products)
            depends[substitute(node, affine, row, stack)] = depends[node]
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


def spell_out_batchnorm(graph: fx.Graph) -> None:
    """As a product and a sum, which can be fused with what follows."""
    for node in list(graph.nodes):
        if operation(node) is not aten.batch_norm or node.meta["dtype"] != torch.float32:
            continue
        _, scale, shift, mean, variance, training, _, epsilon, _ = arguments(node)
        if not training:
            shape = [node.meta["shape"][1], *[1] * (len(node.meta["shape"]) - 2)]
            gain = insert_before(node, _gain, scale, variance, epsilon)
            offset = insert_before(node, _shifted_bias, None, mean, gain, shift, torch.float32)
            gain, offset = (
                insert_before(node, Tensor.view, each, shape) for each in (gain, offset)
            )
            scale_and_shift(node, gain, offset, shape)


def scale_and_shift(node: fx.Node, gain: fx.Node, offset: fx.Node, shape: list[int]) -> None:
    """In place of `node`, on its input. `shape` is that of the two terms."""
    for term in gain, offset:
        term.meta.update(shape=torch.Size(shape), dtype=node.meta["dtype"])
    scaled = insert_before(node, aten.mul.Tensor, node.args[0], gain)
    scaled.meta.update(node.meta)
    substitute(node, aten.add.Tensor, scaled, offset)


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


def pool_before_activations(graph: fx.Graph) -> None:
    """A maximum and a rising function commute, and there is less to compute after the maximum."""
    for node in list(graph.nodes):
        if operation(node) not in _MAX_POOLS:
            continue
        activation: Any = node.args[0]
        if operation(activation) in _RISING and sole_user(activation):
            source, *settings = activation.args
            if not activation.kwargs and all(value >= 0 for value in settings):
                pooled = insert_before(node, node.target, source, *node.args[1:])
                pooled.meta.update(node.meta)
                substitute(node, activation.target, pooled, *settings)
    prune(graph)


def reuse_memory(graph: fx.Graph) -> None:
    """Let ReLUs and sums overwrite a fresh value that nothing else reads. Do this last."""
    depends = dependencies(graph)
    fresh = {
        *_MAX_POOLS,
        aten.linear,
        aten.addmm,
        aten.add,
        aten.add_,
        aten.batch_norm,
        *_CONVOLUTIONS,
    }
    for node in graph.nodes:
        if node.target is not aten.relu.default and not is_plain_sum(node):
            continue
        source: Any = node.args[0]
        is_fresh = operation(source) in fresh or source.target is affine or source.meta.get("fresh")
        if is_fresh and sole_user(source) and depends[source] == depends[node]:
            node.target = aten.relu_.default if len(node.args) == 1 else aten.add_.Tensor
