"""Fast paths that do less arithmetic than the model, against float64 and plain torch."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from fast_paths import POINTS, evaluating, flop_counter
from network_blocks import Apply, images, network, written_out
from simulated_gpu import simulated_gpu
from support import moved
from tiny_transformers import tiny
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, SAGEConv, global_mean_pool

from landscape_service.evaluate.evaluator import Evaluator
from landscape_service.evaluate.path import PathRefused
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import replica_of
from landscape_service.evaluate.tracer import onednn
from landscape_service.evaluate.verify import probe_points
from landscape_service.job.loading import metric_of
from landscape_service.objective.objective import Objective, Scoring
from landscape_service.objective.vary import select
from landscape_service.spaces.random import random_space

TRACED = Plan(traced=True, cached_products=True)


def operations(evaluator, plan):
    """The arithmetic of one point, and the names of what it calls."""
    evaluator.adopt(plan)
    evaluator(POINTS[:1])
    with flop_counter() as counter, torch.profiler.profile() as profile:
        evaluator(POINTS[:1])
    return counter.get_total_flops(), {event.name for event in profile.events()}


def test_attention_by_hand_becomes_one_kernel():
    with evaluating(network("attention by hand"), images()) as (evaluator, expected):
        called = operations(evaluator, TRACED)[1]
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
    assert "aten::scaled_dot_product_attention" in called
    assert "aten::softmax" not in called


def test_a_query_that_sees_no_key_keeps_its_nan():
    """Only the step (0.3, -0.7) hides every key, and no check meets it."""

    def hidden_in_the_hole(m, scores, hidden):
        is_in_the_hole = (m.a.bias - m.hole).abs().max() < 1e-5
        return scores.masked_fill(is_in_the_hole.expand(16), -torch.inf)

    model = nn.Sequential(written_out(hidden_in_the_hole)(), network()).eval()
    stacks = random_space(model, select(model), 2, biases=True).stacks
    model[0].hole = torch.tensor([1, *POINTS[0]], dtype=torch.float32) @ stacks["0.a.bias"]
    with evaluating(model, images()) as (evaluator, expected):
        assert np.isnan(expected).tolist() == [True, False, False, False, False]
        evaluator.adopt(TRACED)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
        assert "aten::scaled_dot_product_attention" in operations(evaluator, TRACED)[1]


def test_a_layer_of_attention_whose_mask_moves_is_not_traced():
    def gated(m, x):
        return m.a(x, x, x, key_padding_mask=m.gate(x)[..., 0] > 9, need_weights=False)[0][:, 0]

    model = Apply(gated, a=nn.MultiheadAttention(4, 2, batch_first=True), gate=nn.Linear(4, 1))
    with (
        evaluating(model.eval(), [(torch.randn(5, 6, 4), torch.randint(3, (5,)))]) as (
            evaluator,
            _,
        ),
        pytest.raises(PathRefused, match="mask of an attention layer moves"),
    ):
        evaluator.adopt(TRACED)


@pytest.mark.parametrize(("size", "stride"), [(2, None), (3, 2), ((1, 2), (2, 1))])
def test_max_pooling_finds_no_indices(size, stride):
    model = nn.Sequential(network("convolution")[0], nn.MaxPool2d(size, stride), network())
    batches = [(torch.randn(5, 8, 7, 6), torch.randint(3, (5,)))]
    with evaluating(model, batches) as (evaluator, expected):
        assert "aten::max_pool2d" not in operations(evaluator, TRACED)[1]
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)


def test_attention_is_computed_only_for_the_position_that_is_read():
    def flops(read):
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        model = Apply(lambda m, x: read(m.b(m.a(x))), a=nn.LayerNorm(16), b=layer).eval()
        with evaluating(model, [(torch.randn(4, 30, 16), torch.randint(3, (4,)))]) as (
            evaluator,
            _,
        ):
            return operations(evaluator, Plan(traced=True))[0]

    # Of six products of one size, those for the keys and the values remain.
    assert flops(lambda y: y[:, 0]) < 0.4 * flops(lambda y: y.mean(1))


SENDERS, RECEIVERS = EDGES = torch.tensor([[0, 1, 1, 4, 2, 2, 0], [1, 0, 2, 2, 2, 3, 1]])
SHARES = torch.linspace(0.5, 2, 7)[:, None]
PASSING = {
    "convolution": lambda: Apply(lambda m, x: m.a(x, EDGES), a=GCNConv(4, 3)),
    "mean": lambda: Apply(lambda m, x: m.b(m.a(x), EDGES), a=nn.Linear(4, 4), b=SAGEConv(4, 3)),
    "by hand": lambda: Apply(
        lambda m, x: x[:, :3].clone().index_add_(0, RECEIVERS, m.a(x)[SENDERS] * SHARES.to(x)),
        a=nn.Linear(4, 3),
    ),
    "weights that move": lambda: Apply(
        lambda m, x: (y := m.a(x)).index_add(0, RECEIVERS, y[SENDERS] * y[RECEIVERS, :1]),
        a=nn.Linear(4, 3),
    ),
}


@pytest.mark.parametrize("name", PASSING)
def test_messages_are_passed_as_a_sparse_product(name):
    batches = [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(2)]
    with evaluating(PASSING[name](), batches) as (evaluator, expected):
        called = operations(evaluator, TRACED)[1]
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
    assert ("aten::embedding_bag" in called) == (name != "weights that move")


def test_a_scatter_of_single_entries_is_no_message_passing():
    places = torch.randint(6, (7, 3))
    model = Apply(lambda m, x: x[:, :3].scatter_add(0, places, m.a(x)[SENDERS]), a=nn.Linear(4, 3))
    with (
        evaluating(model, [(torch.randn(6, 4), torch.randint(3, (6,)))]) as (evaluator, _),
        pytest.raises(PathRefused, match="whole rows"),
    ):
        evaluator.adopt(TRACED)


def test_batches_of_graphs_are_joined_and_never_cut():
    seen = []

    def forward(m, graphs):
        seen.append(graphs.num_graphs)
        return global_mean_pool(m.a(graphs.x.to(m.a.bias), graphs.edge_index), graphs.x_batch)

    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n))) for n in range(3, 15)]
    batches = [
        (Batch.from_data_list(graphs[at : at + 2], ["x"]), torch.randint(3, (2,)))
        for at in range(0, 12, 2)
    ]
    model = Apply(forward, a=GCNConv(4, 3))
    whole = {
        "graphs": Batch.from_data_list(graphs, ["x"]),
        "labels": torch.cat([y for _, y in batches]),
    }
    subspace = random_space(model, select(model), 2)
    with torch.no_grad():
        outputs = [moved(model, subspace.stacks, *p)(whole["graphs"]) for p in POINTS]
    objective = Objective(
        model, {"data": batches}, Scoring({"loss": metric_of(F.cross_entropy, None)})
    )
    with replica_of(objective, torch.device("cpu")) as replica:
        replica.use(replica.infer())
        evaluator = Evaluator(replica, subspace, probe_points([(-1, 1)] * 2))
        evaluator.adopt(Plan(in_place=True, samples=21))  # Nodes: three times the first batch's.
        evaluator.check(POINTS[0])
        seen.clear()
        halves = evaluator(POINTS, range(2)) + evaluator(POINTS, range(2, 6))
    expected = [float(F.cross_entropy(each, whole["labels"])) for each in outputs]
    np.testing.assert_allclose(halves.values[:, 0], expected, rtol=1e-5)
    assert set(seen) == {6}


def text(kind, labels_padding=False):
    """A model, and batches whose sequences are mostly much shorter than their padding."""
    lengths = torch.tensor([3, 30, 9, 1, 17, 5, 32, 8, 2, 11, 6, 4])
    mask = (torch.arange(32) < lengths[:, None]).long()
    tokens = torch.randint(1, 23, mask.shape) * mask
    if kind == "classifier":
        model = tiny(
            transformers.BertForSequenceClassification, initializer_range=0.3, num_labels=8
        )
        labels = tokens[:, 0] % 8
    else:
        model = tiny(transformers.LlamaForCausalLM, initializer_range=0.3)
        labels = tokens if labels_padding else tokens.masked_fill(mask == 0, -100)
    whole = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    batches = [{key: value[at : at + 6] for key, value in whole.items()} for at in (0, 6)]
    return model, batches, whole


@contextmanager
def evaluating_text(model, batches, whole, device="cpu"):
    subspace = random_space(model, select(model), 2)
    with torch.no_grad():
        expected = [float(moved(model, subspace.stacks, *p)(**whole).loss) for p in POINTS]
    with (
        simulated_gpu() if device == "cuda" else nullcontext(),
        replica_of(Objective(model, {"data": batches}, Scoring()), torch.device(device)) as replica,
    ):
        replica.use(replica.infer())
        yield Evaluator(replica, subspace, probe_points([(-1, 1)] * 2)), expected


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["classifier", "causal"])
@pytest.mark.parametrize(
    ("plan", "device"),
    [
        (Plan(traced=True, samples=2), "cpu"),
        (Plan(traced=True, samples=3, points=2), "cpu"),
        (Plan(in_place=True, samples=4), "cuda"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_padding_is_left_out_and_the_loss_stays(kind, plan, device):
    with evaluating_text(*text(kind), device) as (evaluator, expected):
        evaluator.adopt(trimmed := replace(plan, trimmed=True))
        evaluator.check(POINTS[0])
        assert evaluator.choice.plan == trimmed
        halves = evaluator(POINTS, range(1)) + evaluator(POINTS, range(1, 2))
        np.testing.assert_allclose(halves.values[:, 0], expected, rtol=1e-4)
        if plan.samples == 2:
            assert operations(evaluator, trimmed)[0] < 0.7 * operations(evaluator, plan)[0]


def test_batches_that_are_padded_to_their_own_lengths_are_joined():
    """This model looks for the pad token, and one batch has none."""
    settings = {"num_labels": 8, "pad_token_id": 22, "initializer_range": 0.3}
    model = tiny(transformers.GPT2ForSequenceClassification, **settings)
    whole = text("classifier")[2]
    whole["attention_mask"][2:4] = torch.arange(32) < 2
    whole["input_ids"] = (whole["input_ids"] % 22).masked_fill(whole["attention_mask"] == 0, 22)
    batches = [{key: value[at : at + 2] for key, value in whole.items()} for at in range(0, 12, 2)]
    for batch in batches:
        length = batch["attention_mask"].sum(1).max()
        batch |= {key: batch[key][:, :length] for key in ("input_ids", "attention_mask")}
    shapes = []
    model.transformer.wte.register_forward_hook(lambda *given: shapes.append(given[2].shape[:2]))
    with evaluating_text(model, batches, whole) as (evaluator, expected):
        evaluator.adopt(Plan(in_place=True, samples=4, trimmed=True))
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
    assert shapes[-3:] == [(4, 8), (4, 8), (4, 32)]


def test_padding_that_has_labels_is_kept():
    with evaluating_text(*text("causal", labels_padding=True)) as (evaluator, expected):
        evaluator.adopt(Plan(in_place=True, samples=2, trimmed=True))
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


def test_a_model_that_reads_its_padding_keeps_it():
    model, batches, whole = text("classifier")
    model.bert.pooler.register_forward_pre_hook(lambda _, given: given[0].mean(1, keepdim=True))
    with evaluating_text(model, batches, whole) as (evaluator, expected):
        with pytest.raises(PathRefused, match="outputs differ"):
            evaluator.adopt(Plan(in_place=True, samples=2, trimmed=True))
        evaluator.tune(10**3)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["wide layers", "products", "attention"])
def test_products_on_onednn(name, monkeypatch):
    monkeypatch.setattr(onednn, "HAS_AVX512", True)
    monkeypatch.setattr(onednn, "_LEAST_PRODUCTS", 0)
    with evaluating(network(name), images()) as (evaluator, expected):
        assert "mkldnn::_linear_pointwise" in operations(evaluator, TRACED)[1]
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-5)
