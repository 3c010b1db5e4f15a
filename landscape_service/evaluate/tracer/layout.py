"""Rewrites that put channels last in memory, where convolutions and pooling are faster."""

import torch
from torch import Tensor, fx

from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    dependencies,
    insert_before,
    operation,
    passed_arguments,
    prune,
    substitute,
)
from landscape_service.torch_internals import OpOverload

# For each operation on signals: that on images, and by the position of each list of sizes (such as
# the stride or the padding) the value that it gets for the height.
_AS_2D: dict[fx.node.Target, tuple[OpOverload, dict[int, int]]] = {
    aten.conv1d.default: (aten.conv2d.default, {3: 1, 4: 0, 5: 1}),
    aten.max_pool1d.default: (aten.max_pool2d.default, {1: 1, 2: 1, 3: 0, 4: 1}),
    aten.avg_pool1d.default: (aten.avg_pool2d.default, {1: 1, 2: 1, 3: 0}),
    aten.batch_norm.default: (aten.batch_norm.default, {}),
}
_IMAGE_CONVOLUTIONS = {aten.conv2d, aten.conv_transpose2d}


def _rank(node: fx.Node) -> int:
    return len(node.meta.get("shape", ()))


def signals_as_images(graph: fx.Graph) -> None:
    """Runs the layers of a 1-D convolutional network on images with a height of one.

    Torch has a channels-last layout only for images.
    """
    layers = [node for node in graph.nodes if node.target in _AS_2D and _rank(node) == 3]
    if any(operation(layer) is aten.conv1d for layer in layers):
        for layer in layers:
            _replace_with_2d(layer)
    prune(graph)


def _replace_with_2d(layer: fx.Node) -> None:
    """Replaces one layer with its 2-D form, between nodes that add and remove the height."""
    target, for_height = _AS_2D[layer.target]
    args = arguments(layer)
    for position, size in for_height.items():
        if args[position]:  # An empty stride stands for the size of the window.
            args[position] = [size, *args[position]]
    args[0] = _as_image(args[0], before=layer)
    if operation(layer) is aten.conv1d:
        args[1] = _as_image(args[1], before=layer)
    image = insert_before(layer, target, *args)
    image.meta.update(layer.meta, shape=_image_shape(layer))
    substitute(layer, aten.squeeze.dim, image, 2)


def _as_image(signal: fx.Node, before: fx.Node) -> fx.Node:
    """Adds a node that gives `signal` a height of one."""
    image = insert_before(before, aten.unsqueeze.default, signal, 2)
    image.meta.update(shape=_image_shape(signal), dtype=signal.meta.get("dtype"))
    return image


def _image_shape(signal: fx.Node) -> torch.Size:
    *leading, length = signal.meta["shape"]
    return torch.Size([*leading, 1, length])


def use_channels_last(graph: fx.Graph) -> None:
    """Puts channels last in each 2-D convolution's weight, and in its input if that does not move.

    A convolution takes the layout of its weight, and the layers after it keep it.
    """
    depends = dependencies(graph)
    for node in list(graph.nodes):
        if operation(node) not in _IMAGE_CONVOLUTIONS or _rank(node) != 4:
            continue
        args = passed_arguments(node)
        input_moves = "weight" in depends[args[0]]
        positions = (1,) if input_moves else (0, 1)
        for position in positions:
            converted = insert_before(node, _channels_last, args[position])
            converted.meta["shape"] = args[position].meta.get("shape")
            node.update_arg(position, converted)


def _channels_last(tensor: Tensor) -> Tensor:
    # Spelled out, since vmap knows no other memory format.
    inner = tensor.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    return inner.permute(0, 3, 1, 2)
