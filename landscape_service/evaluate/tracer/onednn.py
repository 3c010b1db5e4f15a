"""Hands convolutions and matrix products to oneDNN, which on some CPUs is twice as fast as BLAS.

Its fused ReLU is not used, because that turns NaN into zero.
"""

from typing import Any

import torch
from torch import fx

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
from landscape_service.torch_internals import (
    ONEDNN_CONVOLUTION,
    ONEDNN_CONVOLUTION_INTO_SUM,
    ONEDNN_CONVOLUTION_SUM,
    ONEDNN_LINEAR,
    ONEDNN_PACK,
)

_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
_ONLY_A_SUM: tuple[Any, ...] = ("add", None, None, [], None)


def use_onednn(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get("dtype") != torch.float32 or not node.users or node.kwargs:
            continue
        if node.target is aten.conv2d.default and len(node.meta["shape"]) == 4:
            _convolution(node)
        elif operation(node) in {aten.linear, aten.addmm, aten.mm, aten.matmul}:
            _product(node)
        prune(graph)


def _call(node: fx.Node, function: Any, *args: Any) -> None:
    node.meta["fresh"] = True
    substitute(node, function, *args)


def _convolution(node: fx.Node) -> None:
    """With packed weights, and together with a sum that follows it."""
    source, weight, bias, stride, padding, dilation, groups = arguments(node)
    geometry = [[*pair, *pair][:2] for pair in (padding, stride, dilation)] + [groups]
    packed = insert_before(node, ONEDNN_PACK, weight, *geometry, list(source.meta["shape"]))
    kernel = packed, bias, *geometry
    total = sole_user(node)
    if not total or not is_plain_sum(total):
        _call(node, ONEDNN_CONVOLUTION, source, *kernel, *_NO_ACTIVATION)
        return
    addend = total.args[total.args[0] is node]
    if addend is not source and _may_overwrite(addend, total):
        _call(total, ONEDNN_CONVOLUTION_INTO_SUM, addend, source, *kernel, *_ONLY_A_SUM)
    else:
        _call(total, ONEDNN_CONVOLUTION_SUM, source, addend, *kernel, *_ONLY_A_SUM)


def _may_overwrite(value: Any, writer: fx.Node) -> bool:
    """Whether `value` is made anew for each call, and neither it nor a view outlives `writer`."""
    depends = dependencies(writer.graph)
    is_fresh = value.meta.get("fresh") or operation(value) is aten.relu
    readers = (user for user in value.users if user is not writer)
    return (
        is_fresh
        and depends[value] == depends[writer]
        and all(user < writer and user.target is ONEDNN_CONVOLUTION for user in readers)
    )


def _product(node: fx.Node) -> None:
    if operation(node) is aten.addmm:
        bias, source, weight = arguments(node)
    else:
        source, weight, bias = [*arguments(node), None][:3]
    outputs, matrix = node.meta["shape"][-1:], weight.meta.get("shape", ())
    if len(matrix) != 2 or (bias and bias.meta.get("shape", outputs) != outputs):
        return
    if operation(node) is not aten.linear:
        weight = insert_before(node, aten.t.default, weight)
    _call(node, ONEDNN_LINEAR, source, weight, bias, *_NO_ACTIVATION)
