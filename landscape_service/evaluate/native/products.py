"""Matrix products, a few rows by two registers' width of columns at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.formula import Formula, Output
from landscape_service.evaluate.native.language import (
    LANES,
    Buffer,
    Columns,
    Count,
    Index,
    Pointer,
    Value,
    Variable,
    at_most,
    loop,
    shared_loop,
)
from landscape_service.evaluate.native.memory import floats

PANEL = 2 * LANES
ROWS_AT_ONCE = 48
_SUMS = 12  # Registers of them. That leaves four of AVX2's for the factors.


class Packed(NamedTuple):
    """A layer's weights in the order in which a product reads them."""

    panels: Buffer
    """[panels, depth, PANEL]"""
    bias: Buffer
    depth: Count
    units: Count
    columns: Columns

    def panel(self, unit: Index, start: Index = 0) -> "Rows":
        """The one that begins with `unit`, from some depth on."""
        return Rows(self.panels + unit * self.depth + start * PANEL, PANEL)


class Rows(NamedTuple):
    start: Buffer
    stride: Count

    def at(self, row: Index) -> Pointer:
        found: Pointer = self.start + row * self.stride
        return found

    def after(self, row: Index) -> "Rows":
        return Rows(self.at(row), self.stride)


def packed(weight: Tensor, bias: Tensor | None) -> Packed:
    """Of a weight that is [units, channels, ...]. Along the depth, channels come last."""
    units, channels, *window = weight.shape
    weight = weight.reshape(units, channels, entries := math.prod(window))
    panels = floats(-(-units // PANEL), entries * channels, PANEL)
    _pack(weight, weight.stride(), (units, channels, entries), panels)
    bias = floats(units).zero_() if bias is None else bias.expand(units).contiguous()
    return Packed(panels, bias, entries * channels, units, Columns.of(units, PANEL))


@kernel
def _pack(weight: Pointer, strides: list[Value], shape: list[Value], panels: Pointer) -> None:
    units, channels, entries = shape
    for first, stop in shared_loop(units, PANEL):
        for entry in loop(entries):
            rows = Rows(weight + entry * strides[2], strides[0])
            place = panels + (first * entries + entry * PANEL) * channels
            transpose(rows, first, stop, channels, place, strides[1])


def transpose(
    rows: Rows, first: Value, stop: Value, depth: Value, panel: Pointer, step: Index = 1
) -> None:
    """Into a panel, in which the last row fills the lanes that are left over."""
    for lane in loop(PANEL, 4):
        sources = [rows.at(at_most(first + lane + each, stop - 1)) for each in range(4)]
        for k in loop(depth):
            for each, source in enumerate(sources):
                (panel + lane + k * PANEL + each).store((source + k * step).load())


def row_groups(first: Index, stop: Value, lanes: int, sums: int = _SUMS) -> Iterator[list[Value]]:
    """As many as the registers hold sums for. The last row fills up the last group."""
    count = sums // -(-lanes // LANES)
    for start in loop(stop, count, first):
        yield [at_most(start + each, stop - 1) for each in range(count)]


def accumulate(
    sums: Sequence[Variable], sources: Sequence[Pointer], right: Rows, depth: Value, step: int = 1
) -> None:
    """Add each source's product with `right`. Its entries lie `step` apart."""
    for k in loop(depth):
        factors = right.at(k).load(sums[0].lanes)
        for total, source in zip(sums, sources, strict=True):
            total.add(factors * (source + k * step).load())


def products(
    source: Rows,
    weights: Packed,
    rows: Value,
    part: tuple[Value, Value] | None = None,
    prefetch: Callable[[Value, Value], None] = lambda row, unit: None,
) -> Iterator[tuple[Value, Value, Value]]:
    """Each vector of the result, after its row and its unit.

    With the start and the length of a `part` of the weights' depth, the bias is left out.
    """
    start, depth = part or (0, weights.depth)
    for unit, lanes in weights.columns.vectors(weights.units):
        panel = weights.panel(unit, start)
        for group in row_groups(0, rows, lanes):
            for row in group:
                prefetch(row, unit)
            bias = 0.0 if part else (weights.bias + unit).load(lanes)
            sums = [Variable(bias, lanes) for _ in group]
            accumulate(sums, list(map(source.at, group)), panel, depth)
            yield from ((row, unit, total) for row, total in zip(group, sums, strict=True))


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def linear(source: Tensor, weights: Packed, formula: Formula, *operands: Tensor) -> Tensor:
    """`formula` takes the product first."""
    rows = dense_rows(source.reshape(-1, weights.depth))
    target = floats(*source.shape[:-1], weights.units)
    output = Output.of(target, formula, operands)
    _linear(Rows(rows, rows.stride(0)), rows.shape[0], weights, output)
    return target


@kernel
def _linear(source: Rows, rows: Value, weights: Packed, output: Output) -> None:
    def prefetch(first: Value, row: Value, unit: Value) -> None:
        output.prefetch((first + row) * weights.units + unit)
        (source.at(first + row + ROWS_AT_ONCE) + at_most(unit, weights.depth - 1)).prefetch()

    for first, stop in shared_loop(rows, ROWS_AT_ONCE):
        given = source.after(first), weights, stop - first
        for row, unit, value in products(*given, prefetch=partial(prefetch, first)):
            output.begin((first + row) * weights.units + unit, value)
        output.complete(first * weights.units, stop * weights.units)
