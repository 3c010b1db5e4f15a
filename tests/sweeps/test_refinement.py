"""Refinement against known surfaces, checked at every cell."""

import json

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from known_surfaces import SURFACES
from support import assert_bowl, axis, cli, surface_job

from landscape_service import open_landscape, run, sweep
from landscape_service.core.grid import Axis, Grid
from landscape_service.sweeps import filling
from landscape_service.sweeps.refine.refinement import refine
from landscape_service.sweeps.refine.sampler import Measurements


def noise(x, y):
    return 1 + np.sin(x * 12345.678 + y * 98765.4321 * (x + 3)) * 43758.5453 % 1


def refined(surface, shape, tolerance=0.01):
    """The largest error at any cell, the share measured, and the result."""
    grid = Grid(tuple(Axis(-1, 1, n) for n in shape))
    indices = np.ix_(*map(np.arange, grid.shape))
    truth = surface(
        *(a.at(i) for a, i in zip(grid.axes, indices, strict=False)), *[0.0] * (2 - len(shape))
    )
    truth, measured = np.broadcast_to(truth, grid.shape), np.zeros(grid.shape, dtype=bool)

    def measure(cells, *_):
        measured[grid.indices(cells)] = True
        return truth[grid.indices(cells)][:, None]

    result = refine(grid, Measurements(measure, [0]), tolerance)
    estimate = truth.copy()
    for window in map(grid.window, grid.chunks):
        np.copyto(estimate[window], result.fit.estimate(window, 0), where=~measured[window])
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(estimate[~finite], truth[~finite])
    errors = np.abs(estimate[finite] - truth[finite]) / np.maximum(
        np.abs(truth[finite]), result.fit.floors[0]
    )
    return errors.max(), measured.mean(), result


@pytest.mark.heavy
@pytest.mark.parametrize("name", SURFACES)
def test_known_surfaces_are_within_the_tolerance_at_every_cell(name):
    surface, most = SURFACES[name]
    error, share, result = refined(surface, (1025, 1025))
    assert error <= 0.01
    assert share <= most
    assert len(result.errors) == 440


@pytest.mark.heavy
@pytest.mark.parametrize(
    "shape", [(1000, 1100), (1026, 130), (3, 5000), (100_001,), (70, 70), (2, 1)]
)
@pytest.mark.parametrize("name", ["cliff", "sign change"])
def test_any_size_works(name, shape):
    assert refined(SURFACES[name][0], shape)[0] <= 0.01


def test_noise_ends_with_everything_measured():
    error, share, result = refined(noise, (300, 257))
    assert (error, share, len(result.errors)) == (0, 1, 0)


@pytest.mark.heavy
def test_what_the_starting_grid_cannot_see_fails_the_audit_and_is_refined():
    def ripples(x, y):  # Zero on every node of the starting grid.
        return 2 + 0.2 * np.sin(32 * np.pi * x) + 0 * y

    error, _, result = refined(ripples, (1025, 1025))
    assert result.audits > 1
    assert error <= 0.01


CREASED = """
import nets
def creased(model, batch):
    return nets.scripted(model, batch) + abs(model.at[0].item() - 0.1)
"""


def tolerant(folder, tolerance, *script):
    folder.scripted(*script, x=129, y=65)
    grid = {"x": axis(-1, 1, 129), "y": axis(-2, 2, 65)} | (
        {"tolerance": tolerance} if tolerance else {}
    )
    return folder.write(surface_job("mine:creased"), grid=grid, code=CREASED)


def points(result):
    rows, columns = np.nonzero(result.evaluated.values)
    return set(zip(result.x.values[rows].tolist(), result.y.values[columns].tolist(), strict=True))


@pytest.mark.heavy
def test_an_estimate_never_passes_for_a_measurement(folder):
    report = cli("run", tolerant(folder, 0.01), "--inline").stdout
    result = xr.open_zarr(folder.store).load()
    x, y = np.meshgrid(result.x, result.y, indexing="ij")
    truth, mask = nets.tilted(x, y) + abs(x - 0.1), result.evaluated.values
    np.testing.assert_array_equal(np.isfinite(result.test_loss), mask)
    np.testing.assert_array_equal(
        result.test_loss_estimate.values[mask], result.test_loss.values[mask]
    )
    np.testing.assert_allclose(result.test_loss_estimate, truth, rtol=0.01)
    status = json.loads(cli("status", folder.store, "--json").stdout)
    assert (status["state"], status["evaluated"]) == ("complete", mask.sum())
    audit = status["estimate"]["audit"]["test_loss"]
    assert (
        0
        < audit["p99"]
        <= audit["max"]
        <= np.abs(result.test_loss_estimate / truth - 1).max() + 1e-12
    )
    assert f"{audit['max']:.6g}" in report
    assert f"{mask.mean():.2%}" in report


@pytest.mark.heavy
def test_interruptions_change_nothing_and_tightening_repeats_nothing(folder):
    straight = run(tolerant(folder, 0.002), inline=True, output=folder.path / "straight.zarr")
    late = max(points(straight) - points(straight.isel(x=slice(None, None, 4))))
    assert (
        cli(
            "run", tolerant(folder, 0.002, "raise always {} {}".format(*late)), "--inline"
        ).exit_code
        == 1
    )
    assert "test_loss_estimate" not in open_landscape(folder.store)
    result = run(tolerant(folder, 0.002), inline=True)
    xr.testing.assert_equal(result, straight)
    for tolerance in (0.01, 0.0005, None):
        stored = points(result)
        folder.forget_calls()
        result = run(tolerant(folder, tolerance), inline=True)
        assert folder.evaluations().keys() == points(result) - stored
        assert bool(folder.evaluations()) == (tolerance != 0.01)
    np.testing.assert_array_equal(result.test_loss_estimate, result.test_loss)


@pytest.mark.heavy
def test_a_damaged_estimate_is_left_out_and_rewritten(folder):
    job = folder.write(
        surface_job(), grid={"x": axis(-1, 1, 300), "y": axis(-2, 2, 300), "tolerance": 0.01}
    )
    expected = run(job, inline=True)
    (folder.store / "test_loss_estimate/c/0/1").unlink()
    with pytest.warns(UserWarning, match="damaged"):
        assert "test_loss_estimate" not in open_landscape(folder.store)
    xr.testing.assert_identical(run(job, inline=True), expected)
    assert_bowl(folder.store, complete=False)


@pytest.mark.heavy
def test_points_that_are_cheaper_to_measure_than_to_interpolate_are_all_measured(monkeypatch):
    def measured():
        data = [(torch.ones(4, 2), torch.ones(4, 1))]
        line = {"x": (-1, 1, 600_001), "y": None, "tolerance": 0.01}
        return sweep(torch.nn.Linear(2, 1), data, torch.nn.MSELoss(), **line)

    monkeypatch.setitem(filling._INTERPOLATION_SECONDS, 1, 1.0)
    exact = measured()
    assert exact.evaluated.all()
    np.testing.assert_array_equal(exact.data_loss_estimate, exact.data_loss)
    monkeypatch.setitem(filling._INTERPOLATION_SECONDS, 1, 0.0)
    assert measured().evaluated.mean() < 0.1
