"""Winograd's F(4x4, 3x3) for wide convolutions on a CPU: a quarter of the multiplications.

Each 6 x 6 tile of an image, and each filter, becomes its values at 6 x 6 points, where convolving
is multiplying (Lavin and Gray 2016). Every step is a matrix product.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, fx

from landscape_service.core.grid import Floats
from landscape_service.evaluate.tracer.graphs import (
    arguments,
    aten,
    insert_before,
    prune,
    substitute,
)

_POINTS = 0, 1, -1, 0.5, -2  # With infinity, the six that round least.
_TILE, _WINDOW = 4, 6
_LEAST_CHANNELS = 64
_LEAST_TILES = 32  # Fewer do not repay reading the filters, which are four times as large.
_TILES_AT_ONCE = 128


def suits(image: Sequence[int], weight: Sequence[int]) -> bool:
    """Whether the channels are many enough to repay transforms that grow with the image."""
    if len(image) != 4 or tuple(weight[1:]) != (image[1], 3, 3) or min(image[2:]) < _TILE:
        return False
    return min(weight[:2]) >= max(_LEAST_CHANNELS, 4 * max(image[2:]))


def use_winograd(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is not aten.conv2d.default or node.meta.get("dtype") != torch.float32:
            continue
        source, weight, bias, stride, padding, dilation, _ = arguments(node)
        image, filters = (each.meta.get("shape", ()) for each in (source, weight))
        is_plain = {*stride, *padding, *dilation} == {1} and suits(image, filters)
        if is_plain and image[0] * _tiles(image) >= _LEAST_TILES:
            node.meta["fresh"] = True
            substitute(node, convolve, source, insert_before(node, at_points, weight), bias)
    prune(graph)


def _tiles(image: Sequence[int]) -> int:
    return -(-image[2] // _TILE) * -(-image[3] // _TILE)


def _powers(count: int) -> Floats:
    """Evaluates a polynomial with so many coefficients at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def at_points(weight: Tensor) -> Tensor:
    """[36, inputs, outputs], with the points along the width first."""
    both = torch.from_numpy(np.kron(_powers(3), _powers(3))).to(weight)
    return (both @ weight.permute(3, 2, 1, 0).reshape(9, -1)).view(36, -1, len(weight))


@cache
def _transforms(length: int) -> tuple[Tensor, Tensor]:
    """From one padded axis to the points of all its tiles, and back."""
    tiles = -(-length // _TILE)
    there = np.zeros((_WINDOW, tiles, _TILE * tiles + 2), np.float32)
    back = np.zeros((_TILE * tiles, _WINDOW, tiles), np.float32)
    for tile, start in enumerate(range(0, length, _TILE)):
        there[:, tile, start : start + _WINDOW] = np.linalg.inv(_powers(_WINDOW)).T
        back[start : start + _TILE, :, tile] = _powers(_TILE).T
    unpadded = torch.from_numpy(there[..., 1 : length + 1].copy())
    return unpadded.flatten(0, 1), torch.from_numpy(back[:length]).flatten(1)


def convolve(images: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Channels-last, a few samples at a time."""
    count, _, height, width = images.shape
    result = images.new_empty(count, height, width, filters.shape[2])
    step = max(1, _TILES_AT_ONCE // _tiles(images.shape))
    for some, place in zip(images.split(step), result.split(step), strict=True):
        found = _convolved(some.permute(2, 3, 0, 1), filters).permute(2, 0, 1, 3)
        torch.add(found, 0 if bias is None else bias, out=place)
    return result.permute(0, 3, 1, 2)


def _convolved(images: Tensor, filters: Tensor) -> Tensor:
    """Of [height, width, samples, channels]."""
    height, width, count, channels = images.shape
    (down, up), (across, back) = _transforms(height), _transforms(width)
    rows = torch.bmm(across.expand(height, -1, -1), images.reshape(height, width, -1))
    tiles = torch.bmm(down.expand(_WINDOW, -1, -1), rows.view(height, _WINDOW, -1).transpose(0, 1))
    products = torch.bmm(tiles.view(36, -1, channels), filters).view(_WINDOW, len(down), -1)
    rows = products.new_empty(height, _WINDOW, products.shape[2])
    for product, place in zip(products, rows.unbind(1), strict=True):
        torch.mm(up, product, out=place)
    found = torch.bmm(back.expand(height, -1, -1), rows.view(height, len(across), -1))
    return found.view(height, width, count, -1)
