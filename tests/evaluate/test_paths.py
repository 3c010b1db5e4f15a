"""Every fast path either refuses a model or agrees with float64."""

import random
from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
from fast_paths import (
    JOINED,
    PLANS,
    POINTS,
    REWRITTEN,
    SEVERAL_POINTS,
    TRACED,
    accepted_plans,
    evaluating,
    flop_counter,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from network_blocks import (
    BLOCKS,
    UNTRACEABLE,
    WIDTH,
    Apply,
    conv,
    images,
    network,
)
from torch import nn
from torch.nn import functional as F

from landscape_service.core.tensors import statistics_names
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer import compiler
from landscape_service.objective.classification import QuickClassLoss
from landscape_service.objective.objective import Batch
from landscape_service.objective.vary import select
from landscape_service.spaces.random import random_space


@pytest.mark.parametrize("name", BLOCKS)
def test_each_construct_is_traced_or_refused_even_without_the_check(name, monkeypatch):
    monkeypatch.setattr("landscape_service.evaluate.verify.ReferenceOutputs.verify", lambda *_: 1.0)
    plans = list(dict.fromkeys(replace(plan, samples=None) for plan in PLANS))
    accepted = accepted_plans(network(name), plans)
    assert (replace(REWRITTEN, samples=None) in accepted) == (name not in UNTRACEABLE)
    assert replace(TRACED, points=2) in accepted or name in UNTRACEABLE or "recurrent" in name


@pytest.mark.heavy
@settings(max_examples=12)
@given(st.integers(0, 2**16))
def test_random_models(seed):
    torch.manual_seed(seed)
    choice = random.Random(seed)
    model = network(*choice.choices(list(BLOCKS), k=choice.randint(1, 4)))
    names = [name for name, _ in model.named_parameters()]
    vary = choice.choice(
        [None, names[choice.randrange(len(names) - 1) :], [names[-2], choice.choice(names)]]
    )
    assert Plan() in accepted_plans(model, vary=vary)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.conv2d(m.a(x), m.a.weight[:3, :, : x.shape[2] // 2]).mean((2, 3)),
        lambda m, x: m.a(x).transpose(1, 2).reshape(len(x), 4, -1, 4)[:, 0, :3].mean(2),
        lambda m, x: m.a(x).contiguous(memory_format=torch.channels_last)[:, :, 0, :3].mean(1),
    ],
    ids=["filters", "reshape", "layout"],
)
def test_what_holds_for_one_shape_is_not_assumed_of_the_next(function):
    batches = [(torch.randn(5, WIDTH, height, 4), torch.randint(3, (5,))) for height in (4, 6)]
    with evaluating(Apply(function, a=conv()), batches) as (evaluator, expected):
        evaluator.adopt(JOINED)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)


def test_plain_networks_take_every_path():
    assert accepted_plans(network("folded", "residual", "branches")) == PLANS


def test_a_summed_loss_is_scored_on_joined_batches():
    with evaluating(nets.mlp(), nets.batches([4] * 4), nn.CrossEntropyLoss(reduction="sum")) as (
        evaluator,
        means,
    ):
        evaluator.adopt(Plan(traced=True, samples=16))
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0] / 16, means, rtol=1e-5)


def test_samples_that_depend_on_each_other_are_never_split():
    accepted = accepted_plans(network("batch statistics"))
    assert accepted == [plan for plan in PLANS if plan.samples is None]


def test_samples_that_are_coupled_only_in_a_late_batch_are_never_split():
    def centred_if_marked(m, x):
        return m.a(x - x.mean(0) * (x[:, :1, :1, :1] > 50).any())

    model, batches = Apply(centred_if_marked, a=network("convolution")), images([8] * 6)
    batches[4][0][0, 0, 0, 0] = 60
    with evaluating(model, batches) as (evaluator, expected):
        evaluator.adopt(Plan(traced=True, samples=2))
        evaluator.check(POINTS[0], range(4))
        assert evaluator.choice.plan.samples == 2
        evaluator.check(POINTS[0], range(4, 6))
        assert evaluator.choice.plan == Plan(traced=True)
        evaluator.tune(10**5)
        assert (evaluator.choice.plan.samples or 8) >= 8
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_the_tallies_of_ranges_add_up_to_the_whole(plan):
    with evaluating(network("folded"), images([5, 5, 5, 2, 7])) as (evaluator, expected):
        evaluator.adopt(plan)
        first, rest = (evaluator(POINTS, span) for span in (range(1), range(1, 5)))
    assert (first.counts == 5).all()
    np.testing.assert_allclose((first + rest).values[:, 0], expected, rtol=1e-4)


def test_a_worker_that_took_no_part_in_the_check_verifies_its_own_path():
    for name, is_coupled in (("convolution", False), ("batch statistics", True)):
        with evaluating(network(name), images([64, 64])) as (evaluator, expected):
            evaluator.adopt(replace(TRACED, samples=32))  # Its trial is too short to be cut.
            np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
            assert evaluator.choice.plan == (TRACED if is_coupled else replace(TRACED, samples=32))


def test_the_check_sees_outputs_that_the_loss_does_not():
    shifted = Apply(lambda m, x: m.a(x) + x.mean(), a=network("convolution"))  # Softmax hides it.
    assert all(plan.samples is None for plan in accepted_plans(shifted))


def test_a_path_that_is_wrong_only_at_a_corner_is_refused(monkeypatch):
    from landscape_service.evaluate.tracer.traced import TracedPath

    def clipped(path, rows, *args, real=TracedPath.__call__, **options):
        return real(path, rows.clamp(-0.95, 1), *args, **options)

    monkeypatch.setattr(TracedPath, "__call__", clipped)
    assert accepted_plans(network("convolution"), [Plan(traced=True, points=2)]) == []


@pytest.mark.parametrize("block", ["folded", "residual"])
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_a_nan_that_no_check_meets_still_reaches_the_loss(block, plan):
    """Only the step (0.3, -0.7) makes one, and it must pass the ReLUs that follow."""
    gate = Apply(
        lambda m, x: m.a(x) + 0 * ((m.a.bias - m.hole).square().sum() - 1e-8).sqrt(), a=conv()
    )
    model = nn.Sequential(gate, network(block)).eval()
    stacks = random_space(model, select(model), 2, biases=True).stacks
    gate.hole = torch.tensor([1, *POINTS[0]], dtype=torch.float32) @ stacks["0.a.bias"]
    with evaluating(model, images()) as (evaluator, expected):
        assert np.isnan(expected).tolist() == [True, False, False, False, False]
        evaluator.adopt(plan)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


def test_a_loss_that_reads_the_weights_sees_the_moved_ones():
    model = nets.mlp()

    def decayed(outputs, targets):
        return F.cross_entropy(outputs, targets) + 1e-5 * model[0].weight.double().square().sum()

    with evaluating(model, nets.batches([16]), decayed) as (evaluator, _):
        reference = evaluator(POINTS).values
        with pytest.raises(PathRefused, match="metrics differ"):
            evaluator.adopt(Plan(traced=True, points=2, cached_products=True))
        evaluator.adopt(Plan(traced=True, cached_products=True))
        np.testing.assert_allclose(evaluator(POINTS).values, reference, rtol=1e-6)


def flops_per_point(model, batches, plan, **options):
    with evaluating(model, batches, **options) as (evaluator, _):
        evaluator.adopt(plan)
        evaluator(POINTS[:1])
        with flop_counter() as counter:
            evaluator(POINTS[:1])
    return counter.get_total_flops()


def test_what_does_not_move_or_is_linear_is_not_computed_again():
    model = nn.Sequential(
        nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 500), nn.Tanh(), nn.Linear(500, 3)
    )
    batches, head, middle = nets.batches([16]), 2 * 16 * 500 * 3, 2 * 16 * 500 * 500
    assert flops_per_point(model, batches, Plan(traced=True), vary=["4.*"]) == head
    assert flops_per_point(model, batches, Plan(traced=True), vary=["2.*"]) == middle + head
    assert (
        flops_per_point(model, batches, Plan(traced=True, cached_products=True), vary=["2.*"])
        == 2 * head
    )


@pytest.mark.parametrize("block", ["residual", "signal", "norm over another axis", "shared"])
def test_recomputed_statistics_reach_the_traced_path(block):
    model = network("folded", "residual" if block == "shared" else block)
    if block == "shared":
        model[1].n = model[0][1]
    assert statistics_names(model)
    with evaluating(model, images(), batchnorm_split="data") as (evaluator, stored):
        reference = evaluator(POINTS).values
        for plan in REWRITTEN, JOINED:  # The second joins two batches.
            evaluator.adopt(plan)
            np.testing.assert_allclose(evaluator(POINTS).values[:, 0], reference[:, 0], rtol=1e-5)
    assert not np.allclose(reference[:, 0], stored, rtol=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "tf32"])
def test_reduced_precision_is_close_and_restores_the_settings(precision):
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    with evaluating(nets.mlp(), nets.batches(), precision=precision) as (evaluator, expected):
        for plan in (Plan(), Plan(traced=True, cached_products=True)):
            evaluator.adopt(plan)
            found = evaluator(POINTS).values[:, 0]
            np.testing.assert_allclose(found, expected, rtol=2e-2)
            assert precision == "tf32" or not np.allclose(found, expected, rtol=1e-6)
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == before


def test_tf32_is_off_by_default():
    with evaluating(nets.mlp(), nets.batches()):
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32


def test_running_out_of_memory_halves_the_working_size(monkeypatch):
    def forward(layer, x):
        if len(x) > 2000:
            raise torch.OutOfMemoryError
        return x.tanh()

    with evaluating(nets.mlp(), nets.batches([4096])) as (evaluator, expected):
        monkeypatch.setattr(nn.Tanh, "forward", forward)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
        assert evaluator.choice.plan.samples <= 2000


def test_the_forecast_allows_for_sequences_that_grow(monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    clock = [0.0]

    def forward(m, x):
        clock[0] += x.shape[0] * x.shape[1]
        return m.a(x).mean(1)

    batches = [(torch.randn(4, length, 4), torch.randint(3, (4,))) for length in range(1, 20)]
    with evaluating(Apply(forward, a=nn.Linear(4, 3)), batches) as (evaluator, _):
        evaluator.on_first_batches(POINTS[0])
        assert evaluator.rough_cost == pytest.approx(4 * sum(range(1, 20)))


def test_trials_cut_flattened_targets_with_their_samples():
    batch = Batch(((torch.zeros(4, 3),), {}), (torch.arange(12), torch.arange(5)))
    ((inputs,), _), (flattened, common) = start_of(batch, 2)
    assert (len(inputs), flattened.tolist(), len(common)) == (2, [0, 1, 2, 3, 4, 5], 5)


def test_a_known_plan_is_reused_only_if_it_still_agrees():
    with evaluating(network("batch statistics"), images()) as (evaluator, _):
        assert evaluator.try_to_adopt(Plan(traced=True), "")
        assert evaluator.choice.plan == Plan(traced=True)
        assert not evaluator.try_to_adopt(Plan(traced=True, samples=2), "")
        assert evaluator.choice.plan == Plan()


def test_the_pass_for_statistics_ends_at_the_last_batchnorm():
    model, batches = network("folded", "reused"), images()
    first = 2 * 13 * 16 * WIDTH * WIDTH * 9 // 2
    stored = flops_per_point(model, batches, Plan(traced=True))
    assert (
        flops_per_point(model, batches, Plan(traced=True), batchnorm_split="data") == stored + first
    )


@pytest.mark.parametrize("plan", [PLANS[2], JOINED, SEVERAL_POINTS], ids=str)
def test_a_users_loss_sees_its_own_batches_when_they_are_joined(plan):
    seen = []

    def loss(outputs, targets):
        seen.append(len(targets))
        return F.cross_entropy(outputs, targets)

    with evaluating(network("folded"), images([4] * 5 + [3]), loss) as (evaluator, expected):
        evaluator.adopt(plan)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
        seen.clear()
        evaluator(POINTS[:1])
    assert seen == [4] * 5 + [3]


def test_batches_of_one_form_are_traced_once_and_many_shapes_share_programs(monkeypatch):
    calls, programs = [], []

    def forward(m, x):
        calls.append(x.shape)
        return m.b(m.a(x).tanh().view(len(x), x.shape[1], 2, 4).sum(2).mean(1))

    def counted(*args, real=compiler.Program):
        programs.append(real(*args))
        return programs[-1]

    monkeypatch.setattr(compiler, "Program", counted)
    model = Apply(forward, a=nn.Linear(4, 8), b=nn.Linear(4, 3))
    batches = [(torch.randn(4, 40 + n % 20, 4), torch.randint(3, (4,))) for n in range(60)]
    with evaluating(model, batches) as (evaluator, expected):
        evaluator.adopt(Plan(traced=True))
        evaluator.check(POINTS[0], range(1))
        calls.clear(), programs.clear()
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
    assert len(calls) == len(set(calls)) == 19  # The first is known from the trial.
    assert len(programs) <= 2


def test_only_the_position_that_is_read_is_computed():
    def forward(m, x):
        y = m.a(x)
        return m.c(m.n(y + m.b(y).relu())[:, 0])

    layers = {"a": nn.Linear(4, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 3)}
    model = Apply(forward, n=nn.LayerNorm(8), **layers)
    batches = [(torch.randn(5, 30, 4), torch.randint(3, (5,)))]
    assert flops_per_point(model, batches, Plan(traced=True)) == 2 * 5 * (32 + 64 + 24)


@settings(max_examples=30)
@given(st.integers(0, 2**16))
def test_our_cross_entropy_and_accuracy_are_torchs(seed):
    torch.manual_seed(seed)
    choice = random.Random(seed)
    rows, classes, *pixels = choice.choice([(300, 3), (70, 4000), (40, 5, 30, 30), (2, 7)])
    logits = torch.randn(2, rows, classes, *pixels).round()  # With ties.
    labels = torch.randint(classes, (rows, *pixels))
    labels[torch.rand(labels.shape) < choice.choice([0, 0.3, 1])] = -100
    logits[0, 0, 1] = choice.choice([0, torch.nan, -torch.inf])
    criterion = nn.CrossEntropyLoss(reduction=choice.choice(["mean", "sum"]))
    quick = QuickClassLoss("loss")
    expected = torch.stack([criterion(each, labels) for each in logits])
    torch.testing.assert_close(
        quick.loss(criterion, logits[0], labels), expected[0], equal_nan=True
    )
    together = torch.vmap(lambda each: quick.loss(criterion, each, labels))(logits)
    torch.testing.assert_close(together, expected, equal_nan=True, rtol=1e-5, atol=0)
    right = (logits[0].argmax(1) == labels) & ~logits[0].isnan().any(1)
    assert torch.equal(quick.hits(logits[0], labels), right)
