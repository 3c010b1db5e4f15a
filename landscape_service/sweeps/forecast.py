"""A dry run: what a job would sweep, and what that would cost."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from landscape_service.console.units import duration
from landscape_service.core.errors import JobError
from landscape_service.core.execution import usable_cores
from landscape_service.core.grid import Grid, Integers
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.plan import PlanChoice
from landscape_service.job.data import fixed_data
from landscape_service.job.loading import LoadedJob, is_on_meta
from landscape_service.job.schema import SweepJob
from landscape_service.objective.description import describe_metrics, describe_split
from landscape_service.spaces.random import WorkerMadeSubspace
from landscape_service.store.store import Store
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.filling import tolerance_advice
from landscape_service.sweeps.footprint import (
    Footprint,
    activations_on,
    activations_on_meta,
    driver_bytes,
    footprint,
)
from landscape_service.sweeps.on_worker import time_points
from landscape_service.sweeps.reuse import steps as reuse
from landscape_service.sweeps.reuse.nearby import nearby_grid
from landscape_service.sweeps.reuse.taking import Takeover
from landscape_service.sweeps.subsampling import usable_subsets
from landscape_service.sweeps.sweep import Sweep, are_directions_on_workers
from landscape_service.workers.launch import Launcher
from landscape_service.workers.pool import request
from landscape_service.workers.sizing import local_workers

_RAY_START_SECONDS = 7.0
_WRITE_SECONDS_PER_VALUE = 2e-8
_MEMBER_SECONDS = 0.5
_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Forecast:
    """What `check` reports of a job."""

    grid: Grid
    space: Space
    weights: int
    moving_weights: int
    data: dict[str, str]
    """How each split is read."""
    metrics: dict[str, str]
    """How each combines, and which way is better."""
    origin: dict[str, float]
    choice: PlanChoice
    seconds_per_point: float
    workers: int
    device: str
    points_left: int
    seconds: float
    footprint: Footprint
    warnings: list[str]
    reuse: list[str]
    """What an older store would save."""

    def total_seconds(self, members: int) -> float:
        """The time for this many jobs like this one, which start their workers only once."""
        each = self.points_left * self.seconds_per_point / self.workers + _MEMBER_SECONDS
        return self.seconds + max(members - 1, 0) * each


def forecast(
    loaded: LoadedJob[SweepJob],
    launcher: Launcher,
    store: Store | None,
    older: Sequence[Store],
    is_local: bool,
    started: float,
) -> Forecast | Footprint:
    """Takes a job as far as its verification point, and forecasts its time and memory.

    Where it `is_local`, this process stands in for one of the workers of a `run`.
    `started` is when loading began. Of a model on the meta device, only the memory can be told.
    """
    notes = []
    if is_on_meta(loaded.model):
        bare = loaded.objective(fixed_data(loaded.given.loaders, None, has_output=False).splits)
        directions_on_workers = are_directions_on_workers(loaded, None, has_output=True)
        return footprint(
            loaded, bare, driver_bytes(bare), activations_on_meta(bare), directions_on_workers
        )
    sweep, evaluated, workers = Sweep.reusing(loaded, store, older), 0, None
    driver = driver_bytes(sweep.objective)
    if is_local:
        workers, cpus, gpus = local_workers(launcher.execution, sweep.objective)
        execution = replace(launcher.execution, cpus_per_worker=cpus, gpus_per_worker=gpus)
        launcher = replace(launcher, execution=execution)
    if store:
        try:
            sweep.identity.require_same(store.header.fingerprints, store.location)
            evaluated = store.status().evaluated
        except JobError as error:
            notes.append(str(error))
    with sweep.client(launcher) as client:
        subspace = reuse.reused_subspace(sweep, client) or sweep.builder.rebuild(client, None)
        task = sweep.task(subspace, client)
        client.try_the_model()
        objective = client.objective
        left = sweep.points_left(task.grid, evaluated)
        coordinator = SweepCoordinator.planned(client, task, max(left, 1), {}, workers, is_dry=True)
        sweep.better(objective)
        coordinator.verify()
        if sweep.curvature:
            sweep.curvature.prepare(client)
        takeover = reuse.verified(reuse.offered(sweep, client, task.grid, None), sweep, coordinator)
        if takeover:
            evaluated = max(evaluated, int(takeover.passes_saved))
            left = sweep.points_left(task.grid, evaluated)
        may_subsample = sweep.tolerance and not sweep.curvature
        subsets = usable_subsets(coordinator) if may_subsample else None
        if subsets:
            left = sweep.points_left(task.grid, evaluated, subsets.costs)
        setup = time.perf_counter() - started + (_RAY_START_SECONDS if is_local else 0)
        origin = coordinator.measure_at(task.centre, "the origin").values[0]
        hardware, choice = next(iter(coordinator.verified.items()))
        cost = _cost(coordinator, choice)
        if sweep.curvature:
            cost *= sweep.curvature.usual_passes
            notes.append("The time for curvature is a guess, from the usual number of products.")
        activations = client.call(activations_on)
        parallel = workers = workers or client.scheduler.workers
    memory = footprint(loaded, objective, driver, activations, sweep.directions_on_workers)
    if is_local and not gpus:
        parallel = min(workers, max(1, usable_cores() // math.ceil(cpus)))
    seconds = setup + left * (cost / parallel + len(origin) * _WRITE_SECONDS_PER_VALUE)
    if sweep.tolerance:
        data = f"{len(subsets)} nested subsets of the data" if subsets else "all the data"
        notes.append(f"Refinement uses {data}. This is the least: a rough surface needs more.")
    elif advice := tolerance_advice(task.grid, objective, seconds):
        notes.append(advice)
    if sweep.builder.without_search and not (store or takeover):
        notes.append(
            "The search for the best mix comes on top. Here the equal mix stands in for it."
        )
    if not left and not older:
        notes.append("The store is complete, so a run would only check it.")
    return Forecast(
        task.grid,
        task.subspace.space,
        sum(tensor.numel() for tensor in objective.model.parameters()),
        sweep.curvature.weights if sweep.curvature else _moving_weights(subspace),
        {name: describe_split(objective, name) for name in objective.splits},
        describe_metrics(objective, objective.better | loaded.job.better),
        dict(zip(objective.columns, origin.tolist(), strict=True)),
        choice,
        cost,
        workers,
        hardware,
        left,
        seconds,
        memory,
        notes,
        _reuse_lines(takeover, cost / parallel) if older else [],
    )


def _reuse_lines(takeover: Takeover | None, seconds_per_point: float) -> list[str]:
    """Says how much an older store saves, and whether a nearby grid would share more with it."""
    if not takeover:
        return ["none of its values"]
    saved = duration(takeover.passes_saved * seconds_per_point)
    lines = [f"{takeover.describe(takeover.values.grid)}. That saves about {saved}"]
    if nearby := nearby_grid(takeover.values):
        settings, shared, size = nearby
        flags = " ".join(f"--set {setting}" for setting in settings)
        lines.append(f"{shared:,} of {size:,} points with {flags}")
    return lines


def _moving_weights(subspace: Subspace) -> int:
    """Counts the weights that the directions move."""
    if isinstance(subspace, WorkerMadeSubspace):
        return subspace.moving_weights
    stacks = subspace.stacks.values()
    return sum(
        s[0].numel() if isinstance(s, tuple) else int(s[1:].ne(0).any(0).sum()) for s in stacks
    )


def _cost(coordinator: SweepCoordinator, choice: PlanChoice) -> float:
    """Returns the seconds for a point, timed at points spread over the grid."""
    grid, unit = coordinator.task.grid, choice.plan.points
    calls = max(1, int(min(_TIMING_SECONDS / choice.seconds_per_point, grid.size, 1 << 20) / unit))
    generator = np.random.default_rng(0)
    cells: Integers = grid.cells(*(generator.integers(n, size=calls * unit) for n in grid.shape))
    computation = coordinator.computation(lambda tile: request(time_points, cells, tile.batches))
    return coordinator.client.once(computation) / len(cells)
