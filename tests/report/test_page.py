"""The interactive page, tried in Chromium with no network, and compared with its stores."""

import itertools
import re
import shlex

import nets
import numpy as np
import pytest
import xarray as xr
from known_surfaces import tilted
from PIL import Image
from support import CLASSIFIER, axis, cli, seeded, stored_surface, surface_job
from torch import nn

from landscape_service import JobError, save_plot, sweep
from landscape_service.core.space import Space

AWKWARD = r"</script><b>a_b $\frac$ & $c"
TRAJECTORY = Space(
    "pca",
    [AWKWARD, "b"],
    [0, 0],
    [
        {"name": "a checkpoint with a rather long name", "x": -0.5, "y": 0.25},
        {"name": AWKWARD, "x": 0.5, "y": 0.5},
    ],
    {"trajectory": [[-0.5, 0.25], [0.5, 0.5]]},
    facts={"explained_variance": [1 / 3, 1 / 7]},
)


class Reader:
    """Someone with a page in front of them."""

    def __init__(self, browser, folder):
        self.page = browser.new_context(offline=True).new_page()
        self.file = folder / "page.html"
        self.faults, self.requests = [], []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("console", lambda line: line.type == "error" and self.faults.append(line))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def open(self, results, **options):
        save_plot(results, self.file, **options)
        self.page.goto(self.file.as_uri())
        self.wait()

    def wait(self):
        self.page.wait_for_timeout(60)  # For plotly to pass an event on.
        self.page.wait_for_selector("#plot[aria-busy=false]")

    def choose(self, menu, option):
        self.page.select_option(f"#{menu}", option)
        self.wait()

    def slide(self, name, position):
        self.page.fill(f"input[name={name}]", str(position))
        self.wait()

    def plot(self, expression):
        return self.page.evaluate(f"(plot => {expression})(document.getElementById('plot'))")

    def text(self, selector="#plot"):
        return self.page.text_content(selector)

    def legend(self):
        return self.page.locator("#plot .legendtext").all_text_contents()

    def pixel(self, x, y):
        """Where a point of a flat picture is on the screen."""
        box = self.page.locator("#plot .nsewdrag").bounding_box()
        (left, right), (bottom, top) = self.plot(
            "[plot.layout.xaxis.range, plot.layout.yaxis.range]"
        )
        across, down = (x - left) / (right - left), (top - y) / (top - bottom)
        return box["x"] + box["width"] * across, box["y"] + box["height"] * down

    def label_at(self, *pixel):
        """The lines of the hover label, once the mouse has come to rest at this pixel."""
        self.page.mouse.move(pixel[0] - 1, pixel[1])
        self.page.wait_for_timeout(120)
        self.page.mouse.move(*pixel)
        self.page.wait_for_timeout(120)
        self.page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        return self.page.locator("#plot .hovertext tspan.line").all_text_contents()

    def hover(self, *pixel):
        """The x, y, value and basis that the hover label gives."""
        *numbers, basis = self.label_at(*pixel)[-4:]
        return *(float(line.partition(" = ")[2]) for line in numbers), basis

    def value(self, x, y):
        return self.hover(*self.pixel(x, y))[2]

    def zoom(self, corner, opposite):
        self.drag(self.pixel(*corner), self.pixel(*opposite))

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up()
        self.wait()


@pytest.fixture
def reader(browser, tmp_path):
    someone = Reader(browser, tmp_path)
    yield someone
    someone.page.context.close()
    assert not someone.faults
    assert all(url.startswith(("file:", "data:", "blob:")) for url in someone.requests)


@pytest.fixture
def oblong(tmp_path):
    """A plane of 9 x 5 points, with a trajectory."""
    accuracy = {"test_accuracy": lambda x, y: (x + 2) / 4}
    return stored_surface(
        tmp_path / "oblong.zarr", tilted, (-1, 1, 9), (0, 1, 5), space=TRAJECTORY, **accuracy
    )


def test_hover_gives_the_stores_value_in_each_view(reader, oblong):
    reader.open(oblong, title=AWKWARD)
    assert reader.page.title() == reader.text("h1") == reader.text("#plot .xtitle") == AWKWARD
    assert reader.hover(*reader.pixel(-0.5, 0.75)) == (-0.5, 0.75, tilted(-0.5, 0.75), "measured")
    reader.page.check("#log")
    reader.choose("kind", "heatmap")
    assert reader.value(0.75, 0.25) == tilted(0.75, 0.25)
    assert "0.333333, 0.142857" in reader.text("#facts")
    buttons = reader.page.locator(".modebar-btn").evaluate_all(
        "all => all.map(b => b.dataset.title)"
    )
    assert buttons
    assert not re.search("cloud|share|studio", " ".join(buttons), re.IGNORECASE)
    assert len(reader.requests) == 1

    reader.open(oblong, kind="surface", marks=False)
    box = reader.page.locator("#plot").bounding_box()
    middle = box["x"] + 0.45 * box["width"], box["y"] + 0.5 * box["height"]
    found = {reader.hover(middle[0] + step, middle[1] + step / 9) for step in (-90, -30, 40, 90)}
    assert len(found) >= 3
    for x, y, value, _ in found:
        assert value == pytest.approx(oblong.test_loss.sel(x=x, y=y).item())


def test_marks_stand_above_the_surface_and_the_camera_is_kept(reader, oblong):
    reader.open(oblong, kind="surface")
    assert reader.legend() == ["trajectory", "checkpoints"]
    path, points = reader.plot("plot.data.filter(trace => trace.showlegend)")
    heights = oblong.test_loss.interp(x=xr.DataArray(path["x"]), y=xr.DataArray(path["y"]))
    assert (path["z"] > heights).all()
    assert min(points["z"]) > oblong.test_loss.max()
    assert points["hovertext"][0].startswith("a checkpoint with a rather long name<br>")

    camera = "plot._fullLayout.scene._scene.getCamera().eye"
    opening = reader.plot(camera)
    reader.page.mouse.move(400, 400)
    reader.page.mouse.wheel(0, -300)
    reader.page.wait_for_timeout(700)
    zoomed = reader.plot(camera)
    assert zoomed != pytest.approx(opening)
    reader.choose("metric", "test_accuracy")
    assert reader.plot(camera) == pytest.approx(zoomed)
    reader.drag((400, 400), (440, 410))
    assert reader.page.is_hidden("#cut-x")  # Turning it is no click.
    reader.label_at(400, 400)
    reader.page.mouse.click(400, 400, delay=400)
    reader.page.wait_for_selector("#cut-x")


def test_a_megapixel_is_whole_and_a_zoom_rescales_it(reader, tmp_path):
    noise = np.random.default_rng(0).normal
    others = {name: lambda x, y: noise(size=len(x)) for name in "abc"}
    side = -1, 1, 1025
    result = stored_surface(tmp_path / "large", tilted, side, side, **others)
    reader.open(result)
    assert reader.file.stat().st_size < 15e6
    reader.zoom((0.2, 0.4), (0.3, 0.5))
    limits = reader.plot("[plot.data[0].zmin, plot.data[0].zmax]")
    assert limits == pytest.approx([tilted(0.2, 0.4), tilted(0.3, 0.5)], rel=0.02)
    assert reader.plot("plot.data[1].contours.size") < 0.1
    reader.page.click(".modebar-btn[data-title=Pan]")
    reader.choose("metric", "a")  # The zoom is kept, so single points can be told apart.
    assert reader.plot("plot.layout.dragmode") == "pan"
    for i, j in [(641, 731), (642, 731), (643, 750)]:
        point = result.isel(x=i, y=j)
        x, y, value, _ = reader.hover(*reader.pixel(point.x.item(), point.y.item()))
        assert (x, y) == pytest.approx((point.x.item(), point.y.item()), abs=1e-6)
        assert value == pytest.approx(point.a.item(), rel=1e-3)


@pytest.mark.heavy
def test_a_page_of_too_many_values_stays_small_and_says_so(tmp_path):
    side = -1, 1, 700
    result = stored_surface(
        tmp_path / "a", tilted, side, side, **{f"m{n}": tilted for n in range(9)}
    )
    save_plot(result, tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 15e6
    assert "Downsampled from 700 x 700" in (tmp_path / "a.html").read_text()


def test_sliders_reach_every_result_and_the_controls_match_after_going_back(reader, oblong):
    grid = {"x": (-1, 1, 9), "y": (0, 1, 5), "matrix": {"space.seed": [4, 5]}}
    matrix = sweep(seeded(nets.mlp), {"test": nets.batches()}, nn.CrossEntropyLoss(), **grid)
    reader.open({"matrix": matrix, "single": oblong}, title="Study", scale="linear", marks=False)
    reader.zoom((-0.6, 0.2), (0.6, 0.8))
    reader.slide("seed", 1)
    assert reader.text("h1") == "Study: matrix, seed = 5, test_loss"
    assert reader.page.locator("output").all_text_contents() == ["matrix", "5"]
    assert reader.plot("plot.layout.xaxis.range") == pytest.approx([-0.6, 0.6], abs=0.01)
    stored = matrix.test_loss.sel(seed=5, x=0.25, y=0.5).item()
    assert reader.value(0.25, 0.5) == pytest.approx(stored)
    reader.slide("result", 1)
    assert reader.value(0.25, 0.5) == tilted(0.25, 0.5)
    assert reader.page.is_disabled("input[name=seed]")
    reader.slide("result", 0)
    reader.page.check("#log")
    reader.choose("metric", "test_accuracy")
    assert reader.text("h1") == "Study: matrix, seed = 5, test_accuracy"
    assert "(log scale)" in reader.text()

    reader.page.goto("about:blank")
    reader.page.go_back()
    reader.wait()
    seed = (4, 5)[int(reader.page.input_value("input[name=seed]"))]
    assert (
        reader.text("h1") == f"Study: matrix, seed = {seed}, {reader.page.input_value('#metric')}"
    )
    assert reader.page.is_checked("#log") == ("(log scale)" in reader.text())


def test_what_is_cut_off_or_not_finite_is_shown_as_such_on_a_narrow_screen(reader, tmp_path):
    result = stored_surface(tmp_path / "a", lambda x, y: np.where(x < -0.5, np.nan, np.exp(9 * y)))
    reader.page.set_viewport_size({"width": 390, "height": 800})
    reader.open(result, vmax=50, scale="linear", levels=5, guides={"chance": 9}, ylabel="upwards")
    assert "Values above 50 are cut off" in reader.text("#remark")
    assert "> 50" in reader.text("#plot .colorbar")
    assert reader.value(0.5, 0.75) == pytest.approx(np.exp(9 * 0.75))
    assert reader.legend() == ["chance", "NaN or infinite"]
    assert reader.plot("plot.data[1].contours.size") == 10
    assert reader.text("#plot .ytitle") == "upwards"

    assert reader.page.evaluate("document.documentElement.scrollWidth") == 390
    parts = ["#controls", *(f"#plot .{p}" for p in ("gtitle", "nsewdrag", "xtitle", "legend"))]
    boxes = [reader.page.locator(part).bounding_box() for part in parts]
    assert all(0 <= box["x"] <= box["x"] + box["width"] <= 390 for box in boxes)
    assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(boxes))


@pytest.mark.parametrize("kind", ["contour", "surface"])
def test_a_plane_with_no_number_has_no_colour_bar(reader, tmp_path, kind):
    reader.open(stored_surface(tmp_path / "a", lambda x, y: np.nan * (x + y)), kind=kind)
    assert reader.legend() == ["NaN or infinite"]
    assert not reader.page.locator("#plot .colorbar").count()


def test_an_estimate_says_so_on_hover_and_in_a_saved_picture(reader, folder):
    grid = {"x": axis(-1, 1, 129), "y": axis(-1, 1, 129), "tolerance": 0.01}
    result = folder.run(surface_job(), grid=grid)
    reader.open(result, show_measured=True, marks=False, title="Refined")
    assert reader.plot("plot.data.at(-1).x.length") == result.evaluated.sum()
    for is_measured, word in [(True, "measured"), (False, "estimated")]:
        i, j = 9 + np.argwhere(result.evaluated.values[9:, 9:] == is_measured)[0]
        assert reader.hover(*reader.pixel(result.x[i].item(), result.y[j].item()))[3] == word
    drawn = reader.plot("Plotly.toImage(plot, {format: 'svg'}).then(decodeURIComponent)")
    assert "Refined" in drawn
    assert "Estimated in" in drawn
    with reader.page.expect_download() as download:
        reader.page.click(".modebar-btn[data-title^=Download]")
    with Image.open(download.value.path()) as picture:
        assert picture.width > 2000


def test_a_click_shows_the_cuts_and_a_command_that_saves_that_point(reader, folder, monkeypatch):
    monkeypatch.chdir(folder.path)
    result = folder.run(CLASSIFIER, output="it's mine.zarr", matrix={"space": {"seed": [0, 1]}})
    reader.open(result, marks=False)
    reader.slide("seed", 1)
    reader.label_at(*reader.pixel(-0.9, 0.75))
    reader.page.mouse.click(*reader.pixel(-0.9, 0.75))
    reader.page.wait_for_selector("#cut-y .scatterlayer")
    plane = result.test_loss.sel(seed=1)
    for name, stored in [("x", plane.sel(y=0.75)), ("y", plane.sel(x=-1))]:
        cut = reader.page.evaluate(f"document.getElementById('cut-{name}').data[0].y")
        np.testing.assert_allclose(cut, stored, rtol=1e-7)
    program, *words = shlex.split(reader.text("#command"))
    assert (program, words[1]) == ("landscape", "it's mine.zarr")
    assert f"{plane.sel(x=-1, y=0.75).item():.5g}"[:-1] in cli(*words).stdout


def test_lines_keep_their_zoom_and_list_the_facts_of_those_in_view(reader, tmp_path):
    def line(name, function):
        space = Space("random", ["x"], [0], facts={"owner": f"of {name}"})
        return stored_surface(tmp_path / name, function, y=None, space=space, test_accuracy=np.cos)

    lines = [line("first", lambda x: 100 * np.cosh(x)), line("second", lambda x: 100 * np.exp(x))]
    reader.open(lines, vmax=200, ylabel="nats", guides={"chance": 150})
    assert reader.plot("plot.layout.yaxis.range[1]") == 200
    assert {"nats", "chance"} <= set(reader.page.locator("#plot text").all_text_contents())
    assert "Values above 200 are cut off" in reader.text("#remark")
    reader.page.locator(".legendtoggle").first.click()
    reader.page.wait_for_function("!document.getElementById('facts').innerText.includes('first')")
    assert "of second" in reader.text("#facts")
    reader.wait()
    reader.zoom((-0.5, 60), (0.5, 160))
    reader.choose("metric", "test_accuracy")
    assert reader.plot("plot.layout.xaxis.range") == pytest.approx([-0.5, 0.5], abs=0.01)
    assert reader.plot("plot.layout.yaxis.range") == pytest.approx([np.cos(0.5), 1], abs=0.02)
    with pytest.raises(JobError, match="`kind` is for planes"):
        save_plot(lines, tmp_path / "b.html", kind="surface")


@pytest.mark.parametrize("density", [True, False])
def test_a_curvature_report_gives_its_eigenvalues_and_its_trace(reader, oblong, density):
    curvature = {"eigenvalues": 2, "trace": True, "density": density}
    given = seeded(nets.mlp), nets.batches(), nn.CrossEntropyLoss()
    report = sweep(*given, x=None, y=None, curvature=curvature)
    reader.open(report)
    for name in ("data_eigenvalue_1", "data_eigenvalue_2", "data_trace"):
        assert f"{name}{report[name].item():.6g}" in reader.text("#facts")
    assert reader.plot("plot.layout.yaxis.range[0]") > -10
    with pytest.raises(JobError, match="Plot it by itself"):
        save_plot([oblong, report], reader.file)
