"""Hands convolutions and matrix products to oneDNN, which on some CPUs is twice as fast as BLAS.

Its fused ReLU is not used, because that turns NaN into zero.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.tracer.graphs import (
    Dependencies,
    arguments,
    aten,
    dependencies,
    factors,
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
    into_vmap,
    onednn_has_bfloat16,
    out_of_vmap,
    vmap_size,
)

_LEAST_PRODUCTS = 1 << 20  # Below this, the call costs more than it saves.
# oneDNN wins by using AVX-512 where BLAS does not. Without it, BLAS is up to a fifth faster.
BLAS_IS_LEVEL = torch.backends.cpu.get_cpu_capability() == "AVX2"
_VOCABULARY, _BLOCK = 1 << 14, 512
_LEAST_GROUP = 32
_POINTWISE = [[0, 0], [1, 1], [1, 1]]
_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
_ONLY_A_SUM: tuple[Any, ...] = ("add", None, None, [], None)


def linear(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_level = BLAS_IS_LEVEL and source.dtype == torch.float32
    if is_level and len(weight) >= _VOCABULARY:
        return _linear_in_blocks(source, weight, bias)
    if is_level or source.numel() * len(weight) < _LEAST_PRODUCTS:
        return functional.linear(source, weight, bias)
    # It silently takes a bias to be dense, and is slow unless the weight is, in either order.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    product: Tensor = ONEDNN_LINEAR(source, weight, bias, *_NO_ACTIVATION)
    return product


def _linear_in_blocks(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """BLAS is a third slower on very long rows. NumPy's memory comes in huge pages."""
    rows = source.reshape(-1, source.shape[-1])
    product = torch.from_numpy(np.empty((len(rows), len(weight)), np.float32))
    for units, place in zip(weight.split(_BLOCK), product.split(_BLOCK, 1), strict=True):
        torch.mm(rows, units.T, out=place)
    return (product if bias is None else product.add_(bias)).view(*source.shape[:-1], -1)


def use_onednn(graph: fx.Graph, is_vmapped: bool) -> None:
    depends = dependencies(graph)
    dtypes = {torch.float32, torch.bfloat16} if onednn_has_bfloat16() else {torch.float32}
    for node in list(graph.nodes):
        if node.meta.get("dtype") not in dtypes or not node.users or node.kwargs:
            continue
        is_plain = not is_vmapped or "weight" not in depends[node] or "wide" in node.meta
        if node.target is aten.conv2d.default and len(node.meta["shape"]) == 4 and is_plain:
            _convolution(node, depends)
        elif operation(node) in {aten.linear, aten.addmm, aten.mm, aten.matmul}:
            _product(node, depends, is_plain)
    prune(graph)


def _call(node: fx.Node, depends: Dependencies, function: Any, *args: Any) -> None:
    node.meta["fresh"] = True
    depends[substitute(node, function, *args)] = depends[node]


def _packed(weight: Tensor, geometry: list[Any], groups: int, like: Sequence[int]) -> Any:
    return ONEDNN_PACK(weight, *geometry, groups, [like[0], weight.shape[1] * groups, *like[2:]])


def _convolution(node: fx.Node, depends: Dependencies) -> None:
    """With packed weights, and together with a sum that follows it."""
    source, weight, bias, stride, padding, dilation, groups = arguments(node)
    geometry = [[*pair, *pair][:2] for pair in (padding, stride, dilation)]
    packed = insert_before(node, _packed, weight, geometry, groups, list(source.meta["shape"]))
    kernel = packed, bias, *geometry, groups
    total = sole_user(node)
    if not total or not is_plain_sum(total):
        _call(node, depends, ONEDNN_CONVOLUTION, source, *kernel, *_NO_ACTIVATION)
        return
    addend = total.args[total.args[0] is node]
    if addend is not source and _may_overwrite(addend, total, depends):
        _call(total, depends, ONEDNN_CONVOLUTION_INTO_SUM, addend, source, *kernel, *_ONLY_A_SUM)
    else:
        _call(total, depends, ONEDNN_CONVOLUTION_SUM, source, addend, *kernel, *_ONLY_A_SUM)
    node.graph.erase_node(node)


def _may_overwrite(value: Any, writer: fx.Node, depends: Dependencies) -> bool:
    """Whether `value` is made anew for each call, and neither it nor a view outlives `writer`."""
    is_fresh = value.meta.get("fresh") or operation(value) is aten.relu
    readers = (user for user in value.users if user is not writer)
    return (
        is_fresh
        and depends[value] == depends[writer]
        and all(user < writer and user.target is ONEDNN_CONVOLUTION for user in readers)
    )


def _product(node: fx.Node, depends: Dependencies, is_plain: bool) -> None:
    if not (found := factors(node)):
        return
    source, weight, bias, is_by_unit = found
    matrix = weight.meta["shape"]
    moving = ["weight" in depends[each] for each in (weight, source, bias) if each]
    if not is_by_unit:
        weight = insert_before(node, aten.t.default, weight)
    if is_plain:
        _call(node, depends, linear, source, weight, bias)
    elif moving[0] and moving[1] and min(matrix) >= _LEAST_GROUP and not BLAS_IS_LEVEL:
        rows = node.meta["shape"][:-1].numel()
        packed = insert_before(node, _packed_by_point, weight, bias, rows)
        _call(node, depends, _linear_by_point, source, packed)


def _packed_by_point(weight: Tensor, bias: Tensor | None, rows: int) -> tuple[Any, Tensor | None]:
    filters = out_of_vmap(weight).flatten(0, 1)[:, :, None, None].contiguous()
    biases = None if bias is None else out_of_vmap(bias).flatten().contiguous()
    return _packed(filters, _POINTWISE, vmap_size(), (1, 0, 1, rows)), biases


def _linear_by_point(source: Tensor, packed: tuple[Any, Tensor | None]) -> Tensor:
    """Under `vmap`. oneDNN's only batched product is a convolution, with a group for each point."""
    points, leading = vmap_size(), source.shape[:-1]
    image = (
        out_of_vmap(source).movedim(0, -2).reshape(1, 1, leading.numel(), -1).permute(0, 3, 1, 2)
    )
    found = ONEDNN_CONVOLUTION(image, *packed, *_POINTWISE, points, *_NO_ACTIVATION)
    return into_vmap(found.permute(0, 2, 3, 1).reshape(*leading, points, -1), len(leading))
