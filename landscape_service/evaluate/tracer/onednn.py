"""Hands matrix products to oneDNN, which uses AVX-512 on CPUs where torch's BLAS does not."""

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.tracer.graphs import (
    aten,
    insert_before,
    linear_operands,
    substitute,
)
from landscape_service.torch_internals import ONEDNN_LINEAR

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_PRODUCTS = 1 << 20  # Below this, the call costs more than it saves.


def use_onednn(graph: fx.Graph) -> None:
    """Replaces each float32 product with a matrix by a call of `linear`."""
    for node in list(graph.nodes):
        if node.meta.get("dtype") != torch.float32:
            continue
        layer = linear_operands(node)
        if layer is None:
            continue
        weight = layer.weight
        if not layer.has_row_per_unit:
            weight = insert_before(node, aten.t.default, weight)
        product = substitute(node, linear, layer.source, weight, layer.bias)
        product.meta["fresh"] = True


def linear(source: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `functional.linear`, through oneDNN if the product is large."""
    if ONEDNN_LINEAR is None or source.numel() * len(weight) < _LEAST_PRODUCTS:
        return functional.linear(source, weight, bias)
    # oneDNN silently takes a bias to be dense, and is slow unless the weight is, in either order.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    product: Tensor = ONEDNN_LINEAR(source, weight, bias, "none", [], "")
    return product
