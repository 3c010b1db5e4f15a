"""Winograd's convolution, which for 3 x 3 filters takes a quarter of the multiplications.

Along each axis, six pixels and a filter become their values at six points, where convolving is
multiplying (Lavin and Gray 2016).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.grid import Floats
from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.formula import Formula, Output
from landscape_service.evaluate.native.language import (
    LANES,
    Columns,
    Pointer,
    Value,
    loop,
    shared_loop,
    when,
)
from landscape_service.evaluate.native.memory import Scratch
from landscape_service.evaluate.native.products import (
    PANEL,
    ROWS_AT_ONCE,
    Packed,
    Rows,
    packed,
    products,
)
from landscape_service.evaluate.native.windows import (
    Pair,
    Window,
    Windows,
    channels_last,
    new_images,
)

_NEAR, _FAR = 0.625, 1.5  # With their negatives, 0 and infinity: points that round little.
_POINTS = np.array([0, _NEAR, -_NEAR, _FAR, -_FAR])
_WIDEST = 5
_LEAST_CHANNELS = 8
_LEAST_GAIN = 1.5
_CACHED_FILTERS = 1 << 16  # Entries. Each reading of larger ones should serve more tiles.


def _span(size: int) -> int:
    """The pixels that a tile reads along an axis where the filter has this size."""
    return 1 if size == 1 else len(_POINTS) + 1


@cache
def _tile(size: Pair) -> tuple[int, ...]:
    return tuple(_span(each) - each + 1 for each in size)


@lru_cache(256)
def _tiles(places: Pair, size: Pair) -> tuple[int, ...]:
    return tuple(-(-length // each) for length, each in zip(places, _tile(size), strict=True))


def suits(result: Sequence[int], weight: Sequence[int]) -> bool:
    """Whether it saves enough to repay the transforms, given the shapes."""
    size, places = weight[2:], result[2:]
    if max(size) > _WIDEST or min(weight[:2]) < _LEAST_CHANNELS:
        return False
    multiplications = math.prod(_tiles(places, size)) * math.prod(map(_span, size))
    return math.prod(places) * math.prod(size) >= _LEAST_GAIN * multiplications


def _evaluation(size: int) -> Floats:
    """Of a filter at the points, each divided by the product of its distances from the others."""
    if size == 1:
        return np.ones((1, 1))
    distances = (_POINTS[:, None] - _POINTS + np.eye(len(_POINTS))).prod(1)
    return np.vstack([np.vander(_POINTS, size, True) / distances[:, None], np.eye(size)[-1]])


@cache
def _both_evaluations(size: Pair) -> Tensor:
    return torch.from_numpy(np.kron(*map(_evaluation, size))).float()


def at_points(weight: Tensor, bias: Tensor | None) -> Packed:
    filters = packed(weight, bias)
    both = _both_evaluations(weight.shape[2:])
    panels = both @ filters.panels.view(-1, both.shape[1], weight.shape[1] * PANEL)
    return filters._replace(panels=panels, depth=len(both) * weight.shape[1])


def _to_points(pixels: Sequence[Value], _: int) -> list[Value]:
    def at_an_end(low: Value, middle: Value, high: Value) -> Value:
        found: Value = high + middle * -(_NEAR**2 + _FAR**2) + low * (_NEAR * _FAR) ** 2
        return found

    inner = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = (pixels[start + 2] + pixels[start] * -(other**2) for start in (2, 1))
        inner += [even + odd * point, even + odd * -point]
    return [at_an_end(*pixels[::2]), *inner, at_an_end(*pixels[1::2])]


def _to_pixels(values: Sequence[Value], count: int) -> list[Value]:
    zero, near, minus_near, far, minus_far, infinity = values
    by_parity = (near + minus_near, far + minus_far), (near - minus_near, far - minus_far)
    pixels = [zero + by_parity[0][0] + by_parity[0][1]]
    for power in range(1, count):
        from_near, from_far = by_parity[power % 2]
        start = from_near * _NEAR**power
        pixels.append((infinity + start if power == count - 1 else start) + from_far * _FAR**power)
    return pixels


def _along_both_axes(
    transform: Callable[[Sequence[Value], int], list[Value]],
    read: Callable[[Value, int], Value],
    write: Callable[[int, Value, Value], None],
    shapes: tuple[Pair, Pair],
    between: Pointer,
    lanes: int,
) -> None:
    """From a tile of the first shape to one of the second. Loops keep it quick to compile."""
    (height, width), (new_height, new_width) = shapes

    def transformed(values: list[Value], count: int) -> list[Value]:
        return transform(values, count) if values[1:] else values

    for row in loop(height):
        values = transformed([read(row, column) for column in range(width)], new_width)
        for column, value in enumerate(values):
            (between + row * LANES + column * height * LANES).store(value)
    for index in loop(new_width):
        start = between + index * (height * LANES)
        values = [(start + each * LANES).load(lanes) for each in range(height)]
        for each, value in enumerate(transformed(values, new_height)):
            write(each, index, value)


def convolve(
    images: Tensor, filters: Packed, window: Window, formula: Formula, *operands: Tensor
) -> Tensor:
    (count, channels, *image), size = images.shape, window.size
    places, span, tile = window.places(image), tuple(map(_span, size)), _tile(size)
    target, tiles = new_images(count, filters.units, *places), _tiles(places, size)
    source = Windows.of(channels_last(images), Window(span, tile, window.padding, (1, 1)), tiles)
    found = Windows.of(target, Window(tile, tile, (0, 0), (1, 1)), tiles)
    at_once = ROWS_AT_ONCE // (4 if filters.depth * filters.units < _CACHED_FILTERS else 1)
    memory = Scratch.of(source.entries * (at_once * (channels + filters.units) + LANES))
    sizes, columns = (count * source.places, at_once, channels), Columns.of(channels)
    output = Output.of(target, formula, operands)
    _convolve(source, found, sizes, list(map(range, size)), columns, filters, memory, output)
    return target


@kernel
def _convolve(
    source: Windows,
    target: Windows,
    sizes: list[Value],
    taps: list[range],
    columns: Columns,
    filters: Packed,
    memory: Scratch,
    output: Output,
) -> None:
    (count, at_once, channels), size, units = sizes, tuple(map(len, taps)), filters.units
    span, tile = tuple(map(_span, size)), _tile(size)
    points, between = math.prod(span), memory.own_row()
    inputs = Rows(between + points * LANES, channels * points)
    outputs = Rows(inputs.at(at_once), units * points)
    unit_columns = Columns(LANES, filters.columns.rest % LANES, has_whole=True)

    def spread_out(windows: Windows, index: Value, channel: Value, lanes: int) -> None:
        place = inputs.at(index) + channel
        _along_both_axes(
            _to_points,
            lambda y, x: (windows.pixel(index, y * span[1] + x) + channel).load(lanes),
            lambda y, x, value: (place + x * channels + y * span[1] * channels).store(value),
            (span, span),
            between,
            lanes,
        )

    def gather(windows: Windows, image: Value, index: Value, unit: Value, lanes: int) -> None:
        place, bias = outputs.at(index) + unit, (filters.bias + unit).load(lanes)

        def finish(y: int, x: Value, value: Value) -> None:
            with when((pixel := windows.offset(index, x + y * tile[1])) > -1):
                offset = image + unit + pixel
                (target.images + offset).store(output.finished(offset, value + bias))

        def read(y: Value, x: int) -> Value:
            return Rows(place, units).at(y * span[1] + x).load(lanes)

        _along_both_axes(_to_pixels, read, finish, (span, tile), between, lanes)

    for first, stop in shared_loop(count, at_once):
        given, found = source.after(first), target.after(first)
        for index in loop(stop - first):
            for channel, lanes in columns.vectors(channels):
                spread_out(given, index, channel, lanes)
        for point in loop(points):
            left = inputs._replace(start=inputs.start + point * channels)
            part = point * channels, channels
            for row, unit, value in products(left, filters, stop - first, part):
                (outputs.at(row) + point * units + unit).store(value)
        image = first // target.places * target.image_size
        for index in loop(stop - first):
            for unit, lanes in unit_columns.vectors(units):
                gather(found, image, index, unit, lanes)
