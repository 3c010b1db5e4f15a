"""How much memory and storage a sweep takes, part by part."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.evaluate.activations import activation_bytes, largest_batch, peak_bytes
from landscape_service.job.loading import LoadedJob, is_on_meta
from landscape_service.job.schema import SweepJob
from landscape_service.objective import tree
from landscape_service.objective.memory import private_memory, weight_bytes
from landscape_service.objective.objective import Objective
from landscape_service.sweeps.curvature import SweepCurvature
from landscape_service.sweeps.sweep import direction_bytes
from landscape_service.workers.sizing import process_bytes, published_bytes
from landscape_service.workers.worker import Worker

_RAY_CLIENT_BYTES = 50_000_000


@dataclass(frozen=True)
class Footprint:
    """The bytes that each part of a sweep takes."""

    driver: int
    worker: int
    """On a CPU. With a GPU, the weights and activations lie there."""
    weights: int
    activations: int | None
    """Of the largest batch. None if the model could not be run."""
    node: int
    """What its workers share: the origin, the directions and the data."""
    store: int
    eigenvectors: int | None
    """With [curvature], what its search holds on top of that."""


def driver_bytes(objective: Objective) -> int:
    """Measures the driver's memory. Call it before a worker starts in this process."""
    missing = published_bytes(objective) if is_on_meta(objective.model) else 0
    return private_memory() + missing + _RAY_CLIENT_BYTES


def footprint(
    loaded: LoadedJob[SweepJob],
    objective: Objective,
    driver: int,
    activations: int | None,
    directions_on_workers: bool,
) -> Footprint:
    """Adds up each part's memory, given the measured `driver` and `activations`."""
    axes, directions = loaded.job.grid.axes, direction_bytes(loaded)
    stacks = directions * (len(axes) + 1) // max(len(axes), 1)
    columns = len(objective.columns if objective.tried else objective.splits)
    values = 8 * columns * math.prod(axis.points for axis in axes)
    return Footprint(
        driver + (stacks if stacks <= LARGE_BYTES else 0),
        process_bytes(objective, activations or 0),
        objective.working_bytes,
        activations,
        published_bytes(objective)
        + _held_directions(loaded, stacks)
        + tree.byte_count(objective.splits),
        values + (0 if directions_on_workers else stacks),
        SweepCurvature(loaded).vector_bytes if loaded.job.curvature else None,
    )


def _held_directions(loaded: LoadedJob[SweepJob], dense: int) -> int:
    """The bytes of the directions on a node. `dense` is what the stacks take in float32."""
    origin, job = loaded.origin().values(), loaded.job
    if dense > LARGE_BYTES and job.space.kind == "random":
        return sum(tensor.numel() for tensor in origin) * len(job.grid.axes)
    if job.space.kind == "merge" and len(paths := loaded.inputs.paths(job.space.paths)) > 2:
        return weight_bytes(origin) * len(job.grid.axes) + sum(map(_published_size, paths))
    are_checkpoints = dense > LARGE_BYTES and job.space.kind in ("checkpoints", "merge")
    return weight_bytes(origin, widened=not are_checkpoints) * len(job.grid.axes)


def _published_size(path: Path) -> int:
    """The size of a checkpoint's file, or of the weights in its folder."""
    files = (
        [*path.glob("*.safetensors")] or [*path.glob("*model*.bin")] if path.is_dir() else [path]
    )
    return sum(file.stat().st_size for file in files)


def activations_on(worker: Worker) -> int | None:
    return activation_bytes(worker.replica)


def activations_on_meta(objective: Objective) -> int | None:
    """Counts the activations' bytes for a model with no values, on the two usual kinds of batch."""
    split, number = largest_batch(objective)
    batch = tree.mapped(lambda tensor: tensor.to("meta"), objective.splits[split][number])
    model = objective.model.to("meta").eval()
    if objective.widens and any(p.element_size() < 4 for p in model.parameters()):
        model = copy.deepcopy(model).float()
    with suppress(Exception), torch.no_grad():
        return peak_bytes(lambda: model(**batch) if isinstance(batch, Mapping) else model(batch[0]))
    return None
