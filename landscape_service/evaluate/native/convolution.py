"""Convolutions and pooling on channels-last images. Each ends with a formula of its result."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from landscape_service.core.grid import Integers
from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.formula import Formula, Output
from landscape_service.evaluate.native.language import (
    Columns,
    Value,
    Variable,
    loop,
    maximum,
    shared_loop,
)
from landscape_service.evaluate.native.memory import table
from landscape_service.evaluate.native.products import (
    PANEL,
    ROWS_AT_ONCE,
    Packed,
    accumulate,
    row_groups,
)
from landscape_service.evaluate.native.windows import (
    Pair,
    Window,
    Windows,
    channels_last,
    new_images,
)

_WINDOW_SUMS = 8  # Registers of them. The others hold weights and pixels.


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


def by_entry(weight: Tensor, bias: Tensor | None) -> Packed:
    """Depthwise filters, as one panel of [entries, channels]."""
    channels, panel = len(weight), weight.flatten(1).T.contiguous()
    bias = weight.new_zeros(channels) if bias is None else bias.contiguous()
    return Packed(panel, bias, len(panel), channels, Columns.of(channels, 2 * PANEL))


def by_channel(
    images: Tensor, filters: Packed | None, window: Window, formula: Formula, *operands: Tensor
) -> Tensor:
    """A depthwise convolution, or without `filters` the maximum of each window."""
    (count, channels, *image), outside = images.shape, -math.inf if filters is None else 0.0
    source = Windows.of(channels_last(images), window, places := window.places(image), outside)
    target, columns = new_images(count, channels, *places), Columns.of(channels, 2 * PANEL)
    output = Output.of(target, formula, operands)
    _by_channel(source, count * source.places, channels, columns, filters, output)
    return target


@kernel
def _by_channel(
    source: Windows,
    count: Value,
    channels: Value,
    columns: Columns,
    filters: Packed | None,
    output: Output,
) -> None:
    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        windows = source.after(first)
        for channel, lanes in columns.vectors(channels):
            for group in row_groups(0, stop - first, lanes, _WINDOW_SUMS):
                start = (filters.bias + channel).load(lanes) if filters else -math.inf
                found = [Variable(start, lanes) for _ in group]
                for entry in loop(source.entries):
                    weights = filters and (filters.panels + entry * channels + channel).load(lanes)
                    for row, total in zip(group, found, strict=True):
                        pixel = (windows.pixel(row, entry) + channel).load(lanes)
                        total.set(pixel * weights + total if filters else maximum(total, pixel))
                for row, total in zip(group, found, strict=True):
                    output.begin((first + row) * channels + channel, total)
        output.complete(first * channels, stop * channels)


def patch_filters(weight: Tensor, stride: Pair) -> Tensor:
    """A transposed convolution's, as those of a plain one that gives a patch for each pixel."""
    rest = [-size % step for size, step in zip(weight.shape[2:], stride, strict=True)]
    padded = functional.pad(weight, [0, rest[1], 0, rest[0]])
    by_phase = padded.reshape(
        *weight.shape[:2], -1, stride[0], padded.shape[3] // stride[1], stride[1]
    )
    return by_phase.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)


def unpatched(
    patches: Tensor, stride: Pair, crop: Sequence[Pair], formula: Formula, *operands: Tensor
) -> Tensor:
    """The patches side by side, less `crop` pixels at the two ends of each axis."""
    count, units, *places = patches.shape
    size = [n * step - sum(ends) for n, step, ends in zip(places, stride, crop, strict=True)]
    offsets, channels = _patch_offsets(patches.shape[1:], stride, crop), units // math.prod(stride)
    images = channels_last(patches), patches.shape[1:].numel()
    source = Windows(*images, offsets, math.prod(size), entries=1, outside=offsets)
    target, columns = new_images(count, channels, *size), Columns.of(channels, 2 * PANEL)
    output = Output.of(target, formula, operands)
    _by_channel(source, count * source.places, channels, columns, None, output)
    return target


@table
def _patch_offsets(shape: torch.Size, stride: Pair, crop: Sequence[Pair]) -> Integers:
    """As windows of one pixel, whose maximum is that pixel."""
    pixels = np.arange(0, shape.numel(), shape[0] // math.prod(stride))
    whole = pixels.reshape(*shape[1:], *stride).swapaxes(1, 2).reshape(shape[1] * stride[0], -1)
    kept = whole[tuple(slice(start, -end or None) for start, end in crop)].ravel()
    image, place = np.divmod(np.arange(len(kept) + ROWS_AT_ONCE), len(kept))
    return np.asarray(image * shape.numel() + kept[place])
