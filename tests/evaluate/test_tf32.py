"""TF32 is used by default only where it is exact enough, and a store says that it was."""

import json
from functools import partial

import nets
import numpy as np
import pytest
import torch
from servers import HAS_GPU
from simulated_gpu import clocked_gpu
from support import cli, plain_metrics, plain_surface, stored_surface
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, analyze, open_directions, sweep, train
from landscape_service.evaluate.tf32 import SHARE_OF_LOSS
from landscape_service.store.store import Store

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(HAS_GPU, reason="it needs the simulated GPU's clock"),
]

LINE = {"x": (-1, 1, 81), "y": None}


@pytest.fixture
def job(tmp_path):
    model = nn.Sequential(nn.Linear(4, 48), nn.Tanh(), nn.Linear(48, 48), nn.Linear(48, 3))
    direction = {"3.weight": 4 * model[3].weight.detach(), "0.weight": torch.randn(48, 4) / 20}
    options = {"directions": [direction], "vary": list(direction), "output": tmp_path / "a.zarr"}
    return partial(sweep, model, nets.batches([64]), F.cross_entropy, **options, **LINE)


def plans_of(job):
    return Store.open(job.keywords["output"]).state.plans["Simulated GPU"]


def float64_of(job, found):
    (model, data, _), stacks = job.args, open_directions(job.keywords["output"])
    line = found.expand_dims(y=[0.0])
    stacks = {name: np.concatenate([stack, stack[:1]]) for name, stack in stacks.items()}
    return plain_surface(model, stacks, line, lambda m: plain_metrics(m, data)[0])[:, 0]


def test_it_is_used_where_it_is_exact_enough_and_the_store_says_so(job):
    with clocked_gpu():
        found = job(x=(0.2, 1, 81))
    errors = np.abs(found.data_loss / float64_of(job, found) - 1).values
    recorded = json.loads(found.attrs["tf32_errors"])["data_loss"]
    assert "TF32" in plans_of(job)["path"]
    assert 1e-6 < recorded <= 1.01 * errors.max() < SHARE_OF_LOSS
    assert "TF32 was used" in cli("status", job.keywords["output"]).stdout
    assert "TF32's measured error" in analyze(found)["remark"]
    with pytest.raises(JobError, match="computed with TF32"):
        job(x=(0.2, 1, 81), numerics={"precision": "float32"})
    assert job(x=(0.2, 1, 81)).identical(found)  # On a CPU, which does not round so.


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"x": (-1e-4, 1e-4, 81)}, "a tenth of the change"),
        ({"numerics": {"precision": "float32"}}, ""),
        ({"curvature": {"sharpness": 0.01}, "x": (0.2, 1, 41)}, ""),
    ],
    ids=["a fine grid", "float32", "curvature"],
)
def test_it_is_not_used(options, reason, job):
    with clocked_gpu():
        found = job(**{"x": (0.2, 1, 81)} | options)
    np.testing.assert_allclose(found.data_loss, float64_of(job, found), rtol=2e-6)
    assert "tf32_errors" not in found.attrs
    assert reason in plans_of(job)["reason"]


def test_it_is_not_used_where_it_moves_the_loss():
    model, x = nn.Sequential(nn.Linear(48, 48), nn.Linear(48, 1)), torch.randn(64, 48)
    nearly_fitted = [(x, model(x).detach() + 1e-3 * torch.randn(64, 1))]
    with clocked_gpu():
        found = sweep(model, nearly_fitted, F.mse_loss, **LINE)
    assert "tf32_errors" not in found.attrs
    assert found.data_loss[40] == pytest.approx(
        F.mse_loss(model(x), nearly_fitted[0][1]).item(), 1e-3
    )


@pytest.mark.parametrize("is_a_checkpoint", [True, False])
def test_it_is_not_used_for_a_good_fit_away_from_the_centre(is_a_checkpoint):
    start, fitted = (nn.Sequential(nn.Linear(48, 48), nn.Linear(48, 1)) for _ in range(2))
    x = torch.randn(64, 48)
    y = fitted(x).detach() + 1e-3 * torch.randn(64, 1)
    step = [b - a for a, b in zip(start.parameters(), fitted.parameters(), strict=True)]
    line = {"space": {"kind": "checkpoints", "paths": [start, fitted]}}
    with clocked_gpu():
        options = line if is_a_checkpoint else {"directions": [step]}
        found = sweep(start, [(x, y)], F.mse_loss, x=(-0.5, 1.5, 201), y=None, **options)
    assert found.data_loss[150] == pytest.approx(F.mse_loss(fitted(x), y).item(), rel=1e-3)


@pytest.mark.parametrize("began_with_it", [False, True])
def test_a_resume_keeps_the_arithmetic_that_the_store_began_with(began_with_it, job):
    job = partial(job, x=(0.2, 1, 81))
    with clocked_gpu():
        job(numerics={} if began_with_it else {"precision": "float32"})
        (job.keywords["output"] / "evaluated/c/0").unlink()
        found = job()
    assert ("tf32_errors" in found.attrs) == began_with_it
    assert np.allclose(found.data_loss, float64_of(job, found), rtol=2e-6) != began_with_it


def test_analyze_takes_no_ripple_within_the_error_for_a_minimum(tmp_path):
    def rippled(x):
        return 1 + 1e-3 * x**2 + 2e-4 * np.cos(20 * x)

    line = stored_surface(tmp_path / "a.zarr", rippled, x=(-1, 1, 401), y=None)
    rounded = line.assign_attrs(tf32_errors=json.dumps({"test_loss": 8e-4}))
    assert len(analyze(line)["minima"]) > len(analyze(rounded)["minima"]) == 1
    assert analyze(line)["centre"]["x"]["curvature"] is not None
    assert analyze(rounded)["centre"]["x"]["curvature"] is None


def test_lanczos_keeps_float32_where_the_loss_is_in_tf32():
    model, data = nets.mlp(hidden=40), nets.batches()
    job = partial(
        sweep, model, data, F.cross_entropy, space={"kind": "hessian"}, x=(-1, 1, 3), y=(-1, 1, 3)
    )
    with clocked_gpu():
        strict, rounded = (job(numerics={"precision": each}) for each in ("float32", "tf32"))
    facts = [json.loads(each.attrs["space"])["facts"] for each in (strict, rounded)]
    assert facts[0]["eigenvalues"] == facts[1]["eigenvalues"]
    assert not strict.data_loss.equals(rounded.data_loss)


@pytest.mark.parametrize("precision", [None, "float32"])
def test_training_uses_the_benchmark_and_by_default_tf32(precision, folder):
    code = """
from pathlib import Path
def loss(outputs, targets):
    if outputs.requires_grad:
        cudnn = torch.backends.cudnn
        Path("switches").write_text(f"{cudnn.benchmark} {cudnn.conv.fp32_precision}")
    return nn.functional.cross_entropy(outputs, targets)
"""
    torch.save(nets.mlp().state_dict(), folder.path / "start.pt")
    job = folder.write(
        code=code,
        model={"call": "nets:mlp", "checkpoint": "start.pt"},
        data={"train": {"call": "nets:batches"}},
        loss={"call": "mine:loss"},
        grid=None,
        output="trained",
        train={"kind": "fge", "epochs": 2, "lr1": 0.1, "lr2": 0.01},
        numerics=precision and {"precision": precision},
    )
    with clocked_gpu():
        train(job)
    assert (folder.path / "switches").read_text() == f"True {'ieee' if precision else 'tf32'}"
    assert not torch.backends.cudnn.benchmark
