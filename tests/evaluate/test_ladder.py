"""Which rungs are kept, what happens when one fails, and what they are all compared with."""

import logging
from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
import transformers
from fast_paths import POINTS, TRACED, evaluating
from hypothesis import given
from hypothesis import strategies as st
from network_blocks import Apply, images, network
from simulated_gpu import simulated_gpu
from support import cli, plain_metrics
from tiny_transformers import gpt2
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, sweep
from landscape_service.evaluate import ladder
from landscape_service.evaluate.evaluator import PointError
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.tracer.traced import TracedPath
from landscape_service.evaluate.trials import PathTrials
from landscape_service.objective.classification import QuickClassLoss


@pytest.fixture
def tried(monkeypatch):
    """The plans that are tried. Each takes the seconds that `tried.cost` gives it."""

    class Tried(list):
        cost = staticmethod(lambda plan: 0.01 * 0.8 ** len(plan.rungs))

    def cost(trials, plan):
        plans.append(plan)
        return plans.cost(plan)

    plans = Tried()
    monkeypatch.setattr(PathTrials, "cost", cost)
    monkeypatch.setattr(PathTrials, "reference_cost", 0.01)
    return plans


def test_each_rung_is_tried_once_and_a_slower_one_is_left_out(tried):
    tried.cost = lambda plan: 0.01 * 0.8 ** len(plan.rungs) * (2 if plan.channels_last else 1)
    with evaluating(network("folded"), images()) as (evaluator, _):
        evaluator.tune(1000)
    added = [next(reversed(plan.rungs)) for plan in tried]
    assert added == ["in_place", "samples", "channels_last", "cached_products", "points"]
    assert evaluator.choice.plan == tried[-1]
    assert not tried[-1].channels_last


@pytest.mark.parametrize(("seconds", "compiles"), [(20, False), (200, True)])
def test_compiling_is_tried_as_soon_as_the_run_can_repay_it(seconds, compiles, tried):
    tried.cost = lambda plan: 0.02 if plan.points > 1 else 0.01
    with evaluating(network("branch on a value"), images()) as (evaluator, _):
        evaluator.tune(seconds * 100, on_all_data=False)
    assert tried[-1].compiled == compiles
    assert not evaluator.choice.plan.compiled  # It showed no gain.


def test_a_small_job_is_not_planned_and_a_large_one_is_explained():
    with evaluating(network("branch on a value"), images()) as (evaluator, expected):
        evaluator.tune(9)
        assert "too small" in evaluator.choice.reason
        evaluator.tune(5_000)
        assert "Python reads a value that moves" in evaluator.choice.reason
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)


def test_every_rung_has_a_field_of_the_plan():
    with simulated_gpu(), evaluating(network("folded"), images(), device="cuda") as (evaluator, _):
        workload = replace(evaluator._trials.begin(10**6), padding_share=0.5)
    plans = [rung.add(workload, TRACED if rung.least_gain > 0 else Plan()) for rung in ladder.RUNGS]
    assert {name for plan in plans for name in plan.rungs} == vars(Plan()).keys() - {
        "labelled_only"
    }


@given(st.sets(st.sampled_from(list(vars(Plan())))))
def test_a_fallback_lacks_a_rung_and_all_that_need_it(names):
    plan = Plan(**{name: 4 if name in ("samples", "points") else True for name in names})
    for name, lower in zip(reversed(plan.rungs), plan.fallbacks(), strict=True):
        assert lower.rungs.keys() <= plan.rungs.keys() - {name}
        assert name != "in_place" or not (lower.traced or lower.cuda_graph or lower.points > 1)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("block", "plan"), [("folded", TRACED), ("through a view", Plan(in_place=True))]
)
def test_compiling_wraps_a_traced_model_or_any_other_and_keeps_a_nan(block, plan):
    gate = Apply(lambda m, x: x + 0 * ((m.a.bias - m.hole).square().sum() - 1e-8).sqrt())
    gate.a, compilations = nn.Linear(1, 8), torch._dynamo.utils.counters["stats"]
    model = nn.Sequential(gate, network(block)).eval()
    gate.hole = torch.zeros(8)
    with evaluating(model, images([4])) as (evaluator, _):
        hole = evaluator.subspace.weight("0.a.bias", evaluator.subspace.rows(POINTS)[0])
    gate.hole, before = hole, compilations["unique_graphs"]
    with evaluating(model, images([4])) as (evaluator, expected):
        evaluator.adopt(replace(plan, compiled=True))
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
    assert np.isnan(expected).tolist() == [True, False, False, False, False]
    assert evaluator.choice.plan.compiled
    assert compilations["unique_graphs"] > before


def test_a_rung_that_fails_in_the_run_is_dropped_once_and_the_others_stay(monkeypatch, caplog):
    def failing(path, *args):
        calls.append(path)
        raise RuntimeError("an odd shape")

    plan, calls = replace(TRACED, samples=16, channels_last=True), []
    with evaluating(network("folded"), images()) as (evaluator, expected):
        evaluator.adopt(plan)
        evaluator.check(POINTS[0])
        monkeypatch.setattr(TracedPath, "__call__", failing)
        with caplog.at_level(logging.WARNING):
            for _ in range(2):
                np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
    assert evaluator.choice.plan == replace(plan, traced=False)
    assert len(calls) == 1
    assert caplog.messages == ["A worker dropped (traced): RuntimeError: an odd shape."]


def test_a_fault_of_the_users_code_drops_no_rung(caplog):
    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) / (1 / is_well[0])

    is_well = [1]
    with evaluating(nets.mlp(), nets.batches(), loss) as (evaluator, _):
        evaluator.adopt(TRACED)
        evaluator.check(POINTS[0])
        is_well[0] = 0
        with pytest.raises(PointError):
            evaluator(POINTS)
    assert evaluator.choice.plan == TRACED
    assert not caplog.messages


def test_a_ray_workers_dropped_rung_is_in_the_drivers_log(folder, cluster, monkeypatch):
    code = """
import time
calls = []

class Slow(nn.Linear):
    def train(self, mode=True):  # Only the reference calls this for each point.
        time.sleep(0.01)
        return super().train(mode)

    def forward(self, x):
        calls.append(torch.is_inference_mode_enabled())
        if calls[-1] and sum(calls) > 60:
            raise RuntimeError("worn out")
        return super().forward(x) * bool(self.weight.sum() < 99)
"""
    for name, value in cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    job = folder.write(
        code=code,
        model={"call": "mine:Slow", "args": {"in_features": 4, "out_features": 3}},
        data={"test": {"call": "nets:batches", "args": {"sizes": [8]}}},
        grid={"x": {"min": -1, "max": 1, "points": 101}},
        execution={"workers": 1, "gpus_per_worker": 0},
    )
    result = cli("run", job, "--address", cluster.address)
    assert result.exit_code == 0, result.stderr
    assert result.stderr.count("A worker dropped (weights in place): RuntimeError: worn out") == 1


def test_autocast_casts_each_weight_once_a_point():
    def casts(batches):
        with evaluating(nets.mlp(), batches, precision="bfloat16") as (evaluator, expected):
            evaluator.adopt(Plan(in_place=True))
            np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=2e-2)
            with torch.profiler.profile(record_shapes=True) as profile:
                evaluator(POINTS[:2])
        shapes = [e.input_shapes[0] for e in profile.events() if e.name == "aten::_to_copy"]
        return shapes.count([8, 4])

    assert casts(nets.batches([5] * 6)) == 2


def test_the_reference_shares_no_scoring_with_the_fast_paths(monkeypatch):
    monkeypatch.setattr(QuickClassLoss, "loss", lambda *given: 1.01 * F.cross_entropy(*given[2:]))
    model, data = nets.mlp(), nets.batches([300, 300])
    with evaluating(model, data) as (evaluator, expected):
        assert not evaluator.try_to_adopt(TRACED, "")
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
    found = sweep(model, data, F.cross_entropy, x=(0, 1, 2), y=None)
    assert found.data_loss[0] == pytest.approx(plain_metrics(model, data)[0])


@pytest.mark.heavy
@pytest.mark.parametrize("measure", [None, lambda m, batch: {"size": m.lm_head.weight.norm()}])
def test_the_reference_takes_the_models_own_loss(measure):
    class Penalised(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels=None):
            outputs = super().forward(input_ids, labels=labels)
            if labels is not None:  # The first batch does not show this.
                outputs.loss = outputs.loss + (labels == 22).float().mean()
            return outputs

    model = gpt2(Penalised, initializer_range=0.02)
    data = [dict.fromkeys(["input_ids", "labels"], torch.randint(22, (n, 6))) for n in (2, 3)]
    data[1]["labels"][0, 1] = 22
    expected = sum(model(**batch).loss.item() * len(batch["labels"]) for batch in data) / 5
    combine = {"combine": "mean"} if measure else {}
    found = sweep(model, data, measure=measure, x=(0, 1, 301), y=None, **combine)
    assert found.data_loss[0] == pytest.approx(expected, rel=1e-5)
    assert "data_accuracy" in found


def test_an_own_loss_that_later_counts_other_labels_is_refused():
    class Tagger(nn.Embedding):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            loss = None if labels is None else F.cross_entropy(logits.mT, labels, ignore_index=0)
            return {"logits": logits, "loss": loss}

    data = [dict.fromkeys(["input_ids", "labels"], torch.randint(1, 5, (4, 6))) for _ in range(2)]
    data[1]["labels"][:, 3:] = 0
    with pytest.raises(JobError, match=r"not in batch 1 of data\.data"):
        sweep(Tagger(5, 5), data, x=(0, 1, 2), y=None)


def test_a_cache_that_does_not_fit_is_dropped_and_freed(caplog):
    model, data = nets.mlp(hidden=256), nets.batches([64] * 16)
    plan = replace(TRACED, samples=64, cached_products=True, points=2)
    with simulated_gpu() as card, evaluating(model, data, device="cuda") as (evaluator, expected):
        evaluator.adopt(plan)
        before = card.used
        evaluator.check(POINTS[0])
        assert card.used > before + 3 * 1024 * 256 * 4
        evaluator._trials.release()
        assert card.used < before + 10**5  # With no search for garbage.
        card.capacity = card.used + 10**6
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
    assert evaluator.choice.plan.samples == 64
    assert "ran out of memory" in caplog.text
