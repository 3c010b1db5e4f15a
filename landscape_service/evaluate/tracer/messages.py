"""Message passing as one sparse product, which never forms a row for each edge."""

from collections.abc import Sequence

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
    passed_arguments,
    prune,
    substitute,
)

_SCATTERS = {aten.scatter_add.default, aten.index_add.default}

_Edges = tuple[Tensor, Tensor, Tensor | None]
"""Edges sorted by receiver: their senders, where each receiver's edges start, and any weights."""


def fuse_message_passing(graph: fx.Graph) -> None:
    """Replaces each gather, weighting and scatter of rows with one `embedding_bag`.

    The edges and their weights must not move, so that they are sorted only once.
    """
    depends = dependencies(graph)
    for node in list(graph.nodes):
        if node.target not in _SCATTERS or node.kwargs or not _is_float32_matrix(node):
            continue
        start, dim, receivers, messages = passed_arguments(node)
        if dim not in (0, -2) or "weight" in depends[receivers]:
            continue
        messages, weights = _before_weighting(messages, depends)
        gather = _gather_operands(messages, depends)
        if gather is None:
            continue
        features, senders = gather
        if operation(start) is aten.new_zeros:
            shape = start.args[1]
            start = None
        elif "weight" not in depends[start]:
            shape = insert_before(node, Tensor.size, start)
        else:
            continue
        edges = insert_before(node, _sorted_edges, senders, receivers, weights, shape)
        fused = substitute(node, _summed_messages, features, edges, start)
        fused.meta["fresh"] = True
    prune(graph)


def _is_float32_matrix(node: fx.Node) -> bool:
    return len(node.meta.get("shape", ())) == 2 and node.meta["dtype"] == torch.float32


def _before_weighting(messages: fx.Node, depends: Dependencies) -> tuple[fx.Node, fx.Node | None]:
    """Splits messages into rows and a column of weights that do not move, if they have one."""
    if messages.target is aten.mul.Tensor and len(messages.all_input_nodes) == 2:
        left, right = passed_arguments(messages)
        for weights, rows in ((left, right), (right, left)):
            is_column = weights.meta["shape"] == (messages.meta["shape"][0], 1)
            if is_column and _is_float32_matrix(weights) and "weight" not in depends[weights]:
                return rows, weights
    return messages, None


def _gather_operands(messages: fx.Node, depends: Dependencies) -> tuple[fx.Node, fx.Node] | None:
    """The features and the senders, if `messages` is `features[senders]` with fixed senders."""
    args = passed_arguments(messages)
    if messages.target is aten.index_select.default and args[1] in (0, -2):
        senders = args[2]
    elif messages.target is aten.index.Tensor and len(args[1]) == 1:
        (senders,) = args[1]
    else:
        return None
    if not senders or senders.meta["dtype"] != torch.int64 or "weight" in depends[senders]:
        return None
    features = args[0]
    if not (_is_float32_matrix(features) and _is_float32_matrix(messages)):
        return None
    return features, senders


def _sorted_edges(
    senders: Tensor, receivers: Tensor, weights: Tensor | None, shape: Sequence[int]
) -> _Edges:
    """Sorts the edges as `embedding_bag` takes them. `shape` is that of the scatter's result."""
    if receivers.ndim == 2:  # The index of `scatter_add` must be one column, expanded.
        width = shape[1]
        if receivers.shape != (len(senders), width) or (width > 1 and receivers.stride(1) != 0):
            raise PathRefused("a scatter does not move whole rows")
        receivers = receivers[:, 0]
    if len(senders) and senders.min() < 0:
        raise PathRefused("an index counts from the end")
    order = receivers.argsort(stable=True)
    counts = receivers.bincount(minlength=shape[0])
    offsets = counts.cumsum(0) - counts
    sorted_weights = None if weights is None else weights[order, 0]
    return senders[order], offsets, sorted_weights


def _summed_messages(features: Tensor, edges: _Edges, start: Tensor | None) -> Tensor:
    """For each receiver, the weighted sum of its senders' features, added to any `start`."""
    senders, offsets, weights = edges
    sums = functional.embedding_bag(
        senders, features, offsets, mode="sum", per_sample_weights=weights
    )
    return sums if start is None else sums.add_(start)
