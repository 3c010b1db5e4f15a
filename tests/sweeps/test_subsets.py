"""Refinement on subsets of the data, against surfaces whose true values are known."""

import json
import shutil

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from known_surfaces import SURFACES
from support import axis, cli, moved, plain_metrics, surface_job
from torch import nn

from landscape_service import open_directions, open_landscape, run, sweep
from landscape_service.core.grid import Axis, Grid
from landscape_service.objective.subsets import SubsetBatches, _Split
from landscape_service.store.store import Store
from landscape_service.sweeps.refine.refinement import refine
from landscape_service.sweeps.refine.sampler import Measurements

SIZES = [58, 234, 937, 3750, 15000, 60000]


def record(result):
    return json.loads(result.attrs["estimate"])


def refined(surface, wobble, side=513):
    """The largest error at any cell, and the passes, where subsets stray from the truth."""
    grid = Grid((Axis(-1, 1, side),) * 2)
    x, y = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    truth, depth = surface(x, y) + 0 * x, np.zeros(grid.shape)

    def measure(cells, subset, _):
        at = grid.indices(cells)
        depth[at] = np.maximum(depth[at], SIZES[subset] / SIZES[-1])
        return (truth[at] * (1 + wobble(x[at], y[at], subset) * (subset < 5)))[:, None]

    result = refine(grid, Measurements(measure, [0], [], SIZES), 0.01)
    estimate = np.where(depth == 1, truth, result.fit.estimate((slice(0, side),) * 2, 0))
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(estimate[~finite], truth[~finite])
    scale = np.maximum(np.abs(truth[finite]), result.fit.floors[0])
    return (np.abs(estimate[finite] - truth[finite]) / scale).max(), depth.sum(), result


def sampling_noise(x, y, subset):
    return np.sin(2 * x + subset) * np.cos(2 * y - 2 * subset) / np.sqrt(SIZES[subset])


@pytest.mark.parametrize("name", SURFACES)
def test_known_surfaces_are_within_the_tolerance_at_every_cell(name):
    error, passes, result = refined(SURFACES[name][0], sampling_noise)
    assert error <= 0.01
    assert len(result.errors) >= 150
    assert passes < {"well": 600, "sign change": 20_000}.get(name, 6000)


def test_a_failed_audit_spends_more_only_where_it_failed():
    def corner(x, y):
        return (x > 0.4) & (y > 0.4)

    def surface(x, y):  # Zero on the nodes that get all the data, and hidden from the subsets.
        return 2 + 0.1 * corner(x, y) * (np.sin(4 * np.pi * x) * np.sin(4 * np.pi * y)) ** 2

    grid, whole = Grid((Axis(-1, 1, 257),) * 2), []

    def measure(cells, subset, stage):
        x, y = grid.coordinates(cells).T
        if subset == 5 and stage != "audit":
            whole.extend(zip(x, y, strict=True))
        return (surface(x, y) if subset == 5 else 2 + 0 * x)[:, None]

    assert refine(grid, Measurements(measure, [0], [], SIZES), 0.01).audits > 1
    x, y = np.unique(whole, axis=0).T
    assert corner(x, y).sum() > 100
    assert ((x < -0.1) | (y < -0.1)).sum() == 81 - 25


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(1, 3)), min_size=1, max_size=12))
def test_every_sample_is_dealt_once_whatever_the_batches(shapes):
    numbers = torch.arange(sum(size for size, _ in shapes)).split([size for size, _ in shapes])
    batches = [
        {"x": own[:, None].repeat(1, width), "names": list(map(str, own.tolist()))}
        for own, (_, width) in zip(numbers, shapes, strict=True)
    ]
    split = _Split(batches, "samples")
    deals = [split.deal(index, split.subsets + 1, True) for index in range(split.subsets + 1)]
    dealt = [batch for deal in deals for batch in SubsetBatches(deal, batches)]
    assert all(list(map(str, b["x"][:, -1].tolist())) == b["names"] for b in dealt)
    assert sorted(torch.cat([b["x"][:, 0] for b in dealt]).tolist()) == torch.cat(numbers).tolist()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    labels = torch.arange(4).repeat_interleave(3200)
    inputs = torch.randn(4, 6)[labels] + torch.randn(len(labels), 6)
    model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval(), inputs, labels


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["sorted by class", "one batch", "summed", "recomputed"])
def test_a_trained_network(trained, layout, tmp_path):
    model, inputs, labels = trained
    order = torch.randperm(len(labels)) if layout == "recomputed" else torch.arange(len(labels))
    size = len(labels) if layout == "one batch" else 640
    data = list(zip(inputs[order].split(size), labels[order].split(size), strict=True))
    result = sweep(
        model,
        {"train": data},
        nn.CrossEntropyLoss(reduction="sum" if layout == "summed" else "mean"),
        **dict.fromkeys("xy", (-1, 1, 41)),
        tolerance=0.01,
        numerics={"batchnorm": "recompute" if layout == "recomputed" else "stored"},
        output=tmp_path / "out.zarr",
    )
    assert result.evaluated.sum() < record(result)["passes"] < 650
    np.testing.assert_array_equal(np.isfinite(result.train_loss), result.evaluated)
    stacks = open_directions(tmp_path / "out.zarr")
    for i, j in np.random.default_rng(0).integers(41, size=(60, 2)):
        twin = moved(model, stacks, result.x.values[i], result.y.values[j])
        if layout == "recomputed":
            torch.optim.swa_utils.update_bn([x.double() for x, _ in data], twin)
        loss, accuracy = plain_metrics(twin, data)
        loss *= len(labels) if layout == "summed" else 1
        bound = 1e-5 if result.evaluated[i, j] else 0.01
        assert float(result.train_loss_estimate[i, j]) == pytest.approx(loss, rel=bound)
        assert float(result.train_accuracy_estimate[i, j]) == pytest.approx(accuracy, abs=0.03)


def on_samples(measure, batches, **options):
    space = {"kind": "parameters", "names": ["at[0]", "at[1]"]}
    axes = dict.fromkeys("xy", (-1, 1, 41))
    return sweep(
        nets.Point(), batches, measure=measure, space=space, tolerance=0.01, **axes, **options
    )


@pytest.mark.heavy
def test_a_loss_that_few_samples_carry_costs_more_and_claims_no_more():
    def costs(rare):
        def measure(model, batch):
            x, y = model.at
            return (1 + x**2 + y**2 + batch * torch.sin(11 * x + batch) * torch.sin(9 * y)).mean()

        samples = torch.zeros(16_000, dtype=torch.float64)
        samples[torch.randperm(16_000)[:16]] = rare * (
            1 + torch.rand(16, dtype=torch.float64) / 999
        )
        result = on_samples(measure, [samples])
        x, y = np.meshgrid(result.x, result.y, indexing="ij")
        terms = sum(s * np.sin(11 * x + s) * np.sin(9 * y) for s in samples[samples > 0].tolist())
        errors = np.abs(result.data_loss_estimate / (1 + x**2 + y**2 + terms / 16_000) - 1)
        assert (errors > 0.01).mean() <= 0.025
        return record(result)["passes"]

    assert costs(500) > 2 * costs(0)


@pytest.mark.heavy
@pytest.mark.parametrize("count", [1, 20])
def test_a_root_mean_square_is_not_taken_for_a_mean(count):
    def root(model, batch):
        return (batch + model.at.sum()).square().mean().sqrt()

    batches = list((20 + torch.randn(20_000, dtype=torch.float64) / 10).chunk(count))
    result = on_samples(root, batches, combine="mean")
    steps = (result.x + result.y).values[..., None]
    truth = np.mean([np.sqrt(((b.numpy() + steps) ** 2).mean(-1)) for b in batches], axis=0)
    np.testing.assert_allclose(result.data_loss, truth, rtol=1e-12)


@pytest.mark.heavy
def test_batches_that_cannot_be_taken_apart_stay_whole():
    def spread(model, batch):
        return (1 + model.at.square().sum()) * batch.std()

    batches = list(torch.randn(130, 8, dtype=torch.float64) + torch.arange(130)[:, None])
    result = on_samples(spread, batches, combine="mean")
    truth = (1 + result.x**2 + result.y**2) * np.mean([batch.std() for batch in batches])
    np.testing.assert_allclose(result.data_loss.where(result.evaluated, truth), truth, rtol=1e-6)
    assert record(result)["passes"] < 800
    whole = on_samples(spread, batches[:100], combine="whole")
    assert record(whole)["passes"] == whole.evaluated.sum() == 41**2


LOGGED = """
import os
def samples():
    return torch.rand(3200, dtype=torch.float64, generator=torch.manual_seed(0)).split(800)
def logged(model, batch):
    x, y = model.at.tolist()
    if os.path.exists("stop") and (x, y) == (0.0625, 0.0625):
        raise ValueError("stopped")
    with open("seen", "a") as log:
        log.write(f"{x} {y} {len(batch)}\\n")
    return (1 + (x - batch) ** 2 + (y * batch) ** 2 + abs(x + y - batch)).mean()
"""


def logged_job(folder, tolerance):
    grid = dict.fromkeys("xy", axis(-1, 1, 33)) | ({"tolerance": tolerance} if tolerance else {})
    data = {"test": {"call": "mine:samples"}}
    return folder.write(surface_job("mine:logged"), data=data, grid=grid, code=LOGGED)


def samples_seen(folder):
    """At each grid point, bar the few that planning and checking visit."""
    x, y, count = np.loadtxt(folder.path / "seen").T
    on_grid = (x * 16 % 1 == 0) & (y * 16 % 1 == 0)
    seen = np.zeros((33, 33))
    np.add.at(seen, tuple((c[on_grid] * 16 + 16).astype(int) for c in (x, y)), count[on_grid])
    check = tuple(round(c * 16 + 16) for c in folder.verification_point())
    seen[::32, ::32] = seen[16, 16] = seen[check] = np.nan
    return seen


@pytest.mark.heavy
def test_no_sample_is_evaluated_twice_across_a_failure_a_tightening_and_an_exact_run(folder):
    straight = run(logged_job(folder, 0.01), inline=True, output=folder.path / "straight.zarr")
    assert np.nansum(samples_seen(folder)) / 3200 == pytest.approx(
        record(straight)["passes"], abs=7
    )
    (folder.path / "seen").unlink()
    (folder.path / "stop").touch()
    assert cli("run", folder.job, "--inline").exit_code == 1
    assert Store.open(folder.store).status().passes > Store.open(folder.store).status().evaluated
    (folder.path / "stop").unlink()
    resumed = run(folder.job, inline=True)
    xr.testing.assert_allclose(resumed, straight, rtol=1e-12)
    assert record(resumed)["passes"] == record(straight)["passes"]
    assert f"{record(resumed)['passes']:,.0f} passes" in cli("status", folder.store).stdout
    run(logged_job(folder, 0.002), inline=True)
    exact = run(logged_job(folder, None), inline=True)
    seen = samples_seen(folder)
    assert np.nanmin(seen) == 3200
    assert np.nansum(seen - 3200) <= 50 * 33**2  # The tile that failed, on the smallest subset.
    batch = torch.rand(3200, dtype=torch.float64, generator=torch.manual_seed(0)).numpy()
    x, y = exact.x.values[:, None, None], exact.y.values[:, None]
    truth = (1 + (x - batch) ** 2 + (y * batch) ** 2 + abs(x + y - batch)).mean(-1)
    np.testing.assert_allclose(exact.test_loss, truth, rtol=1e-12)


@pytest.mark.slow
def test_damaged_tallies_are_measured_again_and_workers_do_the_same_work(folder):
    job = logged_job(folder, 0.01)
    forecast = cli("check", job).stdout
    inline = run(job, inline=True)
    assert "4 nested subsets" in forecast
    least = int(forecast.partition(" passes on")[0].split()[-1])
    assert 0.9 * least <= record(inline)["passes"] <= 2 * least
    (file,) = folder.store.glob("sweep/tallies/*/c/0")
    file.write_bytes(file.read_bytes()[:-9] + b"123456789")
    shutil.rmtree(folder.store / "test_loss_estimate/c")
    with pytest.warns(UserWarning, match="damaged"):
        open_landscape(folder.store)
    xr.testing.assert_allclose(run(job, inline=True), inline, rtol=1e-12)
    shared = run(job, workers=2, overwrite=True)
    xr.testing.assert_allclose(shared, inline, rtol=1e-12)
    assert record(shared)["passes"] == record(inline)["passes"]
