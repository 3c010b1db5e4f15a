"""Workers own the model, on real Ray."""

import json
import os
from collections import Counter

import nets
import numpy as np
import pytest
import torch
from servers import Cluster
from support import CLASSIFIER, axis, cli, finish, plain_metrics, seeded, spawn

from landscape_service import ensemble, open_landscape, run, train

LOGGING = """
import os, signal, time, nets

class Net(nn.Sequential):
    def __init__(self, seconds=0.0, fatal=-1):
        super().__init__(*nets.mlp())
        self.seconds, self.fatal = seconds, fatal

    def forward(self, x):
        import imported_late
        with open(LOG, "a") as log:
            log.write(f"{os.getpid()} {time.monotonic()} {float(x[0, 0])}\\n")
            count = len(open(LOG).readlines())
        if count == self.fatal and not os.path.exists(LOG + ".killed"):
            open(LOG + ".killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(self.seconds)
        return super().forward(x) * imported_late.ONE

def many():
    return nets.batches([2] * 600)
"""
ON_CPUS = {"gpus_per_worker": 0, "workers": 1}
HERE = {"execution.workers": None}
CURVE = {"kind": "bezier", "endpoints": ["e0.pt", "e1.pt"], "epochs": 3, "lr": 0.1}
PLANE = {"x": {"points": 3}, "y": {"points": 3}}


@pytest.fixture(scope="module")
def cluster():
    running = Cluster(dashboard=True)
    try:
        running.add_node(cpus=2, gpus=2, simulated=False)
        yield running
    finally:
        running.close()


@pytest.fixture
def job(folder, cluster, monkeypatch):
    for name, value in cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    for seed in range(4):
        torch.save(seeded(nets.mlp, seed).state_dict(), folder.path / f"e{seed}.pt")
    (folder.path / "imported_late.py").write_text("ONE = 1\n")
    code = f"LOG = {str(folder.path / 'passes')!r}\n{LOGGING}"
    base = CLASSIFIER | {"model": {"call": "mine:Net"}, "data": {"train": {"call": "nets:batches"}}}
    return lambda **tables: folder.write(base, code, **{"execution": ON_CPUS} | tables)


def passes(folder):
    """Each forward pass since the last call, as its process, time and first input."""
    rows = [line.split() for line in (folder.path / "passes").read_text().splitlines()]
    (folder.path / "passes").unlink()
    return [(int(process), float(at), first) for process, at, first in rows]


def processes(folder):
    return {process for process, _, _ in passes(folder)}


@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"space": {"kind": "hessian"}, "execution": ON_CPUS | {"workers": 2}},
        {"space": {"kind": "pca", "paths": "e?.pt"}, "grid": PLANE},
    ],
    ids=["random", "hessian", "pca"],
)
def test_the_driver_of_a_sweep_never_runs_the_model(folder, job, cluster, tables):
    found = run(job(**tables), address=cluster.address)
    assert os.getpid() not in processes(folder)
    expected = run(folder.job, inline=True, output=folder.path / "inline")
    assert "Nothing is left" in cli("run", folder.job).stderr
    assert processes(folder) == {os.getpid()}
    np.testing.assert_allclose(found.train_loss, expected.train_loss, rtol=1e-5)
    marks = [json.loads(each.attrs["space"])["landmarks"] for each in (found, expected)]
    assert marks[0] == marks[1]


@pytest.mark.slow
def test_nor_does_that_of_check_train_or_ensemble(folder, job, cluster):
    report = cli("check", job(), "--address", cluster.address).stdout
    assert f"train_loss = {plain_metrics(seeded(nets.mlp), nets.batches())[0]:.6g}" in report
    assert os.getpid() not in processes(folder)

    there = train(job(grid=None, train=CURVE, output="there"), address=cluster.address)
    members = ensemble(
        job(grid=None, ensemble={"curve": "there"}, output=None), address=cluster.address
    )
    assert os.getpid() not in processes(folder)
    assert members == ensemble(folder.job, settings=HERE)
    here = train(job(grid=None, train=CURVE, output="here"), settings=HERE)
    torch.testing.assert_close(
        *(torch.load(f"{place}/curve.pt")["nodes"] for place in (there, here)), rtol=0, atol=0
    )


def test_training_goes_on_from_the_last_epoch_when_its_worker_dies(folder, job, cluster):
    here = train(job(grid=None, train=CURVE, output="here"), settings=HERE)
    count = len(passes(folder))
    model = {"call": "mine:Net", "args": {"fatal": count - 5}}
    there = train(job(grid=None, model=model, train=CURVE, output="there"), address=cluster.address)
    assert len(processes(folder)) == 2
    torch.testing.assert_close(
        *(torch.load(f"{place}/curve.pt")["nodes"] for place in (there, here)), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("fatal", [-1, 400], ids=["both live", "one is killed"])
def test_two_workers_share_one_point(folder, job, cluster, fatal):
    tables = {"data": {"train": {"call": "mine:many"}}, "grid": {"x": axis(0.5, 0.5, 1)}}
    model = {"call": "mine:Net", "args": {"seconds": 0.02, "fatal": fatal}}
    found = run(job(model=model, **tables), address=cluster.address, workers=2)
    log = passes(folder)
    busy = Counter(process for process, _, _ in log)
    assert len(busy) == 2 + (fatal > 0)
    assert fatal > 0 or min(busy.values()) > 150
    # One pass, the first trials, and after a kill a tile of under two seconds.
    assert len(log) < 600 + 30 + 100 * (fatal > 0)
    expected = run(job(**tables), inline=True, output=folder.path / "inline")
    np.testing.assert_allclose(found.train_loss, expected.train_loss, rtol=1e-12)
    assert found.train_accuracy == expected.train_accuracy


@pytest.mark.slow
def test_any_kind_of_job_can_be_submitted(folder, job, cluster):
    def submit(**tables):
        return finish(spawn("submit", job(grid=None, **tables), "--address", cluster.url))[1]

    assert "Epoch 3 of 3" in submit(train=CURVE, output=str(folder.path.parent / "curve"))
    log = submit(ensemble={"curve": str(folder.path.parent / "curve")}, output=None)
    assert f"{ensemble(folder.job, settings=HERE)['ensemble']['nll']:.4f}" in log
    matrix = job(matrix={"space.seed": [0, 1]}, output=str(store := folder.path.parent / "m.zarr"))
    finish(spawn("submit", matrix, "--address", cluster.url))
    expected = run(matrix, inline=True, output=folder.store)
    np.testing.assert_allclose(open_landscape(store).train_loss, expected.train_loss, rtol=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch can use a GPU")
def test_a_worker_that_cannot_use_its_gpu_says_why(folder, job, cluster):
    result = cli("run", job(execution=None), "--address", cluster.address)
    assert result.exit_code == 2
    assert "A worker is to run on a GPU, but its torch" in result.stderr
    assert not folder.store.exists()


def test_a_fault_found_on_a_worker_is_the_jobs_and_nothing_is_written(folder, job, cluster):
    result = cli("run", job(loss={"call": "torch.nn:MSELoss"}), "--address", cluster.address)
    assert result.exit_code == 2
    assert "would broadcast outputs of shape [7, 3]" in result.stderr
    assert not folder.store.exists()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"call": "nets:mlp", "checkpoint": "gone.pt"}}, "gone.pt does not exist"),
        ({"space": {"kind": "pca", "paths": "gone_*.pt"}, "grid": PLANE}, "No file matches"),
        ({"loss": {"call": "gone:loss"}}, "there is no module 'gone'"),
        ({"output": "/proc/out.zarr"}, "Cannot write to /proc/out.zarr"),
        ({"execution": {"gpus_per_worker": 2}}, "a worker uses one GPU"),
    ],
)
def test_a_fault_that_needs_no_model_is_reported_before_ray_starts(
    folder, monkeypatch, tables, message
):
    monkeypatch.setattr("landscape_service.workers.launch.EmbeddedCluster", None)
    result = cli("run", folder.write(**tables))
    assert result.exit_code == 2
    assert message in result.stderr


GLOBALS = """
import nets
net, SETTINGS, PROCESS = nets.mlp(), {"scale": 1}, __import__("os").getpid()

def build(scale):
    SETTINGS["scale"] = scale
    return net

def norm(outputs, targets):
    assert __import__("os").getpid() == PROCESS, "an unchanged global is the worker's own"
    return SETTINGS["scale"] * net[0].weight.norm() * len(outputs)
"""


def test_a_modules_globals_are_on_a_worker_what_they_are_inline(folder, job, cluster):
    model = {"call": "mine:build", "args": {"scale": 3}, "checkpoint": "e1.pt"}
    folder.write(
        code=GLOBALS, model=model, metrics={"norm": {"call": "mine:norm"}}, execution=ON_CPUS
    )
    found = run(folder.job, address=cluster.address)
    expected = run(folder.job, inline=True, output=folder.path / "inline")
    assert len(np.unique(found.test_norm)) > 9
    np.testing.assert_allclose(found.test_norm, expected.test_norm, rtol=1e-6)
