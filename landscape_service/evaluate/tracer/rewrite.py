"""Rewrites of a traced graph that change its cost and, rounding aside, not its value.

The graph has no side effects, so a rewrite need only check that it is the sole user of each value
that it replaces.
"""

from functools import reduce

import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    CONVOLUTIONS,
    arguments,
    aten,
    dependencies,
    has_one_user,
    insert_before,
    is_plain_sum,
    operation,
    passed_arguments,
    prune,
    substitute,
)

_MAX_POOLS = {aten.max_pool1d, aten.max_pool2d, aten.max_pool3d}
_SMALL_WINDOWS = (2, 3)  # `_max_pooled` takes one more pass for each step across a window.
_RISING = {aten.relu, aten.relu6, aten.leaky_relu, aten.elu, aten.tanh, aten.sigmoid}
_WITH_FRESH_RESULTS = {
    *_MAX_POOLS,
    *CONVOLUTIONS,
    aten.linear,
    aten.addmm,
    aten.add,
    aten.add_,
    aten.batch_norm,
    aten.group_norm,
}


def fold_batchnorm(graph: fx.Graph) -> None:
    """Merges an eval-mode BatchNorm into the weights of the layer that feeds only it."""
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
        if len(layer.meta["shape"]) != len(weight.meta["shape"]):
            continue  # BatchNorm's channel is not the layer's output unit.
        gain = insert_before(node, _gain, scale, variance, epsilon)
        scaled = insert_before(node, _scaled_weight, weight, gain)
        scaled.meta.update(shape=weight.meta["shape"])
        shifted = insert_before(node, _shifted_bias, bias, mean, gain, shift, layer.meta["dtype"])
        substitute(node, layer.target, source, scaled, shifted, *rest)
    prune(graph)


def _gain(scale: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    """The factor by which BatchNorm multiplies each channel."""
    gain = torch.rsqrt(variance + epsilon)
    return gain if scale is None else gain * scale


def _scaled_weight(weight: Tensor, gain: Tensor) -> Tensor:
    """The layer's weight, with each output unit multiplied by its gain."""
    shape = [-1] + [1] * (weight.ndim - 1)
    return (weight * gain.reshape(shape)).to(weight.dtype)


def _shifted_bias(
    bias: Tensor | None, mean: Tensor, gain: Tensor, shift: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The layer's bias after BatchNorm has centred, scaled and shifted it."""
    centred = -mean if bias is None else bias - mean
    scaled = centred * gain
    shifted = scaled if shift is None else scaled + shift
    return shifted.to(dtype)


def pool_before_activations(graph: fx.Graph) -> None:
    """Swaps each rising activation with the max-pooling that follows it.

    The two commute, and there is less to compute after the maximum.
    """
    for node in list(graph.nodes):
        if operation(node) not in _MAX_POOLS:
            continue
        activation, *window = passed_arguments(node)
        if operation(activation) not in _RISING or not has_one_user(activation):
            continue
        source, *settings = activation.args
        if not activation.kwargs and all(value >= 0 for value in settings):
            pooled = insert_before(node, node.target, source, *window)
            pooled.meta.update(node.meta)
            substitute(node, activation.target, pooled, *settings)
    prune(graph)


def pool_without_indices(graph: fx.Graph) -> None:
    """Replaces max-pooling over small windows with elementwise maxima.

    Torch's max-pooling always finds each maximum's place too, at up to nine times the cost.
    """
    for node in list(graph.nodes):
        if node.target is not aten.max_pool2d.default:
            continue
        source, size, stride, padding, dilation, rounds_up = arguments(node)
        is_plain = not (any(padding) or rounds_up) and max(dilation) == 1
        if is_plain and max(size) in _SMALL_WINDOWS:
            pooled = substitute(node, _max_pooled, source, size, stride or size)
            pooled.meta["fresh"] = True


def _max_pooled(images: Tensor, size: list[int], stride: list[int]) -> Tensor:
    """Max-pools the height and then the width. A list with one entry serves for both."""
    for axis, entry in ((images.ndim - 2, 0), (images.ndim - 1, -1)):
        windows = images.unfold(axis, size[entry], stride[entry])
        images = reduce(torch.maximum, windows.unbind(-1))
    return images


def reuse_memory(graph: fx.Graph) -> None:
    """Lets ReLUs and sums overwrite a fresh value that nothing else reads.

    This must be the last rewrite, since it gives the graph side effects.
    """
    depends = dependencies(graph)
    for node in graph.nodes:
        if node.target is aten.relu.default:
            in_place = aten.relu_.default
        elif is_plain_sum(node):
            in_place = aten.add_.Tensor
        else:
            continue
        source = passed_arguments(node)[0]
        is_fresh = operation(source) in _WITH_FRESH_RESULTS or source.meta.get("fresh")
        # A value of an earlier stage is cached, and will be read again.
        is_same_stage = depends[source] == depends[node]
        if is_fresh and is_same_stage and has_one_user(source):
            node.target = in_place
