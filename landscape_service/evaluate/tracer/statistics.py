"""Turns a traced forward pass into one that measures BatchNorm's statistics, and ends there."""

import operator
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    insert_before,
    operation,
    prune,
)
from landscape_service.objective import tree

Measured = list[tuple[str, Tensor]]
"""The name of each running mean or variance, with a row of values for each batch."""


def measure_statistics(
    graph: fx.Graph, names: Collection[str], batches: int
) -> Callable[[Sequence[Tensor]], Measured]:
    """Makes the graph return the statistics in `names`, for each of its joined `batches`.

    Returns a function that pairs the new outputs with their names. A layer that runs twice is among
    them twice.
    """
    measured: list[str] = []
    outputs: list[fx.Node] = []
    for node in list(graph.nodes):
        if operation(node) is not aten.batch_norm:
            continue
        source, scale, shift, mean, variance, _, _, epsilon, _ = arguments(node)
        if not (mean and mean.meta.get("weight") in names):
            continue
        measured += [mean.meta["weight"], variance.meta["weight"]]
        dtype = mean.meta["dtype"]
        call = insert_before(node, _norm_by_batch, source, scale, shift, epsilon, dtype, batches)
        normalised, means, variances = _unpacked(call, 3)
        normalised.meta.update(node.meta, fresh=True)
        node.replace_all_uses_with(normalised)
        graph.erase_node(node)
        outputs += [means, variances]
    read = {node.meta["weight"] for node in graph.nodes if node.users and "weight" in node.meta}
    graph.output_node().args = (outputs,)
    prune(graph)
    unmeasured = read.intersection(names) - set(measured)
    still_needs_statistics = any(node.meta.get("weight") in names for node in graph.nodes)
    if unmeasured or still_needs_statistics:
        raise PathRefused("BatchNorm's statistics are read outside torch's own layer")
    return lambda values: list(zip(measured, values, strict=True))


def _unpacked(node: fx.Node, count: int) -> list[fx.Node]:
    """Adds a node for each item of the tuple that `node` gives."""
    return [insert_before(node.next, operator.getitem, node, index) for index in range(count)]


def _norm_by_batch(
    source: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
    batches: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises each of the joined batches by its own statistics, and returns those too."""
    means = source.new_zeros(batches, source.shape[1], dtype=dtype)
    variances = source.new_zeros(batches, source.shape[1], dtype=dtype)
    # With a momentum of one, each call leaves its batch's statistics in their rows.
    normalised = [
        functional.batch_norm(
            batch, mean, variance, scale, shift, training=True, momentum=1.0, eps=epsilon
        )
        for batch, mean, variance in zip(source.chunk(batches), means, variances, strict=True)
    ]
    return tree.joined(normalised), means, variances
