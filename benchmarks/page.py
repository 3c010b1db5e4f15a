"""How long the page of a 1025 x 1025 store takes to write, to open and to zoom, in Chromium."""

import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
from playwright.sync_api import Page, sync_playwright

from benchmarks.peers import timed
from landscape_service import save_plot

_SIDE = 1025
_REPEATS = 5
_DRAWN = "#plot[aria-busy=false]"


def landscape() -> xr.Dataset:
    """Four metrics, each a rippled bowl with a little noise."""
    axis = np.linspace(-1, 1, _SIDE)
    x, y = np.meshgrid(axis, axis, indexing="ij")
    bowl = np.exp(3 * x**2 + 2 * y**2) * (1.2 + 0.1 * np.sin(30 * x) * np.cos(21 * y))
    noise = np.random.default_rng(0).normal(1, 1e-3, (4, _SIDE, _SIDE))
    metrics = {f"metric_{n}": (("x", "y"), bowl * each) for n, each in enumerate(noise)}
    return xr.Dataset(metrics, {"x": axis, "y": axis})


def open_page(page: Page, file: Path) -> None:
    page.goto(file.as_uri())
    page.wait_for_selector(_DRAWN)


def zoom(page: Page) -> None:
    """Drag a box, and wait until the colours fit what is in it."""
    top = page.evaluate("plot.data[0].zmax")
    page.mouse.move(400, 300)
    page.mouse.down()
    page.mouse.move(500, 400)
    page.mouse.up()
    page.wait_for_function(f"plot.data[0].zmax < {top} && plot.ariaBusy === 'false'")


def main() -> None:
    if not (program := shutil.which("chromium")):
        print("\npage: skipped, since Chromium is not installed")
        return
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder, "page.html")
        writing, _ = timed(partial(save_plot, landscape(), file))
        browser = playwright.chromium.launch(executable_path=program)
        runs = []
        for _ in range(_REPEATS):
            with browser.new_context(offline=True) as context:
                page = context.new_page()
                runs.append(
                    [
                        timed(step)[0]
                        for step in (partial(open_page, page, file), partial(zoom, page))
                    ]
                )
        opening, zooming = map(statistics.median, zip(*runs, strict=True))
        print(
            f"\npage: four metrics at {_SIDE} x {_SIDE}, {file.stat().st_size / 1e6:.1f} MB, "
            f"written in {writing:.1f} s\n  opens in {opening:.2f} s and zooms in {zooming:.2f} s "
            f"(the median of {_REPEATS})"
        )
