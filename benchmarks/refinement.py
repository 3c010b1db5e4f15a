"""The share of points measured against the true error, on a trained mlp."""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure
from torch import nn

from benchmarks.workloads import mlp_model
from jobs.fashion import fashion
from landscape_service import create_random_direction, plot, sweep
from landscape_service.report.figures import save

PICTURE = Path("runs/megapixel.png")
CASES = [((1025, 1025), 0.002), ((1000, 1100), 0.002), ((1025, 1025), 0.01), ((1025, 1025), 0.0005)]
CHECKED_POINTS = 500


@torch.no_grad()
def true_error(result: xr.Dataset, model: nn.Module, directions: list, batch: tuple) -> float:
    """At random points of our own, by a plain float64 evaluation."""
    twin, errors = copy.deepcopy(model).double(), []
    for i, j in np.random.default_rng(12345).integers(
        result.evaluated.shape, size=(CHECKED_POINTS, 2)
    ):
        x, y = result.x.values[i], result.y.values[j]
        for moved, start, first, second in zip(
            twin.parameters(), model.parameters(), *directions, strict=True
        ):
            moved.copy_(start.double() + x * first.double() + y * second.double())
        truth = nn.functional.cross_entropy(twin(batch[0].double()), batch[1]).item()
        errors.append(abs(result.test_loss_estimate.values[i, j] / truth - 1))
    return max(errors)


def main() -> None:
    if not fashion.FOLDER.is_dir():
        print("\nrefinement: skipped, since Fashion-MNIST is not installed")
        return
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), mlp_model())
    with tempfile.TemporaryDirectory() as folder:
        fashion.fit(model, fashion.batches("train", shuffle=True), 3, fashion.cosine, Path(folder))
    (batch,) = fashion.batches("test", 2048, 2048)
    directions = [create_random_direction(model, normalize="filter", seed=seed) for seed in (0, 1)]

    def timed(shape: tuple[int, int], tolerance: float | None) -> tuple[xr.Dataset, str]:
        start, (x, y) = time.perf_counter(), ((-2, 2, points) for points in shape)
        result = sweep(
            model,
            {"test": [batch]},
            nn.CrossEntropyLoss(),
            directions=directions,
            x=x,
            y=y,
            tolerance=tolerance,
        )
        cost = f"{int(result.evaluated.sum()):,} points in {time.perf_counter() - start:.0f} s"
        return result, f"{shape[0]} x {shape[1]}: {cost}"

    print("\nrefinement of a trained mlp, from -2 to 2")
    panels = [timed((51, 51), None)]
    print(f"  {panels[0][1]}, exact")
    for shape, tolerance in CASES:
        panels.append(timed(shape, tolerance))
        result, cost = panels[-1]
        error = true_error(result, model, directions, batch)
        print(
            f"  {cost} ({float(result.evaluated.mean()):.2%}), tolerance {tolerance:g}, "
            f"largest true error {error:.2g}",
            flush=True,
        )

    figure = Figure((11, 4.6), layout="compressed")
    for axes, (result, cost) in zip(figure.subplots(1, 2), panels, strict=False):
        plot(result, axes, kind="heatmap", scale="log", title=cost, marks=False)
    save(figure, PICTURE)
    print(f"  The first two are drawn in {PICTURE}")
