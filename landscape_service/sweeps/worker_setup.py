"""Readies a worker for a sweep: it checks the model on the first batches, and takes a plan."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from landscape_service.core.errors import JobError, WrongWorker, listed, user_traceback
from landscape_service.core.tally import Tally
from landscape_service.evaluate.device import hardware, is_device_fault
from landscape_service.evaluate.evaluator import Evaluator, PointError
from landscape_service.evaluate.plan import PlanChoice
from landscape_service.evaluate.regroup import group_starts
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.verify import reproduces
from landscape_service.objective.scores import JITTER
from landscape_service.spaces.transport import unpacked
from landscape_service.sweeps.task import (
    ANY_HARDWARE,
    Metrics,
    SweepState,
    SweepTask,
    WorkerSetup,
    generator_of,
)
from landscape_service.workers.tiling import Speed
from landscape_service.workers.worker import Worker

_MOST_SHARE_ON_WEIGHTS = 0.9  # Of a point's time. The two are timed apart.


def prepare(
    worker: Worker,
    task: SweepTask,
    first_worker: WorkerSetup | None,
    known: Mapping[str, PlanChoice],
    points: int,
    on_all_data: bool,
) -> WorkerSetup | WrongWorker:
    """Takes the plan that is `known` for this hardware, or else chooses one for `points` points.

    A worker that does not agree with the `first_worker` reports that instead.
    """
    replica, state = worker.replica, worker.find_state(SweepState)
    if state is None or state.task.key != task.key:
        state = None
        worker.set_state(None)  # Its memory is about to be needed.
        subspace = unpacked(task.subspace, worker)
        state = SweepState(task, Evaluator(replica, subspace, task.probes, task.arithmetic))
        if first_worker is None:
            _examine_model(replica, state)
        elif disagreement := _disagreement(replica, state, first_worker):
            return WrongWorker(f"A worker on {hardware(replica.device)} {disagreement}")
        worker.set_state(state)
    evaluator = state.evaluator
    offered = known.get(hardware(replica.device)) or known.get(ANY_HARDWARE)
    if offered and _adopts(evaluator, offered):
        choice = replace(evaluator.choice, reason=offered.reason)
    else:
        if points:
            evaluator.tune(points, on_all_data, task.grid.size)
        choice = evaluator.choice
    if math.isnan(choice.seconds_per_point):
        choice = replace(choice, seconds_per_point=evaluator.rough_cost)
    return _report(replica, state, choice)


def _adopts(evaluator: Evaluator, choice: PlanChoice) -> bool:
    """Moves the evaluator to a plan that was chosen elsewhere. Says whether that worked."""
    if choice.plan == evaluator.choice.plan:
        return True
    return evaluator.try_to_adopt(choice.plan, choice.reason, choice.tf32_errors)


def _report(replica: Replica, state: SweepState, choice: PlanChoice) -> WorkerSetup:
    """Describes a ready worker for the driver."""
    evaluator, cost = state.evaluator, choice.seconds_per_point
    fixed = min(evaluator.seconds_on_weights, _MOST_SHARE_ON_WEIGHTS * cost)
    speed = Speed(cost, choice.plan.points, fixed, group_starts(replica.splits, choice.plan))
    return WorkerSetup(
        hardware(replica.device),
        replica.device.type,
        choice,
        speed,
        evaluator.tolerance,
        state.first_batches,
        state.at_origin,
    )


def _named(replica: Replica, tally: Tally) -> Metrics:
    """One point's values, by column."""
    return dict(zip(replica.objective.columns, tally.values[0].tolist(), strict=True))


def _counted(replica: Replica, tally: Tally) -> Metrics:
    """One point's values, less the means over nothing that a batch with no label gives."""
    is_counted = (tally.counts[0] > 0) | ~tally.is_mean
    return dict(compress(_named(replica, tally).items(), is_counted))


def _examine_model(replica: Replica, state: SweepState) -> None:
    """Measures the first batches. Raises if their values do not repeat, or cannot move."""
    evaluator, task = state.evaluator, state.task
    probe = task.probes[0]
    try:
        at_probe = evaluator.on_first_batches(probe)
        state.first_batches = _named(replica, at_probe)
        # Large batches are slow, so they are gone through again only if there is a doubt.
        if evaluator.looks_plain(probe, task.centre):
            return
        at_origin = evaluator.on_first_batches(task.centre)
        state.at_origin = _counted(replica, at_origin)
        again, has_changed = evaluator.watching_first_batches(probe)
        if has_changed:
            evaluator.require_defined(probe)
    except PointError as error:
        if is_device_fault(error):
            raise
        return  # It comes up again at a point of the grid, which says where.
    if not reproduces(at_probe, again.values[0].tolist(), evaluator.tolerance, True).all():
        raise JobError(
            f"Evaluating one point twice gave {state.first_batches} and then "
            f"{_named(replica, again)}. The model or loss keeps state outside its modules, or has "
            "a random generator of its own. Remove that, or draw from torch's global generator, "
            "which is seeded at every point."
        )
    if np.allclose(at_probe.values, at_origin.values, JITTER, 0):
        _require_movement(state)


def _disagreement(replica: Replica, state: SweepState, first_worker: WorkerSetup) -> str | None:
    """Says how this worker's values on the first batches differ from the first's, if they do."""
    own_hardware, expected = hardware(replica.device), first_worker.first_batches
    generator = generator_of(replica.device.type, own_hardware)
    if replica.objective.inferred.random and generator != first_worker.generator:
        return (
            f"would draw other random numbers than the first, on {first_worker.generator}. "
            "A model that draws them needs workers of one type."
        )
    try:
        at_probe = state.evaluator.on_first_batches(state.task.probes[0])
    except PointError as error:
        if is_device_fault(error):
            raise
        cause = user_traceback(error.__cause__ or error)
        return f"failed at a point where another did not:\n{cause}\n" if expected else None
    state.first_batches = _named(replica, at_probe)
    if not expected:
        return None
    is_alike = own_hardware == first_worker.hardware
    if reproduces(at_probe, list(expected.values()), state.evaluator.tolerance, is_alike).all():
        return None
    return (
        f"got {state.first_batches} at a point where the first got {expected}. Check their "
        "hardware, and that their libraries are the same."
    )


def _require_movement(state: SweepState) -> None:
    """Raises if the surface would be flat, for a job whose first batches suggest so."""
    task = state.task
    if still := task.subspace.space.facts.get("zero_weights"):
        raise JobError(
            f"The picture would be flat: {listed(still, 2)} are all zero, as in an untrained "
            'adapter, so they stay put and the loss does not change. Set normalize = "unit".'
        )
    if task.grid.axes and state.evaluator.ignores_its_weights(task.probes):
        raise JobError(
            f"The picture would be flat: no value depends on {listed(task.subspace.stacks, 2)}. "
            "Either evaluation does not use them, or it puts other weights in their place, as a "
            "hook that swaps in an average does. Let model.vary name weights that it uses, or "
            "load that average as the checkpoint and turn the hook off."
        )
