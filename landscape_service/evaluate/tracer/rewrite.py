"""Rewrites of a traced graph that change its cost and, rounding aside, not its value.

The graph has no side effects, so a rewrite need only check that it is the sole user of each value
that it replaces.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    CONVOLUTIONS,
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

_MAX_POOLS = {aten.max_pool1d, aten.max_pool2d, aten.max_pool3d}
_SMALL_WINDOWS = (2, 3)
_RISING = {aten.relu, aten.relu6, aten.leaky_relu, aten.elu, aten.tanh, aten.sigmoid}


def fold_batchnorm(graph: fx.Graph) -> None:
    """Merge an eval-mode BatchNorm into the weights of the layer that feeds only it."""
    for node in list(graph.nodes):
        if operation(node) is not aten.batch_norm:
            continue
        layer, scale, shift, mean, variance, training, _, epsilon, _ = arguments(node)
        if training or len(layer.users) > 1:
            continue
        if operation(layer) not in {aten.linear, *CONVOLUTIONS}:
            continue
        source, weight, bias, *rest = arguments(layer)
        if weight.meta["dtype"].itemsize < 4 and "weight" in weight.meta:
            continue  # In half precision, a weight would be rounded twice.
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


def pool_without_indices(graph: fx.Graph) -> None:
    """Torch's max-pooling always finds each maximum's place too, at up to nine times the cost."""
    for node in list(graph.nodes):
        if node.target is aten.max_pool2d.default:
            source, size, stride, padding, dilation, rounds_up = arguments(node)
            is_plain = not (any(padding) or rounds_up) and max(dilation) == 1
            if is_plain and max(size) in _SMALL_WINDOWS:
                substitute(node, _pooled, source, size, stride or size).meta["fresh"] = True


def _pooled(images: Tensor, size: list[int], stride: list[int]) -> Tensor:
    for axis, index in ((images.ndim - 2, 0), (images.ndim - 1, -1)):
        windows = images.unfold(axis, size[index], stride[index])
        images = reduce(torch.maximum, windows.unbind(-1))
    return images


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
        aten.group_norm,
        *CONVOLUTIONS,
    }
    for node in graph.nodes:
        if node.target is not aten.relu.default and not is_plain_sum(node):
            continue
        source: Any = node.args[0]
        is_fresh = operation(source) in fresh or source.meta.get("fresh")
        if is_fresh and sole_user(source) and depends[source] == depends[node]:
            node.target = aten.relu_.default if len(node.args) == 1 else aten.add_.Tensor
