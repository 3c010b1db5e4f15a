"""What a worker does for a sweep."""

import math
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from landscape_service.core.errors import JobError, RunError, WrongWorker, listed, user_traceback
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.device import hardware, is_device_fault
from landscape_service.evaluate.evaluator import Evaluator, PointError
from landscape_service.evaluate.plan import Plan, PlanChoice
from landscape_service.evaluate.regroup import group_starts
from landscape_service.evaluate.tf32 import Arithmetic
from landscape_service.evaluate.verify import probe_points, reproduces
from landscape_service.objective.scores import JITTER
from landscape_service.objective.subsets import SubsetBatches, Subsets
from landscape_service.spaces.on_workers import unpacked
from landscape_service.workers.tiling import Speed
from landscape_service.workers.worker import Worker

ANY_HARDWARE = "*"
_BLOCK = 1 << 15  # Coordinates are made in blocks that stay in the cache.
_MOST_SHARE_ON_WEIGHTS = 0.9  # Of a point's time. The two are timed apart.
_SMALL_PART = 1 / 50  # Of the data. It needs a plan of its own, with more points a call.
_NODES_OF_A_SMALL_PART = 4096


@dataclass(frozen=True)
class SweepTask:
    subspace: Subspace
    grid: Grid
    arithmetic: Arithmetic
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def probes(self) -> Floats:
        return probe_points([(axis.min, axis.max) for axis in self.grid.axes])

    @property
    def centre(self) -> Floats:
        return np.array(self.subspace.space.centre)


@dataclass(frozen=True)
class WorkerSetup:
    hardware: str
    device: str
    choice: PlanChoice
    speed: Speed
    tolerance: float
    """How far two right evaluations may differ."""
    first_batches: dict[str, float] | None
    """The metrics on each split's first batch at one point. Later workers must reproduce them."""
    at_origin: dict[str, float] | None = None

    @property
    def generator(self) -> str:
        """What makes its random numbers. One seed gives others on each type of GPU."""
        return self.hardware if self.device == "cuda" else "CPU"


@dataclass(frozen=True)
class Verification:
    tally: Tally
    choices: dict[Plan, PlanChoice]
    """Those that were still in use afterwards."""

    def __add__(self, other: "Verification") -> "Verification":
        return Verification(self.tally + other.tally, self.choices | other.choices)


@dataclass
class _Held:
    task: SweepTask
    evaluator: Evaluator
    first_batches: dict[str, float] | None = None
    at_origin: dict[str, float] | None = None
    parts: dict[tuple[str, int], Evaluator] = field(default_factory=dict)


def prepare(
    worker: Worker,
    task: SweepTask,
    standard: WorkerSetup | None,
    known: Mapping[str, PlanChoice],
    points: int,
    on_all_data: bool,
) -> WorkerSetup | WrongWorker:
    """Take the plan that is `known` for this hardware, or else choose one for `points` points.

    `standard` is what the first worker found.
    """
    name, held = hardware(worker.replica.device), worker.held
    if not (isinstance(held, _Held) and held.task.key == task.key):
        worker.held = None  # Its memory is about to be needed.
        subspace = unpacked(task.subspace, worker)
        held = _Held(task, Evaluator(worker.replica, subspace, task.probes, task.arithmetic))
        if wrong := _compare(worker, held, standard):
            return wrong
        worker.held = held
    evaluator, choice = held.evaluator, known.get(name) or known.get(ANY_HARDWARE)
    is_settled = choice and (
        choice.plan == evaluator.choice.plan
        or evaluator.try_to_adopt(choice.plan, choice.reason, choice.tf32_errors)
    )
    if points and not is_settled:
        evaluator.tune(points, on_all_data, task.grid.size)
    ours = evaluator.choice
    cost = evaluator.rough_cost if math.isnan(ours.seconds_per_point) else ours.seconds_per_point
    reason = choice.reason if choice and is_settled else ours.reason
    ours = replace(ours, reason=reason, seconds_per_point=cost)
    device = worker.replica.device.type
    fixed = min(evaluator.seconds_on_weights, _MOST_SHARE_ON_WEIGHTS * cost)
    speed = Speed(cost, ours.plan.points, fixed, group_starts(worker.replica.splits, ours.plan))
    measured = held.first_batches, held.at_origin
    return WorkerSetup(name, device, ours, speed, evaluator.tolerance, *measured)


def _compare(worker: Worker, held: _Held, standard: WorkerSetup | None) -> WrongWorker | None:
    objective, task = worker.replica.objective, held.task
    who, expected = (
        f"A worker on {hardware(worker.replica.device)}",
        standard and standard.first_batches,
    )

    generator = hardware(worker.replica.device) if worker.replica.device.type == "cuda" else "CPU"
    if standard and objective.inferred.random and generator != standard.generator:
        return WrongWorker(
            f"{who} would draw other random numbers than the first, on {standard.generator}. "
            "A model that draws them needs workers of one type."
        )

    def named(tally: Tally) -> dict[str, float]:
        return dict(zip(objective.columns, tally.values[0].tolist(), strict=True))

    try:
        found = held.evaluator.on_first_batches(task.probes[0])
        held.first_batches = named(found)
        # Large batches are slow, so they are gone through again only if there is a doubt.
        if standard is None and not held.evaluator.looks_plain(task.probes[0], task.centre):
            held.at_origin = named(held.evaluator.on_first_batches(task.centre))
            again, has_changed = held.evaluator.watching_first_batches(task.probes[0])
            expected = named(again)
            if has_changed:
                held.evaluator.require_defined(task.probes[0])
    except PointError as error:
        if is_device_fault(error):
            raise
        if not expected:
            return None  # It comes up again at a point of the grid, which says where.
        cause = user_traceback(error.__cause__ or error)
        return WrongWorker(f"{who} failed at a point where another did not:\n{cause}\n")
    is_alike = standard is None or standard.hardware == hardware(worker.replica.device)
    if (
        expected
        and not reproduces(found, list(expected.values()), held.evaluator.tolerance, is_alike).all()
    ):
        if standard:
            return WrongWorker(
                f"{who} got {held.first_batches} at a point where the first got {expected}. Check "
                "their hardware, and that their libraries are the same."
            )
        raise JobError(
            f"Evaluating one point twice gave {held.first_batches} and then {expected}. The model "
            "or loss keeps state outside its modules, or has a random generator of its own. Remove "
            "that, or draw from torch's global generator, which is seeded at every point."
        )
    if held.at_origin and np.allclose(found.values[0], [*held.at_origin.values()], JITTER, 0):
        _require_movement(held)
    return None


def _require_movement(held: _Held) -> None:
    """For a job whose first batches give the same at the origin as at a probe."""
    task = held.task
    if still := task.subspace.space.facts.get("zero_weights"):
        raise JobError(
            f"The picture would be flat: {listed(still, 2)} are all zero, as in an untrained "
            'adapter, so they stay put and the loss does not change. Set normalize = "unit".'
        )
    if task.grid.axes and held.evaluator.ignores_its_weights(task.probes):
        raise JobError(
            f"The picture would be flat: no value depends on {listed(task.subspace.stacks, 2)}. "
            "Either evaluation does not use them, or it puts other weights in their place, as a "
            "hook that swaps in an average does. Let model.vary name weights that it uses, or "
            "load that average as the checkpoint and turn the hook off."
        )


@contextmanager
def _located(grid: Grid, cells: Integers) -> Iterator[None]:
    try:
        yield
    except PointError as error:
        point, cause = grid.describe(cells[error.index]), error.__cause__ or error
        raise RunError(f"Evaluation failed at {point}:\n{user_traceback(cause)}") from cause


def check(worker: Worker, cells: Integers, span: range | None) -> Verification:
    grid, evaluator = worker.held.task.grid, worker.held.evaluator
    with _located(grid, cells):
        tally = evaluator.check(grid.coordinates(cells)[0], span)
    return Verification(tally, {evaluator.choice.plan: evaluator.choice})


def evaluate(worker: Worker, cells: Integers, span: range | None) -> Tally:
    return _evaluate(worker.held.task.grid, worker.held.evaluator, cells, span)


def evaluate_part(
    worker: Worker, subsets: Subsets, index: int, cells: Integers, span: range | None
) -> Tally:
    held: _Held = worker.held
    if (key := (subsets.key, index)) not in held.parts:
        splits, choice = worker.replica.objective.splits, held.evaluator.choice
        part = {
            name: SubsetBatches(deal, splits[name]) for name, deal in subsets.parts[index].items()
        }
        evaluator = held.evaluator.on_part(part)
        if subsets.costs[index] < _SMALL_PART:
            evaluator.tune(min(held.task.grid.size, _NODES_OF_A_SMALL_PART))
        elif choice.plan != Plan():
            evaluator.try_to_adopt(choice.plan, choice.reason, choice.tf32_errors)
        held.parts[key] = evaluator
    return _evaluate(held.task.grid, held.parts[key], cells, span)


def try_part(
    worker: Worker, subsets: Subsets, index: int, cells: Integers, span: range | None
) -> Tally:
    """NaN where the model cannot take these batches."""
    try:
        return evaluate_part(worker, subsets, index, cells, span)
    except Exception as error:
        if is_device_fault(error):
            raise
        is_mean = worker.replica.objective.is_mean
        unknown = np.full((len(cells), len(is_mean)), np.nan)
        return Tally(unknown, unknown, is_mean)


def _evaluate(grid: Grid, evaluator: Evaluator, cells: Integers, span: range | None) -> Tally:
    step, tallies = max(_BLOCK, evaluator.choice.plan.points), []
    for start in range(0, len(cells), step):
        with _located(grid, block := cells[start : start + step]):
            tallies.append(evaluator(grid.coordinates(block), span))
    return Tally.stacked(tallies)


def evaluate_at(
    worker: Worker, point: Floats, where: str, _: Integers, span: range | None
) -> Tally:
    held: _Held = worker.held
    try:
        return held.evaluator(point[None], span)
    except PointError as error:
        cause = error.__cause__ or error
        raise JobError(f"Evaluation failed at {where}:\n{user_traceback(cause)}") from cause


def time_points(worker: Worker, cells: Integers, span: range | None) -> float:
    started = time.perf_counter()
    evaluate(worker, cells, span)
    return time.perf_counter() - started


def evaluate_on_batches(worker: Worker, cell: int, split: str, batches: Sequence[Any]) -> Tally:
    held: _Held = worker.held
    with _located(held.task.grid, cells := np.array([cell])):
        return held.evaluator.on_other_data(held.task.grid.coordinates(cells)[0], split, batches)
