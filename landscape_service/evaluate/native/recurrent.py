"""Recurrent layers. A few samples go through all the steps while their gates stay in the cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from landscape_service.evaluate.native.compiling import kernel
from landscape_service.evaluate.native.functions import aten, sigmoid, tanh
from landscape_service.evaluate.native.language import (
    Buffer,
    Columns,
    Count,
    Pointer,
    Value,
    loop,
    shared_loop,
    where,
)
from landscape_service.evaluate.native.memory import Scratch, floats
from landscape_service.evaluate.native.products import (
    PANEL,
    ROWS_AT_ONCE,
    Packed,
    Rows,
    dense_rows,
    packed,
    products,
)

_Cell = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]
"""From the input's and the state's part of each gate, and the states, to the next states."""


def _lstm(
    given: Sequence[Value], recalled: Sequence[Value], states: Sequence[Value]
) -> list[Value]:
    admit, keep, proposal, show = map(Value.__add__, given, recalled)
    memory = sigmoid(keep) * states[1] + sigmoid(admit) * tanh(proposal)
    return [sigmoid(show) * tanh(memory), memory]


def _gru(given: Sequence[Value], recalled: Sequence[Value], states: Sequence[Value]) -> list[Value]:
    reset, keep = (sigmoid(given[gate] + recalled[gate]) for gate in range(2))
    proposal = tanh(given[2] + reset * recalled[2])
    return [proposal + keep * (states[0] - proposal)]


def _elman(given: Sequence[Value], recalled: Sequence[Value], _: Sequence[Value]) -> list[Value]:
    return [tanh(given[0] + recalled[0])]


CELLS: dict[Any, _Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: _elman,
}
_GATES: dict[_Cell, int] = {_lstm: 4, _gru: 3, _elman: 1}


class _Steps(NamedTuple):
    start: Buffer
    step_stride: Count
    stride: Count

    @classmethod
    def of(cls, tensor: Tensor) -> "_Steps":
        return cls(tensor, *tensor.stride()[:2])

    def rows(self, step: Value) -> Rows:
        return Rows(self.start + step * self.step_stride, self.stride)


def packed_layers(weights: Sequence[Tensor], has_biases: bool) -> list[tuple[Packed, Packed]]:
    """For each layer and direction, the input's weights and the state's."""
    count = 4 if has_biases else 2
    layers = [[*weights[at : at + count], None, None] for at in range(0, len(weights), count)]
    return [(packed(each[0], each[2]), packed(each[1], each[3])) for each in layers]  # type: ignore[arg-type]


def recurrent(
    kind: Any,
    steps: Tensor,
    starts: Sequence[Tensor],
    layers: Sequence[tuple[Packed, Packed]],
    is_two_way: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """As the operation `kind`, which is one of `CELLS`."""
    cell, ways, width = CELLS[kind], 1 + is_two_way, starts[0].shape[2]
    steps = dense_rows(steps.transpose(0, 1) if batch_first else steps)
    (length, count, _), columns = steps.shape, Columns.of(width, 2 * PANEL)
    states = [floats(len(layers), count, width).copy_(each) for each in starts]
    memory = Scratch.of(2 * ROWS_AT_ONCE * _GATES[cell] * width)
    for first in range(0, len(layers), ways):
        outputs = floats(length, count, ways * width)
        for way in range(ways):
            source, target = _Steps.of(steps), _Steps.of(outputs[..., way * width :])
            sizes, own = (length, count, width, way), [each[first + way] for each in states]
            _layer(source, target, sizes, layers[first + way], own, cell, columns, memory)
        steps = outputs
    return steps.transpose(0, 1) if batch_first else steps, *states


@kernel
def _layer(
    source: _Steps,
    target: _Steps,
    sizes: list[Value],
    weights: list[Packed],
    states: list[Pointer],
    cell: _Cell,
    columns: Columns,
    memory: Scratch,
) -> None:
    length, count, width, is_backward = sizes
    given = Rows(memory.own_row(), width * _GATES[cell])
    recalled = given.after(ROWS_AT_ONCE)

    def gates(part: Rows, row: Value, unit: Value, lanes: int) -> list[Value]:
        return [(part.at(row) + unit + width * gate).load(lanes) for gate in range(_GATES[cell])]

    for first, stop in shared_loop(count, ROWS_AT_ONCE):
        own = [Rows(each, width).after(first) for each in states]
        for turn in loop(length):
            step = where(is_backward > 0, length - 1 - turn, turn)
            inputs, found = source.rows(step).after(first), target.rows(step).after(first)
            for left, right, part in (inputs, weights[0], given), (own[0], weights[1], recalled):
                for row, unit, value in products(left, right, stop - first):
                    (part.at(row) + unit).store(value)
            for row in loop(stop - first):
                for unit, lanes in columns.vectors(width):
                    places = [each.at(row) + unit for each in own]
                    following = cell(
                        gates(given, row, unit, lanes),
                        gates(recalled, row, unit, lanes),
                        [place.load(lanes) for place in places],
                    )
                    for place, state in zip(places, following, strict=True):
                        place.store(state)
                    (found.at(row) + unit).store(following[0])
