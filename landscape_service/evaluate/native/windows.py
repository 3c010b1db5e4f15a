"""Sliding windows over channels-last images, as tables of where each entry lies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from landscape_service.core.grid import Integers
from landscape_service.evaluate.native.language import Buffer, Count, Index, Pointer, Value, where
from landscape_service.evaluate.native.memory import floats, table
from landscape_service.evaluate.native.products import ROWS_AT_ONCE

Pair = Sequence[int]


class Window(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    @classmethod
    def of(cls, *settings: Pair) -> "Window":
        """From torch's arguments, in which one number may stand for two."""
        return cls(*((setting[0], setting[-1]) for setting in settings))

    def places(self, image: Pair) -> tuple[int, ...]:
        """How many it has along each axis."""
        return tuple(
            (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for length, size, stride, padding, dilation in zip(image, *self, strict=True)
        )


class Windows(NamedTuple):
    """Those of several images, in order."""

    images: Buffer
    image_size: Count
    table: Buffer
    """[places + ROWS_AT_ONCE, entries], so it runs on into the next images. -1 lies outside."""
    places: Count
    entries: Count
    outside: Buffer

    @classmethod
    def of(cls, images: Tensor, window: Window, places: Pair, outside: float = 0.0) -> "Windows":
        shape = images.shape[1:]
        offsets = _offsets(window, shape, places)
        padding = _filled(shape[0] * shape[2], outside)
        return cls(images, shape.numel(), offsets, math.prod(places), offsets.shape[1], padding)

    def after(self, first: Value) -> "Windows":
        """It has the next ROWS_AT_ONCE."""
        return self._replace(
            images=self.images + first // self.places * self.image_size,
            table=self.table + first % self.places * self.entries * 2,
        )

    def offset(self, window: Value, entry: Index) -> Value:
        found: Value = (self.table + window * self.entries * 2).integer(entry)
        return found

    def pixel(self, window: Value, entry: Index) -> Pointer:
        offset = self.offset(window, entry)
        found: Pointer = where(offset < 0, self.outside, self.images + offset)
        return found


@table
def _offsets(window: Window, shape: torch.Size, places: Pair) -> Integers:
    channels, height, width = shape
    rows, columns = (
        np.arange(count)[:, None] * stride + np.arange(size) * dilation - padding
        for count, size, stride, padding, dilation in zip(places, *window, strict=True)
    )
    image, place = np.divmod(np.arange(math.prod(places) + ROWS_AT_ONCE), math.prod(places))
    rows, columns = rows[place // places[1], :, None], columns[place % places[1], None]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = (image[:, None, None] * height + rows) * width + columns
    return np.where(is_inside, pixels * channels, -1).reshape(len(image), -1)


@table
def _filled(length: int, value: float) -> NDArray[np.float32]:
    return np.full(length, value, np.float32)


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def new_images(count: int, channels: int, height: int, width: int) -> Tensor:
    return floats(count, height, width, channels).permute(0, 3, 1, 2)
