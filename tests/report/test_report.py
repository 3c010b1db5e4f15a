"""Plots, the page and exports, each read back by something other than what wrote it."""

import csv
from functools import partial

import numpy as np
import pytest
import trimesh
from figures import colour_bar, texts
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


def test_the_page_works_offline_in_a_browser(browser, surface, store, tmp_path):
    space = Space("pca", [AWKWARD, "b"], [0, 0], [{"name": AWKWARD, "x": 0.5, "y": 0.5}])
    surface(tilted, (-1, 1, 9), (0, 1, 5), space=space, test_accuracy=lambda x, y: (x + 1) / 2)
    cli("plot", store, "-o", tmp_path / "a.html", "--title", AWKWARD)
    errors, requests = [], []
    page = browser.new_context(offline=True).new_page()
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "a.html").as_uri())
    page.wait_for_selector("#plot .gl-container canvas")
    assert page.title() == page.inner_text("h1") == AWKWARD
    page.select_option("#kind", "contour")
    page.wait_for_selector("#plot .contour")
    assert page.text_content(".xtitle") == AWKWARD

    def hover(x, y):
        box = page.locator(".nsewdrag").bounding_box()
        page.mouse.move(0, 0)
        page.wait_for_selector(".hovertext", state="detached")
        page.wait_for_timeout(200)
        page.mouse.move(box["x"] + box["width"] * (x + 1) / 2, box["y"] + box["height"] * (1 - y))
        page.wait_for_selector(".hovertext")
        return float(page.locator(".hovertext tspan").last.text_content())

    assert hover(-0.5, 0.75) == pytest.approx(tilted(-0.5, 0.75))
    page.set_checked("#log", True)
    assert hover(0.25, 0.25) == pytest.approx(tilted(0.25, 0.25))
    page.select_option("#metric", "test_accuracy")
    assert hover(-0.5, 0.75) == 0.25
    assert not errors
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [
        (tmp_path / "a.html").as_uri()
    ]


@pytest.mark.heavy
def test_the_page_stays_small_and_says_when_it_is_downsampled(surface, store, tmp_path):
    surface(tilted, (-1, 1, 700), (-1, 1, 700), **{f"test_{n}": tilted for n in range(12)})
    cli("plot", store, "-o", tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 15e6
    assert "Downsampled from 700 x 700" in (tmp_path / "a.html").read_text()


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
