"""What a release wrote must open and resume in every later release.

Each archive in `format_1` holds some jobs, and under `runs` what one commit made of them:
`outputs.tar.gz` is of b12bdbc, and `later_outputs.tar.gz` of 79e5827. So are
`large_outputs.tar.gz`, and `wrong_outputs.tar.gz`, whose values that commit got wrong.
"""

import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import xarray as xr
from support import ROOT, cli, plain_metrics, plain_surface
from torch.nn import functional as F

from landscape_service import open_directions, open_landscape, run, sweep, train
from landscape_service.evaluate.device import hardware
from landscape_service.objective.user_code import inside
from landscape_service.store.store import Store


def unpacked(name, folder):
    with tarfile.open(ROOT / "tests" / "format_1" / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def jobs(tmp_path):
    return unpacked("outputs", tmp_path)


@pytest.fixture
def later_jobs(tmp_path):
    return unpacked("later_outputs", tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("report", "second derivatives that are wrong"),
        ("hessian", "second derivatives that are wrong"),
        ("aligned", "aligned TwoHeads1.pt without other.weight"),
        ("along", "held 1.running_mean, 1.running_var still"),
    ],
)
def test_a_store_with_wrong_values_opens_but_is_not_resumed(tmp_path, name, cause):
    jobs = unpacked("wrong_outputs", tmp_path)
    before = open_landscape(store := jobs / "runs" / f"{name}.zarr")
    refusal = cli("run", jobs / f"{name}.toml", "--inline")
    assert refusal.exit_code == 2
    assert cause in refusal.stderr
    assert "--overwrite" in refusal.stderr
    xr.testing.assert_identical(open_landscape(store), before)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["matrix", "aligned", "merge", "report", "subsets"])
def test_a_later_store_is_recognised_and_kept(later_jobs, name):
    before = open_landscape(store := later_jobs / "runs" / f"{name}.zarr")
    result = cli("run", later_jobs / f"{name}.toml", "--inline")
    assert "Nothing is left" in result.stderr
    xr.testing.assert_equal(open_landscape(store), before)
    assert cli("analyze", store).exit_code == 0


@pytest.mark.heavy
def test_a_model_in_half_precision_goes_on_with_the_kernels_that_it_began_with(
    later_jobs, monkeypatch
):
    monkeypatch.setattr("landscape_service.evaluate.ladder._LEAST_RUN_SECONDS", 0)
    store = later_jobs / "runs" / "native.zarr"
    assert int(open_landscape(store).evaluated.sum()) == 3
    assert run(later_jobs / "native.toml", inline=True).evaluated.all()
    record = Store.open(store).state.plans[hardware(torch.device("cpu"))]
    assert record["path"] in ("reference", "weights in place")
    assert "too small" not in record["reason"]


@pytest.mark.parametrize("name", ["finished", "refined", "along", "noisy"])
def test_a_finished_store_is_recognised_and_kept(jobs, name):
    before = open_landscape(store := jobs / "runs" / f"{name}.zarr")
    result = cli("resume", store, "--job-dir", jobs)
    assert "Nothing is left" in result.stderr
    xr.testing.assert_equal(after := open_landscape(store), before)
    # A centre that lies off the grid is now measured, and joins the rest of the space.
    spaces = [json.loads(each.attrs.pop("space")) for each in (before, after)]
    assert spaces[0].items() <= spaces[1].items()
    assert before.attrs.items() <= after.attrs.items()


@pytest.mark.heavy
def test_an_interrupted_store_is_completed(jobs):
    before = open_landscape(store := jobs / "runs" / "interrupted.zarr")
    after = run(jobs / "interrupted.toml", inline=True)
    assert int(before.evaluated.sum()) == 192
    xr.testing.assert_equal(after.train_loss.where(before.evaluated), before.train_loss)
    with inside(jobs):
        import net

        (model := net.Net()).load_state_dict(torch.load("a.pt"))
        stacks, batches = open_directions(store), net.batches()
        expected = plain_surface(model, stacks, after, lambda m: plain_metrics(m, batches)[0])
    np.testing.assert_allclose(after.train_loss, expected, rtol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("archive", "name"),
    [
        *(("outputs", name) for name in ("finished", "interrupted", "refined", "along", "noisy")),
        *(("later_outputs", name) for name in ("matrix", "aligned", "merge", "report", "subsets")),
    ],
)
def test_a_store_is_reused_on_a_finer_grid(tmp_path, archive, name):
    jobs = unpacked(archive, tmp_path)
    before = open_landscape(store := jobs / "runs" / f"{name}.zarr")
    finer = {"grid.x.points": 2 * before.sizes["x"] - 1} if "x" in before.dims else {}
    after = run(
        jobs / f"{name}.toml", inline=True, settings=finer, output=jobs / "new", reuse=store
    )
    shared = after.isel(x=slice(None, None, 2), missing_dims="ignore")
    for metric in json.loads(before.attrs["metrics"]):
        kept = np.where(before.evaluated, shared[metric], np.nan)
        np.testing.assert_array_equal(kept, before[metric])
    assert set(before.data_vars) <= set(after.data_vars)
    xr.testing.assert_identical(open_landscape(store), before)


def test_a_refined_store_is_tightened(jobs):
    before = open_landscape(jobs / "runs" / "refined.zarr")
    after = run(jobs / "refined.toml", inline=True, settings={"grid.tolerance": 1e-4})
    assert after.evaluated.sum() > before.evaluated.sum()
    assert json.loads(after.attrs["estimate"])["tolerance"] <= 1e-4
    xr.testing.assert_equal(after.train_loss.where(before.evaluated), before.train_loss)


def test_a_refined_store_is_made_exact(jobs):
    before = open_landscape(jobs / "runs" / "refined.zarr")
    after = run(jobs / "refined.toml", inline=True, settings={"grid.tolerance": None})
    assert after.evaluated.all()
    xr.testing.assert_equal(after.train_loss.where(before.evaluated), before.train_loss)
    np.testing.assert_allclose(after.train_loss, before.train_loss_estimate, rtol=0.01)


def test_a_store_of_live_objects(jobs):
    before = open_landscape(store := jobs / "runs" / "live.zarr")
    with inside(jobs):
        import net

        (model := net.Net()).load_state_dict(torch.load("a.pt"))
        given = model, net.batches(), lambda z, y: F.cross_entropy(z, y)
        xr.testing.assert_identical(sweep(*given, x=(-1, 1, 5), y=None, output=store), before)


@pytest.mark.parametrize(("name", "result"), [("curve", "curve.pt"), ("fge", "member_3.pt")])
def test_training_goes_on_to_the_weights_that_it_would_have_reached(jobs, name, result):
    expected = torch.load(jobs / "runs" / name / result)
    assert "6 of 6 epochs are done" in cli("train", jobs / f"{name}.toml").stderr
    resumed = train(
        jobs / f"{name}.toml", settings={"output": jobs / "runs" / f"{name}-interrupted"}
    )
    found = torch.load(f"{resumed}/{result}")
    torch.testing.assert_close(found.get("nodes", found), expected.get("nodes", expected))


@pytest.mark.heavy
def test_a_store_that_holds_only_a_digest_gets_its_old_directions(tmp_path):
    jobs = unpacked("large_outputs", tmp_path)
    before = open_landscape(store := jobs / "runs" / "large.zarr")
    shutil.rmtree(store / "evaluated" / "c")
    np.testing.assert_allclose(
        run(jobs / "large.toml", inline=True).test_loss, before.test_loss, 1e-5
    )
    afresh = run(jobs / "large.toml", inline=True, overwrite=True)
    assert 1e-4 < abs(afresh.test_loss / before.test_loss - 1).max() < 0.05
