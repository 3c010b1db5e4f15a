"""Finds attention that is written out by hand, as softmax(scale * q @ k + mask) @ v."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.tracer.graphs import (
    aten,
    has_one_user,
    insert_before,
    passed_arguments,
    prune,
    substitute,
)

_HIDING_FILL = -1e8  # A score that is filled with less gets no weight.
_ABSORBING_FILL = -1e30  # Adding it to a score is the same as filling it in.


class _AttentionMask(NamedTuple):
    """One masking of the scores.

    Without a `fill`, `values * factor` is added. With one, the scores take it where `values` is
    true.
    """

    values: fx.Node
    factor: float = 1.0
    fill: float | None = None


_Masks = tuple[_AttentionMask, ...]


def fuse_attention(graph: fx.Graph) -> None:
    """Replaces each attention that is written out with `scaled_dot_product_attention`."""
    # Layers that share their masks share one combined mask, so that it is cached only once.
    combined: dict[_Masks, fx.Node] = {}
    for node in list(graph.nodes):
        if not _is_product_by_head(node):
            continue
        softmax, value = passed_arguments(node)
        if not _is_softmax_over_keys(softmax):
            continue
        scores, scale, masks = _before_the_softmax(softmax)
        if not _is_product_by_head(scores) or scores.meta["shape"] != softmax.meta["shape"]:
            continue
        query, transposed_key = scores.args
        if masks and masks not in combined:
            combined[masks] = insert_before(node, _combined_mask, list(map(tuple, masks)))
        substitute(node, _attention, query, transposed_key, value, combined.get(masks), scale)
    prune(graph)


def _is_float32(node: object) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("dtype") == torch.float32


def _is_product_by_head(node: fx.Node) -> bool:
    """Whether `node` multiplies two float32 matrices for each sample and head."""
    if node.target is not aten.matmul.default or not _is_float32(node):
        return False
    left, right = (factor.meta["shape"] for factor in passed_arguments(node))
    return len(left) == len(right) == 4 and left[:2] == right[:2]


def _is_softmax_over_keys(node: fx.Node) -> bool:
    """Whether `node` is a softmax over the last of four axes, with only one reader."""
    return node.target is aten.softmax.int and node.args[1] in (-1, 3) and has_one_user(node)


def _before_the_softmax(softmax: fx.Node) -> tuple[fx.Node, float, _Masks]:
    """Walks back from a softmax for as long as its input is only scaled and masked.

    Returns the raw scores, their total scale, and the masks in the order that they apply. A mask
    is scaled by the factors that come after it.
    """
    scores = passed_arguments(softmax)[0]
    scale = 1.0
    masks: list[_AttentionMask] = []
    while has_one_user(scores) and scores.meta.get("shape") == softmax.meta["shape"]:
        operand = scores.args[1] if len(scores.args) > 1 else None
        is_factor = isinstance(operand, int | float) and operand > 0
        if is_factor and scores.target is aten.mul.Tensor:
            scale *= scores.args[1]
        elif is_factor and scores.target is aten.div.Tensor:
            scale *= 1 / scores.args[1]
        elif scores.target is aten.add.Tensor and _is_float32(operand) and not scores.kwargs:
            masks.insert(0, _AttentionMask(scores.args[1], factor=scale))
        elif scores.target is aten.masked_fill.Scalar and scores.args[2] * scale <= _HIDING_FILL:
            _, hidden, fill = scores.args
            if math.isfinite(fill):
                fill = _ABSORBING_FILL
            masks.insert(0, _AttentionMask(hidden, fill=fill))
        else:
            break
        scores = scores.args[0]
    return scores, scale, tuple(masks)


def _combined_mask(masks: Sequence[tuple[Tensor, float, float | None]]) -> Tensor:
    """One mask to add to the scores, from the fields of each `_AttentionMask`."""
    total = torch.zeros(1, 1, dtype=torch.float32, device=masks[0][0].device)
    for values, factor, fill in masks:
        total = total + values * factor if fill is None else torch.where(values, fill, total)
    return total


def _attention(
    query: Tensor, transposed_key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Torch's fused attention, with the NaNs that the written-out form gives."""
    key = transposed_key.mT
    attended = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    if mask is None:
        return attended
    # A query that sees no key gets NaN from a softmax, but zeros from torch's attention.
    sees_no_key = mask.amax(-1, keepdim=True) == -math.inf
    return attended.masked_fill(sees_no_key, math.nan)
