"""Turns a traced forward pass into one that measures BatchNorm's statistics, and ends there."""

import operator
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional

from landscape_service.evaluate.native.reductions import moments
from landscape_service.evaluate.path import Refusal
from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    insert_before,
    operation,
    prune,
    substitute,
)

Measured = list[tuple[str, Tensor]]


def measure_statistics(
    graph: fx.Graph, names: Collection[str], is_native: bool
) -> Callable[[Sequence[Tensor]], Measured]:
    """Returns what names the new outputs. A layer that runs twice is among them twice."""
    measured: list[str] = []
    outputs: list[fx.Node] = []
    for node in list(graph.nodes):
        if operation(node) is not aten.batch_norm:
            continue
        source, scale, shift, mean, variance, _, _, epsilon, _ = arguments(node)
        if mean and mean.meta.get("weight") in names:
            measured += [mean.meta["weight"], variance.meta["weight"]]
            if is_native and node.meta["dtype"] == torch.float32:
                found = insert_before(node, moments, source)
                parts = [insert_before(node, operator.getitem, found, index) for index in range(3)]
                node.args = (*node.args[:3], *parts[:2], *node.args[5:])
                outputs += parts[::2]
                continue
            dtype = mean.meta["dtype"]
            found = insert_before(node, _by_batch, source, scale, shift, dtype, epsilon)
            outputs += [insert_before(node, operator.getitem, found, index) for index in (1, 2)]
            node.meta["fresh"] = True
            substitute(node, operator.getitem, found, 0)
    read = {node.meta["weight"] for node in graph.nodes if node.users and "weight" in node.meta}
    graph.output_node().args = (outputs,)
    prune(graph)
    if read.intersection(names) - set(measured) or any(
        node.meta.get("weight") in names for node in graph.nodes
    ):
        raise Refusal("BatchNorm's statistics are read outside torch's own layer")
    return lambda values: list(zip(measured, values, strict=True))


def _by_batch(
    source: Tensor, scale: Tensor | None, shift: Tensor | None, dtype: torch.dtype, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = (source.new_zeros(source.shape[1], dtype=dtype) for _ in range(2))
    normalised = functional.batch_norm(source, mean, variance, scale, shift, True, 1.0, epsilon)
    return normalised, mean, variance
