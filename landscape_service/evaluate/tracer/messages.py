"""Message passing as one sparse product, which never forms a row for each edge."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.tracer.graphs import (
    Dependencies,
    aten,
    dependencies,
    insert_before,
    operation,
    prune,
    substitute,
)

_SCATTERS = {aten.scatter_add.default, aten.index_add.default}

_Edges = tuple[Tensor, Tensor, Tensor | None]
"""Sorted by receiver: the senders, where each receiver's start, and their weights."""


def fuse_message_passing(graph: fx.Graph) -> None:
    """Gather, weight and scatter, where the edges and their weights do not move."""
    depends = dependencies(graph)
    for node in list(graph.nodes):
        if node.target not in _SCATTERS or node.kwargs or not _is_matrix(node):
            continue
        given: Any = node.args
        start, dim, receivers, messages = given
        is_zero = operation(start) is aten.new_zeros
        if dim not in (0, -2) or "weight" in depends[receivers]:
            continue
        messages, weights = _unweighted(messages, depends)
        features, senders = _ungathered(messages, depends)
        if senders and (is_zero or "weight" not in depends[start]):
            shape = start.args[1] if is_zero else insert_before(node, Tensor.size, start)
            edges = insert_before(node, _sorted_edges, senders, receivers, weights, shape)
            node.meta["fresh"] = True
            substitute(node, _passed, features, edges, None if is_zero else start)
    prune(graph)


def _is_matrix(node: fx.Node) -> bool:
    return len(node.meta.get("shape", ())) == 2 and node.meta["dtype"] == torch.float32


def _unweighted(messages: Any, depends: Dependencies) -> tuple[Any, fx.Node | None]:
    if messages.target is aten.mul.Tensor and len(messages.all_input_nodes) == 2:
        for weights, rows in (messages.args, messages.args[::-1]):
            is_column = weights.meta["shape"] == (messages.meta["shape"][0], 1)
            if is_column and _is_matrix(weights) and "weight" not in depends[weights]:
                return rows, weights
    return messages, None


def _ungathered(messages: Any, depends: Dependencies) -> tuple[Any, fx.Node | None]:
    senders = None
    if messages.target is aten.index_select.default and messages.args[1] in (0, -2):
        senders = messages.args[2]
    elif messages.target is aten.index.Tensor and len(messages.args[1]) == 1:
        (senders,) = messages.args[1]
    if not senders or senders.meta["dtype"] != torch.int64 or "weight" in depends[senders]:
        return messages, None
    features = messages.args[0]
    return (
        (features, senders) if _is_matrix(features) and _is_matrix(messages) else (messages, None)
    )


def _sorted_edges(senders: Tensor, receivers: Tensor, weights: Tensor | None, shape: Any) -> _Edges:
    if receivers.ndim == 2:
        if receivers.shape != (len(senders), shape[1]) or (shape[1] > 1 and receivers.stride(1)):
            raise PathRefused("a scatter does not move whole rows")
        receivers = receivers[:, 0]
    if len(senders) and senders.min() < 0:
        raise PathRefused("an index counts from the end")
    order, counts = receivers.argsort(stable=True), receivers.bincount(minlength=shape[0])
    return senders[order], counts.cumsum(0) - counts, None if weights is None else weights[order, 0]


def _passed(features: Tensor, edges: _Edges, start: Tensor | None) -> Tensor:
    senders, offsets, weights = edges
    sums = functional.embedding_bag(
        senders, features, offsets, mode="sum", per_sample_weights=weights
    )
    return sums if start is None else sums.add_(start)
