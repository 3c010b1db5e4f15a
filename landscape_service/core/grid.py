"""The points of a sweep, and the one way to address them.

A *cell* is the number of a grid point. Cells count through one storage chunk after another, so a
sorted array of them splits into chunks without a search. A *tile* is any array of cells. A line is
a grid with one column, and a grid with no axis has one point.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from landscape_service.core.errors import JobError

Integers = NDArray[np.int64]
Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]

MAX_POINTS = 2_000_000_000
SAME_PLACE = 1e-6
"""A fraction of a step. Coordinates that are closer than this differ only by rounding."""


@dataclass(frozen=True)
class Axis:
    """Evenly spaced coordinates from `min` to `max`, both included."""

    min: float
    max: float
    points: int

    @property
    def step(self) -> float:
        """The distance between neighbouring points, or zero if there is only one."""
        return abs(self.max - self.min) / (self.points - 1) if self.points > 1 else 0.0

    def has_node(self, at: float) -> bool:
        """Whether one of the axis's points lies at this coordinate."""
        index = np.clip(round((at - self.min) / (self.step or 1)), 0, self.points - 1)
        return bool(abs(self.at(np.array(index)) - at) <= SAME_PLACE * self.step)

    def at(self, index: Integers) -> Floats:
        """`np.linspace(min, max, points)[index]`, without building the whole axis."""
        if self.points == 1:
            return np.full(index.shape, float(self.min))
        step = (self.max - self.min) / (self.points - 1)
        return np.where(index == self.points - 1, self.max, index * step + self.min)


@dataclass(frozen=True)
class Grid:
    """The points of up to two axes, and their division into storage chunks."""

    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        require_size(self.size)
        for name, axis in zip(self.dimensions, self.axes, strict=True):
            if axis.points < 1:
                raise JobError(f"grid.{name} needs at least one point, not {axis.points}.")
            if not math.isfinite(axis.max - axis.min):
                raise JobError(f"grid.{name} needs a finite min and max.")
            if axis.min > axis.max or (axis.min == axis.max and axis.points > 1):
                raise JobError(
                    f"grid.{name}: min ({axis.min:g}) must be below max ({axis.max:g}). "
                    "Swap them if the range is reversed."
                )

    @property
    def dimensions(self) -> tuple[str, ...]:
        return ("x", "y")[: len(self.axes)]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns. An axis that is absent counts as 1."""
        rows, columns, *_ = *(axis.points for axis in self.axes), 1, 1
        return rows, columns

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def chunk_shape(self) -> tuple[int, int]:
        """A chunk's height and width: powers of two, as square as the grid allows."""
        chunk_bits = 18 if self.size > 1 << 22 else 16  # A large grid has larger chunks.
        row_bits, column_bits = ((length - 1).bit_length() for length in self.shape)
        width_bits = min(column_bits, max(chunk_bits // 2, chunk_bits - row_bits))
        height_bits = min(row_bits, chunk_bits - width_bits)
        return 1 << height_bits, 1 << width_bits

    @property
    def chunk_size(self) -> int:
        return math.prod(self.chunk_shape)

    @cached_property
    def chunk_counts(self) -> tuple[int, int]:
        """How many chunks there are down and across."""
        rows, columns = self.shape
        height, width = self.chunk_shape
        return math.ceil(rows / height), math.ceil(columns / width)

    @property
    def chunks(self) -> range:
        """The numbers of all the chunks."""
        return range(math.prod(self.chunk_counts))

    def window(self, chunk: int) -> tuple[slice, slice]:
        """The rows and columns that a chunk covers."""
        down, across = divmod(chunk, self.chunk_counts[1])
        height, width = self.chunk_shape
        return (
            slice(down * height, min((down + 1) * height, self.shape[0])),
            slice(across * width, min((across + 1) * width, self.shape[1])),
        )

    def points_in(self, chunk: int) -> int:
        """How many of a chunk's cells lie inside the grid."""
        return math.prod(int(span.stop - span.start) for span in self.window(chunk))

    def cells(self, rows: Integers, columns: Integers) -> Integers:
        """The cells at these indices, which broadcast against each other."""
        height, width = self.chunk_shape
        down = rows // height * self.chunk_counts[1] * self.chunk_size + rows % height * width
        return down + (columns // width * self.chunk_size + columns % width)

    def indices(self, cells: Integers) -> tuple[Integers, Integers]:
        """The row and the column of each cell. Shifts and masks divide by the powers of two."""
        height, width = self.chunk_shape
        chunk = cells >> (self.chunk_size.bit_length() - 1)
        down = chunk // self.chunk_counts[1]
        across = chunk - down * self.chunk_counts[1]
        row = (cells >> (width.bit_length() - 1)) & (height - 1)
        return down * height + row, across * width + (cells & (width - 1))

    def coordinates(self, cells: Integers) -> Floats:
        """The coordinates of cells, with one row per cell and one column per axis."""
        along = [axis.at(i) for axis, i in zip(self.axes, self.indices(cells), strict=False)]
        return np.stack(along).T if along else np.empty((len(cells), 0))

    def runs(self, cells: Integers) -> Iterator[tuple[int, slice]]:
        """Each stretch of `cells` that lies in one chunk, after that chunk's number."""
        if not len(cells):
            return
        chunk = cells >> (self.chunk_size.bit_length() - 1)
        changes = np.flatnonzero(chunk[1:] != chunk[:-1]) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(cells)]):
            yield int(chunk[start]), slice(start, stop)

    def describe(self, cell: int) -> str:
        """A cell's place for a message, such as `x = 0.5, y = -1`."""
        point = self.coordinates(np.array([cell]))[0]
        parts = (f"{n} = {v:.10g}" for n, v in zip(self.dimensions, point, strict=True))
        return ", ".join(parts) or "the model's own weights"


def require_size(points: int) -> None:
    """Refuse a grid with too many points."""
    if points > MAX_POINTS:
        raise JobError(
            f"The grid has {points:,} points, and the limit is {MAX_POINTS:,}. Use fewer points."
        )


def level_with(shape: tuple[int, ...], nodes: int) -> int:
    """The number of the first level that has this many nodes along each axis, or all of them."""
    least = np.minimum(shape, nodes)
    sizes = (list(map(len, level)) for level in levels(shape))
    return next(number for number, size in enumerate(sizes) if (size >= least).all())


def nodes_with(shape: tuple[int, ...], nodes: int) -> tuple[Integers, ...]:
    """The indices on each axis of the level that `level_with` chooses."""
    return next(itertools.islice(levels(shape), level_with(shape, nodes), None))


def levels(shape: tuple[int, ...]) -> Iterator[tuple[Integers, ...]]:
    """Nested subgrids from the corners to the whole grid, as the indices kept on each axis.

    Each level halves every gap of the one before, so any size works.
    """
    nodes = tuple(np.unique([0, length - 1]) for length in shape)
    yield nodes
    while tuple(map(len, nodes)) != shape:
        nodes = tuple(np.union1d(kept, (kept[:-1] + kept[1:]) // 2) for kept in nodes)
        yield nodes
