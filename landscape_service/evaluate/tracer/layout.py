"""Rewrites that put channels last in memory, where convolutions and pooling are faster."""

from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    dependencies,
    insert_before,
    operation,
    prune,
    substitute,
)

# Each with the value that its lists of sizes get for the added axis.
_AS_2D: dict[Any, tuple[Any, dict[int, int]]] = {
    aten.conv1d.default: (aten.conv2d.default, {3: 1, 4: 0, 5: 1}),
    aten.max_pool1d.default: (aten.max_pool2d.default, {1: 1, 2: 1, 3: 0, 4: 1}),
    aten.avg_pool1d.default: (aten.avg_pool2d.default, {1: 1, 2: 1, 3: 0}),
    aten.batch_norm.default: (aten.batch_norm.default, {}),
}
_CONVOLUTIONS = {aten.conv2d, aten.conv_transpose2d}


def _rank(node: Any) -> int:
    return len(node.meta.get("shape", ()))


def signals_as_images(graph: fx.Graph) -> None:
    """Torch has a channels-last layout only for images, so a signal gets a height of one."""

    def heightened(node: fx.Node, signal: fx.Node) -> fx.Node:
        image = insert_before(node, aten.unsqueeze.default, signal, 2)
        *leading, length = signal.meta["shape"]
        image.meta.update(shape=torch.Size([*leading, 1, length]), dtype=signal.meta.get("dtype"))
        return image

    nodes = [node for node in graph.nodes if node.target in _AS_2D and _rank(node) == 3]
    for node in nodes if any(operation(node) is aten.conv1d for node in nodes) else ():
        (target, added), args = _AS_2D[node.target], arguments(node)
        args = [[added[i], *a] if i in added and a else a for i, a in enumerate(args)]
        for position in range(2 if operation(node) is aten.conv1d else 1):
            args[position] = heightened(node, args[position])
        image = insert_before(node, target, *args)
        *leading, length = node.meta["shape"]
        image.meta.update(node.meta, shape=torch.Size([*leading, 1, length]))
        substitute(node, aten.squeeze.dim, image, 2)
    prune(graph)


def use_channels_last(graph: fx.Graph) -> None:
    """A convolution takes the layout of its weight, and the layers after it keep it."""
    depends = dependencies(graph)
    for node in list(graph.nodes):
        if operation(node) in _CONVOLUTIONS and _rank(node) == 4:
            given: Any = node.args
            for position in (1,) if "weight" in depends[given[0]] else (0, 1):
                node.update_arg(position, moved := insert_before(node, _last, given[position]))
                moved.meta["shape"] = given[position].meta.get("shape")


def _last(tensor: Tensor) -> Tensor:
    # Spelled out, since vmap knows no other memory format.
    inner = tensor.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    return inner.permute(0, 3, 1, 2)
