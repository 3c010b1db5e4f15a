"""Curvature, against dense Hessians in float64."""

import json
import logging
import os
import signal
import time

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from dense_hessians import ALL, POINT, assert_agrees, dense, on_all
from figures import texts
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from support import CLASSIFIER, axis, cli, finish, moved, seeded, spawn, stored_count
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, analyze, open_directions, open_landscape, plot, run, sweep
from landscape_service.console.units import size
from landscape_service.curvature import estimates, report
from landscape_service.curvature.eigen import Lanczos

pytestmark = pytest.mark.usefixtures("device")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 9)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens))[:, None]
        return self.head(F.scaled_dot_product_attention(hidden, hidden, hidden)[:, 0]).mT


def padded():
    tokens = [torch.randint(9, (size, 5)) for size in (7, 4)]
    return [
        (each, each.roll(1, 1).masked_fill(torch.rand(each.shape) < 0.4, -100)) for each in tokens
    ]


def convolutional():
    first = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh()
    return nn.Sequential(
        *first, nn.Conv2d(4, 4, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3)
    )


CASES = {
    "class weights": (nets.mlp, nets.batches, torch.tensor([0.2, 1, 3])),
    "padded tokens and tied weights": (Tied, padded, None),
    "convolutions": (
        convolutional,
        lambda: [(torch.randn(9, 2, 6, 6), torch.randint(3, (9,)))],
        None,
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", CASES)
def test_the_origin_and_grid_points_agree_with_dense_float64(name, tmp_path):
    build, draw, weight = CASES[name]
    model, data, loss = build(), draw(), nn.CrossEntropyLoss(weight)
    truth = on_all(data, weight=None if weight is None else weight.double())
    point = sweep(model, data, loss, curvature=ALL | {"density": True}, **POINT)
    assert_agrees(point, model, truth)
    width, values = point.data_density.bandwidth, dense(model, truth)[0]
    expected = norm.pdf(point.eigenvalue.values[:, None], values, width).mean(1)
    np.testing.assert_allclose(point.data_density, expected, atol=1e-3 * expected.max())
    line = sweep(model, data, loss, curvature=ALL, x=(-0.5, 1, 3), y=None, output=tmp_path / "a")
    for x in line.x.values:
        assert_agrees(line.sel(x=x), moved(model, open_directions(tmp_path / "a"), x), truth)


def test_a_loss_of_ones_own_on_one_batch_and_one_that_couples_samples():
    model, data = nets.mlp(), nets.batches([16])
    for loss in (
        lambda z, y: F.cross_entropy(z, y),
        lambda z, y: z.std(0).log().sum() + z.mean() ** 2,
    ):
        found = sweep(model, data, loss, curvature=ALL, **POINT)
        assert_agrees(found, model, lambda m, loss=loss: loss(m(data[0][0].double()), data[0][1]))


class Diagonal:
    def __init__(self, values):
        self.values = torch.tensor(np.array(values), dtype=torch.float32)
        self.like = torch.zeros_like(self.values)

    def product(self, vector):
        return self.values * vector


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([-9, -3, 2, 3, 3.02, 5, 5.3, 9]), min_size=1, max_size=8),
    st.sampled_from([0, 3, 3000]),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 99),
)
def test_repeated_and_close_eigenvalues_are_found(outliers, bulk, count, smallest, seed):
    values = np.sort([*outliers, *np.random.default_rng(seed).laplace(0, 0.1, bulk)])
    count, radius = min(count, len(values)), np.abs(values).max()
    pairs = Lanczos(Diagonal(values), count, smallest, seed).run(1000)
    assert pairs.converged.all()
    expected = [*values[::-1][:count], *values[:1].repeat(smallest)]
    np.testing.assert_allclose(pairs.values, expected, 2e-3, 2e-4 * radius)


@pytest.mark.heavy
def test_the_traces_standard_error_matches_its_spread_and_the_density_is_right():
    rotation = torch.linalg.qr(torch.randn(600, 600)).Q
    loss = Diagonal(np.random.default_rng(0).exponential(1, 600) ** 2 - 0.5)
    loss.product = lambda vector: rotation @ (loss.values * (rotation.T @ vector))
    traces, errors = np.array([estimates.trace(loss, seed, None) for seed in range(0, 300, 3)]).T[0]
    assert (traces - loss.values.sum().item()).std() / errors.mean() == pytest.approx(1, abs=0.2)
    assert abs(traces.mean() - loss.values.sum().item()) < 3 * errors.mean() / 10
    found = estimates.density(loss, 0)
    below = np.cumsum(found.values) * np.diff(found.eigenvalues)[0]
    expected = norm.cdf(found.eigenvalues[:, None], loss.values, found.bandwidth).mean(1)
    np.testing.assert_allclose(below, expected, atol=0.03)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(8))
def test_rounding_in_a_perfect_fit_is_not_taken_for_a_wrong_derivative(seed):
    model, ((inputs, _),) = seeded(nets.mlp, seed), nets.batches([64], seed=seed)
    with torch.no_grad():
        for parameter in model[2].parameters():
            parameter *= 60
        first, second = model(inputs).topk(2).values.T
        inputs = inputs[(first - second - 17).abs().argsort()[:6]]
    data = [(inputs, model(inputs).argmax(1))]
    found = sweep(model, data, nn.CrossEntropyLoss(), curvature={"sharpness": 0.1}, **POINT)
    assert found.data_sharpness >= 0


def test_weight_norm_gets_its_true_second_derivative():
    model, data = seeded(nets.mlp), nets.batches()
    nn.utils.parametrizations.weight_norm(model[0])

    def written_out(twin):
        length, direction = twin[0].parametrizations.weight.parameters()
        weight = length * direction / direction.norm(dim=1, keepdim=True)
        return on_all(data)(lambda x: twin[2](twin[1](F.linear(x, weight, twin[0].bias))))

    found = sweep(model, data, F.cross_entropy, curvature=ALL, **POINT)
    assert_agrees(found, model, written_out)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_padding_row_is_held_still_unless_it_is_tied(is_tied):
    model, data = seeded(Tied), [(torch.randint(3, (7, 5)), torch.randint(9, (7, 5)))]
    if not is_tied:
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    model.embed.padding_idx = 0
    found = sweep(model, data, nn.CrossEntropyLoss(), curvature=ALL, **POINT)
    model.embed.padding_idx = None if is_tied else 0
    assert_agrees(found, model, on_all(data))


def quadratic(model, _):
    return (model.at.square() * model.at.new_tensor([1, 3])).sum() / 2


def test_sharpness_finds_the_worst_rise_even_where_the_gradient_is_zero():
    found = sweep(
        nets.Point(), nets.one_batch(), measure=quadratic, curvature={"sharpness": 0.5}, **POINT
    )
    assert found.data_sharpness.item() == pytest.approx(3 * 0.5**2 / 2, rel=2e-3)
    assert found.data_sharpness.item() <= 3 * 0.5**2 / 2 + 1e-12


def test_what_did_not_converge_or_is_not_finite_is_nan(monkeypatch, caplog):
    def holed(model, batch):
        return quadratic(model, batch) + (1 - model.at[0]).log()

    space = {"kind": "parameters", "names": ["at[0]"]}
    line = sweep(
        nets.Point(),
        nets.one_batch(),
        measure=holed,
        curvature={},
        space=space,
        x=(-1, 2, 4),
        y=None,
    )
    np.testing.assert_allclose(line.data_eigenvalue_1, [3, 3, np.nan, np.nan])
    monkeypatch.setattr(report, "_MOST_PRODUCTS", -48)
    with caplog.at_level(logging.WARNING):
        found = sweep(nets.mlp(), nets.batches(), F.cross_entropy, curvature={}, **POINT)
    assert np.isnan(found.data_eigenvalue_1)
    assert found.data_residual_1 > 0
    assert "did not converge" in caplog.text


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, slope: -slope)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda z, y: z.detach().square().mean(), {}, "no derivative in"),
        (lambda z, y: F.cross_entropy(z, y) + z.detach().square().mean(), {}, "does not show"),
        (lambda z, y: Reversed.apply(z).square().mean(), {}, "does not show"),
        (lambda z, y: z.mean(), {"vary": ["2.weight"]}, "Hessian is zero"),
        (F.cross_entropy, {"vary": ["2.bias"], "curvature": {"eigenvalues": 4}}, "only 3 weights"),
        (F.cross_entropy, {"curvature": {"density": True}}, "is for one point"),
        (F.cross_entropy, {"curvature": {"split": "test"}}, "no split 'test'"),
    ],
)
def test_bad_input_is_refused_before_the_sweep(loss, options, message, tmp_path):
    with pytest.raises(JobError, match=message):
        sweep(
            nets.mlp(),
            nets.batches([16]),
            loss,
            output=tmp_path / "a",
            **{"curvature": {}} | options,
        )
    assert not (tmp_path / "a").exists()


@pytest.mark.heavy
def test_a_report_is_printed_stored_plotted_and_mended(folder):
    job = folder.write(grid=None, curvature=ALL | {"density": True, "sharpness": 0.05})
    forecast, weights = cli("check", job).stdout, sum(p.numel() for p in nets.mlp().parameters())
    for text in ("a guess", f"{weights} of {weights}", size(4 * weights * (64 + 4 * 4))):
        assert text in forecast
    printed, result = cli("run", job, "--inline").stdout, xr.open_zarr(folder.store).load()
    assert_agrees(result, seeded(nets.mlp), on_all(nets.batches()), "test")
    for text in (printed, cli("status", folder.store).stdout, cli("analyze", folder.store).stdout):
        assert f"{result.test_eigenvalue_2.item():.6g}" in text
        assert "residual" in text
    assert "eigenvalue" in texts(plot(open_landscape(folder.store)))
    assert cli("export", folder.store, "-o", folder.path / "a.csv").exit_code == 0
    assert "Nothing is left" in cli("run", job).stderr
    (folder.store / "test_density/c/0").write_bytes(b"damaged")
    np.testing.assert_allclose(run(job, inline=True).test_density, result.test_density)
    assert "curvature" in cli("run", folder.write(grid=None, curvature={}), "--inline").stderr


@pytest.mark.heavy
def test_a_matrix_of_reports_is_a_line(folder):
    for epoch in (1, 2, 10):
        torch.save(seeded(nets.mlp, epoch).state_dict(), folder.path / f"epoch_{epoch}.pt")
    matrix = {"model.checkpoint": "epoch_*.pt", "model.vary": [["0.*"], ["2.*"]]}
    result = folder.run(grid=None, curvature={"eigenvalues": 1, "density": True}, matrix=matrix)
    line = plot(result, metric="test_eigenvalue_1").axes[0].lines[1]
    np.testing.assert_array_equal(
        line.get_xydata().T, [[1, 2, 10], result.test_eigenvalue_1.sel(vary="2.*")]
    )
    np.testing.assert_allclose(result.test_density.integrate("eigenvalue"), 1, rtol=1e-3)
    assert len(plot(result).axes[0].lines) == len(analyze(result)["rows"]) == 6


def test_a_hessian_spaces_eigenvalues_are_printed(folder):
    printed = cli("run", folder.write(space={"kind": "hessian"}), "--inline").stdout
    top = json.loads(open_landscape(folder.store).space)["facts"]["eigenvalues"][0]
    for text in (printed, cli("status", folder.store).stdout, cli("analyze", folder.store).stdout):
        assert f"{top:.6g} along x" in text


DYING = """
import nets, os, time
def loss(outputs, targets):
    with open(f"passes {os.getpid()}", "a") as log:
        log.write("x" * outputs.requires_grad)
    if outputs.requires_grad and os.path.exists("slow"):
        outputs.register_hook(lambda _: time.sleep(0.01))
    return nn.functional.cross_entropy(outputs, targets)
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # Its workers are other processes.
def test_workers_share_a_report_and_outlive_one_another(folder):
    (folder.path / "slow").touch()
    tables = {"loss": {"call": "mine:loss"}, "curvature": ALL | {"density": True}, "grid": None}
    driver = spawn("run", folder.write(CLASSIFIER | tables, DYING), "--workers", 2)
    while len(busy := [f for f in folder.path.glob("passes *") if f.stat().st_size]) < 2:
        assert driver.poll() is None
        time.sleep(0.02)
    os.kill(int(min(busy, key=lambda file: file.stat().st_size).name.split()[1]), signal.SIGKILL)
    assert "Lost a worker" in finish(driver)[1]
    assert_agrees(open_landscape(folder.store), seeded(nets.mlp), on_all(nets.batches()), "test")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_map_resumes_after_a_kill_and_says_where_the_loss_is_convex(folder):
    (folder.path / "slow").touch()
    grid = {"x": axis(-1, 1, 4), "y": axis(-1, 1, 3)}
    job = folder.write(
        CLASSIFIER | {"loss": {"call": "mine:loss"}}, DYING, curvature=ALL, grid=grid
    )
    driver = spawn("run", job, "--inline")
    while not stored_count(folder.store):
        assert driver.poll() is None
        time.sleep(0.02)
    driver.kill()
    finish(driver, -9)
    before = open_landscape(folder.store)
    (folder.path / "slow").unlink()
    after = run(job, inline=True)
    assert not before.evaluated.all()
    np.testing.assert_array_equal(after.test_trace.where(before.evaluated), before.test_trace)
    corner = moved(seeded(nets.mlp), open_directions(folder.store), 1, 1)
    assert_agrees(after.sel(x=1, y=1), corner, on_all(nets.batches()), "test")
    ratio = abs(after.test_eigenvalue_min / after.test_eigenvalue_1)
    assert analyze(after)["curvature"]["largest_ratio"] == pytest.approx(ratio.max().item())
    assert "In the full space" in cli("analyze", folder.store).stdout
    assert "test_eigenvalue_ratio" in texts(plot(after, metric="test_eigenvalue_ratio"))
