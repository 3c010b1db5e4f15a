"""Convolutions and pooling on channels-last images. Each ends with a formula of its result."""

import math
from functools import reduce

from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.formula import IDENTITY, Formula, Output
from landscape_service.evaluate.native.language import (
    Columns,
    Pointer,
    Value,
    Variable,
    loop,
    maximum,
    shared_loop,
)
from landscape_service.evaluate.native.memory import floats
from landscape_service.evaluate.native.products import (
    ROWS_AT_ONCE,
    Packed,
    accumulate,
    linear,
    packed,
    row_groups,
)
from landscape_service.evaluate.native.windows import (
    Pair,
    Window,
    Windows,
    channels_last,
    new_images,
)


def direct(
    images: Tensor, filters: Packed, window: Window, formula: Formula, *operands: Tensor
) -> Tensor:
    """A matrix product whose rows are read from the windows where they lie."""
    places = window.places(images.shape[2:])
    if not window.padding[1] and window.dilation[1] == 1:  # Each row of a window is in one piece.
        window = window._replace(size=(window.size[0], 1))
    source = Windows.of(channels_last(images), window, places)
    target = new_images(images.shape[0], filters.units, *places)
    count = images.shape[0] * source.places
    _direct(source, count, filters, Output.of(target, formula, operands))
    return target


@kernel
def _direct(
    source: Windows,
    count: Value,
    filters: Packed,
    output: Output,
) -> None:
    length, units = filters.depth // source.entries, filters.units
    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        windows = source.after(first)
        for unit, lanes in filters.columns.vectors(units):
            for group in row_groups(0, stop - first, lanes):
                sums = [Variable((filters.bias + unit).load(lanes)) for _ in group]
                for entry in loop(source.entries):
                    pieces = [windows.pixel(row, entry) for row in group]
                    accumulate(sums, pieces, filters.panel(unit, entry * length), length)
                for row, total in zip(group, sums, strict=True):
                    output.begin((first + row) * units + unit, total)
        output.complete(first * units, stop * units)


def packed_transposed(weight: Tensor, bias: Tensor | None) -> Packed:
    repeated = None if bias is None else bias.repeat(weight.shape[2:].numel())
    return packed(weight.permute(2, 3, 1, 0).flatten(0, 2), repeated)


def transposed(images: Tensor, filters: Packed, size: Pair) -> Tensor:
    """Where the stride is the filter's size, so that each pixel becomes a patch of its own."""
    count, _, height, width = images.shape
    patches = linear(images.permute(0, 2, 3, 1), filters, IDENTITY).unflatten(3, (size[0], -1))
    rows: Tensor = patches.transpose(2, 3).reshape(count, height * size[0], width * size[1], -1)
    return rows.permute(0, 3, 1, 2)


def by_entry(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Depthwise filters as [entries + 1, channels], with the bias last."""
    rows = floats(weight[0].numel() + 1, len(weight))
    rows[:-1], rows[-1] = weight.flatten(1).T, 0.0 if bias is None else bias
    return rows


def by_channel(
    images: Tensor, filters: Tensor | None, window: Window, formula: Formula, *operands: Tensor
) -> Tensor:
    """A depthwise convolution, or without `filters` the maximum of each window."""
    (count, channels, *image), outside = images.shape, -math.inf if filters is None else 0.0
    source = Windows.of(channels_last(images), window, places := window.places(image), outside)
    target, entries = new_images(count, channels, *places), range(source.entries)
    sizes = count * source.places, channels, Columns.of(channels), entries
    _by_channel(source, *sizes, filters, Output.of(target, formula, operands))
    return target


@kernel
def _by_channel(
    source: Windows,
    count: Value,
    channels: Value,
    columns: Columns,
    entries: range,
    filters: Pointer | None,
    output: Output,
) -> None:
    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        windows = source.after(first)
        for channel, lanes in columns.vectors(channels):
            rows = [*entries, len(entries)]
            weights = filters and [(filters + channels * row + channel).load(lanes) for row in rows]
            for row in loop(stop - first):
                pixels = [(windows.pixel(row, entry) + channel).load(lanes) for entry in entries]
                if weights:
                    found = sum(map(Value.__mul__, pixels, weights), weights[-1])
                else:
                    found = reduce(maximum, pixels)
                output.begin((first + row) * channels + channel, found)
        output.complete(first * channels, stop * channels)
