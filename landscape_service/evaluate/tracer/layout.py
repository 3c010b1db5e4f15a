"""Rewrites that put channels last in memory, and several points side by side as channels.

A narrow convolution fills neither a CPU's vectors nor a GPU. `vmap` widens it too, but copies into
another layout around each layer. Here images stay [samples, height, width, points x channels].
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    ROW,
    Dependencies,
    arguments,
    aten,
    dependencies,
    insert_before,
    operation,
    placeholder,
    prune,
    substitute,
)
from landscape_service.torch_internals import into_vmap, out_of_vmap, vmap_size

# Each with the value that its lists of sizes get for the added axis.
_AS_2D: dict[Any, tuple[Any, dict[int, int]]] = {
    aten.conv1d.default: (aten.conv2d.default, {3: 1, 4: 0, 5: 1}),
    aten.max_pool1d.default: (aten.max_pool2d.default, {1: 1, 2: 1, 3: 0, 4: 1}),
    aten.avg_pool1d.default: (aten.avg_pool2d.default, {1: 1, 2: 1, 3: 0}),
    aten.batch_norm.default: (aten.batch_norm.default, {}),
}
_CONVOLUTIONS = {aten.conv2d, aten.conv_transpose2d}
# The positions of the arguments with an entry for each channel, and of the number of groups.
_BY_CHANNEL: dict[Any, tuple[Sequence[int], int | None]] = {
    **dict.fromkeys(_CONVOLUTIONS, ((1, 2), 6)),
    aten.batch_norm: ((1, 2, 3, 4), None),
    aten.group_norm: ((2, 3), 1),
    **dict.fromkeys([aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d], ((), None)),
    **dict.fromkeys([aten.upsample_nearest2d, aten.upsample_bilinear2d], ((), None)),
}


def _rank(node: Any) -> int:
    return len(node.meta.get("shape", ()))


def spell_out_padding(graph: fx.Graph) -> None:
    """As numbers, where "same" or "valid" pads both sides alike."""
    for node in graph.nodes:
        if node.target in (aten.conv1d.padding, aten.conv2d.padding):
            args = arguments(node)
            kernel = args[1].meta.get("shape", ())[2:]
            steps = zip(kernel, cycle(args[5]))
            totals = [(size - 1) * dilation * (args[4] == "same") for size, dilation in steps]
            if kernel and not any(total % 2 for total in totals):
                args[4] = [total // 2 for total in totals]
                node.target, node.args = operation(node).default, tuple(args)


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


def points_as_channels(graph: fx.Graph) -> None:
    """For a graph that runs under `vmap`. The nodes that it marks as `wide` are outside that."""
    row, depends = placeholder(graph, weight=ROW), dependencies(graph)
    for node in [node for node in graph.nodes if len(depends[node]) == 2 and _rank(node) == 4]:
        if found := _widened(node, row, depends):
            wide = insert_before(node, *found, **node.kwargs)
            wide.meta.update(node.meta, wide=True)
            depends[substitute(node, _apart, wide)] = depends[node]
    prune(graph)


def _widened(node: Any, row: fx.Node, depends: Dependencies) -> Sequence[Any] | None:
    def wide(image: Any) -> Any:
        if image.target is _apart:
            return image.args[0]
        together = insert_before(node, _side_by_side, row, image)
        together.meta.update(shape=image.meta.get("shape"), dtype=image.meta.get("dtype"))
        return together

    sources = node.all_input_nodes
    if operation(node) in _BY_CHANNEL:
        (vectors, groups), args = _BY_CHANNEL[operation(node)], arguments(node)
        for position in vectors:
            args[position] = args[position] and insert_before(node, _stacked, row, args[position])
        # All points' filters then read one image, in one wider convolution.
        if operation(node) is aten.conv2d and args[6] == 1 and "weight" not in depends[args[0]]:
            return node.target, *args
        if groups:
            args[groups] = insert_before(node, _for_each_point, row, args[groups])
        return node.target, wide(args[0]), *args[1:]
    if not all(s.target is _apart and s.meta["shape"][0] == node.meta["shape"][0] for s in sources):
        return None
    if operation(node) is aten.cat and arguments(node)[1] in (1, -3):
        return _concatenated, row, list(map(wide, node.args[0]))
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.kwargs
    if is_pointwise and all(s.meta["shape"][1] == node.meta["shape"][1] for s in sources):
        return node.target, *fx.node.map_arg(node.args, wide)
    return None


# Those that take `row` need it only so that they run for each call, under `vmap`.
def _side_by_side(row: Tensor, image: Tensor) -> Tensor:
    return out_of_vmap(image).permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)


def _apart(wide: Tensor) -> Tensor:
    return into_vmap(wide.unflatten(1, (vmap_size(), -1)), 1)


def _stacked(row: Tensor, tensor: Tensor) -> Tensor:
    return out_of_vmap(tensor).flatten(0, 1).contiguous()


def _for_each_point(row: Tensor, groups: int) -> int:
    return groups * vmap_size()


def _concatenated(row: Tensor, images: Sequence[Tensor]) -> Tensor:
    by_point = [image.permute(0, 2, 3, 1).unflatten(3, (vmap_size(), -1)) for image in images]
    return torch.cat(by_point, 4).flatten(3).permute(0, 3, 1, 2)
