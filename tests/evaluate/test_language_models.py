"""The output layer at labelled positions, and what a point of a language model costs."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from fast_paths import flop_counter
from simulated_gpu import simulated_gpu
from support import moved
from tiny_transformers import tiny
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, sweep
from landscape_service.evaluate import output_layer
from landscape_service.evaluate.evaluator import Evaluator
from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import replica_of
from landscape_service.evaluate.verify import probe_points
from landscape_service.job.loading import metric_of
from landscape_service.objective.objective import Objective, Scoring
from landscape_service.objective.vary import select
from landscape_service.spaces.random import random_space

CLASSES = 300
POINTS = np.array([[0.3], [0.0], [-0.8]])
LABELLED = Plan(in_place=True, labelled_only=True)
TRIMMED = replace(LABELLED, samples=2, trimmed=True)


built = partial(tiny, vocab_size=CLASSES, initializer_range=0.3)


def with_lora():
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    return peft.get_peft_model(built(transformers.LlamaForCausalLM), config).eval()


MODELS = {
    "tied": lambda: built(transformers.GPT2LMHeadModel),
    "capped": lambda: built(
        transformers.Gemma2ForCausalLM,
        num_key_value_heads=2,
        head_dim=8,
        final_logit_softcapping=2.0,
    ),
    "masked": lambda: built(transformers.BertForMaskedLM),
    "adapted": with_lora,
}


def answers(count=3, rows=4):
    """Padded sequences whose last three tokens are labelled. One has no label."""
    ids, lengths = (
        torch.randint(1, CLASSES, (count * rows, 24)),
        torch.randint(5, 25, (count * rows, 1)),
    )
    mask = torch.arange(24) < lengths
    labels = ids.where(mask & (torch.arange(24) >= lengths - 3), -100)
    labels[1] = -100
    columns = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return [{name: each.split(rows)[n] for name, each in columns.items()} for n in range(count)]


@torch.no_grad()
def plain(model, batches, is_causal):
    whole = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    labels = whole.pop("labels")
    logits = model(**whole).logits
    if is_causal:
        logits, labels = logits[:, :-1], labels[:, 1:]
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    return F.cross_entropy(logits, labels).item(), (
        logits.argmax(1) == labels
    ).double().mean().item()


@contextmanager
def evaluating(model, splits, device="cpu", loss=None, **changes):
    scoring = Scoring({"loss": metric_of(loss, None)} if loss else {})
    subspace = random_space(model, select(model), 1)
    objective = Objective(model, splits, scoring, **changes)
    with replica_of(objective, torch.device(device)) as replica:
        replica.use(replica.infer())
        yield Evaluator(replica, subspace, probe_points([(-1, 1)]))


@pytest.mark.parametrize("name", MODELS)
def test_labelled_positions_give_the_loss_and_accuracy_of_all_the_logits(name, device, monkeypatch):
    monkeypatch.setattr(output_layer, "_BLOCK", dict.fromkeys(["cpu", "cuda"], (7, 128)))
    model, batches = MODELS[name](), answers()
    for batch in batches:  # So that some are hits.
        with torch.no_grad():
            best = model(**batch).logits.argmax(2).roll(int(name != "masked"), 1)
        batch["labels"][::2] = best.where(batch["labels"] >= 0, -100)[::2]
    stacks = random_space(model, select(model), 1).stacks
    expected = [plain(moved(model, stacks, *point), batches, name != "masked") for point in POINTS]
    assert expected[1][1] > 0.3
    plans = [LABELLED, TRIMMED, replace(TRIMMED, traced=True, cuda_graph=device == "gpu")]
    with evaluating(model, {"data": batches}, "cuda" if device == "gpu" else "cpu") as evaluator:
        for plan in plans:
            evaluator.adopt(plan)
            evaluator.check(POINTS[0])
            np.testing.assert_allclose(evaluator(POINTS).values, expected, 1e-4)
            assert evaluator.choice.plan == plan


def test_native_precision_gives_the_models_own_loss_to_its_rounding(device):
    model, batches = MODELS["tied"]().bfloat16(), answers()
    expected = plain(copy.deepcopy(model).double(), batches, True)[0]
    place = "cuda" if device == "gpu" else "cpu"
    with evaluating(model, {"data": batches}, place, precision="native") as evaluator:
        evaluator.adopt(plan := replace(TRIMMED, traced=True, cuda_graph=device == "gpu"))
        assert evaluator(np.zeros((1, 1))).values[0, 0] == pytest.approx(expected, rel=2**-7)
        assert evaluator.choice.plan == plan


def test_the_ladder_finds_it_and_it_saves_most_of_the_arithmetic():
    model, costs = built(transformers.GPT2LMHeadModel, vocab_size=5000), []
    with evaluating(model, {"data": answers(8, 8)}) as evaluator:
        for points in (0, 10**4):
            evaluator.tune(points)
            with flop_counter() as counter:
                evaluator(POINTS[:1])
            costs.append(counter.get_total_flops())
        assert evaluator.choice.plan.labelled_only
    assert costs[1] < costs[0] / 4


class Centred(nn.Sequential):
    def __init__(self, finish):
        super().__init__(nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES))
        self.finish = finish

    def forward(self, ids):
        return self.finish(super().forward(ids))


@pytest.mark.parametrize(
    ("finish", "loss"),
    [
        (lambda logits: logits.cumsum(1), nn.CrossEntropyLoss()),
        (lambda logits: logits.flip(-1), nn.CrossEntropyLoss()),
        (lambda logits: logits + logits.mean(1, True), nn.CrossEntropyLoss()),
        (lambda logits: logits, nn.CrossEntropyLoss(label_smoothing=0.1)),
    ],
)
def test_it_is_refused_where_positions_or_classes_depend_on_each_other(finish, loss):
    batches = [tuple(torch.randint(CLASSES, (2, 4, 6)))]
    given = evaluating(Centred(finish), {"data": batches}, loss=loss)
    with given as evaluator, pytest.raises(PathRefused):
        evaluator.adopt(LABELLED)


@pytest.mark.parametrize("plan", [TRIMMED, replace(TRIMMED, traced=True)], ids=str)
def test_a_point_forms_its_weights_once_whatever_its_splits_and_ranges(plan, monkeypatch):
    formings, real = [], InPlaceWeights.move_to
    monkeypatch.setattr(InPlaceWeights, "move_to", lambda *given: formings.append(real(*given)))
    with evaluating(MODELS["tied"](), {"a": answers(4), "b": answers(2)}) as evaluator:
        evaluator.adopt(plan)
        evaluator.check(POINTS[0])
        for point in POINTS[:, None]:
            formings.clear()
            parts = [evaluator(point, span) for span in (range(2), range(2, 5), range(5, 6))]
            assert len(formings) == 1
            np.testing.assert_allclose(
                sum(parts[1:], parts[0]).values, evaluator(point).values, 1e-6
            )
            assert len(formings) == 2


def test_a_batch_that_does_not_fit_is_cut_and_a_sample_that_does_not_is_reported():
    model = nn.Sequential(nn.Linear(4, 5000), nn.ReLU(), nn.Linear(5000, 3))
    given = model, [(torch.randn(256, 4), torch.randint(3, (256,)))], nn.CrossEntropyLoss()
    expected = sweep(*given, x=(-1, 1, 3), y=None, gpus_per_worker=0)
    with simulated_gpu(capacity=3_000_000):
        np.testing.assert_allclose(
            sweep(*given, x=(-1, 1, 3), y=None).data_loss, expected.data_loss, 1e-5
        )
    ids = torch.randint(CLASSES, (1, 500))
    llama = built(transformers.LlamaForCausalLM)
    with simulated_gpu(capacity=60_000), pytest.raises(JobError, match="ran out of memory"):
        sweep(llama, [{"input_ids": ids, "labels": ids}], x=(-1, 1, 3), y=None)
