"""What a tolerance costs, and its true error, on trained networks and 60,000 images."""

import copy
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure
from torch import Tensor, nn

from benchmarks.peers import timed
from jobs.fashion import fashion
from landscape_service import create_random_direction, plot, sweep
from landscape_service.report.figures import save

PICTURE = Path("runs/megapixel.png")
NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "deep-mlp": fashion.deep_mlp,
    "deep-cnn": fashion.deep_cnn,
    "resnet": partial(fashion.resnet, 4),  # No setting was tuned on it, nor on these seeds.
}
SEEDS = (11, 12)
CHECKED_POINTS = 300
_TIMED_SIDE = 6
_DRAWN = "deep-cnn"


@torch.inference_mode()
def true_error(result: xr.Dataset, model: nn.Module, directions: list, batches: list) -> float:
    """By a plain loop, at random points of our own, a quarter of them in the central fifth."""
    twin, errors, side = copy.deepcopy(model).eval(), [], result.sizes["x"]
    generator, near = np.random.default_rng(12345), CHECKED_POINTS // 4
    anywhere = generator.integers(side, size=(CHECKED_POINTS - near, 2))
    twin.to(memory_format=torch.channels_last)
    for i, j in [*anywhere, *generator.integers(side * 2 // 5, side * 3 // 5, size=(near, 2))]:
        x, y = float(result.x[i]), float(result.y[j])
        for moved, start, first, second in zip(
            twin.parameters(), model.parameters(), *directions, strict=True
        ):
            moved.copy_(start + x * first + y * second)
        truth = np.mean([nn.functional.cross_entropy(twin(a), b).item() for a, b in batches])
        errors.append(abs(float(result.train_loss_estimate[i, j]) / truth - 1))
    return max(errors)


def measure(name: str, batches: list[tuple[Tensor, Tensor]]) -> None:
    torch.manual_seed(0)
    model = NETWORKS[name]()
    with tempfile.TemporaryDirectory() as folder:
        fashion.fit(model, fashion.batches("train", shuffle=True), 4, fashion.cosine, Path(folder))
    directions = [create_random_direction(model, normalize="filter", seed=seed) for seed in SEEDS]

    def swept(side: int, tolerance: float | None) -> tuple[float, xr.Dataset]:
        given = model, {"train": batches}, nn.CrossEntropyLoss()
        axes = dict.fromkeys("xy", (-1, 1, side))
        return timed(partial(sweep, *given, directions=directions, tolerance=tolerance, **axes))

    def passes(result: xr.Dataset) -> float:
        return json.loads(result.attrs["estimate"])["passes"]

    (seconds, fine), (small_seconds, small) = swept(1025, 0.01), swept(51, 0.01)
    # The difference between two exact runs leaves out what each spends on starting.
    side = round(passes(fine) ** 0.5) if name == _DRAWN else 2 * _TIMED_SIDE
    (less, _), (more, coarse) = swept(_TIMED_SIDE, None), swept(side, None)
    point = (more - less) / (side**2 - _TIMED_SIDE**2)
    error = true_error(fine, model, directions, batches)
    print(
        f"  {name}, {point:.3f} s an exact point\n"
        f"    1025 x 1025: {passes(fine):.0f} passes, {seconds:.0f} s or {seconds / point:.0f} "
        f"exact points, largest true error {error:.2%}\n"
        f"    51 x 51: {passes(small):.0f} passes, {small_seconds:.0f} s, "
        f"{51**2 * point / small_seconds:.1f}x faster than 2,601 exact points",
        flush=True,
    )
    if name == _DRAWN:
        figure = Figure((11, 4.6), layout="compressed")
        for axes, result in zip(figure.subplots(1, 2), (coarse, fine), strict=True):
            title = " x ".join(map(str, result.evaluated.shape))
            plot(result, axes, kind="heatmap", scale="log", title=title, marks=False)
        save(figure, PICTURE)
        print(f"    It is drawn in {PICTURE}, beside an exact grid of the same cost")


def main(names: tuple[str, ...] = tuple(NETWORKS)) -> None:
    if not fashion.FOLDER.is_dir():
        print("\nrefinement: skipped, since Fashion-MNIST is not installed")
        return
    print("\nrefinement: tolerance 0.01, from -1 to 1, on all 60,000 training images")
    batches = list(fashion.batches("train", size=500))
    for name in names:
        measure(name, batches)
