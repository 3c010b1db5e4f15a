"""Finds attention that is written out by hand, as softmax(scale * q @ k + mask) @ v."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.tracer.graphs import (
    aten,
    insert_before,
    prune,
    sole_user,
    substitute,
)

_HIDING = -1e8  # A score that is filled with less gets no weight.
_ABSORBING = -1e30  # Adding it to a score is the same as filling it in.


class _AttentionMask(NamedTuple):
    """Added with a factor, or where it is true replaced by a fill."""

    values: Any
    factor: float = 1.0
    fill: float | None = None


def fuse_attention(graph: fx.Graph) -> None:
    sums: dict[
        tuple[_AttentionMask, ...], fx.Node
    ] = {}  # Layers share masks, and these are cached.
    for node in list(graph.nodes):
        given: Any = node.args
        if not (_is_product_by_head(node) and _is_softmax(given[0])):
            continue
        scores, scale, masks = _before_the_softmax(given[0])
        if not (_is_product_by_head(scores) and scores.meta["shape"] == given[0].meta["shape"]):
            continue
        query, columns = scores.args
        if masks and masks not in sums:
            sums[masks] = insert_before(node, _added, list(map(tuple, masks)))
        substitute(node, _attention, query, columns, given[1], sums.get(masks), scale)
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


def _before_the_softmax(weights: Any) -> tuple[Any, float, tuple[_AttentionMask, ...]]:
    """Goes back while the scores are only scaled and masked. Scaling reaches earlier masks."""
    scores, scale, masks = weights.args[0], 1.0, list[_AttentionMask]()
    while sole_user(scores) and scores.meta.get("shape") == weights.meta["shape"]:
        given: list[Any] = [*scores.args, None, None, None]
        earlier, other, fill = given[:3]
        is_factor = isinstance(other, int | float) and other > 0
        if is_factor and scores.target in (aten.mul.Tensor, aten.div.Tensor):
            scale *= other if scores.target is aten.mul.Tensor else 1 / other
        elif scores.target is aten.add.Tensor and _is_float32(other) and not scores.kwargs:
            masks.insert(0, _AttentionMask(other, factor=scale))
        elif scores.target is aten.masked_fill.Scalar and fill * scale <= _HIDING:
            masks.insert(0, _AttentionMask(other, fill=_ABSORBING if math.isfinite(fill) else fill))
        else:
            break
        scores = earlier
    return scores, scale, tuple(masks)


def _added(masks: Sequence[tuple[Tensor, float, float | None]]) -> Tensor:
    total = torch.zeros(1, 1, dtype=torch.float32, device=masks[0][0].device)
    for values, factor, fill in masks:
        total = total + values * factor if fill is None else torch.where(values, fill, total)
    return total


def _attention(
    query: Tensor, columns: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    mixed = functional.scaled_dot_product_attention(query, columns.mT, value, mask, scale=scale)
    if mask is None:
        return mixed
    # A query that sees no key gets NaN from a softmax, but zeros from torch's attention.
    return mixed.masked_fill(mask.amax(-1, keepdim=True) == -math.inf, math.nan)
