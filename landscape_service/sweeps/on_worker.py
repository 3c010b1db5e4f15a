"""The requests that a worker answers during a sweep, once `prepare` has set it up.

A `span` is a range of batches, counted through all the splits. None means all of them.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import add

import numpy as np

from landscape_service.core.aliases import UserBatch
from landscape_service.core.errors import JobError, RunError, user_traceback
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.core.tally import Tally
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.evaluator import Evaluator, PointError
from landscape_service.evaluate.plan import Plan
from landscape_service.objective.subsets import SubsetBatches, Subsets
from landscape_service.sweeps.task import SweepState, Verification
from landscape_service.workers.worker import Worker

_BLOCK = 1 << 15  # Coordinates are made in blocks that stay in the cache.
_SMALL_PART = 1 / 50  # Of the data. It needs a plan of its own, with more points a call.
_NODES_OF_A_SMALL_PART = 4096


@contextmanager
def _located(grid: Grid, cells: Integers) -> Iterator[None]:
    """Reports a failure of the user's code with the coordinates of its point."""
    try:
        yield
    except PointError as error:
        point, cause = grid.describe(cells[error.index]), error.__cause__ or error
        raise RunError(f"Evaluation failed at {point}:\n{user_traceback(cause)}") from cause


def verify(worker: Worker, cells: Integers, span: range | None) -> Verification:
    """Measures one cell by the reference, and drops any rung that disagrees there."""
    state = worker.state(SweepState)
    grid, evaluator = state.task.grid, state.evaluator
    with _located(grid, cells):
        tally = evaluator.check(grid.coordinates(cells)[0], span)
    return Verification(tally, {evaluator.choice.plan: evaluator.choice})


def evaluate(worker: Worker, cells: Integers, span: range | None) -> Tally:
    """Measures some cells of the grid, on the worker's plan."""
    state = worker.state(SweepState)
    return _evaluate_cells(state.task.grid, state.evaluator, cells, span)


def evaluate_spans(worker: Worker, cells: Integers, spans: Sequence[range]) -> Tally:
    """Measures some cells on several ranges of batches, and adds those up."""
    return reduce(add, (evaluate(worker, cells, span) for span in spans))


def evaluate_part(
    worker: Worker, subsets: Subsets, index: int, cells: Integers, span: range | None
) -> Tally:
    """Measures some cells on one part of the data."""
    state, key = worker.state(SweepState), (subsets.key, index)
    if key not in state.on_parts:
        state.on_parts[key] = _evaluator_for_part(worker, subsets, index)
    return _evaluate_cells(state.task.grid, state.on_parts[key], cells, span)


def _evaluator_for_part(worker: Worker, subsets: Subsets, index: int) -> Evaluator:
    state, splits = worker.state(SweepState), worker.replica.objective.splits
    indices = subsets.parts[index]
    evaluator = state.evaluator.on_part({n: SubsetBatches(indices[n], splits[n]) for n in indices})
    choice = state.evaluator.choice
    if subsets.costs[index] < _SMALL_PART:
        evaluator.tune(min(state.task.grid.size, _NODES_OF_A_SMALL_PART))
    elif choice.plan != Plan():
        evaluator.try_to_adopt(choice.plan, choice.reason, choice.tf32_errors)
    return evaluator


def try_part(
    worker: Worker, subsets: Subsets, index: int, cells: Integers, span: range | None
) -> Tally:
    """Like `evaluate_part`, but gives NaN where the model cannot take that part's batches."""
    try:
        return evaluate_part(worker, subsets, index, cells, span)
    except Exception as error:
        if is_device_fault(error):
            raise
        is_mean = worker.replica.objective.is_mean
        unknown = np.full((len(cells), len(is_mean)), np.nan)
        return Tally(unknown, unknown, is_mean)


def _evaluate_cells(grid: Grid, evaluator: Evaluator, cells: Integers, span: range | None) -> Tally:
    step = max(_BLOCK, evaluator.choice.plan.points)
    tallies = []
    for start in range(0, len(cells), step):
        block = cells[start : start + step]
        with _located(grid, block):
            tallies.append(evaluator(grid.coordinates(block), span))
    return Tally.stacked(tallies)


def evaluate_at(worker: Worker, point: Floats, where: str, span: range | None) -> Tally:
    """Measures a point that need not be on the grid. `where` names it for an error."""
    try:
        return worker.state(SweepState).evaluator(point[None], span)
    except PointError as error:
        cause = error.__cause__ or error
        raise JobError(f"Evaluation failed at {where}:\n{user_traceback(cause)}") from cause


def time_points(worker: Worker, cells: Integers, span: range | None) -> float:
    """Returns the seconds that measuring these cells takes."""
    started = time.perf_counter()
    evaluate(worker, cells, span)
    return time.perf_counter() - started


def evaluate_on_batches(
    worker: Worker, point: Floats, split: str, batches: Sequence[UserBatch]
) -> Tally:
    """Measures one point by the reference, with other batches in place of one split."""
    try:
        return worker.state(SweepState).evaluator.on_other_data(point, split, batches)
    except PointError as error:
        cause = error.__cause__ or error
        raise RunError(f"Evaluation failed on data.{split}:\n{user_traceback(cause)}") from cause


def allows_tf32_errors(worker: Worker, errors: Mapping[str, float]) -> bool:
    """Whether values with these relative errors would meet TF32's rule on the task's grid."""
    return worker.state(SweepState).evaluator.allows_tf32_errors(errors)
