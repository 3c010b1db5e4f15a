"""Whole calls on ordinary models at ordinary sizes, through each interface, beside a hand loop."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.hand import Job, hand_loop, job_of, model_of
from benchmarks.peers import timed
from benchmarks.zoo import CASES, KEPT_ASIDE
from landscape_service import (
    compute_loss_surface_1d,
    compute_loss_surface_2d,
    open_landscape,
    sweep,
)
from landscape_service.core.tensors import batchnorm_layers

_POINTS = {1: 21, 2: 25}
_HAND_POINTS = {1: 6, 2: 4}  # Each of its points costs the same, so some of them time it.
_AS_COMMANDS = ("lenet", "resnet8", "llama", "vgg", "graph-net")
_ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Result:
    model: str
    label: str
    ours: float
    by_hand: float

    @property
    def ratio(self) -> float:
        return self.by_hand / self.ours

    def __str__(self) -> str:
        times = f"{self.ours:>6.2f} s against {self.by_hand:>6.2f} s"
        return f"{self.model:<12}{self.label:<42}{times}{self.ratio:>7.2f}x"


def by_sweep(job: Job) -> Tensor:
    axis = -1, 1, _POINTS[len(job.directions)]
    landscape = sweep(
        job.model,
        {"train": job.batches},
        job.case.loss,
        x=axis,
        y=axis if job.directions[1:] else None,
        directions=job.whole_directions(),
        measure=job.case.measure,
        gradients=job.case.gradients,
        numerics={"batchnorm": "recompute" if job.recomputes else "stored"},
    )
    return torch.tensor(landscape.train_loss.transpose("x", ...).values)


def by_surface(job: Job) -> Tensor:
    function = compute_loss_surface_2d if job.directions[1:] else compute_loss_surface_1d
    inputs, targets = map(torch.cat, zip(*job.batches, strict=True))
    given = job.model, job.case.loss, inputs, targets, *job.whole_directions()
    return function(*given, num_points=_POINTS[len(job.directions)])[-1]


def in_process(job: Job, interface: Callable[[Job], Tensor]) -> tuple[float, float]:
    """The hand loop runs before and after us, since a shared machine's speed drifts."""
    axes = len(job.directions)
    by_hand = partial(hand_loop, job, torch.linspace(-1, 1, _HAND_POINTS[axes]).tolist())
    hand_loop(job, [0.0])
    before, expected = timed(by_hand)
    seconds, found = timed(partial(interface, job))
    after = timed(by_hand)[0]
    shared = (slice(None, None, (_POINTS[axes] - 1) // (_HAND_POINTS[axes] - 1)),) * axes
    torch.testing.assert_close(found[shared].float(), expected, rtol=1e-3, atol=1e-6)
    return seconds, (before + after) / 2 * found.numel() / expected.numel()


def as_commands(name: str, samples: int, batch_size: int) -> tuple[float, float]:
    """A plane by `run --inline` and by a script, each from the start of its process."""
    job = job_of(name, 2, samples, batch_size)
    lines = [
        f'model = {{ call = "benchmarks.hand:model_of", args.name = "{name}" }}',
        'space = { kind = "file", paths = ["x.pt", "y.pt"] }',
        *(f"grid.{axis} = {{ min = -1, max = 1, points = {_POINTS[2]} }}" for axis in "xy"),
        'data.train.call = "benchmarks.hand:batches_of"',
        f'data.train.args = {{ name = "{name}", samples = {samples}, batch_size = {batch_size} }}',
    ]
    if job.case.loss:
        lines.append('loss.call = "torch.nn:CrossEntropyLoss"')
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(_ROOT)}
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments: object) -> float:
            command = [sys.executable, "-m", *map(str, arguments)]
            options = {"cwd": folder, "env": environment, "capture_output": True, "check": True}
            return timed(partial(subprocess.run, command, **options))[0]

        Path(folder, "job.toml").write_text("\n".join(lines))
        for axis, direction in zip("xy", job.whole_directions(), strict=True):
            torch.save(direction, Path(folder, f"{axis}.pt"))
        ours = run("landscape_service", "run", "job.toml", "--inline", "--output", "out.zarr")
        by_hand = run("benchmarks.hand", name, 2, samples, batch_size, _POINTS[2], "out.pt")
        found = open_landscape(Path(folder, "out.zarr")).train_loss.transpose("x", "y").values
        expected = torch.load(Path(folder, "out.pt"))
    torch.testing.assert_close(torch.tensor(found).float(), expected, rtol=1e-3, atol=1e-6)
    return ours, by_hand


def jobs(name: str) -> Iterator[tuple[str, Callable[[], tuple[float, float]]]]:
    case, has_batchnorm = CASES[name], bool(batchnorm_layers(model_of(name)))
    is_plain = case.loss and torch.is_tensor(case.batch(1)[0])
    for grid, axes, samples in (("plane", 2, case.samples), ("line", 1, 8 * case.samples)):
        for size in case.batch_sizes:
            job, label = job_of(name, axes, samples, size), f"{grid}, batches of {size}"
            yield f"sweep, {label}", partial(in_process, job, by_sweep)
            if has_batchnorm:
                recomputing = replace(job, recomputes=True)
                yield f"sweep, {label}, recomputed", partial(in_process, recomputing, by_sweep)
        if is_plain:
            yield f"surface, {label}", partial(in_process, job, by_surface)
    if name in _AS_COMMANDS:
        size = case.batch_sizes[1]
        yield f"command, plane, batches of {size}", partial(as_commands, name, case.samples, size)


def summary(label: str, results: Sequence[Result]) -> None:
    """Each model counts the same, however many jobs it has."""
    if not results:
        return
    models = {result.model for result in results}
    mean = statistics.geometric_mean(
        statistics.geometric_mean(r.ratio for r in results if r.model == model) for model in models
    )
    ratios = [result.ratio for result in results]
    print(
        f"  {label:<26}{mean:>5.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), {len(ratios)} jobs"
    )


def main(names: Sequence[str] = tuple(CASES), only: str = "") -> None:
    """Only the jobs whose label contains `only`."""
    print("\neveryday: whole calls against a hand loop, on one thread; all values agree")
    warm = job_of("lenet", 1, 8, 8)
    by_sweep(warm), by_surface(warm)  # Imports are timed with the commands.
    results = []
    for name in names:
        for label, measure in jobs(name):
            if only in label:
                results.append(Result(name, label, *measure()))
                print(f"  {results[-1]}", flush=True)
    print("  Geometric means:")
    summary("all", results)
    summary("kept aside", [result for result in results if result.model in KEPT_ASIDE])
    for word in ("plane", "line", "recomputed", "sweep", "surface", "command"):
        summary(word, [result for result in results if word in result.label])
    for name in names:
        summary(name, [result for result in results if result.model == name])
