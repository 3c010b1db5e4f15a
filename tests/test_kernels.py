"""Our CPU kernels against torch in float64. Stepping past a tensor's end stops the process."""

import ctypes
import math
import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from landscape_service.evaluate.native import (
    attention,
    convolution,
    products,
    recurrent,
    reductions,
    winograd,
)
from landscape_service.evaluate.native.formula import IDENTITY, Slot, Step, elementwise, formula_of
from landscape_service.evaluate.native.functions import ELEMENTWISE
from landscape_service.evaluate.native.windows import Window
from landscape_service.evaluate.path import Refusal

aten = torch.ops.aten
some = settings(max_examples=12)
# Each remainder of a row's length is compiled, so there are few.
widths, counts = st.sampled_from([3, 8, 44, 64]), st.integers(1, 13)
SUM = Step(aten.add.Tensor, (Slot(0), Slot(1)))
ENDINGS = {
    formula_of((SUM, Step(aten.relu.default, (Slot(2),)))): lambda x, y: (x + y).relu(),
    formula_of((SUM, Step(aten.silu.default, (Slot(2),)))): lambda x, y: F.silu(x + y),
}
endings = st.sampled_from(list(ENDINGS))


def fenced(shape, **_):
    """Full of NaN, and right before a page that may not be touched."""
    size = 4 * math.prod(shape)
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + room), 1, 0)
    return memory[room - size : room].view(torch.float32).view(shape).fill_(math.nan)


def normal(*shape):
    return fenced(shape).normal_()


@pytest.fixture(autouse=True, scope="module", params=[1, 3], ids="{} threads".format)
def fenced_memory(request):
    before, empty = torch.get_num_threads(), torch.empty
    torch.set_num_threads(request.param)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(
            torch, "empty", lambda *a, **k: (fenced if k.get("device") == "cpu" else empty)(*a, **k)
        )
        yield
    torch.set_num_threads(before)


def assert_close(found, function, *given, tolerance=1e-5):
    expected = function(*(each.double() if torch.is_tensor(each) else each for each in given))
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(
        found.double(), expected, rtol=0, atol=tolerance * scale, equal_nan=True
    )


ARGUMENTS = {
    aten.add.Tensor: [((Slot(1),), {}), ((Slot(1),), {"alpha": -3}), ((2,), {"alpha": 0.5})],
    aten.sub.Tensor: [((Slot(1),), {"alpha": 2}), ((0.5,), {})],
    aten.rsub.Scalar: [((1,), {}), ((1, 2), {})],
    aten.mul.Scalar: [((3,), {})],
    aten.pow.Tensor_Scalar: [((2,), {}), ((3.0,), {})],
    aten.clamp.default: [((None, 0.5), {}), ((-1,), {})],
    aten.hardtanh.default: [((), {}), ((0, 6), {})],
    aten.leaky_relu.default: [((), {}), ((0.2,), {})],
    aten.elu.default: [((), {}), ((1.5, 2, 0.5), {})],
    aten.gelu.default: [((), {}), ((), {"approximate": "tanh"})],
} | dict.fromkeys(
    [aten.mul.Tensor, aten.div.Tensor, aten.tanh_backward.default, aten.sigmoid_backward.default],
    (((Slot(1),), {}),),
)


@pytest.mark.parametrize("operation", ELEMENTWISE, ids=str)
def test_each_function_is_right_from_tiny_to_huge(operation):
    sizes = torch.cat([torch.logspace(-12, 12, 500), torch.linspace(0, 100, 4001)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan, math.inf, -math.inf])])
    y = torch.full_like(x, 0.37)
    for args, kwargs in ARGUMENTS.get(operation, [((), {})]):
        step = Step(operation, (Slot(0), *args), tuple(kwargs.items()))
        found = elementwise(formula_of((step,)), x, y)
        rest = [y.double() if isinstance(each, Slot) else each for each in args]
        expected = operation(x.double(), *rest, **kwargs).float()
        is_relative = operation in (aten.tanh.default, aten.sigmoid.default, aten.exp.default)
        floor = 1e-37 if is_relative else 5e-7
        torch.testing.assert_close(found[:-3], expected[:-3], rtol=6e-6, atol=floor, equal_nan=True)
        assert torch.equal(found[-3:].isfinite(), expected[-3:].isfinite())


@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 2, 5, 43]), max_size=3), st.randoms())
def test_a_formula_broadcasts_operands_in_any_layout(shape, choice):
    def operand():
        own = [choice.choice([1, length, length]) for length in shape][choice.choice([0, 0, 1]) :]
        order = choice.sample(range(len(own)), len(own))
        stored = normal(*(own[dim] for dim in order), step := choice.choice([1, 1, 2]))
        return stored[..., step - 1].permute([order.index(dim) for dim in range(len(own))])

    given, formula = (operand(), operand()), next(iter(ENDINGS))
    assert_close(elementwise(formula, *given), ENDINGS[formula], *given)


def test_equal_products_cancel_exactly():
    squares = [Step(aten.mul.Tensor, (Slot(index), Slot(index))) for index in (0, 1)]
    x, formula = normal(1000), formula_of((*squares, Step(aten.sub.Tensor, (Slot(2), Slot(3)))))
    assert not elementwise(formula, x, x.clone()).any()


def test_what_has_no_memory_to_read_is_refused():
    with pytest.raises(TypeError, match="no memory"):
        elementwise(next(iter(ENDINGS)), normal(9), torch.ones(9, device="meta"))
    for rows in 0, 5:
        with pytest.raises(Refusal, match="does not divide"):
            reductions.batch_norm_terms(torch.ones(rows, 8), None, None, 1e-3, 2)


def test_a_formula_under_vmap():
    formula, x, y = next(iter(ENDINGS)), normal(4, 5), normal(3, 5)
    found = torch.vmap(lambda row: elementwise(formula, row, y))(x)
    assert_close(found, ENDINGS[formula], x[:, None], y)


@some
@given(counts, counts, widths, st.booleans(), endings)
def test_linear(rows, depth, units, is_transposed, formula):
    source, weight = normal(rows, 9, depth), normal(units, depth)
    if is_transposed:
        source, weight = normal(rows, depth, 9).mT, normal(depth, units).T
    bias, other = None if is_transposed else normal(units), normal(9, rows, units).transpose(0, 1)
    found = products.linear(source, products.packed(weight, bias), formula, other)
    assert_close(found, lambda *a: ENDINGS[formula](F.linear(*a), other), source, weight, bias)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def images_for(window, count, channels, extra):
    axes = zip(extra, window.size, window.dilation, window.padding, strict=True)
    sizes = [max(1, more + (size - 1) * step + 1 - 2 * pad) for more, size, step, pad in axes]
    return normal(count, *sizes, channels).permute(0, 3, 1, 2)


def assert_convolves(kernel, pack, window, images, weight, formula, groups=1):
    bias = normal(len(weight))
    plain = F.conv2d(images.double(), weight.double(), bias.double(), *window[1:], groups)
    other = normal(*plain.shape)
    found = kernel(images, pack(weight, bias), window, formula, other)
    assert_close(found, ENDINGS[formula], plain, other)


windows = st.builds(Window, pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2))


@some
@given(windows, counts, counts, widths, pairs(0, 9), endings)
def test_direct_convolution(window, count, channels, units, extra, formula):
    images, weight = images_for(window, count, channels, extra), normal(units, channels, *window[0])
    assert_convolves(convolution.direct, products.packed, window, images, weight, formula)


@some
@given(windows, counts, widths, pairs(0, 9), endings)
def test_depthwise_convolution(window, count, channels, extra, formula):
    images, weight = images_for(window, count, channels, extra), normal(channels, 1, *window.size)
    assert_convolves(
        convolution.by_channel, convolution.by_entry, window, images, weight, formula, channels
    )


@pytest.mark.parametrize(
    ("size", "channels", "units"),
    [((3, 3), 8, 8), ((3, 3), 35, 64), ((5, 2), 16, 11), ((1, 4), 3, 16), ((3, 1), 8, 8)],
)
@settings(max_examples=6)
@given(pairs(0, 2), counts, pairs(0, 9))
def test_winograd(size, channels, units, padding, count, extra):
    window, formula = Window(size, (1, 1), padding, (1, 1)), next(iter(ENDINGS))
    images, weight = images_for(window, count, channels, extra), normal(units, channels, *size)
    assert_convolves(winograd.convolve, winograd.at_points, window, images, weight, formula)


@some
@given(pairs(1, 4), pairs(1, 3), pairs(0, 1), st.sampled_from([3, 8]))
def test_transposed_convolution(size, stride, padding, units):
    given, formula = (normal(3, 5, 4, 7), normal(5, units, *size)), next(iter(ENDINGS))
    filters = convolution.patch_filters(given[1], stride)
    patches = F.conv2d(given[0], filters, padding=[each - 1 for each in filters.shape[2:]])
    crop = tuple((p, p + -k % s) for k, s, p in zip(size, stride, padding, strict=True))
    plain = F.conv_transpose2d(*given, None, stride, padding)
    found = convolution.unpatched(patches, stride, crop, formula, other := normal(*plain.shape))
    assert_close(found, ENDINGS[formula], plain, other)


@some
@given(pairs(2, 3), pairs(1, 3), pairs(0, 1), widths, pairs(0, 9))
def test_pooling_keeps_nan(size, stride, padding, channels, extra):
    images = images_for(window := Window(size, stride, padding, (1, 1)), 5, channels, extra)
    images.sub_(3).masked_fill_(torch.rand(images.shape) < 0.05, math.nan)
    assert_close(
        convolution.by_channel(images, None, window, IDENTITY), F.max_pool2d, images, *window
    )


@pytest.mark.parametrize("kind", ["plain", "causal", "padding", "each query", "added"])
@settings(max_examples=6)
@given(st.integers(1, 40), st.integers(1, 40), counts, st.sampled_from([1, 2, 4]))
def test_attention(kind, queries, keys, depth, shared):
    query, key = normal(2, queries, 4, depth).transpose(1, 2), normal(2, shared, keys, depth)
    value, scale = normal(2, shared, keys, 35), 0.7 if kind == "added" else None
    mask = {
        "padding": torch.rand(2, 1, 1, keys) < 0.7,
        "each query": torch.rand(queries, keys) < 0.1,  # Some see no key.
        "added": normal(4, queries, keys),
    }.get(kind)
    added = None if mask is None else attention.by_key(mask)
    found = attention.attention(query, key, value, added, kind == "causal", scale)
    options = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": True}
    options["attn_mask"] = mask.double() if kind == "added" else mask
    assert_close(found, lambda *a: F.scaled_dot_product_attention(*a, **options), query, key, value)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@settings(max_examples=5)
@given(st.integers(1, 60), counts, st.integers(1, 2), st.lists(st.booleans(), min_size=3))
def test_recurrent(kind, count, length, depth, flags):
    has_biases, batch_first, is_two_way = flags[:3]
    module = kind(5, 35, depth, bias=has_biases, batch_first=batch_first, bidirectional=is_two_way)
    steps = normal(count, length, 5) if batch_first else normal(length, count, 5)
    starts = [normal(depth * (1 + is_two_way), count, 35) for _ in range(1 + (kind is nn.LSTM))]
    layers = recurrent.packed_layers(list(module.parameters()), has_biases)
    found = recurrent.recurrent(
        getattr(aten, module.mode.lower()).input, steps, starts, layers, is_two_way, batch_first
    )
    states = [start.double() for start in starts]
    outputs, ends = module.double()(steps.double(), states if states[1:] else states[0])
    for ours, theirs in zip(found, [outputs, *(ends if states[1:] else [ends])], strict=True):
        assert_close(ours, torch.clone, theirs)


@some
@given(st.integers(2, 700), widths, st.sampled_from([0, 1000]))
def test_reductions_bear_a_large_mean(count, width, mean):
    rows, scale = normal(count, width).add_(mean), normal(width)
    found = reductions.layer_norm(rows, scale, None, 1e-3)
    assert_close(
        found, F.layer_norm, rows, [width], scale, None, 1e-3, tolerance=1e-5 + mean * 5e-6
    )
    for formula, ending in ENDINGS.items():
        found = reductions.mean_square(rows, formula, other := normal(count, 1))
        assert_close(found, ending, rows.double().square().mean(1, True), other)
    joined = normal(3 * count, width, 5).add_(mean)
    gain, offset, means, variances = reductions.batch_norm_terms(joined, scale, None, 1e-3, 3)
    found = (joined.double() * gain + offset).chunk(3)
    for index, batch in enumerate(joined.chunk(3)):
        given = batch, None, None, scale, None, True, 1, 1e-3
        assert_close(found[index], F.batch_norm, *given, tolerance=1e-5 + mean * 1e-6)
        assert_close(means[index], torch.mean, batch, (0, 2))
        assert_close(variances[index], torch.var, batch, (0, 2), tolerance=1e-4)


@some
@given(
    counts,
    widths,
    st.sampled_from([(), (3, 2)]),
    st.sampled_from([0, math.nan, math.inf, -math.inf]),
)
def test_cross_entropy_and_hits(count, classes, pixels, odd):
    logits = normal(count, classes, *pixels).round_().add_(1000)  # With ties.
    guesses = torch.randint(classes, (count, *pixels))
    last_of_the_highest = classes - 1 - logits.flip(1).argmax(1)
    logits[0, 1] = odd
    for labels in guesses, last_of_the_highest, logits.argmax(1).masked_fill(guesses == 0, -100):
        loss, hits, counted = reductions.classify(logits, labels, -100)
        expected = F.cross_entropy(logits.double(), labels, reduction="sum")
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
        assert hits == ((logits.argmax(1) == labels) & ~logits.isnan().any(1)).sum()
        assert counted == (labels != -100).sum()
    assert reductions.classify(logits, guesses + 10**9, -100)[0].isnan()
