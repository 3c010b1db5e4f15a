"""The best mix of many fine-tunes, against optima that are known and against plain loops."""

import copy
import json
import os
import signal
import time

import nets
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from simulated_gpu import unwatched
from support import cli, finish, plain_metrics, seeded, spawn
from tiny_transformers import IDS, gpt2
from torch import nn

from landscape_service import analyze, open_directions, open_landscape, plot, run, save, sweep
from landscape_service.checkpoints.library_names import adapter_factors, merged_adapter
from landscape_service.spaces.mixes.task_vectors import task_vector

OPTIMUM = np.array([0.9, -0.4, 0.2, 1.3, 0.6])
TEACHER = """
import copy, nets, os, time
OPTIMUM = {optimum}

def fine_tune(number):
    torch.manual_seed(0)
    model = nets.mlp()
    torch.manual_seed(number + 1)
    return {{k: v + 0.2 * torch.randn_like(v) for k, v in model.state_dict().items()}}

def base():
    torch.manual_seed(0)
    return nets.mlp()

def batches():
    teacher = base()
    start = copy.deepcopy(teacher.state_dict())
    tuned = [fine_tune(number) for number in range(5)]
    change = lambda k: sum(c * (each[k] - start[k]) for c, each in zip(OPTIMUM, tuned))
    teacher.load_state_dict({{k: v + change(k) for k, v in start.items()}})
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    return [(part, teacher(part).detach()) for part in x.split([30, 24, 10])]

def loss(outputs, targets):
    if len(outputs) == 10:
        with open(f"passes {{os.getpid()}}", "a") as log:
            log.write("x")
    if os.path.exists("stop") and os.path.getsize(f"passes {{os.getpid()}}") > 25:
        raise KeyboardInterrupt
    time.sleep(0.05 * os.path.exists("slow"))
    return (outputs - targets).square().mean() + 0.001

def detached(outputs, targets):
    return loss(torch.cat([outputs[:, :1], outputs[:, 1:].detach()], 1), targets)
"""


def teacher_job(folder, loss="loss", optimum=OPTIMUM):
    """A job whose loss is 0.001 at the `optimum`, and higher everywhere else."""
    code = TEACHER.format(optimum=list(map(float, optimum)))
    namespace = {"torch": torch, "nn": nn}
    with unwatched():
        exec(code, namespace)
        for number in range(5):
            torch.save(namespace["fine_tune"](number), folder.path / f"tuned{number}.pt")
    tables = {
        "model": {"call": "mine:base"},
        "data": {"val": {"call": "mine:batches"}},
        "loss": {"call": f"mine:{loss}", "combine": "mean"},
        "space": {"kind": "merge", "paths": "tuned*.pt"},
        "grid": {"x": {"points": 3}, "y": {"points": 3}},
    }
    return folder.write(tables, code)


def passes(folder):
    """How many passes over the data there have been, since the last call."""
    logs = list(folder.path.glob("passes *"))
    count = sum(log.stat().st_size for log in logs)
    for log in logs:
        log.unlink()
    return count


def assert_found(result):
    search = analyze(result)["search"]
    assert search["mixes"][0]["values"]["val_loss"] < 0.00101
    np.testing.assert_allclose(list(search["coefficients"].values()), OPTIMUM, atol=0.02)
    return search


@pytest.mark.heavy
@pytest.mark.parametrize(("loss", "method"), [("loss", "L-BFGS-B"), ("detached", "COBYQA")])
def test_a_known_optimum_is_found_and_saved(folder, device, loss, method):
    result = run(teacher_job(folder, loss), inline=True)
    search = assert_found(result)
    assert search["method"] == method
    assert search["passes"] <= 150
    assert search["passes"] < passes(folder) < search["passes"] + 30  # The plane and its checks.
    marks = {mark["name"]: mark for mark in analyze(result)["landmarks"]}
    assert (marks["best mix"]["x"], marks["best mix"]["y"]) == (1, 0)
    assert marks["equal mix"]["y"] > 0
    assert marks["equal mix"]["value"] == pytest.approx(
        search["mixes"][-1]["values"]["val_loss"], rel=1e-4
    )
    assert save(result, folder.path / "best.pt")["values"]["val_loss"] < 0.00101
    assert "tuned3.pt  1." in cli("analyze", folder.store).stdout


def test_a_search_goes_on_where_it_was_stopped_and_check_makes_none(folder):
    job = teacher_job(folder)
    assert "search for the best mix comes on top" in cli("check", job).stdout
    assert not folder.store.exists()
    passes(folder)
    (folder.path / "stop").touch()
    (folder.path / f"passes {os.getpid()}").touch()
    assert cli("run", job, "--inline").exit_code == 130
    (folder.path / "stop").unlink()
    passes(folder)
    assert "Resuming the search" in cli("run", job, "--inline").stderr
    resumed = passes(folder)
    fresh = run(job, inline=True, output=folder.path / "fresh")
    assert resumed < passes(folder) - 15
    assert assert_found(open_landscape(folder.store)) == assert_found(fresh)
    assert not (folder.store / "sweep" / "search").exists()
    assert "another goal" in cli("run", job, "--inline", "--set", "better.loss=higher").stderr


@pytest.mark.heavy
def test_workers_share_a_search_and_outlive_one_another(folder):
    (folder.path / "slow").touch()
    driver = spawn("run", teacher_job(folder), "--workers", 2)
    while not any(folder.store.glob("sweep/search/*")):
        assert driver.poll() is None
        time.sleep(0.02)
    os.kill(int(next(folder.path.glob("passes *")).name.split()[1]), signal.SIGKILL)
    assert "Lost a worker" in finish(driver)[1]
    assert_found(open_landscape(folder.store))


@pytest.mark.parametrize(
    ("optimum", "labels"),
    [
        (np.zeros(5), ["from the base (0) to tuned0.pt (1)", "towards the equal mix"]),
        (np.full(5, 0.2), ["from the base (0) to the best mix (1)", "towards tuned0.pt"]),
    ],
)
def test_a_fine_tune_gives_an_axis_that_is_missing(folder, optimum, labels):
    result = run(teacher_job(folder, optimum=optimum), inline=True)
    assert [result.x.long_name, result.y.long_name] == labels
    along_x, along_y = np.hstack(
        [each[1:].reshape(2, -1) for each in open_directions(folder.store).values()]
    )
    assert along_x @ along_y == pytest.approx(0, abs=1e-5)
    assert along_x @ along_x == pytest.approx(along_y @ along_y, rel=1e-4)
    assert analyze(result)["best"]["value"] == pytest.approx(0.001, rel=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("batchnorm", ["recompute", "interpolate"])
def test_a_score_is_never_worse_than_a_baseline_and_test_splits_do_not_choose(tmp_path, batchnorm):
    base, *tuned = (seeded(nets.batchnorm_net, seed) for seed in range(4))
    for each in tuned:
        each(torch.randn(9, 4) * 2)  # For statistics of its own.
    data = {name: nets.batches([40, 9], seed) for seed, name in enumerate(["train", "a", "b"])}
    options = {
        "space": {"kind": "merge", "paths": tuned},
        "numerics": {"batchnorm": batchnorm},
        "x": 3,
        "y": 3,
    }
    result = sweep(base, data, nn.CrossEntropyLoss(), **options)
    search = analyze(result)["search"]
    best, *baselines = (mix["values"] for mix in search["mixes"])
    assert (search["metric"], search["method"]) == ("mean_accuracy", "COBYQA")
    assert best["mean_accuracy"] >= max(each["mean_accuracy"] for each in baselines)
    if batchnorm == "interpolate":
        assert baselines[2]["a_accuracy"] == pytest.approx(plain_metrics(tuned[1], data["a"])[1])
    save(result, tmp_path / "best.pt", (1, 0))
    (merged := nets.batchnorm_net()).load_state_dict(torch.load(tmp_path / "best.pt"))
    assert plain_metrics(merged, data["b"])[1] == pytest.approx(best["b_accuracy"])
    assert len(plot(result).axes) == 6  # Two tasks and their mean, each with a colour bar.
    contrary = {"test": [(x, (y + 1) % 3) for x, y in data["a"] * 9]}
    other = sweep(base, data | contrary, nn.CrossEntropyLoss(), **options)
    assert analyze(other)["search"]["coefficients"] == search["coefficients"]


@pytest.mark.heavy
def test_adapters_stay_in_their_factors_and_mix_as_their_merged_weights_do(tmp_path):
    model, merged = seeded(gpt2), []
    for number, options in enumerate(
        [{}, {"use_rslora": True, "lora_alpha": 1}, {"use_dora": True}]
    ):
        config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True, **options)
        adapted = seeded(
            lambda config=config: peft.get_peft_model(copy.deepcopy(model), config), number
        )
        adapted.save_pretrained(tmp_path / f"adapter{number}")
        merged.append(adapted.merge_and_unload().state_dict())
    for path in (tmp_path / "adapter0", tmp_path / "adapter1"):
        vector = task_vector(
            model.state_dict(), merged_adapter(path, model), adapter_factors(path), frozenset()
        )
        published = safetensors.torch.load_file(path / "adapter_model.safetensors")
        held = sum(each.left.nbytes + each.right.nbytes for each in vector.values())
        assert held == sum(each.nbytes for each in published.values())
    space = {"kind": "merge", "paths": str(tmp_path / "adapter*")}
    result = sweep(model, [{"input_ids": IDS, "labels": IDS}], space=space, x=(0, 1, 2), y=None)
    coefficients = json.loads(result.attrs["space"])["facts"]["search"]["coefficients"].values()
    start = copy.deepcopy(model.state_dict())
    model.load_state_dict(
        {
            k: v + sum(c * (m[k] - v) for c, m in zip(coefficients, merged, strict=True))
            for k, v in start.items()
        }
    )
    assert result.data_loss[1] == pytest.approx(model(IDS, labels=IDS).loss.item(), rel=1e-4)
    assert result.data_loss[1] < result.data_loss[0]


def test_more_than_32_fine_tunes_are_refused(folder):
    for number in range(33):
        (folder.path / f"tuned{number}.pt").touch()
    grid = {"x": {"points": 3}}
    assert "the limit is 32" in folder.refusal(
        space={"kind": "merge", "paths": "tuned*.pt"}, grid=grid
    )
