"""Whatever a model does to itself, it gets the plain loop's value and comes back as it was."""

import copy
import random

import nets
import numpy as np
import pytest
import torch
import transformers
import untidy
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_transformers import tiny
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from landscape_service import JobError, RunError, sweep
from landscape_service.evaluate.evaluator import Evaluator
from landscape_service.evaluate.plan import Plan

PLANS = [
    Plan(),
    Plan(in_place=True),
    Plan(samples=3),
    Plan(traced=True, cached_products=True),
    Plan(traced=True, points=4, samples=3),
]
LINE = {"x": (-1, 1, 3), "y": None}


def assert_plain_values(kinds, plan, state=None, vary=None):
    """With `plan` proposed in place of the planner's choice, for verification to keep or drop."""
    model, data = untidy.build(kinds), untidy.batches()
    moving = [n for n, _ in model.named_parameters() if not vary or n.endswith(vary)]
    direction = {name: 0.4 * torch.randn_like(model.get_parameter(name)) for name in moving}
    before, tuned = untidy.fingerprint(model), []

    def propose(evaluator, *_):
        tuned.append(tuned or evaluator.try_to_adopt(plan, "proposed"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Evaluator, "tune", propose)
        options = {"directions": [direction], "vary": moving, "state": state}
        found = sweep(model, data, F.cross_entropy, x=(-1, 1, 9), y=None, **options)
    assert tuned
    assert untidy.fingerprint(model) == before
    expected = untidy.plain_line(kinds, model, direction, found.x.values, data, state)
    np.testing.assert_allclose(found.data_loss, expected, rtol=1e-4)


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("kind", untidy.STATELESS, ids=lambda kind: kind.__name__)
def test_a_model_that_touches_its_weights(kind, plan):
    assert_plain_values([kind], plan, vary="weight")


@pytest.mark.heavy
@pytest.mark.parametrize("kind", untidy.STATEFUL, ids=lambda kind: kind.__name__)
def test_state_that_changes_results_must_be_declared(kind):
    with pytest.raises(JobError, match='state = "reset"'):
        sweep(untidy.build([kind]), untidy.batches(), F.cross_entropy, **LINE)
    for state in ("reset", "carry"):
        for plan in PLANS:
            assert_plain_values([kind], plan, state)


@pytest.mark.heavy
@settings(max_examples=35)
@given(st.integers(0, 2**16))
def test_random_models(seed):
    torch.manual_seed(seed)
    choice = random.Random(seed)
    kinds = choice.choices(untidy.STATELESS + untidy.STATEFUL, k=choice.randint(1, 4))
    state = choice.choice(["reset", "carry"]) if set(kinds) & set(untidy.STATEFUL) else None
    assert_plain_values(kinds, choice.choice(PLANS), state, choice.choice([None, "weight", "bias"]))


def test_state_that_first_shows_in_a_late_batch_is_found():
    class Startled(untidy.Layer):
        gain = 1.0

        def forward(self, x):
            outputs, self.gain = super().forward(x) * self.gain, 1.0 + float((x == 0).any())
            return outputs

    with pytest.raises(JobError, match="keeps state"):
        sweep(untidy.build([Startled]), untidy.batches(), F.cross_entropy, **LINE)


def test_state_is_reset_while_statistics_are_recomputed():
    model, data = (
        nn.Sequential(untidy.Remembering(), nn.BatchNorm1d(6), nn.Linear(6, 3)),
        untidy.batches(),
    )
    found = sweep(
        model,
        {"train": data},
        F.cross_entropy,
        state="reset",
        numerics={"batchnorm": "recompute"},
        **LINE,
    )
    (plain := untidy.Layer()).load_state_dict(model[0].state_dict())
    model[0] = plain
    update_bn([x for x, _ in data], model)
    x, y = map(torch.cat, zip(*data, strict=True))
    assert found.train_loss[1] == pytest.approx(
        F.cross_entropy(model.eval()(x), y).item(), rel=1e-5
    )


def test_the_callers_model_is_as_it_was_after_an_error():
    model, calls = untidy.build([untidy.Merging, untidy.Clamping, untidy.Caching]), []
    before = untidy.fingerprint(model)

    def failing(outputs, targets):
        calls.append(1)
        return F.cross_entropy(outputs, targets) * (1 / (len(calls) < 20))

    with pytest.raises(RunError, match="ZeroDivisionError"):
        sweep(model, untidy.batches()[:1], failing)
    assert untidy.fingerprint(model) == before


def test_a_graph_that_the_caller_recorded_can_still_be_differentiated():
    model, ((x, y),) = nets.mlp(), nets.batches([8])
    loss = F.cross_entropy(model(x), y)
    sweep(model, [(x, y)], F.cross_entropy, **LINE)
    loss.backward()
    assert model[0].weight.grad.any()


def test_a_cache_that_was_filled_in_inference_mode():
    model, data = untidy.build([untidy.Caching]), untidy.batches()[:2]
    expected = sweep(model, data, F.cross_entropy, **LINE)
    with torch.inference_mode():
        model(torch.randn(3, 6))
    np.testing.assert_array_equal(
        sweep(model, data, F.cross_entropy, **LINE).data_loss, expected.data_loss
    )


def test_a_rotary_table_that_grows_with_its_input():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny(
        transformers.LlamaForCausalLM,
        intermediate_size=8,
        vocab_size=11,
        max_position_embeddings=8,
        rope_parameters=rope,
        initializer_range=0.5,
    ).train()
    ids = torch.randint(11, (4, 30))
    expected = copy.deepcopy(model).double().eval()(input_ids=ids, labels=ids).loss.item()
    batches = [{"input_ids": part, "labels": part} for part in ids.split(2)]
    assert sweep(model, batches, **LINE).data_loss[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("points", [3, 3001])
@pytest.mark.parametrize("how", ["script", "trace", "part"])
def test_torchscript(how, points):
    model, data, line = (
        nets.batchnorm_net().eval(),
        nets.batches(),
        {"x": (-1, 1, points), "y": None},
    )
    expected = sweep(model, data, F.cross_entropy, **line)
    scripted = {
        "script": lambda: torch.jit.script(model.train()),
        "trace": lambda: torch.jit.trace(model, data[0][0]),
        "part": lambda: nn.Sequential(torch.jit.script(model[0]), *model[1:]),
    }[how]()
    np.testing.assert_allclose(
        sweep(scripted, data, F.cross_entropy, **line).data_loss, expected.data_loss, rtol=1e-5
    )
    assert scripted.training == (how != "trace")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: untidy.build([untidy.Merging]), {}, "changes 0.weight by itself"),
        (lambda: untidy.build([untidy.Remembering]), {"state": "carry"}, "another surface"),
        (
            lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)),
            {"numerics": {"batchnorm": "recompute"}},
            "another surface",
        ),
    ],
)
def test_a_hessian_of_another_surface_than_the_one_drawn_is_refused(model, options, message):
    with pytest.raises(JobError, match=message):
        sweep(
            model(),
            {"train": untidy.batches()},
            F.cross_entropy,
            space={"kind": "hessian"},
            **options,
            **LINE,
        )


def test_tf32_that_a_library_switched_on_is_off_inside_and_on_again_afterwards(monkeypatch):
    backends, seen = torch.backends, set()
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv]

    def loss(outputs, targets):
        seen.update(switch.fp32_precision for switch in switches)
        return F.cross_entropy(outputs, targets)

    monkeypatch.setattr(backends, "fp32_precision", "tf32")
    before = [switch.fp32_precision for switch in switches]
    sweep(nets.mlp(), nets.batches(), loss, space={"kind": "hessian"}, **LINE)
    assert seen == {"ieee"}
    assert [switch.fp32_precision for switch in switches] == before
