import json
from functools import partial

import numpy as np
import pytest
from scipy import integrate
from support import ROOT, cli, stored_surface

from landscape_service import analyze, run
from landscape_service.core.space import Space


@pytest.fixture
def surface(tmp_path):
    return partial(stored_surface, tmp_path / "out.zarr")


def places(findings):
    return [(m["x"], m["y"]) for m in findings["minima"]]


@pytest.mark.heavy
def test_logistic_regression_has_one_bowl(tmp_path):
    run(ROOT / "jobs/logistic.toml", output=tmp_path / "out", inline=True)
    found = json.loads(cli("analyze", tmp_path / "out", "--json").stdout)
    assert found["convex"] is True
    assert places(found) == [pytest.approx((2, -1), abs=0.5)]
    assert "does not prove the loss convex" in cli("analyze", tmp_path / "out").stdout


@pytest.mark.heavy
@pytest.mark.parametrize("tolerance", [None, 0.002])
def test_k_means_has_two_mirrored_minima(tmp_path, tolerance):
    result = run(
        ROOT / "jobs/kmeans.toml",
        output=tmp_path / "out",
        inline=True,
        settings={"grid.tolerance": tolerance},
    )
    found = analyze(result)
    assert found["convex"] is False
    assert found["basis"] == ("estimated" if tolerance else "measured")
    assert sorted(places(found)) == [pytest.approx(at, abs=0.011) for at in ((-2, 3), (3, -2))]
    assert all(m["global"] and not m["on_border"] for m in found["minima"])


def test_depths_are_below_the_pass(surface):
    def wells(x, y):
        return (x**2 - 1) ** 2 + 0.2 * x + y**2

    found = analyze(surface(wells, (-2, 2, 401)))
    low, top, high = (wells(x, 0) for x in np.sort(np.roots([4, 0, -4, 0.2])))
    assert [m["value"] for m in found["minima"]] == pytest.approx([low, high], abs=1e-3)
    assert [m["depth"] for m in found["minima"]] == [None, pytest.approx(top - high, abs=1e-3)]
    assert [m["global"] for m in found["minima"]] == [True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.maximum(np.hypot(x, y) - 0.5, 0),
        lambda x, y: 1000 * (y - 0.37 * x) ** 2 + 0.1 * x**2,
        lambda x, y: 30 * np.abs(y - 0.71 * x - 0.013) + 0.1 * x**2,
        lambda x, y: 500 * (x + 0.23 * y) ** 2,
        lambda x, y: (100 + 1e-3 * (x**2 + y**2)).astype(np.float32),
        lambda x, y: x**2 + y**2 + 1e-5 * np.random.default_rng(0).normal(size=x.shape),
        lambda x, y: -3,
    ],
    ids=[
        "plateau",
        "diagonal valley",
        "creased valley",
        "level valley",
        "rounded",
        "faint noise",
        "constant",
    ],
)
def test_these_are_convex_with_one_minimum(surface, function):
    found = analyze(surface(function, (-1, 1, 301), (-1, 1, 257)))
    assert len(found["minima"]) == 1
    assert found["convex"] is True


def test_a_noisy_bowl_has_one_minimum(surface):
    noise = np.random.default_rng(0).normal
    found = analyze(surface(lambda x, y: x**2 + y**2 + 0.01 * noise(size=x.shape)))
    assert places(found) == [pytest.approx((0, 0), abs=0.15)]


def test_a_saddle_has_its_minima_on_the_border(surface):
    found = analyze(surface(lambda x, y: 3 * x**2 - y**2))
    assert places(found) == [(0, -1), (0, 1)]
    assert all(minimum["on_border"] for minimum in found["minima"])
    assert found["chords"]["worst"]["excess"] == pytest.approx(1)
    assert 0 < found["chords"]["share_failed"] < 0.5
    assert [found["centre"][name]["curvature"] for name in "xy"] == pytest.approx([6, -2])
    assert found["centre"]["x"]["width"] == pytest.approx(2 * (0.1 / 3) ** 0.5, rel=0.01)
    assert found["centre"]["y"]["width"] is None


def test_convex_along_both_axes_is_not_enough(surface):
    assert analyze(surface(lambda x, y: x**2 + y**2 + 2.2 * x * y))["convex"] is False


def test_every_well_of_an_egg_crate_is_found(surface):
    found = analyze(
        surface(
            lambda x, y: -np.cos(4 * np.pi * x) - np.cos(4 * np.pi * y),
            (-0.75, 0.75, 25),
            (-0.75, 0.75, 31),
        )
    )
    assert len(found["minima"]) == 9


def test_a_large_grid_keeps_its_minima_at_full_resolution(surface, monkeypatch):
    monkeypatch.setattr("landscape_service.analysis.findings._MOST_POINTS", {2: 17})
    found = analyze(
        surface(lambda x, y: np.where((abs(x - 0.42) + abs(y - 0.525)) < 1e-9, -5, x**2 + y**2))
    )
    assert places(found) == [pytest.approx((0.42, 0.525)), (0, 0)]
    assert "full resolution" in found["remark"]


def test_gaps_are_left_out(surface):
    found = analyze(
        surface(lambda x, y: np.where(abs(x) < 0.2, np.nan, (abs(x) - 0.6) ** 2 + y**2))
    )
    assert [m["depth"] for m in found["minima"]] == [None, None]
    assert found["not_finite"] == pytest.approx(0.2, abs=0.02)
    json.dumps(found, allow_nan=False)


def test_an_unfinished_store_is_analysed_at_its_finest_complete_level(surface):
    where = np.zeros((129, 129), dtype=bool)
    where[::8, ::8] = where[:20] = True
    found = analyze(surface(lambda x, y: (x - 0.25) ** 2 + y**2, (-1, 1, 129), (-1, 1, 129), where))
    assert places(found) == [(0.25, 0)]
    assert found["convex"] is True
    assert "17 x 17" in found["remark"]


def test_path_statistics(surface):
    bend, end = np.array([0.2, 2.0]), np.array([1.0, 0.0])
    gram = (np.array([bend, end]) @ np.array([bend, end]).T).tolist()
    space = Space("curve", ["t"], [0.0], curve="bezier", facts={"gram": gram})

    def loss(t):
        return 1 + t + 8 * t * (1 - t)

    def speed(t):
        return np.linalg.norm((2 - 4 * t) * bend + 2 * t * end)

    found = analyze(
        surface(loss, (0, 1, 801), None, space=space, test_accuracy=lambda t: 1 - loss(t) / 10)
    )
    length = integrate.quad(speed, 0, 1)[0]
    assert found["path"]["test_loss"] == pytest.approx(
        {
            "start": 1,
            "end": 2,
            "min": 1,
            "max": 113 / 32,
            "mean": 17 / 6,
            "barrier": 49 / 32,
            "mean_over_length": integrate.quad(lambda t: loss(t) * speed(t), 0, 1)[0] / length,
            "length_ratio": length,
        },
        rel=1e-4,
    )
    assert found["barrier"] == pytest.approx(49 / 32)
    assert found["path"]["test_accuracy"]["barrier"] == pytest.approx(49 / 320)


def test_a_barrier_lies_between_the_checkpoints_however_far_the_line_goes(surface):
    line = surface(
        lambda x: (x * (1 - x)) ** 2, (-2, 3, 101), None, space=Space("checkpoints", ["t"], [0.0])
    )
    assert analyze(line)["barrier"] == pytest.approx(1 / 16)


@pytest.mark.parametrize("points", [5, 21, 201, 2001])
@pytest.mark.parametrize("reach", [1, 0.1, 0.01, 1e-3, 1e-4])
def test_rounding_is_never_reported_as_curvature(surface, reach, points):
    def rounded(x):
        return (1.1 + 0.03 * x + 0.02 * x**2).astype(np.float32)

    found = analyze(surface(rounded, (-reach, reach, points), None))["centre"]["x"]["curvature"]
    assert found == pytest.approx(0.04, rel=0.1) or (found is None and reach < 0.1)
