"""What the driver and its workers tell each other during a sweep, and what a worker keeps."""

import uuid
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from landscape_service.core.grid import Floats, Grid
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.evaluator import Evaluator
from landscape_service.evaluate.plan import Plan, PlanChoice
from landscape_service.evaluate.tf32 import Arithmetic
from landscape_service.evaluate.verify import probe_points
from landscape_service.workers.tiling import Speed

ANY_HARDWARE = "*"

Metrics = dict[str, float]
"""A value for each column."""


@dataclass(frozen=True)
class SweepTask:
    """What a worker needs for a sweep, besides the objective."""

    subspace: Subspace
    grid: Grid
    arithmetic: Arithmetic
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def probes(self) -> Floats:
        """The points at which paths are tried: one off the centre, and then the corners."""
        return probe_points([(axis.min, axis.max) for axis in self.grid.axes])

    @property
    def centre(self) -> Floats:
        return np.array(self.subspace.space.centre)


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker reports once it is ready for a task."""

    hardware: str
    device: str
    choice: PlanChoice
    speed: Speed
    tolerance: float
    """How far two right evaluations may differ."""
    first_batches: Metrics | None
    """The metrics on each split's first batch at one point. Later workers must reproduce them."""
    at_origin: Metrics | None = None

    @property
    def generator(self) -> str:
        return generator_of(self.device, self.hardware)


def generator_of(device: str, hardware: str) -> str:
    """Names what makes a worker's random numbers. One seed gives others on each type of GPU."""
    return hardware if device == "cuda" else "CPU"


@dataclass(frozen=True)
class Verification:
    """What workers report of the verification point, or of a range of its batches."""

    tally: Tally
    choices: dict[Plan, PlanChoice]
    """Those that were still in use afterwards."""

    def __add__(self, other: "Verification") -> "Verification":
        return Verification(self.tally + other.tally, self.choices | other.choices)


@dataclass
class SweepState:
    """What a worker keeps between the requests of one sweep."""

    task: SweepTask
    evaluator: Evaluator
    first_batches: Metrics | None = None
    at_origin: Metrics | None = None
    on_parts: dict[tuple[str, int], Evaluator] = field(default_factory=dict)
    """An evaluator for each part of the data, by its subsets' key and its number."""
    eigenvectors: Tensor | None = None
    """Those of the last point of a curvature map, from which the next starts."""
