"""Figures and tables of several results, and of values that users compute from them."""

import itertools

import nets
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from figures import colour_bar, texts
from known_surfaces import tilted
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.text import Text
from PIL import Image
from support import cli, seeded, stored_surface
from torch import nn

from landscape_service import JobError, analyze, export, open_landscape, plot, save_plot, sweep
from landscape_service.core.space import Space


def study(y, **options):
    models = {"SGD": seeded(nets.mlp, 1), "SAM": seeded(nets.mlp, 2)}
    data = {"a": nets.batches(), "b": nets.batches(seed=1), "train": nets.batches(seed=2)}
    return sweep(
        models,
        data,
        nn.CrossEntropyLoss(),
        x=(-2, 2, 7),
        y=y,
        matrix={"space.seed": [0, 1, 2]},
        **options,
    )


@pytest.fixture(scope="module")
def lines():
    return study(None)


@pytest.fixture(scope="module")
def planes(tmp_path_factory):
    return study((-1, 1, 5), output=tmp_path_factory.mktemp("study") / "planes.zarr")


def words(figure):
    return " ".join(texts(figure)).replace("\n", " ")


def test_lines_have_a_colour_for_each_model_and_a_band_over_seeds(lines):
    figure = plot(lines, metric="a_loss", relative=True)
    (axes,), (legend,) = figure.axes, figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["SGD", "SAM"]
    assert len({line.get_color() for line in axes.lines}) == 2
    above = (lines.a_loss - lines.a_loss.sel(x=0)).sel(model="SAM")
    np.testing.assert_allclose(axes.lines[1].get_ydata(), above.mean("seed"))
    edge = axes.collections[1].get_paths()[0].vertices[:, 1]
    assert (edge.min(), edge.max()) == (above.min(), above.max())


@pytest.mark.heavy
def test_planes_share_a_scale_and_nothing_is_clipped_or_overlaps(planes):
    figure = plot(planes, kind="heatmap", title="Six planes")
    panels = figure.axes[:6]
    assert panels[0].get_subplotspec().get_geometry()[:2] == (2, 3)
    assert len({panel.collections[0].get_clim() for panel in panels}) == len(figure.legends) == 1
    assert {panel.get_aspect() for panel in panels} == {1}
    FigureCanvasAgg(figure).draw()
    labels = [t for p in panels for t in (p.title, p.xaxis.label, p.yaxis.label) if t.get_text()]
    boxes = [
        each.get_window_extent() for each in (*labels, *figure.texts, *figure.legends, *panels)
    ]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_a_dimension_is_chosen_or_averaged(planes):
    figure = plot(
        planes,
        kind="heatmap",
        select={"model": "SAM"},
        mean="seed",
        metric="mean_loss",
        scale="linear",
    )
    expected = ((planes.a_loss + planes.b_loss) / 2).sel(model="SAM").mean("seed")
    np.testing.assert_allclose(figure.axes[0].collections[0].get_array(), expected.T)
    assert "The mean over 3 values of seed" in words(figure)
    assert {"one", "two"} <= texts(plot(planes, mean="seed", labels=["one", "two"], cmap="magma"))
    with pytest.raises(JobError, match="It has: SGD, SAM"):
        plot(planes, select={"model": "Adam"})


def test_an_accuracy_never_gets_a_log_scale_by_itself(tmp_path):
    result = stored_surface(tmp_path / "a", tilted, test_accuracy=lambda x, y: np.exp(4 * x - 4))
    assert not isinstance(colour_bar(plot(result, metric="test_accuracy")).norm, LogNorm)


def test_the_table_has_the_mean_and_spread_over_seeds(planes):
    row = analyze(planes, "b_loss")["rows"][1]
    lowest = planes.b_loss.sel(model="SAM").min(["x", "y"]).values
    assert (row["labels"], row["seeds"]) == ({"model": "SAM"}, 3)
    assert row["figures"]["best"] == pytest.approx(
        {"mean": lowest.mean(), "spread": lowest.std(ddof=1)}
    )
    assert cli("analyze", planes.encoding["source"]).stdout.count("measured") == 2


@pytest.mark.heavy
def test_a_film_has_a_frame_for_each_value(planes, lines, tmp_path):
    options = ["--along", "seed", "--select", "model=SGD"]
    assert cli("plot", planes.encoding["source"], "-o", tmp_path / "a.gif", *options).exit_code == 0
    save_plot(lines, tmp_path / "b.gif")
    with Image.open(tmp_path / "a.gif") as first, Image.open(tmp_path / "b.gif") as second:
        assert (first.n_frames, second.n_frames) == (3, 2)


def test_a_matrix_is_exported_with_its_labels(planes, tmp_path):
    export(planes, tmp_path / "a.csv")
    export(planes, tmp_path / "a.npz")
    table = pd.read_csv(tmp_path / "a.csv").set_index(["model", "seed", "x", "y"])
    np.testing.assert_allclose(table.b_loss, planes.b_loss.values.ravel())
    with np.load(tmp_path / "a.npz") as arrays:
        np.testing.assert_array_equal(arrays["b_loss"], planes.b_loss)
        assert arrays["model"].tolist() == ["SGD", "SAM"]
    assert "Heights show" in export(planes, tmp_path / "a.stl", select={"model": "SGD", "seed": 0})


def edited(a, _):
    a["test_loss"] *= 2
    return a


DERIVED = {
    "a difference": lambda a, b: a - b,
    "a mean of two": lambda a, b: (a + b) / 2,
    "a mean over a dimension": lambda a, b: xr.concat([a, b], "run").mean("run"),
    "an array": lambda a, b: np.log(a.test_loss) - b.test_loss,
    "a new variable": lambda a, b: a.assign(test_loss=a.test_loss * b.test_loss),
    "an edit in place": edited,
    "an array of one's own": lambda a, b: xr.DataArray(
        a.test_loss.values, {"x": a.x.values, "y": a.y.values}
    ),
}


@pytest.mark.parametrize("name", DERIVED)
def test_derived_values_work_and_never_pass_for_measurements(name, tmp_path):
    a, b = (
        stored_surface(tmp_path / k, f, (-1, 1, 9), (-1, 1, 7))
        for k, f in (("a", tilted), ("b", np.hypot))
    )
    derived = DERIVED[name](a, b)
    values = derived if isinstance(derived, xr.DataArray) else derived.test_loss
    assert "not measurements" in words(plot(derived))
    found = analyze(derived)
    assert (found["basis"], found["minima"][0]["measured"]) == ("derived", False)
    assert found["minima"][0]["value"] == pytest.approx(values.min())
    assert "not measured" in export(derived, tmp_path / "a.csv")
    assert "evaluated" not in pd.read_csv(tmp_path / "a.csv")
    save_plot(derived, tmp_path / "a.html")


def test_a_selection_is_still_measured(tmp_path, planes):
    space = Space("random", ["first", "second"], [0, 0])
    result = stored_surface(tmp_path / "a", tilted, (-1, 1, 101), (-1, 1, 81), space=space)
    result["gap"] = result.test_loss - 1
    parts = result, result.test_loss, result.isel(x=slice(90, 9, -2)), xr.open_zarr(tmp_path / "a")
    for part in (*parts, planes.sel(model="SGD", seed=1), planes.a_loss.isel(model=1, seed=0, y=0)):
        assert analyze(part)["basis"] == "measured"
    assert plot(planes.a_loss.mean(["model", "seed"])).axes[0].get_aspect() == 1
    assert analyze(result, "gap")["basis"] == "derived"
    axes = plot(result.sel(x=1)).axes[0]
    assert axes.get_xlabel() == "second"
    np.testing.assert_allclose(axes.lines[0].get_ydata(), tilted(1, result.y))
    open_landscape(tmp_path / "a").to_zarr(tmp_path / "copy", consolidated=False)


@pytest.mark.heavy
def test_a_difference_of_estimates_claims_no_audit():
    data = nets.batches()[:1]
    a, b = (
        sweep(
            seeded(nets.mlp, s),
            data,
            nn.CrossEntropyLoss(),
            x=(-1, 1, 2001),
            y=None,
            tolerance=0.01,
        )
        for s in (1, 2)
    )
    assert "audited" in words(plot(a.data_loss_estimate))
    figure = plot(a - b)
    assert "audited" not in words(figure)
    assert any("from estimates" in text.get_text() for text in figure.findobj(Text))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "grid", [{"y": (-1, 1, 3)}, {"y": None}, {"x": None, "y": None, "curvature": {}}]
)
def test_36_members_have_labels_that_do_not_overlap(grid):
    line = sweep(
        seeded(nets.mlp), nets.batches(), nn.CrossEntropyLoss(), **{"x": (-1, 1, 3)} | grid
    )
    names = [f"adamw with warm-up, width {width}" for width in range(36)]
    figure = plot(line.expand_dims(model=names))
    FigureCanvasAgg(figure).draw()
    named = [t for t in figure.findobj(Text) if "adamw" in t.get_text() and t.get_visible()]
    boxes = [text.get_window_extent() for text in named]
    assert len(boxes) == 36
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_a_mean_of_lines_has_a_band_over_all_its_members(lines):
    axes = plot(lines, metric="a_loss", mean="model").axes[0]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), lines.a_loss.mean(["model", "seed"]))
    edge = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (edge.min(), edge.max()) == (lines.a_loss.min(), lines.a_loss.max())


def test_a_density_states_its_bandwidth_and_its_error():
    model = nn.Sequential(nets.mlp(), nn.Linear(3, 100), nn.Tanh(), nn.Linear(100, 3))
    curvature = {"density": True}
    report = sweep(
        model, nets.batches()[:1], nn.CrossEntropyLoss(), x=None, y=None, curvature=curvature
    )
    figure = plot(report)
    assert f"bandwidth {report.data_density.attrs['bandwidth']:.2g}" in words(figure)
    edge = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert edge.max() == (report.data_density + report.data_density_error).max()
    assert edge.max() > report.data_density.max()


def test_a_slice_keeps_its_axis_and_has_a_centre_only_if_it_passes_through_it(planes, tmp_path):
    plane = planes.sel(model="SGD", seed=0)
    column = analyze(plane.sel(x=0))
    assert column["centre"]["value"] == plane.a_loss.sel(x=0, y=0)
    assert "y" in column["best"]
    assert analyze(plane.isel(y=0))["centre"] is None
    export(plane.isel(x=0), tmp_path / "a.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv").y, plane.y)
    with pytest.raises(JobError, match="no point"):
        plot(plane.sel(x=slice(5, 6)))


def test_results_can_be_joined_along_a_new_dimension(lines):
    joined = xr.concat([lines.a_loss.sel(model=name) for name in ("SGD", "SAM")], "optimiser")
    rows = analyze(joined)["rows"]
    assert rows[1]["figures"]["centre"]["mean"] == pytest.approx(joined[1].sel(x=0).mean().item())
