"""Sums along rows or down columns, each in one visit to memory."""

import math
from typing import Any

import torch
from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.formula import Formula, Output
from landscape_service.evaluate.native.functions import LOWEST, exp
from landscape_service.evaluate.native.language import (
    LANES,
    Columns,
    Pointer,
    Value,
    Variable,
    across,
    at_least,
    at_most,
    intrinsic,
    loop,
    shared_loop,
    spread,
    vectors,
    when,
    where,
)
from landscape_service.evaluate.native.memory import LINE, floats
from landscape_service.evaluate.native.products import PANEL, ROWS_AT_ONCE, Rows
from landscape_service.evaluate.path import Refusal

_SHIFTED_ROWS = 256


def classify(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """In float64: the summed cross-entropy, the hits, and the labels that count."""
    rows = logits.movedim(1, -1).contiguous()
    if rows.shape[:-1] != labels.shape or not rows.shape[-1]:
        raise Refusal("the labels do not fit the outputs")
    (count, length), found = (labels.numel(), rows.shape[-1]), floats(3, labels.numel())
    columns = Columns.of(length, 4 * LANES)
    _classify(rows, labels.contiguous(), (count, length, ignored), columns, found)
    return found.sum(1, dtype=torch.float64)


@kernel
def _classify(
    logits: Pointer, labels: Pointer, sizes: list[Value], columns: Columns, found: Pointer
) -> None:
    count, length, ignored = sizes

    def scores(row: Pointer, label: Value) -> tuple[Value, Value]:
        highest, sums = columns.variables(-math.inf), columns.variables(0.0)
        for index, lanes in columns.vectors(length):
            highest[lanes].set(at_least(highest[lanes], (row + index).load(lanes)))
        top = across("fmax", highest.values())
        shift = at_most(at_least(top, LOWEST), -LOWEST)  # So only NaN makes the total NaN.
        for index, lanes in columns.vectors(length):
            sums[lanes].add(exp((row + index).load(lanes) - shift))
            for line in range(0, lanes, LINE):
                (row + length + index + line).prefetch()
        total, inside = across("fadd", sums.values()), at_most(at_least(label, 0), length - 1)
        chosen, hit = where(label.equals(inside), (row + inside).load(), math.nan), Variable(0.0)
        # A row with NaN is no hit, and of equal logits the first is the prediction.
        with when(chosen.equals(where(total.equals(total), top, total))):
            earlier = Variable(-math.inf)
            for index, lanes in vectors(label):
                earlier.set(at_least(earlier, across("fmax", [(row + index).load(lanes)])))
            hit.set(where(label > 0, where(earlier < chosen, 1.0, 0.0), 1.0))
        return intrinsic("log", total) - (chosen - top) + (top - top), hit

    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        for row in loop(stop, 1, first):
            label = labels.integer(row)
            for kind, value in enumerate([*scores(logits + row * length, label), 1.0]):
                (found + kind * count + row).store(where(label.equals(ignored), 0.0, value))


def mean_square(source: Tensor, formula: Formula, *operands: Tensor) -> Tensor:
    """Along the last axis, which is kept. It is the heart of an RMS norm."""
    length, found = source.shape[-1], floats(*source.shape[:-1], 1)
    output = Output.of(found, formula, operands)
    _mean_square(source.contiguous(), found.numel(), length, Columns.of(length, PANEL), output)
    return found


def _sum_of_squares(row: Pointer, length: Value, columns: Columns, about: Value | float) -> Any:
    squares = columns.variables(0.0)
    for index, lanes in columns.vectors(length):
        centred = (row + index).load(lanes) - about
        squares[lanes].add(centred * centred)
    return across("fadd", squares.values())


@kernel
def _mean_square(
    source: Pointer, count: Value, length: Value, columns: Columns, output: Output
) -> None:
    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        for row in loop(stop, 1, first):
            squares = _sum_of_squares(source + row * length, length, columns, 0.0)
            output.begin(row, spread(squares / length.as_float(), 1))
        output.complete(first, stop)


def layer_norm(
    source: Tensor, scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> Tensor:
    """Along the last axis."""
    length, target = source.shape[-1], floats(*source.shape)
    affine = [each if each is None else each.contiguous() for each in (scale, shift)]
    sizes = source.numel() // length, length, Columns.of(length, PANEL)
    _layer_norm(source.contiguous(), target, *sizes, *affine, float(epsilon))
    return target


@kernel
def _layer_norm(
    source: Pointer,
    target: Pointer,
    count: Value,
    length: Value,
    columns: Columns,
    scale: Pointer | None,
    shift: Pointer | None,
    epsilon: float,
) -> None:
    share = 1.0 / length.as_float()
    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        for row in loop(stop, 1, first):
            start, sums = source + row * length, columns.variables(0.0)
            for index, lanes in columns.vectors(length):
                sums[lanes].add((start + index).load(lanes))
            mean = across("fadd", sums.values()) * share
            variance = _sum_of_squares(start, length, columns, mean) * share
            gain = 1.0 / intrinsic("sqrt", variance + epsilon)
            for index, lanes in columns.vectors(length):
                value = ((start + index).load(lanes) - mean) * gain
                value = value * (scale + index).load(lanes) if scale else value
                value = value + (shift + index).load(lanes) if shift else value
                (target + row * length + index).store(value)


def batch_norm_terms(
    source: Tensor, scale: Tensor | None, shift: Tensor | None, epsilon: float, batches: int
) -> tuple[Tensor, ...]:
    """For BatchNorm in training, on several batches of one size that have been joined.

    Each sample's gain and offset, then each batch's mean and unbiased variance.
    """
    count, channels, *image = source.shape
    if count % batches or not source.numel():
        raise Refusal("a BatchNorm layer's input does not divide into the batches")
    terms, statistics = floats(2, count, channels, *[1] * len(image)), floats(2, batches, channels)
    sizes = batches, count // batches, source.numel() // (batches * channels), channels
    affine = [each if each is None else each.contiguous() for each in (scale, shift)]
    rows, columns = source.movedim(1, -1).contiguous(), Columns.of(channels, PANEL)
    _batch_norm_terms(rows, sizes, columns, *affine, float(epsilon), terms, statistics)
    return *terms.unbind(), *statistics.unbind()


def _moments(rows: Rows, count: Value, lanes: int) -> tuple[Value, Value]:
    """The mean, and the sum of squares about it. A large mean does not cancel them."""
    mean, deviations = Variable(rows.start.load(lanes)), Variable(0.0, lanes)
    for first in loop(count, _SHIFTED_ROWS):
        sums, squares = Variable(0.0, lanes), Variable(0.0, lanes)
        for row in loop(seen := at_most(first + _SHIFTED_ROWS, count), 1, first):
            sums.add(centred := rows.at(row).load(lanes) - mean)
            squares.add(centred * centred)
        mean.add(step := sums / seen.as_float())
        deviations.add(squares - sums * step)
    return mean, deviations


@kernel
def _batch_norm_terms(
    source: Pointer,
    sizes: list[Value],
    columns: Columns,
    scale: Pointer | None,
    shift: Pointer | None,
    epsilon: float,
    terms: Pointer,
    statistics: Pointer,
) -> None:
    batches, samples, count, channels = sizes
    for batch, _ in shared_loop(batches):
        for channel, lanes in columns.vectors(channels):
            rows = Rows(source + channel, channels).after(batch * count)
            mean, deviations = _moments(rows, count, lanes)
            gain = 1.0 / intrinsic("sqrt", deviations / count.as_float() + epsilon)
            gain = gain * (scale + channel).load(lanes) if scale else gain
            offset = ((shift + channel).load(lanes) if shift else 0.0) - mean * gain
            for kind, value in enumerate([mean, deviations / (count - 1).as_float()]):
                Rows(statistics + channel, channels).at(batches * kind + batch).store(value)
            for sample in loop((batch + 1) * samples, 1, batch * samples):
                for kind, value in enumerate([gain, offset]):
                    Rows(terms + channel, channels).at(batches * samples * kind + sample).store(
                        value
                    )
