"""Finds attention that is written out by hand, as softmax(scale * q @ k + mask) @ v."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    aten,
    insert_before,
    prune,
    sole_user,
    substitute,
)

_HIDING = -1e8  # A score that is filled with less gets no weight.
_ABSORBING = -1e30  # Adding it to a score is the same as filling it in.


def fuse_attention(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if _is_product_by_head(node) and _is_softmax(node.args[0]):
            _fuse(node)
    prune(graph)


def _is_float32(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("dtype") == torch.float32


def _is_product_by_head(node: Any) -> bool:
    if node.target is not aten.matmul.default or not _is_float32(node):
        return False
    left, right = (each.meta["shape"] for each in node.args)
    return len(left) == len(right) == 4 and left[:2] == right[:2]


def _is_softmax(node: Any) -> bool:
    return node.target is aten.softmax.int and node.args[1] in (-1, 3) and bool(sole_user(node))


def _fuse(node: Any) -> None:
    """Goes back from the softmax to the scores. What scales them later scales a mask too."""
    (weights, value), scale = node.args, 1.0
    scores, masks = weights.args[0], list[tuple[fx.Node, float]]()
    while sole_user(scores) and scores.meta.get("shape") == weights.meta["shape"]:
        if scores.kwargs or len(scores.args) < 2 or _is_product_by_head(scores):
            break
        earlier, other, *fill = scores.args
        is_factor = isinstance(other, int | float) and other > 0
        if is_factor and scores.target in (aten.mul.Tensor, aten.div.Tensor):
            scale *= other if scores.target is aten.mul.Tensor else 1 / other
        elif scores.target is aten.add.Tensor and _is_float32(other):
            masks.append((other, scale))
        elif scores.target is aten.masked_fill.Scalar and fill[0] * scale <= _HIDING:
            masks.append((other, _ABSORBING if math.isfinite(fill[0]) else fill[0]))
        else:
            return
        scores = earlier
    if _is_product_by_head(scores) and scores.meta["shape"] == weights.meta["shape"]:
        query, columns = scores.args
        key, mask = insert_before(node, aten.transpose.int, columns, 2, 3), None
        key.meta["shape"] = torch.Size(columns.meta["shape"][dim] for dim in (0, 1, 3, 2))
        if masks:
            shapes = [each.meta["shape"] for each, _ in masks]
            mask = insert_before(node, _added, masks[::-1])
            mask.meta["shape"] = torch.Size(np.broadcast_shapes((1, 1), *shapes))
        for each in filter(None, (key, mask)):
            each.meta["dtype"] = torch.float32
        fused = substitute(node, aten.scaled_dot_product_attention.default, query, key, value, mask)
        fused.kwargs = {"scale": scale}


def _added(masks: Sequence[tuple[Tensor, float]]) -> Tensor:
    """Each mask comes with its factor or, if it is boolean, with what it fills in."""
    total = torch.zeros(1, 1, dtype=torch.float32, device=masks[0][0].device)
    for mask, number in masks:
        total = (
            torch.where(mask, number, total) if mask.dtype == torch.bool else total + mask * number
        )
    return total
