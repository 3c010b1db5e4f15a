"""Plots, the page and exports, each read back by something other than what wrote it."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import trimesh
from figures import colour_bar, texts
from hypothesis import given
from hypothesis import strategies as st
from known_surfaces import tilted
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.image import imread
from support import axis, cli, stored_surface, surface_job
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLStructuredGridReader

from landscape_service import export, plot
from landscape_service.core.space import Space
from landscape_service.report.style import Range

AWKWARD = r"</script><b>a_b $\frac$ & $c"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def surface(store):
    return partial(stored_surface, store)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "function",
    [
        tilted,
        lambda x, y: 0,
        lambda x, y: -5 - x,
        lambda x, y: np.log(x * y),
        lambda x, y: np.nan,
        lambda x, y: np.exp(700 * x),
    ],
    ids=["plain", "constant", "negative", "partly NaN", "all NaN", "huge"],
)
def test_any_surface_plots(surface, store, tmp_path, function):
    surface(function, (-1, 1, 11), (-1, 1, 7))
    stored_surface(line := tmp_path / "line", lambda x: function(x, 1), (-1, 1, 11), None)
    for source, kind in [
        (store, "contour"),
        (store, "heatmap"),
        (store, "surface"),
        (line, "contour"),
    ]:
        assert (
            cli("plot", source, "-o", tmp_path / "a.png", "--kind", kind, "--size", 4, 3).exit_code
            == 0
        )
        assert imread(tmp_path / "a.png").std() > 0.05
    assert cli("plot", store, line, "-o", tmp_path / "a.html").exit_code == 0


@pytest.mark.parametrize(("ending", "start"), [("pdf", b"%PDF"), ("SVG", b"<?xml")])
def test_titles_and_names_stay_text(surface, store, tmp_path, ending, start):
    marks = [{"name": AWKWARD, "x": 0, "y": 0}]
    result = surface(
        tilted, space=Space("pca", [AWKWARD, "_b"], [0, 0], marks, {"trajectory": [[0, 0], [1, 1]]})
    )
    assert cli("plot", store, "-o", tmp_path / f"a.{ending}", "--title", AWKWARD).exit_code == 0
    assert (tmp_path / f"a.{ending}").read_bytes().startswith(start)
    assert {AWKWARD, "_b", "trajectory"} <= texts(plot(result, title=AWKWARD))


def test_cells_are_drawn_where_they_belong_and_gaps_look_different(surface):
    where = np.ones((4, 3), dtype=bool)
    where[0, 2] = False
    result = surface(
        lambda x, y: np.where((x == 3) & (y == 2), np.inf, x), (0, 3, 4), (0, 2, 3), where
    )
    axes = Figure().add_subplot()
    figure = plot(result, axes, kind="heatmap", measured_only=True, marks=False)
    assert {"not measured", "NaN or infinite"} <= texts(figure)
    axes.get_legend().remove()
    (canvas := FigureCanvasAgg(figure)).draw()

    def colour(x, y):
        column, row = axes.transData.transform((x, y)).astype(int)
        return tuple(np.asarray(canvas.buffer_rgba())[-row, column, :3])

    assert colour(0.2, 0.2) == (68, 1, 84)  # The two ends of viridis.
    assert colour(2.8, 0.2) == (253, 231, 37)
    assert (
        len(
            {
                colour(0.2, 1.8),
                colour(2.8, 1.8),
                colour(0.2, 0.2),
                colour(2.8, 0.2),
                (255, 255, 255),
            }
        )
        == 5
    )


def test_the_scale_suits_the_range_and_ignores_an_outlier(surface, tmp_path):
    wide = stored_surface(tmp_path / "wide", lambda x, y: np.exp(5 * x))
    assert isinstance(colour_bar(plot(wide)).norm, LogNorm)
    spiked = surface(lambda x, y: np.where((x == 1) & (y == 1), 1e30, 3 + x))
    bar = colour_bar(plot(spiked, kind="heatmap"))
    assert not isinstance(bar.norm, LogNorm)
    assert (bar.norm.vmin, bar.norm.vmax, bar.extend) == (2, pytest.approx(4, abs=0.1), "max")
    both = plot([wide, spiked], kind="heatmap", scale="linear", vmax=9)
    assert {axes.collections[0].get_clim() for axes in both.axes[:2]} == {(np.exp(-5), 9)}


def test_an_unfinished_store_says_what_is_shown(surface):
    where = np.zeros((129, 129), dtype=bool)
    where[::16, ::16] = True
    figure = plot(surface(tilted, (-1, 1, 129), (-1, 1, 129), where))
    assert "finest complete level, 9 x 9" in " ".join(texts(figure)).replace("\n", " ")
    assert figure.axes[0].get_xlim() == (-1, 1)


def test_an_estimate_says_so(folder):
    result = folder.run(
        surface_job(), grid={"x": axis(-1, 1, 257), "y": axis(-1, 1, 257), "tolerance": 0.01}
    )
    figure = plot(result, show_measured=True)
    assert any(
        f"passes over the data, with {result.evaluated.mean():.2%}" in text
        and "audited error" in text
        for text in (text.replace("\n", " ") for text in texts(figure))
    )
    dots = next(line for line in figure.axes[0].lines if line.get_label() == "measured")
    assert len(dots.get_xdata()) == result.evaluated.sum()


def test_lines_show_loss_and_accuracy_and_overlay(surface, tmp_path):
    first = surface(np.cosh, y=None, test_accuracy=np.cos)
    loss_axes, accuracy_axes = plot(first).axes
    np.testing.assert_array_equal(loss_axes.lines[0].get_ydata(), np.cosh(first.x))
    np.testing.assert_array_equal(accuracy_axes.lines[0].get_ydata(), np.cos(first.x))
    second = stored_surface(tmp_path / "_other.zarr", np.exp, y=None)
    assert {"out: test_loss", "_other: test_loss"} <= texts(plot([first, second]))


@pytest.mark.parametrize("command", ["plot", "export", "analyze"])
def test_bad_input_is_explained(surface, store, tmp_path, command):
    def message(source, *options):
        file = {"plot": ["-o", tmp_path / "a.png"], "export": ["-o", tmp_path / "a.csv"]}.get(
            command, []
        )
        result = cli(command, source, *file, *options)
        assert result.exit_code == 2
        return result.stderr

    surface(tilted, test_accuracy=tilted)
    stored_surface(tmp_path / "empty", tilted, where=np.zeros((101, 81)))
    assert "test_loss, test_accuracy" in message(store, "--metric", "test_los")
    assert "nothing measured yet" in message(tmp_path / "empty")
    for path in (tmp_path, tmp_path / "absent", store / "zarr.json"):
        assert "not a landscape store" in message(path)
    if command != "analyze":
        assert (
            ".png, .pdf, .svg, .html" if command == "plot" else ".csv, .npz, .vts, .stl"
        ) in message(store, "-o", "a.doc")


def test_a_failed_write_leaves_the_old_file(surface, store, tmp_path, monkeypatch):
    def fail(figure, path, **_):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    surface(tilted)
    (tmp_path / "a.png").write_text("old")
    monkeypatch.setattr(Figure, "savefig", fail)
    result = cli("plot", store, "-o", tmp_path / "a.png")
    assert (result.exit_code, (tmp_path / "a.png").read_text()) == (1, "old")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "out.zarr"]


class TestFigures:
    """What a figure needs before it can stand in a paper."""

    @pytest.mark.parametrize("kind", ["contour", "heatmap"])
    @pytest.mark.parametrize("steepness", [1.7, 3, 20])
    def test_log_ticks_are_round(self, surface, kind, steepness):
        result = surface(lambda x, y: 8.1 * np.exp(steepness * (x + 1)))
        ticks = colour_bar(plot(result, kind=kind)).get_ticks()
        assert len(ticks) >= 4
        assert {f"{tick:.3e}"[:5] for tick in ticks} <= {f"{n:.3f}" for n in (1, 1.5, 2, 3, 5, 7)}

    @given(st.floats(-30, 30), st.floats(1e-6, 40), st.integers(2, 200), st.booleans())
    def test_levels_ascend_and_cover_their_range(self, start, length, count, log):
        low, high = (10**start, 10 ** (start + length)) if log else (start, start + length)
        levels = Range(low, high, log, (False, False)).levels(count)
        assert (np.diff(levels) > 0).all()
        inner_low, inner_high = Range(low, high, log, (False, False)).around(-1e-3)
        assert levels[0] <= inner_low < inner_high <= levels[-1]
        assert levels[0] > 0 or not log

    def test_a_coarse_grid_shows_its_points(self, surface, tmp_path):
        (dots,) = plot(surface(tilted, (-1, 1, 9), (-1, 1, 15)), marks=False).axes[0].lines
        assert len(dots.get_xdata()) == 9 * 15
        assert not plot(stored_surface(tmp_path / "dense", tilted), marks=False).axes[0].lines
        line = stored_surface(tmp_path / "line", np.cosh, (-1, 1, 15), None)
        assert plot(line).axes[0].lines[0].get_marker() == "o"

    def test_a_narrow_plane_is_stretched_and_says_so(self, surface):
        space = Space("pca", ["first", "second"], [0, 0], isometric=True)
        figure = plot(surface(tilted, (-7, 7, 31), (-1, 1, 31), space=space))
        FigureCanvasAgg(figure).draw()
        box = figure.axes[0].get_window_extent()
        assert 0.5 < box.height / box.width < 2
        assert "The axes have different scales" in texts(figure)

    def test_guides_have_labels(self, surface, tmp_path):
        line = surface(np.cosh, y=None)
        figure = plot(line, guides={"2 / rate": 4})
        assert "2 / rate" in texts(figure)
        assert figure.axes[0].get_ylim()[1] > 4
        assert "chance" in texts(plot(stored_surface(tmp_path / "b", tilted), guides={"chance": 4}))
        guided = partial(cli, "plot", line.encoding["source"], "-o", tmp_path / "a.svg", "--guide")
        assert guided("4=2 / rate").exit_code == 0
        assert "2 / rate" in (tmp_path / "a.svg").read_text()
        assert guided("high").exit_code == guided("nan").exit_code == 2

    def test_each_panel_of_a_merge_has_its_own_scale_and_a_whole_mark(self, surface):
        tasks = {
            "a_accuracy": lambda x, y: 0.5 + 0.4 * x,
            "b_accuracy": lambda x, y: 0.5 - 0.39 * x,
        }
        result = surface(tilted, space=Space("merge", ["a", "b"], [0, 0]), **tasks)
        result.attrs |= {"losses": "[]", "better": json.dumps(dict.fromkeys(tasks, "higher"))}
        mean = plot(result, kind="heatmap").axes[2]
        assert mean.collections[0].get_clim() == pytest.approx((0.495, 0.505))
        (best,) = (line for line in mean.lines if line.get_label() == "best")
        assert (best.get_xdata(), best.get_clip_on()) == (1, False)


class TestExports:
    @pytest.fixture
    def result(self, surface):
        where = np.ones((7, 4), dtype=bool)
        where[3, 1] = False
        return surface(tilted, (-1, 2, 7), (0, 1, 4), where, **{"=cmd": lambda x, y: np.nan})

    def test_csv(self, result, tmp_path, monkeypatch):
        monkeypatch.setattr("landscape_service.report.exports._CSV_BAND_POINTS", 8)
        export(result, tmp_path / "a.csv")
        with (tmp_path / "a.csv").open() as file:
            header, *rows = csv.reader(file)
        assert header == ["x", "y", "test_loss", "'=cmd", "evaluated"]
        assert len(rows) == 28
        for x, y, loss, _, evaluated in rows:
            assert (
                (evaluated == "False") == (loss == "nan") == ((float(x), float(y)) == (0.5, 1 / 3))
            )
            assert loss == "nan" or float(loss) == tilted(float(x), float(y))

    def test_npz(self, result, tmp_path):
        export(result, tmp_path / "a.npz")
        with np.load(tmp_path / "a.npz") as found:
            expected = np.where(found["evaluated"], tilted(found["x"][:, None], found["y"]), np.nan)
            np.testing.assert_array_equal(found["test_loss"], expected)

    def test_vts(self, surface, tmp_path):
        export(surface(tilted, (-1, 2, 7), (0, 1, 4)), tmp_path / "a.vts")
        reader = vtkXMLStructuredGridReader()
        reader.SetFileName(str(tmp_path / "a.vts"))
        reader.Update()
        x, y, z = vtk_to_numpy(reader.GetOutput().GetPoints().GetData()).T
        loss = vtk_to_numpy(reader.GetOutput().GetPointData().GetArray("test_loss"))
        assert reader.GetOutput().GetExtent() == (0, 6, 0, 3, 0, 0)
        np.testing.assert_array_equal(loss, tilted(x, y))
        assert np.corrcoef(z, loss)[0, 1] == pytest.approx(1)

    def test_stl(self, surface, tmp_path):
        result = surface(
            lambda x, y: np.where((x == 0) & (y == 1), np.nan, tilted(x, y)), (-1, 2, 7), (0, 1, 4)
        )
        export(result, tmp_path / "a.stl")
        solid = trimesh.load(tmp_path / "a.stl")
        assert solid.is_watertight
        assert solid.is_volume
        np.testing.assert_allclose(solid.extents, [100, 100 / 3, 43], rtol=1e-6)
        x, y, z = solid.vertices[(solid.vertices[:, 2] > 0) & (solid.vertices[:, 1] < 33)].T
        assert np.corrcoef(z, tilted(x * 0.03 - 1, y * 0.03))[0, 1] == pytest.approx(1)
