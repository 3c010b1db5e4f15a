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


def measure_statistics(
    graph: fx.Graph, names: Collection[str], batches: int
) -> Callable[[Sequence[Tensor]], Measured]:
    """Returns what names the new outputs, which have a row for each of the joined `batches`.

    A layer that runs twice is among them twice.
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
        given = source, scale, shift, epsilon, mean.meta["dtype"], batches
        normalised, *found = _parts(insert_before(node, _by_batch, *given), 3)
        normalised.meta.update(node.meta, fresh=True)
        node.replace_all_uses_with(normalised)
        graph.erase_node(node)
        outputs += found
    read = {node.meta["weight"] for node in graph.nodes if node.users and "weight" in node.meta}
    graph.output_node().args = (outputs,)
    prune(graph)
    if read.intersection(names) - set(measured) or any(
        node.meta.get("weight") in names for node in graph.nodes
    ):
        raise PathRefused("BatchNorm's statistics are read outside torch's own layer")
    return lambda values: list(zip(measured, values, strict=True))


def _parts(node: fx.Node, count: int) -> list[fx.Node]:
    return [insert_before(node.next, operator.getitem, node, index) for index in range(count)]


def _by_batch(
    source: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    dtype: torch.dtype,
    batches: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises each of the joined batches by its own statistics, and returns those too."""
    means, variances = (source.new_zeros(batches, source.shape[1], dtype=dtype) for _ in range(2))
    normalised = [
        functional.batch_norm(batch, mean, variance, scale, shift, True, 1.0, epsilon)
        for batch, mean, variance in zip(source.chunk(batches), means, variances, strict=True)
    ]
    return tree.joined(normalised), means, variances
