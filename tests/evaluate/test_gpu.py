"""Every kind of job on a GPU, against the same job on the CPU.

The GPU is the machine's own if it has one, which `make gpu` insists on, and else a simulated one.
"""

import copy
import json
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import nets
import numpy as np
import pytest
import simulated_gpu as simulated
import torch
from dense_hessians import ALL, POINT, assert_agrees, on_all
from fast_paths import PLANS, POINTS, TRACED, accepted_plans, evaluating
from network_blocks import Apply, images, network
from servers import HAS_GPU, Cluster
from simulated_gpu import clocked_gpu, simulated_gpu
from support import CLASSIFIER, assert_bowl, cli, plain_metrics, seeded
from torch import nn
from torch.nn import functional as F

from benchmarks import counts, zoo
from benchmarks.resnet import ResNet
from landscape_service import (
    JobError,
    compute_loss_surface_2d,
    create_random_direction,
    ensemble,
    run,
    sweep,
    train,
)
from landscape_service.curvature.local import DataPiece, HessianLayout, LocalDerivatives
from landscape_service.evaluate.plan import Plan
from landscape_service.objective.tree import byte_count
from landscape_service.store.store import Store
from landscape_service.store.writable import WritableStore

pytestmark = pytest.mark.heavy

SMALL = {"x": (-0.5, 0.5, 3), "y": (-0.5, 0.5, 3)}
only_simulated = pytest.mark.skipif(HAS_GPU, reason="it needs the simulated GPU's gauges")


def gpu(**options):
    return nullcontext() if HAS_GPU else simulated_gpu(**options)


def assert_same(found, expected):
    for name in json.loads(expected.attrs["metrics"]):
        np.testing.assert_allclose(found[name], expected[name], rtol=2e-4, atol=1e-6, err_msg=name)


MODELS = """
import nets

class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = nets.batchnorm_net(), torch.linspace(1, 2, 4)

    def forward(self, x):
        nets.note_device(x)
        return self.net(x * self.scale)

def lightning_task():
    import lightning

    class Lit(Task, lightning.LightningModule):
        def forward(self, x):
            return super().forward(x + torch.ones(4, device=self.device))

    return Lit()

class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(1, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x, lengths):
        nets.note_device(x)
        self.rnn.flatten_parameters()
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, True, False)
        return self.head(self.rnn(packed)[1][0])

def ragged():
    return [(x, 1 + torch.arange(len(x)) % 4, y) for x, y in nets.batches()]

def gpt2():
    import transformers

    sizes = dict(n_layer=1, n_head=2, n_embd=8, vocab_size=23, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.5, **sizes))
    model.lm_head.register_forward_pre_hook(lambda _, given: nets.note_device(given[0]))
    return model

def tokens():
    return [dict.fromkeys(["input_ids", "labels"], torch.randint(23, (n, 6))) for n in (3, 2)]

def hits(outputs, targets):
    return (outputs.argmax(1) == targets).sum().item()

def slope(model, batch):
    x = batch[0].requires_grad_()
    return torch.autograd.grad(model(x)[:, 0].sum(), x)[0].square().mean()
"""
BASE = CLASSIFIER | {
    "code": MODELS,
    "model": {"call": "mine:Task"},
    "data": {
        "test": {"call": "nets:batches"},
        "train": {"call": "nets:batches", "args": {"seed": 1}},
    },
}
PLANE = {"x": {"points": 3}, "y": {"points": 3}}
CURVE = {"kind": "bezier", "endpoints": ["e0.pt", "e1.pt"], "epochs": 2, "lr": 0.1}
SWEEPS = {
    "random": {"metrics": {"hits": {"call": "mine:hits"}}},
    "file": {
        "space": {"kind": "file", "paths": ["e0.pt", "e1.pt"]},
        "numerics": {"batchnorm": "stored"},
    },
    "parameters": {"space": {"kind": "parameters", "names": ["net.0.bias[0]", "net.4.bias[1]"]}},
    "checkpoints": {
        "space": {"kind": "checkpoints", "paths": ["e0.pt", "e1.pt", "e2.pt"]},
        "grid": PLANE,
        "numerics": {"batchnorm": "interpolate"},
    },
    "pca": {"space": {"kind": "pca", "paths": "e?.pt"}, "grid": PLANE},
    "merge": {"space": {"kind": "merge", "paths": ["e1.pt", "e2.pt"]}, "grid": PLANE},
    "hessian": {"space": {"kind": "hessian"}},
    "gradients": {"loss": None, "measure": {"call": "mine:slope", "gradients": True}},
    "class weights": {"loss": {"call": "torch.nn:CrossEntropyLoss", "args": {"weight": [1, 2, 9]}}},
    "lengths": {"model": {"call": "mine:Packed"}, "data": {"test": {"call": "mine:ragged"}}},
    "lightning": {"model": {"call": "mine:lightning_task"}},
    "hugging face": {
        "model": {"call": "mine:gpt2"},
        "data": {"test": {"call": "mine:tokens"}},
        "loss": None,
    },
}


@pytest.fixture(scope="module")
def gpu_cluster():
    running = Cluster()
    try:
        running.add_node(cpus=2, gpus=1)
        yield running
    finally:
        running.close()


@pytest.fixture(params=["inline", "on Ray"])
def both(request, folder, monkeypatch):
    """Calls `function(job)` on the CPU and then on the GPU, and returns both results."""
    for seed in range(4):
        state = {f"net.{k}": v for k, v in seeded(nets.batchnorm_net, seed).state_dict().items()}
        torch.save(state, folder.path / f"e{seed}.pt")
    where = {}
    if request.param == "on Ray":
        cluster = request.getfixturevalue("gpu_cluster")
        where = {"address": cluster.address}
        for name, value in cluster.client_environment.items():
            monkeypatch.setenv(name, value)

    def both(function, **tables):
        job, inline = folder.write(**BASE | tables), {"inline": True} if function is run else {}
        cpu = {"execution.gpus_per_worker": 0, "output": folder.path / f"{function.__name__}-cpu"}
        expected = function(job, settings=cpu, **inline)
        assert folder.devices() == {"cpu"}
        with nullcontext() if where else gpu():
            found = function(
                job, settings={"output": folder.path / function.__name__}, **where or inline
            )
        assert folder.devices() == {"cuda"}
        return found, expected

    return both


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep(both, name):
    assert_same(*both(run, **SWEEPS[name]))


def devices_of(model):
    """Fills with those that it runs on."""
    seen = set()
    model.register_forward_pre_hook(lambda _, given: seen.add(given[0].device.type))
    return seen


def test_curvature():
    model, data = nets.batchnorm_net(), nets.batches()
    devices = devices_of(model)
    with gpu():
        found = sweep(model, data, F.cross_entropy, curvature=ALL | {"sharpness": 0.1}, **POINT)
    assert devices == {"cuda"}
    assert_agrees(found, model, on_all(data))


def test_alignment():
    models = [seeded(nets.mlp, seed) for seed in (1, 2)]
    given = nets.mlp(), nets.batches(), F.cross_entropy
    options = {"space": {"kind": "checkpoints", "paths": models, "align": True}, "x": 5, "y": None}
    devices = devices_of(given[0])
    with gpu():
        found = sweep(*given, **options)
    assert devices == {"cuda"}
    assert_same(found, sweep(*given, **options, gpus_per_worker=0))


def test_training_a_curve_sweeping_it_and_its_ensemble(both, folder):
    quiet = {
        "code": MODELS.replace("torch.linspace(1, 2, 4)", "torch.ones(4); self.net[3].p = 0.0")
    }
    places = both(train, grid=None, train=CURVE, **quiet)
    found, expected = (torch.load(f"{place}/curve.pt")["nodes"] for place in places)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert_same(
        *both(run, space={"kind": "curve", "path": "train"}, grid={"x": {"points": 4}}, **quiet)
    )
    found, expected = both(ensemble, grid=None, ensemble={"curve": "train", "points": 3}, **quiet)
    assert found["ensemble"] == pytest.approx(expected["ensemble"], rel=1e-4)
    fge = {"kind": "fge", "epochs": 2, "lr1": 0.1, "lr2": 0.01}
    model = {"call": "mine:Task", "checkpoint": "e0.pt"}
    places = both(lambda *a, **k: train(*a, **k), grid=None, model=model, train=fge, **quiet)
    torch.testing.assert_close(
        *(torch.load(f"{p}/member_1.pt") for p in places), rtol=1e-3, atol=1e-4
    )


def test_a_model_and_a_loss_that_hold_tensors_on_the_gpu_come_back_there():
    model, weights, batches = nets.mlp(), torch.tensor([1.0, 2, 9]), nets.batches([16])

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets, weights)

    expected = sweep(model, batches, loss, gpus_per_worker=0, **SMALL)
    with gpu():
        assert_same(sweep(model, batches, loss, **SMALL), expected)
        assert not weights.is_cuda
        assert not model[0].weight.is_cuda
        model, weights = model.cuda(), weights.cuda()
        assert_same(
            sweep(model, [(x.cuda(), y.cuda()) for x, y in batches], loss, **SMALL), expected
        )
        assert model[0].weight.is_cuda


@pytest.mark.parametrize("room_for_data", [True, False])
def test_the_surface_functions(room_for_data, monkeypatch):
    model, ((x, y),) = nets.mlp(), nets.batches([16])
    directions = [create_random_direction(model) for _ in range(2)]
    expected = compute_loss_surface_2d(model, F.cross_entropy, x, y, *directions, num_points=4)
    if not room_for_data:
        monkeypatch.setattr("landscape_service.evaluate.replica.Replica.budget", lambda _: 0)
    with gpu():
        given = model.cuda(), F.cross_entropy, x.cuda(), y.cuda(), *directions
        torch.testing.assert_close(compute_loss_surface_2d(*given, num_points=4), expected)


def test_every_path_and_its_cuda_graph():
    plans = PLANS + [replace(plan, cuda_graph=True) for plan in PLANS if plan.in_place]
    with gpu() as card:
        assert accepted_plans(network("folded", "residual"), plans, device="cuda") == plans
    assert HAS_GPU or card.replays


def test_a_loss_that_waits_for_the_gpu_is_found_before_a_capture():
    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets).item()

    with (
        gpu(),
        evaluating(network("folded"), images([9]), loss, device="cuda") as (evaluator, expected),
    ):
        assert not evaluator.try_to_adopt(Plan(traced=True, cuda_graph=True), "")
        assert "synchronizing" in evaluator.choice.reason
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


def test_data_that_does_not_fit_is_streamed(monkeypatch):
    monkeypatch.setattr("landscape_service.evaluate.replica.free_memory", lambda _: 0)
    with gpu():
        assert accepted_plans(network("folded"), PLANS[:2], device="cuda") == PLANS[:2]


@only_simulated
def test_the_planner_finds_a_fast_path():
    with (
        clocked_gpu(),
        evaluating(network("folded"), images(), device="cuda") as (evaluator, expected),
    ):
        evaluator.tune(20_000)
        assert evaluator.choice.plan.cuda_graph
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("points", [3, 401])
def test_weights_that_a_recurrent_layer_packs_afresh_still_move(points):
    class Repacking(nn.Linear):
        def forward(self, x):  # As cuDNN does in `flatten_parameters`.
            self.weight.set_(self.weight.clone())
            return super().forward(x)

    model, line = Repacking(4, 3), {"x": (-1, 1, points), "y": None}
    (plain := nn.Linear(4, 3)).load_state_dict(model.state_dict())
    expected = sweep(plain, nets.batches(), F.cross_entropy, gpus_per_worker=0, **line)
    with gpu():
        assert_same(sweep(model, nets.batches(), F.cross_entropy, **line), expected)


def test_trials_run_without_tf32_even_where_the_sweep_uses_it():
    seen = []

    def loss(outputs, targets):
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        return F.cross_entropy(outputs, targets)

    with gpu():
        sweep(nets.mlp(), nets.batches(), loss, numerics={"precision": "tf32"}, **SMALL)
    assert (seen[0], seen[-1]) == ("ieee", "tf32")


def test_a_default_device_does_no_harm():
    model, batches = nets.mlp(), nets.batches()
    expected = sweep(model, batches, lambda z, y: F.cross_entropy(z, y), gpus_per_worker=0, **SMALL)
    with gpu(), torch.device("cuda"):
        assert_same(sweep(model, batches, lambda z, y: F.cross_entropy(z, y), **SMALL), expected)


@only_simulated
def test_a_job_that_does_not_fit_the_gpu_is_refused_with_both_numbers(folder):
    with gpu(capacity=100_000):
        message = folder.refusal(model={"call": "nets:mlp", "args": {"hidden": 4000}})
    assert "weights needs 128.0 kB" in message


class Scheduled(nn.Linear):
    """It keeps one tensor on the host, as diffusers' schedulers do."""

    def __init__(self):
        super().__init__(4, 3)
        self.sigmas = torch.linspace(1, 2, 5)

    def forward(self, x):
        return super().forward(x) * float(self.sigmas.numpy().max())


@pytest.mark.parametrize("costs_are_on", ["the host", "the outputs' device"])
def test_tensors_stay_on_the_host_unless_they_are_needed_on_the_gpu(costs_are_on):
    model, costs = Scheduled(), torch.tensor([1.0, 2, 9])

    def loss(outputs, targets):
        shares = outputs.softmax(1)
        return (costs * (shares.cpu() if costs_are_on == "the host" else shares)).sum(1).mean()

    expected = sweep(model, nets.batches(), loss, gpus_per_worker=0, **SMALL)
    with gpu():
        assert_same(sweep(model, nets.batches(), loss, **SMALL), expected)


class Stepped(nn.Linear):
    def forward(self, x, lengths=None):
        if lengths is not None:  # This reading runs only with the lengths on the host.
            x = x * float(lengths.numpy().max())
        return super().forward(x)


@pytest.mark.parametrize(
    ("batch", "loss"),
    [
        (lambda x, y: {"x": x, "label": y, "target": y.roll(1)}, F.cross_entropy),
        (lambda x, y: {"x": x, "steps": y + 1, "y": y}, F.cross_entropy),
        (lambda x, y: (x, y.roll(1), y), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]))),
    ],
    ids=["two labels", "lengths under another name", "a rival under class weights"],
)
@pytest.mark.usefixtures("device")
def test_an_ambiguous_batch_is_refused_on_any_device(batch, loss):
    with pytest.raises(JobError, match="more than one way"):
        sweep(Stepped(4, 3), [batch(*nets.batches([9])[0])], loss, **SMALL)


def test_a_loss_may_name_the_gpu_where_another_reading_of_the_batch_is_tried():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    model, ((x, y),), mask = Masked(4, 3), nets.batches([9]), torch.rand(9, 4)
    expected = F.cross_entropy(model(x, mask), y).item()
    with gpu():
        found = sweep(model, [(x, mask, y)], lambda z, y: F.cross_entropy(z, y.cuda()), **SMALL)
    assert found.data_loss[1, 1] == pytest.approx(expected)


@pytest.mark.parametrize("count", [len, lambda y: torch.tensor(len(y))], ids=["int", "tensor"])
def test_a_count_may_come_from_the_host(count):
    def loss(outputs, targets):
        return {"loss": F.cross_entropy(outputs, targets), "weight": count(targets)}

    model = nets.mlp()
    with gpu():
        found = sweep(model, nets.batches(), loss, **SMALL)
    assert found.data_loss[1, 1] == pytest.approx(plain_metrics(model, nets.batches())[0])


def test_sums_in_any_order_are_no_reason_to_refuse():
    import lightning

    class Segmenter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(2, 3, 1)

        def validation_step(self, batch, index):
            self.log("val_loss", F.cross_entropy(self.layer(batch[0]), batch[1]))

    model = Segmenter()
    data = [(torch.randn(4, 2, 5, 5), torch.randint(3, (4, 5, 5))) for _ in range(3)]
    with gpu():
        stepped = sweep(model, data, **SMALL)
        whole = sweep(model.layer, data, lambda *a: F.cross_entropy(*a), combine="whole", **SMALL)
    for found in (stepped, whole):
        assert found.data_loss[1, 1] == pytest.approx(plain_metrics(model.layer, data)[0])


def test_half_precision_may_round_part_of_a_batch_otherwise_than_the_whole():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10)).bfloat16()
    data = [(4 * torch.randn(n, 64).bfloat16(), torch.randint(10, (n,))) for n in (9, 9, 2)]

    def measure(model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    with gpu():
        found = sweep(model, data, measure=measure, numerics={"precision": "native"}, **SMALL)
    expected = plain_metrics(model.double(), data)[0]
    assert found.data_loss[1, 1] == pytest.approx(expected, rel=3e-3)


@only_simulated
def test_a_launch_that_cuda_rejects_costs_only_its_rung(monkeypatch):
    monkeypatch.setattr("simulated_gpu.MOST_BLOCKS", 5)
    model, batches = network("attention"), images([5] * 4)
    with clocked_gpu(), evaluating(model, batches, device="cuda") as (evaluator, expected):
        evaluator.tune(2000)
        assert "invalid configuration argument" in evaluator.choice.reason
        assert evaluator.choice.plan.cuda_graph
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@only_simulated
def test_a_model_that_draws_random_numbers_gets_no_points_from_another_type_of_gpu(tmp_path):
    model, store = Noisy(4, 3), tmp_path / "a.zarr"
    job = partial(sweep, model, nets.batches(), F.cross_entropy, output=store, **SMALL)
    with gpu():
        whole = job()
    with gpu(name="Another GPU"):
        assert_same(job(), whole)
        (store / "evaluated/c/0/0").unlink()
        store_of = WritableStore(Store.open(store), lambda: None)
        store_of.put(
            0, [(np.array([0]), np.array([[whole.data_loss[0, 0], whole.data_accuracy[0, 0]]]))]
        )
        with pytest.raises(JobError, match="begun on Simulated GPU, and Another GPU draws"):
            job()
    with gpu():
        assert_same(job(), whole)


@only_simulated
def test_the_graph_that_makes_the_values_is_verified(monkeypatch):
    def stale(graph, real=simulated.Graph.replay):
        graph.kernels = [each for each in graph.kernels if each[0] != torch.ops.aten.mv.out]
        real(graph)

    model, plan = network("folded"), Plan(in_place=True, cuda_graph=True)
    with gpu(), evaluating(model, images(), device="cuda") as (evaluator, expected):
        evaluator.adopt(plan)
        evaluator.check(POINTS[0], range(3))  # A range does not go through the graph.
        monkeypatch.setattr(simulated.Graph, "replay", stale)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
        assert evaluator.choice.plan == Plan(in_place=True)


@only_simulated
@pytest.mark.parametrize("block", ["folded", "through a view"])
def test_streamed_data_is_locked_once_and_sent_inside_the_graph(block, monkeypatch):
    monkeypatch.setattr("landscape_service.evaluate.replica.Replica.budget", lambda _: 0)
    monkeypatch.setattr("landscape_service.evaluate.residency._room", lambda *_: np.inf)
    batches, plan = images([4] * 6), Plan(in_place=True, samples=8, cuda_graph=True)
    with gpu() as card, evaluating(network(block), batches, device="cuda") as (evaluator, expected):
        evaluator.adopt(plan)
        evaluator.check(POINTS[0])
        before = copy.copy(card)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
    coefficients = len(POINTS) * 12
    assert card.replays - before.replays == len(POINTS)
    assert card.waits - before.waits == 1
    assert card.bytes_locked - before.bytes_locked == coefficients
    assert card.bytes_sent - before.bytes_sent == coefficients + len(POINTS) * byte_count(batches)


@only_simulated
@pytest.mark.parametrize("name", counts.MODELS)
def test_a_further_point_sends_its_coefficients_and_waits_once(name, monkeypatch):
    monkeypatch.setattr(counts, "simulated_gpu", clocked_gpu)
    monkeypatch.setattr("simulated_gpu.PRODUCTS_A_SECOND", 1e11)
    monkeypatch.setattr(counts, "BATCH_SIZE", 1)
    monkeypatch.setitem(zoo._SIZES, "hidden_size", 16)
    case = counts.MODELS[name]
    case = replace(case, model=lambda: ResNet(8)) if name == "ResNet-56" else case
    (ours, path), by_hand = counts.ours(counts.job_of(case)), counts.by_hand(counts.job_of(case))
    assert (ours.bytes_sent, ours.waits) == (12, 1), path
    assert ours.launches <= by_hand.launches / 10


@pytest.mark.parametrize("vary", [None, ["*weight_hh*"]])
def test_a_recurrent_layer_is_traced_although_cudnn_keeps_its_weights_together(vary):
    def flattening(m, x):
        m.a.flatten_parameters()
        return m.b(m.a(x)[0][:, -1])

    model = Apply(flattening, a=nn.LSTM(4, 5, batch_first=True), b=nn.Linear(5, 3))
    batches, plan = (
        [(torch.randn(6, 3, 4), torch.randint(3, (6,)))],
        replace(TRACED, cuda_graph=True),
    )
    with gpu(), evaluating(model, batches, vary=vary, device="cuda") as (evaluator, expected):
        evaluator.adopt(plan)
        np.testing.assert_allclose(evaluator(POINTS).values[:, 0], expected, rtol=1e-4)
        assert evaluator.choice.plan == plan


@only_simulated
def test_a_hessian_product_waits_no_more_for_more_batches():
    def waits(sizes):
        with (
            gpu() as card,
            evaluating(nets.batchnorm_net(), nets.batches(sizes), device="cuda") as (e, _),
        ):
            pieces = [DataPiece(range(n, n + 1)) for n in range(len(sizes))]
            local = LocalDerivatives(e._replica, HessianLayout(["0.weight"], "data", pieces))
            local._reserve = math.inf  # No graph is kept.
            for _ in range(2):
                before = card.waits
                local.sums(range(len(sizes)), torch.ones_like(local.like))
        return card.waits - before

    assert waits([4] * 2) == waits([4] * 9)


@only_simulated
def test_a_call_that_ends_in_cuda_leaves_no_copy_on_the_gpu(folder):
    code = "import nets\ndef build(on): return nets.mlp(hidden=4000).to(on)"

    def peak(on):
        model = {"call": "mine:build", "args": {"on": on}}
        with gpu() as card:
            run(folder.write(code=code, model=model), inline=True, overwrite=True)
        return card.peak

    assert peak("cuda") == pytest.approx(peak("cpu"), abs=1000)  # A copy has 128,000 bytes.


class TestOnRay:
    @pytest.fixture
    def go(self, gpu_cluster, monkeypatch):
        for name, value in gpu_cluster.client_environment.items():
            monkeypatch.setenv(name, value)
        return lambda job, *options: cli("run", job, "--address", gpu_cluster.address, *options)

    def test_tensors_that_a_notebook_holds_on_its_gpu_arrive_on_the_workers(self, gpu_cluster, go):
        scale, weights = torch.linspace(1, 2, 4), torch.tensor([1.0, 2, 9])

        class Scaled(nn.Linear):
            def forward(self, x):
                return super().forward(x * scale)

        model, batches = Scaled(4, 3), nets.batches([16])
        given = model, batches, lambda z, y: F.cross_entropy(z, y, weights)
        expected = sweep(*given, gpus_per_worker=0, **SMALL)
        with gpu():
            scale, weights = scale.cuda(), weights.cuda()
            model.cuda()
            assert_same(sweep(*given, address=gpu_cluster.address, **SMALL), expected)

    def test_a_worker_on_a_cpu_sees_no_gpu(self, folder, go):
        code = (
            "DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
            "def loss(z, y): return nn.functional.cross_entropy(z, y.to(DEVICE))"
        )
        job = folder.write(code=code, loss={"call": "mine:loss"}, execution={"gpus_per_worker": 0})
        assert (result := go(job)).exit_code == 0, result.stderr

    def test_a_cuda_fault_replaces_the_worker(self, folder, go):
        result = go(folder.scripted("fault once 0.25 -1.5", execution={"gpus_per_worker": 0.5}))
        assert result.exit_code == 0, result.stderr
        assert "Lost a worker" in result.stderr
        assert "uncorrectable ECC error" in result.stderr
        assert_bowl(folder.store)

    def test_a_fault_that_stays_ends_with_its_traceback(self, folder, go):
        result = go(
            folder.scripted("fault always 0.5 -1.0", x=5, y=5, delay=0.01, execution={"retries": 0})
        )
        assert result.exit_code == 1
        assert "Workers kept dying at (x = 0.5, y = -1)" in result.stderr
        assert 'nets.py", line' in result.stderr
        assert len(assert_bowl(folder.store, complete=False)) == 24
