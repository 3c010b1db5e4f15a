import itertools
import json
import math
import shutil
from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
from servers import wait_until
from support import CLASSIFIER, cli, plain_metrics, seeded, spawn
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from landscape_service import analyze, ensemble, run, train
from landscape_service.objective.inference import infer
from landscape_service.objective.objective import Metric, Objective, Scoring
from landscape_service.training.curve import CurveTraining
from landscape_service.training.schedules import curve_rate

TRAIN = {"call": "nets:batches", "args": {"sizes": [6, 6, 4], "seed": 1}}
BASE = CLASSIFIER | {
    "model": {"call": "nets:batchnorm_net"},
    "data": {"test": {"call": "nets:batches"}, "train": TRAIN},
    "grid": None,
}
CURVE = {"kind": "bezier", "endpoints": ["a.pt", "b.pt"], "epochs": 2, "lr": 0.1}


def save_ends(folder, factory=nets.batchnorm_net):
    models = [seeded(factory, seed) for seed in (1, 2)]
    for name, model in zip("ab", models, strict=True):
        torch.save(model.state_dict(), folder.path / f"{name}.pt")
    return models


def trained(folder, base=BASE, **tables):
    return train(folder.write(base, **{"output": "curve", "train": CURVE} | tables))


def along(folder, base=BASE, grid=None, **tables):
    grid = grid or {"x": {"points": 5}}
    return run(
        folder.write(base, space={"kind": "curve", "path": "curve"}, grid=grid, **tables),
        inline=True,
        overwrite=True,
    )


def nodes(folder, name="curve"):
    return torch.load(folder.path / name / "curve.pt")["nodes"]


def mixture(states, shares):
    model = nets.batchnorm_net()
    for name, parameter in model.named_parameters():
        parameter.data = sum(
            share * state[name] for share, state in zip(shares, states, strict=True)
        )
    model[3].p = 0.0
    update_bn([x for x, _ in nets.batches(**TRAIN["args"])], model)
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "bends", "at_a_quarter"),
    [
        ("bezier", 1, [9 / 16, 6 / 16, 1 / 16]),
        ("polychain", 1, [0.5, 0.5, 0]),
        ("bezier", 2, np.array([27, 27, 9, 1]) / 64),
        ("polychain", 2, [0.25, 0.75, 0, 0]),
    ],
)
def test_the_ends_reproduce_their_checkpoints_and_the_curve_its_formula(
    folder, kind, bends, at_a_quarter
):
    ends = [model.state_dict() for model in save_ends(folder)]
    trained(folder, train=CURVE | {"kind": kind, "bends": bends})
    points = mixture(ends, [1, 0]), mixture(nodes(folder), at_a_quarter), mixture(ends, [0, 1])
    expected = [plain_metrics(model, nets.batches())[0] for model in points]
    np.testing.assert_allclose(along(folder).test_loss[[0, 1, 4]], expected, rtol=1e-5)


def test_the_plane_of_a_curve_holds_the_curve(folder):
    save_ends(folder)
    trained(folder)
    middle = along(folder).test_loss[2].item()
    space = json.loads(along(folder, grid={"x": {"points": 3}, "y": {"points": 3}}).attrs["space"])
    assert [mark["name"] for mark in space["landmarks"]] == ["start", "end", "bend"]
    assert space["paths"]["segment"] == [space["paths"]["curve"][0], space["paths"]["curve"][-1]]
    grid = {
        n: {"min": at, "max": at, "points": 1}
        for n, at in zip("xy", space["paths"]["curve"][50], strict=True)
    }
    assert along(folder, grid=grid).test_loss.item() == pytest.approx(middle, rel=1e-5)


@pytest.mark.parametrize("kind", ["bezier", "polychain"])
def test_the_bends_gradient_agrees_with_finite_differences(kind):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
        model[2].weight = model[0].weight
        return model

    (x, y), model = nets.batches()[0], tied()
    objective = Objective(
        model, {"train": [(x.double(), y)]}, Scoring({"loss": Metric(nn.CrossEntropyLoss())})
    )
    objective = replace(objective, tried=infer(objective, torch.device("cpu"), [], lambda _: None))
    divide = objective.inferred.formats["train"]
    ends, t, names = [tied().state_dict() for _ in range(2)], 0.3, dict(model.named_parameters())
    training = CurveTraining(objective, kind, ends, names, 1, 0.1, 0.05, 10)
    training.loss_at(t, divide((x.double(), y)))[1].backward()
    shares = [(1 - t) ** 2, 2 * t * (1 - t), t**2] if kind == "bezier" else [1 - 2 * t, 2 * t, 0]

    def value(index, step):
        for name, parameter in names.items():
            bend = (ends[0][name] + ends[1][name]) / 2
            if name == "0.weight":
                bend.view(-1)[index] += step
            parameter.data = (
                shares[0] * ends[0][name] + shares[1] * bend + shares[2] * ends[1][name]
            )
        return (
            F.cross_entropy(model(x.double()), y)
            + 0.025 * sum(p.square().sum() for p in names.values())
        ).item()

    expected = [(value(index, 1e-6) - value(index, -1e-6)) / 2e-6 for index in range(16)]
    np.testing.assert_allclose(training.tensors["0.weight"].grad.flatten(), expected, atol=1e-8)


RING = """
def ring(model, batch):
    return (model.at.norm() - 1) ** 2

def steps():
    return [torch.zeros(1)] * 100
"""


def test_a_curve_is_found_around_a_ring_of_minima(folder):
    angle = 2.0
    for name, at in (("a", [1, 0]), ("b", [math.cos(angle), math.sin(angle)])):
        torch.save({"at": torch.tensor(at, dtype=torch.float64)}, folder.path / f"{name}.pt")
    base = {
        "model": {"call": "nets:Point"},
        "data": {"train": {"call": "mine:steps"}},
        "measure": {"call": "mine:ring", "combine": "mean"},
    }
    trained(folder, base, code=RING, train=CURVE | {"epochs": 6})
    grid = {"x": {"points": 41}}
    curve = analyze(along(folder, base, grid))
    segment = analyze(
        folder.run(
            base, grid=grid, space={"kind": "checkpoints", "paths": ["a.pt", "b.pt"]}, output="line"
        )
    )
    assert segment["barrier"] == pytest.approx((1 - math.cos(angle / 2)) ** 2)
    assert curve["barrier"] < 0.005
    assert curve["path"]["train_loss"]["length_ratio"] == pytest.approx(
        angle / (2 * math.sin(angle / 2)), rel=0.03
    )


def test_the_rate_of_a_curve_decays_over_the_second_half():
    rates = [curve_rate(2.0, step, 8) for step in range(8)]
    assert rates == pytest.approx([2, 2, 2, 2, 1.505, 1.01, 0.515, 0.02])


SLOPE = """
def slope(model, batch):
    return model.at[0]

def steps():
    return [torch.zeros(1)] * 2
"""


def test_fge_follows_its_rate_step_by_step_and_collects_at_the_low_points(folder, monkeypatch):
    rates, step = [], torch.optim.SGD.step
    monkeypatch.setattr(
        torch.optim.SGD, "step", lambda self: rates.append(self.param_groups[0]["lr"]) or step(self)
    )
    torch.save(nets.Point().state_dict(), folder.path / "a.pt")
    base = {
        "model": {"call": "nets:Point", "checkpoint": "a.pt"},
        "data": {"train": {"call": "mine:steps"}},
        "measure": {"call": "mine:slope"},
    }
    table = {"kind": "fge", "epochs": 6, "lr1": 0.7, "lr2": 0.1, "cycle_epochs": 3, "momentum": 0.0}
    trained(folder, base, code=SLOPE, train=table, output="fge")
    assert rates == pytest.approx([0.5, 0.3, 0.1, 0.3, 0.5, 0.7] * 2)
    members = sorted((folder.path / "fge").glob("*.pt"))
    assert [torch.load(path)["at"][0].item() for path in members] == pytest.approx([-0.9, -3.3])


@pytest.mark.parametrize("of_a_curve", [False, True])
def test_an_ensemble_equals_a_plain_computation(folder, of_a_curve):
    models = [*save_ends(folder), seeded(nets.batchnorm_net, 3)]
    torch.save(models[2].state_dict(), folder.path / "c.pt")
    table = {"paths": ["[a-c].pt"]}
    if of_a_curve:
        trained(folder)
        models = [
            mixture(nodes(folder), shares) for shares in ([1, 0, 0], [0.25, 0.5, 0.25], [0, 0, 1])
        ]
        table = {"curve": "curve", "points": 3}
    found, ((x, y),) = ensemble(folder.write(BASE, ensemble=table, loss=None)), nets.batches([16])
    each = torch.stack([model.eval()(x).softmax(1) for model in models]).detach()

    def scores(p):
        return pytest.approx(
            {
                "error": (p.argmax(1) != y).double().mean().item(),
                "nll": F.nll_loss(p.log(), y).item(),
            },
            rel=1e-5,
        )

    for count, member in enumerate(found["members"], start=1):
        assert {key: member[key] for key in ("error", "nll")} == scores(each[count - 1])
        assert member["so_far"] == scores(each[:count].mean(0))
        assert member["with_first"] == scores(each[[0, count - 1]].mean(0))
    assert found["ensemble"] == scores(each.mean(0))
    assert found["averaged_weights"] == scores(
        mixture([m.state_dict() for m in models], [1 / 3] * 3)(x).softmax(1)
    )
    differ = [(a != b).double().mean().item() for a, b in itertools.combinations(each.argmax(2), 2)]
    assert found["mean_disagreement"] == pytest.approx(np.mean(differ))
    assert f"{found['ensemble']['nll']:.4f}" in cli("ensemble", folder.job).stdout


LOADER = """
import os, time, nets
from torch.utils.data import DataLoader, TensorDataset

def augment(samples):
    time.sleep(0.05 * os.path.exists("slow"))
    x, y = map(torch.stack, zip(*samples))
    return x + 0.1 * torch.randn_like(x), y

def loader(own_generator):
    generator = torch.Generator().manual_seed(0) if own_generator else None
    samples = TensorDataset(*nets.batches([24])[0])
    return DataLoader(samples, 6, True, collate_fn=augment, generator=generator)
"""


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["bezier", "fge"])
def test_a_killed_training_resumes_to_the_same_weights(folder, kind):
    save_ends(folder)
    table = CURVE if kind == "bezier" else {"kind": "fge", "lr1": 0.1, "lr2": 0.01}
    tables = {
        "code": LOADER,
        "model": {"call": "nets:batchnorm_net", "checkpoint": "a.pt"},
        "data": {"train": {"call": "mine:loader", "args": {"own_generator": kind == "fge"}}},
        "train": table | {"epochs": 20, "weight_decay": 0.01},
    }
    trained(folder, **tables)
    straight = shutil.move(folder.path / "curve", folder.path / "straight")
    (folder.path / "slow").touch()
    process = spawn("train", folder.job)
    wait_until(lambda: "Epoch 3 of" in process.stderr.readline())
    process.kill()
    process.communicate()
    (folder.path / "slow").unlink()
    log = cli("train", folder.job).stderr
    assert "Epoch 3 of" not in log
    assert "Epoch 20 of" in log
    result = "curve.pt" if kind == "bezier" else "member_10.pt"
    expected, found = (torch.load(place / result) for place in (straight, folder.path / "curve"))
    torch.testing.assert_close(
        found.get("nodes", found), expected.get("nodes", expected), rtol=0, atol=0
    )


SEQUENCES = """
class Net(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 8), nn.Linear(8, 5)
        self.head.weight = self.embed.weight
        kind, sizes = (nn.LSTM, (8, 8)) if recurrent else (nn.TransformerEncoderLayer, (8, 2, 16))
        self.body = kind(*sizes, batch_first=True)

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden)[:, -1])

def copies():
    tokens = torch.randint(5, (256, 3), generator=torch.Generator().manual_seed(0))
    return [(part, (part[:, -1] + 1) % 5) for part in tokens.split(16)]
"""


@pytest.mark.heavy
@pytest.mark.parametrize("recurrent", [True, False])
def test_an_lstm_and_a_transformer_train_a_curve(folder, recurrent):
    exec(SEQUENCES, scope := {"torch": torch, "nn": nn})
    for name, model in zip("ab", save_ends(folder, lambda: scope["Net"](recurrent)), strict=True):
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        for x, y in scope["copies"]() * 6:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        torch.save(model.state_dict(), folder.path / f"{name}.pt")
    base = BASE | {
        "model": {"call": "mine:Net", "args": {"recurrent": recurrent}},
        "data": {"train": {"call": "mine:copies"}},
    }
    trained(folder, base, code=SEQUENCES, train=CURVE | {"epochs": 30})
    segment = folder.run(
        base,
        grid={"x": {"points": 5}},
        space={"kind": "checkpoints", "paths": ["a.pt", "b.pt"]},
        output="line",
    )
    assert along(folder, base).train_loss.max() < segment.train_loss.max() / 5


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train": CURVE | {"endpoints": ["a.pt", "other.pt"]}}, "other.pt does not fit the model"),
        ({"train": CURVE | {"endpoints": ["a.pt", "a.pt"]}}, "identical"),
        ({"data": CLASSIFIER["data"]}, "[data.train]"),
        ({"data": {"train": {"call": "mine:once"}}}, "one-shot generator"),
        ({"train": CURVE | {"epoch": 3}}, "'train.epoch'. Did you mean 'epochs'?"),
        ({"train": {"kind": "fge", "epochs": 2, "lr1": 0.1, "lr2": 0.01}}, "model.checkpoint"),
        ({"train": None, "grid": CLASSIFIER["grid"]}, "landscape run"),
        ({"output": "."}, "not empty"),
        ({"execution": {"workers": 2}}, "runs on one worker"),
    ],
)
def test_a_wrong_training_job_is_refused(folder, tables, message):
    save_ends(folder)
    torch.save(nets.mlp().state_dict(), folder.path / "other.pt")
    code = "import nets\ndef once():\n    yield from nets.batches()"
    result = cli("train", folder.write(BASE, code, **{"train": CURVE} | tables))
    assert result.exit_code == 2
    assert message in result.stderr
    assert not folder.store.exists()


def test_several_bends_have_no_plane_and_another_job_needs_overwrite(folder):
    save_ends(folder)
    trained(folder, train=CURVE | {"bends": 2})
    plane = {"x": {"points": 3}, "y": {"points": 3}}
    assert "2 bends" in folder.refusal(BASE, space={"kind": "curve", "path": "curve"}, grid=plane)
    job = folder.write(BASE, output="curve", train=CURVE)
    assert "these differ: train" in cli("train", job).stderr
    assert cli("train", job, "--overwrite").exit_code == 0
    assert len(nodes(folder)) == 3


def test_divergence_stops_the_run_and_keeps_the_last_good_state(folder):
    save_ends(folder)
    result = cli(
        "train", folder.write(BASE, output="curve", train=CURVE | {"lr": 1e9, "epochs": 9})
    )
    assert result.exit_code == 1
    assert "learning rate of 1e+09" in result.stderr
    kept = torch.load(folder.path / "curve" / "progress.bin")["tensors"]
    assert all(tensor.abs().max() < 10 for tensor in kept.values())
    assert not (folder.path / "curve" / "curve.pt").exists()


def test_other_splits_and_metrics_are_measured_on_what_was_trained(folder):
    save_ends(folder)
    log = cli("train", folder.write(BASE, output="curve", train=CURVE)).stderr
    expected = plain_metrics(mixture(nodes(folder), [0.25, 0.5, 0.25]), nets.batches())[0]
    found = log.partition("At the middle of the curve:")[2].partition("test_loss = ")[2]
    assert float(found.split(",")[0]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("command", ["train", "ensemble"])
def test_execution_is_followed(folder, command):
    save_ends(folder)
    tables = {"train": CURVE} if command == "train" else {"ensemble": {"paths": ["a.pt", "b.pt"]}}
    code = "import nets\ndef net():\n    model = nets.batchnorm_net()\n"
    code += (
        "    model.register_forward_hook(lambda *_: print(torch.get_num_threads(), 'threads'))\n"
    )
    tables |= {"code": code + "    return model", "model": {"call": "mine:net"}}
    assert (
        "3 threads"
        in cli(command, folder.write(BASE, execution={"cpus_per_worker": 3}, **tables)).stderr
    )
    if not torch.cuda.is_available():
        result = cli(
            command, folder.write(BASE, execution={"gpus_per_worker": 1}, output="b", **tables)
        )
        assert result.exit_code == 2


def test_an_ensemble_keeps_its_report_and_refuses_what_it_would_ignore(folder):
    save_ends(folder)
    table = {"paths": ["a.pt", "b.pt"]}
    found = ensemble(folder.write(BASE, ensemble=table, output="report"))
    assert json.loads((folder.path / "report" / "ensemble.json").read_text()) == found
    assert (
        "points are" in cli("ensemble", folder.write(BASE, ensemble=table | {"points": 3})).stderr
    )
    job = folder.write(BASE, ensemble=table, metrics={"other": BASE["loss"]})
    assert "Remove [metrics]" in cli("ensemble", job).stderr


@pytest.mark.heavy
@pytest.mark.parametrize("policy", ["recompute", "stored", "interpolate"])
def test_an_ensemble_has_the_points_of_the_sweep_along_its_curve(folder, policy):
    for name, model in zip("ab", save_ends(folder), strict=True):
        model(torch.randn(9, 4) * 3)
        torch.save(model.state_dict(), folder.path / f"{name}.pt")
    trained(folder)
    tables = {"numerics": {"batchnorm": policy}}
    job = folder.write(BASE, ensemble={"curve": "curve", "points": 5}, output=None, **tables)
    members = [member["nll"] for member in ensemble(job)["members"]]
    np.testing.assert_allclose(members, along(folder, **tables).test_loss, rtol=1e-5)


def test_overwrite_keeps_the_old_result_through_a_failure_and_never_erases_an_input(folder):
    save_ends(folder)
    fge, model = {"kind": "fge", "epochs": 4, "lr1": 0.1, "lr2": 0.01}, BASE["model"]
    trained(folder, model=model | {"checkpoint": "a.pt"}, train=fge, output="fge")
    before = {path: path.read_bytes() for path in (folder.path / "fge").glob("*.*")}
    for start, rate, message in [
        ("fge/member_2.pt", 0.1, "is an input"),
        ("b.pt", 1e9, "diverged"),
    ]:
        job = folder.write(
            BASE, model=model | {"checkpoint": start}, train=fge | {"lr1": rate}, output="fge"
        )
        assert message in cli("train", job, "--overwrite").stderr
        assert {path: path.read_bytes() for path in (folder.path / "fge").glob("*.*")} == before
    job = folder.write(
        BASE, model=model | {"checkpoint": "b.pt"}, train=fge | {"epochs": 2}, output="fge"
    )
    assert cli("train", job, "--overwrite").exit_code == 0
    assert sorted(path.name for path in (folder.path / "fge").glob("*.*")) == [
        "member_1.pt",
        "progress.bin",
    ]


PERMUTED = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("order", torch.randperm(4))

    def forward(self, x):
        return super().forward(x[:, self.order])
"""


def test_a_curve_keeps_the_integer_buffers_of_its_ends(folder):
    exec(PERMUTED, scope := {"torch": torch, "nn": nn})
    first, second = save_ends(folder, scope["Net"])
    base = BASE | {"model": {"call": "mine:Net"}}
    assert "cannot change along" in cli("train", folder.write(base, PERMUTED, train=CURVE)).stderr
    second.order = first.order
    torch.save(second.state_dict(), folder.path / "b.pt")
    trained(folder, base)
    expected = plain_metrics(second, nets.batches())[0]
    assert along(folder, base).test_loss[-1] == pytest.approx(expected, rel=1e-5)
