"""Sums along rows or down columns, each in one visit to memory."""

from typing import Any

from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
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
)
from landscape_service.evaluate.native.memory import floats
from landscape_service.evaluate.native.products import PANEL, ROWS_AT_ONCE, Rows
from landscape_service.evaluate.path import Refusal

_SHIFTED_ROWS = 256


def log_sum_exp(logits: Tensor) -> Tensor:
    """Of each row of a matrix."""
    (count, length), found = logits.shape, floats(len(logits), 2)
    _softmax_terms(logits.contiguous(), count, length, Columns.of(length, 4 * LANES), found)
    return found[:, 0] + found[:, 1].log()


@kernel
def _softmax_terms(
    logits: Pointer, count: Value, length: Value, columns: Columns, found: Pointer
) -> None:
    for row, _ in shared_loop(count):
        start, highest, sums = (
            logits + row * length,
            columns.variables(LOWEST),
            columns.variables(0.0),
        )
        for index, lanes in columns.vectors(length):
            highest[lanes].set(at_least(highest[lanes], (start + index).load(lanes)))
        shift = across("fmax", highest.values())
        for index, lanes in columns.vectors(length):
            sums[lanes].add(exp((start + index).load(lanes) - shift))
        (found + row * 2).store(shift)
        (found + row * 2 + 1).store(across("fadd", sums.values()))


def mean_square(source: Tensor) -> Tensor:
    """Along the last axis, which is kept. It is the heart of an RMS norm."""
    length, found = source.shape[-1], floats(*source.shape[:-1], 1)
    _mean_square(source.contiguous(), found.numel(), length, Columns.of(length, PANEL), found)
    return found


def _sum_of_squares(row: Pointer, length: Value, columns: Columns, about: Value | float) -> Any:
    squares = columns.variables(0.0)
    for index, lanes in columns.vectors(length):
        centred = (row + index).load(lanes) - about
        squares[lanes].add(centred * centred)
    return across("fadd", squares.values())


@kernel
def _mean_square(
    source: Pointer, count: Value, length: Value, columns: Columns, found: Pointer
) -> None:
    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        for row in loop(stop, 1, first):
            squares = _sum_of_squares(source + row * length, length, columns, 0.0)
            (found + row).store(squares / length.as_float())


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
