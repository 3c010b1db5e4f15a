"""A replay gives what its graph gives, on other inputs than those that it recorded."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from landscape_service.evaluate.feed import Room
from landscape_service.evaluate.native.formula import Slot, Step, elementwise, formula_of
from landscape_service.evaluate.native.memory import floats
from landscape_service.evaluate.tracer.graphs import Part
from landscape_service.evaluate.tracer.replay import Replay

aten = torch.ops.aten
DIFFERENCE = formula_of((Step(aten.sub.Tensor, (Slot(0), Slot(1))),))


def by_kernel(x, y):
    return elementwise(DIFFERENCE, x, y)


def filled_by_torch(x, y):
    return elementwise(DIFFERENCE, floats(*x.shape).copy_(x), y, in_place=True)


def two_results(x, y):
    return by_kernel(x, y), by_kernel(y, x)


STEPS = [
    lambda call, x, y: call(by_kernel, (x, y)),
    lambda call, x, y: call(by_kernel, (call(by_kernel, (x, y)), x)),
    lambda call, x, y: call(filled_by_torch, (x, y)),
    lambda call, x, y: call(lambda x, y: by_kernel(x * 2, y), (x, y)),
    lambda call, x, y: call(lambda x, y: by_kernel(by_kernel(x, y), y), (x, y)),
    lambda call, x, y: call(lambda pair: pair[1], (call(two_results, (x, y)),)),
    lambda call, x, y: call(aten.relu_.default, (call(by_kernel, (x, y)),)),
    lambda call, x, y: call(
        elementwise, (DIFFERENCE, call(by_kernel, (x, y)), x), {"in_place": True}
    ),
    lambda call, x, y: call(by_kernel, (x, call(aten.select.int, (y, 0, 3)))),
    lambda call, x, y: call(aten.t.default, (x,)),
    lambda call, x, y: call(aten.contiguous.default, (x,)),
    lambda call, x, y: call(aten.mul.Tensor, (x, y)),
]


def replay_of(build, room=1e9):
    graph = fx.Graph()
    inputs = [graph.placeholder(name) for name in "xy"]
    results = build(graph.call_function, *inputs)
    replay = Replay(
        Part(inputs, [node for node in graph.nodes if node not in inputs], results), Room(room)
    )
    graph.output(results)
    return replay, fx.Interpreter(torch.nn.Module(), graph=graph).run


@settings(max_examples=60)
@given(st.integers(0, 2**16))
def test_random_graphs(seed):
    def build(call, *values):
        choice, values = random.Random(seed), list(values)
        for step in choice.choices(STEPS, k=10):
            values.append(step(call, *choice.choices(values[-4:], k=2)))
        return [values[-1], choice.choice(values)]

    (replay, plain), inputs = replay_of(build), torch.rand(3, 2, 9, 9)
    found = [replay(*map(torch.clone, pair)) for pair in inputs]  # None overwrites another's.
    torch.testing.assert_close(
        found, [plain(*pair) for pair in inputs], rtol=0, atol=0, equal_nan=True
    )


def test_inputs_that_shared_memory_in_the_recording_need_not_do_so_again():
    replay, _ = replay_of(lambda call, x, y: [call(by_kernel, (x, y))])
    replay(*torch.rand(2, 40))
    x, y = torch.rand(40), torch.rand(40)
    assert torch.equal(replay(x, y)[0], x - y)


@pytest.mark.parametrize(
    ("operation", "arguments", "choices"),
    [
        (
            aten.index.Tensor,
            lambda y: [[y]],
            torch.arange(30) < torch.tensor([[25], [2], [25], [30]]),
        ),
        (aten.narrow.Tensor, lambda y: [0, y, 4], torch.tensor([3, 20, 0])),
    ],
    ids=["mask", "start"],
)
def test_values_may_decide_which_rows_a_kernel_gets(operation, arguments, choices):
    def build(call, x, y):
        rows = call(operation, (x, *arguments(y)))
        return [call(by_kernel, (rows, call(aten.flip.default, (rows, [0]))))]

    (replay, plain), x = replay_of(build), torch.rand(30, 8)
    for y in choices:
        assert torch.equal(replay(x, y)[0], plain(x, y)[0])


def test_without_room_nothing_is_recorded(monkeypatch):
    monkeypatch.delattr("landscape_service.evaluate.tracer.replay.Recording")
    replay, x = replay_of(lambda call, x, y: [call(by_kernel, (x, y))], room=0)[0], torch.rand(9)
    assert torch.equal(replay(x, -x)[0], 2 * x)


@pytest.mark.parametrize("length", [2, 40])
def test_a_chain_takes_the_memory_of_two_values(length, monkeypatch):
    def chain(call, x, y):
        for _ in range(length):
            x = call(by_kernel, (x, y))
        return [call(aten.sum.default, (x,))]

    replay, sizes = replay_of(chain)[0], []
    replay(torch.zeros(10_000), torch.ones(10_000))
    monkeypatch.setattr(
        "landscape_service.evaluate.tracer.replay.floats", lambda n: sizes.append(n) or floats(n)
    )
    assert replay(torch.zeros(10_000), torch.ones(10_000))[0] == -10_000 * length
    assert 20_000 <= sum(sizes) < 21_000
