"""One run of a sweep: opens or creates its store, and measures what is missing."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from landscape_service.console.progress import progress_display
from landscape_service.console.units import duration
from landscape_service.core.errors import JobError, RunError, suggest
from landscape_service.core.grid import Grid
from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.subspace import Subspace, compact
from landscape_service.core.tally import Tally
from landscape_service.core.tensors import named_tensors, row_blocks, wide, widened
from landscape_service.evaluate.feed import batch_count
from landscape_service.job.data import Data, Drawn, fixed_data
from landscape_service.job.drawing import packed, require_same_noise
from landscape_service.job.identity import Identity, another_job, sweep_identity
from landscape_service.job.loading import LoadedJob
from landscape_service.job.recipe import Recipe
from landscape_service.job.schema import SweepJob
from landscape_service.job.spaces import grid_over, space_recipe
from landscape_service.objective.memory import require_holdable, weight_bytes
from landscape_service.objective.objective import Objective
from landscape_service.objective.subsets import subsets_of
from landscape_service.store import directions, tallies
from landscape_service.store.location import Location
from landscape_service.store.metadata import SUBGROUP, Header, State, estimate_of
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment, WritableStore, is_in_an_array, leased
from landscape_service.store.writer import Writer
from landscape_service.sweeps.curvature import Curvature, warn_of_unconverged
from landscape_service.sweeps.evaluation import Evaluation
from landscape_service.sweeps.measuring import Measuring, write_estimate
from landscape_service.sweeps.refine.refinement import Refined, audit_points, least_passes
from landscape_service.sweeps.resuming import require_same_values
from landscape_service.sweeps.subsampling import Subsampling, usable_subsets
from landscape_service.sweeps.task import Task
from landscape_service.workers.client import Client
from landscape_service.workers.launch import Launcher

_LIBRARIES = ("landscape-service", "torch", "numpy", "ray", "zarr")
_LONG_RUN_SECONDS = 3600
_PIECES_OF_A_BATCH = 8
_LARGE_GRID = 500_000
_POINTS_TO_TELL = 1 << 14
_INTERPOLATION_SECONDS = {1: 1e-6, 2: 1e-7}  # For a point of a line, and of a plane.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """A job as plain objects. The subspace may be costly, so a resume reads it from the store."""

    loaded: LoadedJob[SweepJob]
    objective: Objective
    data: Data
    recipe: Recipe
    identity: Identity
    tensors: dict[str, torch.Tensor]
    """The model's, as they are before an inline worker takes it over."""
    is_drawn: bool
    curvature: Curvature | None

    @classmethod
    def of(
        cls,
        loaded: LoadedJob[SweepJob],
        store: Store | None,
        is_kept: bool = True,
        draws: dict[str, Drawn] | None = None,
    ) -> "Sweep":
        """`store` is the one to resume, which may hold data that cannot be drawn again."""
        job = loaded.job
        if not (job.model.checkpoint or job.has_landmarks or loaded.is_live):
            log.info("The weights are those that %s returns.", job.model.call)
        if job.widens and any(wide(p.dtype) != p.dtype for p in loaded.model.parameters()):
            log.info(
                "The model is in half precision, and is evaluated in float32. To run it as it is, "
                'set numerics.precision = "native".'
            )
        require_holdable(named_tensors(loaded.model).values())
        is_drawn = is_drawn_by_workers(loaded, store, is_kept)
        recipe = space_recipe(loaded, is_drawn)
        data = fixed_data(loaded.given.loaders, store, is_kept, draws)
        objective = loaded.objective(data.splits)
        if store and not any(name.endswith("_loss") for name in store.header.losses):
            objective = replace(objective, wants_own_loss=False)
        return cls(
            loaded,
            objective,
            data,
            recipe,
            sweep_identity(loaded, objective, data, recipe.fingerprint),
            {name: tensor.detach() for name, tensor in named_tensors(loaded.model).items()},
            is_drawn,
            Curvature(loaded) if job.curvature else None,
        )

    @property
    def tolerance(self) -> float | None:
        return self.loaded.job.grid.tolerance

    @property
    def direction_bytes(self) -> int:
        return direction_bytes(self.loaded)

    def client(self, launcher: Launcher) -> Client:
        points = math.prod(axis.points for axis in self.loaded.job.grid.axes)
        parts = points * batch_count(self.objective.splits)
        is_curved = self.curvature or self.loaded.job.space.kind == "hessian"
        return launcher.client(self.objective, parts * (_PIECES_OF_A_BATCH if is_curved else 1))

    def columns(self, objective: Objective) -> list[str]:
        return objective.columns + (self.curvature.request.columns if self.curvature else [])

    def task(self, subspace: Subspace) -> Task:
        return Task(packed(subspace, self.tensors), grid_over(self.loaded.job.grid, subspace.space))

    def better(self, objective: Objective) -> dict[str, str]:
        """Which way is better, for each column of which that is known."""
        given, request = self.loaded.job.better, self.curvature and self.curvature.request
        curved = dict(zip(request.metrics, request.columns, strict=True)) if request else {}
        for name in given.keys() - {*objective.metrics, *curved}:
            raise JobError(
                f"better.{name}: there is no such metric. {suggest(name, objective.metrics)}"
            )
        ways = (objective.better | given).items()
        return {curved.get(n, f"{split}_{n}"): way for split in objective.splits for n, way in ways}

    def points_to_plan_for(self, grid: Grid, evaluated: int, objective: Objective) -> int:
        """On a large grid, enough to find out whether measuring is cheaper than interpolating."""
        if self.tolerance and (subsets := subsets_of(objective, "samples")):
            return self.points_left(grid, evaluated, subsets.costs)
        probable = min(grid.size // 32, _POINTS_TO_TELL, grid.size - evaluated)
        return max(self.points_left(grid, evaluated), probable)

    def points_left(self, grid: Grid, evaluated: int, costs: Sequence[float] = (1,)) -> int:
        """With a tolerance, the fewest passes over the data that it may be."""
        missing = grid.size - evaluated
        return min(missing, math.ceil(least_passes(grid, costs))) if self.tolerance else missing


def direction_bytes(loaded: LoadedJob[SweepJob]) -> int:
    """About."""
    return weight_bytes(loaded.origin().values()) * len(loaded.job.grid.axes)


def is_drawn_by_workers(loaded: LoadedJob[SweepJob], store: Store | None, is_kept: bool) -> bool:
    """Live objects leave no job from which a reader could make the directions again."""
    if store:
        return directions.DIGEST in store.header.space.facts
    axes = len(loaded.job.grid.axes)
    is_large = direction_bytes(loaded) * (axes + 1) > LARGE_BYTES * axes
    return is_large and loaded.job.space.kind == "random" and not (loaded.is_live and is_kept)


def run_sweep(
    sweep: Sweep, location: Location, client: Client, overwrite: bool, plans: dict[str, Any]
) -> None:
    """`plans` are those of like jobs, which are tried first. This one's are added."""
    with client:
        started = None
        if existing := None if overwrite else Store.find(location):
            sweep.identity.require_same(existing.header.fingerprints, location)
        else:  # Nothing is written or erased before a point has been measured.
            sweep.loaded.inputs.require_kept(partial(is_in_an_array, location))
            started = _started(sweep, client, plans)
        with leased(location) as guard:
            # Another driver may have come and gone in the meantime.
            if existing := None if overwrite else Store.find(location):
                sweep.identity.require_same(existing.header.fingerprints, location)
                store = WritableStore(existing, guard)
                evaluation = _resumed(sweep, client, store)
            elif started:
                subspace, evaluation, cell, tally = started
                attachments = {} if sweep.is_drawn else {directions.NAME: _attachment(subspace)}
                attachments |= sweep.data.attachments() | sweep.recipe.attachments
                header = _header(sweep, evaluation)
                store = WritableStore.create(
                    location, guard, header, attachments, _state(sweep, State())
                )
                del attachments
                _store_check_point(sweep, store, cell, tally)
            else:
                raise RunError(f"{location} was removed while this run started. Run the job again.")
            _finish(sweep, evaluation, store, is_new=not existing)
            plans.update(evaluation.records())


def _started(
    sweep: Sweep, client: Client, plans: dict[str, Any]
) -> tuple[Subspace, Evaluation, int, Tally]:
    task = sweep.task(subspace := sweep.recipe.build(client))
    sweep.better(client.objective)
    if sweep.curvature:
        sweep.curvature.prepare(client)
    evaluation = Evaluation(
        client, task, sweep.points_to_plan_for(task.grid, 1, client.objective), dict(plans)
    )
    origin = evaluation.first.at_origin or {}
    if losses := [
        v for k, v in origin.items() if k in client.objective.loss_columns and not math.isfinite(v)
    ]:
        log.warning(
            "The loss is not finite at the origin: %s. That is stored like any result.", losses
        )
    return subspace, evaluation, *evaluation.check()


def _store_check_point(sweep: Sweep, store: WritableStore, cell: int, tally: Tally) -> None:
    if not sweep.curvature:
        store.put(cell // store.grid.chunk_size, [(np.array([cell]), tally.values)])


def _attachment(subspace: Subspace) -> Attachment:
    def pieces(name: str, row: int) -> Iterator[NDArray[Any]]:
        term = subspace.stacks[name][row]
        return (widened(term[rows]).numpy() for rows in row_blocks(term))

    layout = [
        directions.entry(name, stack[-1].numpy(), name in subspace.logarithmic)
        for name, stack in subspace.stacks.items()
    ]
    return directions.as_attachment(layout, subspace.directions + 1, pieces)


def _header(sweep: Sweep, evaluation: Evaluation) -> Header:
    objective, first = evaluation.client.objective, evaluation.first
    losses = (
        [first.first_batches[name] for name in objective.loss_columns]
        if first.first_batches
        else None
    )
    return Header(
        evaluation.task.grid,
        evaluation.task.subspace.space,
        sweep.columns(objective),
        objective.loss_columns,
        sweep.identity.parts,
        {"losses": losses, "device": first.device} if losses else None,
        _state(sweep, State()).job,
        {library: version(library) for library in _LIBRARIES},
        sweep.better(objective),
    )


def _state(sweep: Sweep, state: State) -> State:
    """With the job that `resume` would run."""
    file = sweep.loaded.file
    if sweep.loaded.is_live:
        return state
    return replace(state, job=file.as_json(), job_folder=str(file.folder))


def stored_subspace(sweep: Sweep, client: Client, store: Store) -> Subspace:
    if sweep.is_drawn:
        subspace = sweep.recipe.build(client)
        require_same_noise(subspace.space, store)
        return subspace
    if stacks := directions.read_stacks(store):
        logarithmic = frozenset(e["name"] for e in directions.layout_of(store) if e["logarithmic"])
        tensors = {name: torch.from_numpy(stack) for name, stack in stacks.items()}
        return Subspace(compact(tensors), store.header.space, logarithmic)
    log.warning("The stored directions are damaged. They will be computed again.")
    attachment = _attachment(subspace := sweep.recipe.build(client))
    if attachment.attributes != store.metadata.attributes(f"{SUBGROUP}/{directions.NAME}"):
        raise another_job(
            store.location, "its directions are damaged, and do not come out the same again"
        )
    if isinstance(store, WritableStore):
        store.restore_attachment(directions.NAME, attachment.array)
    return subspace


def _resumed(sweep: Sweep, client: Client, store: WritableStore) -> Evaluation:
    subspace, header = stored_subspace(sweep, client, store), store.header
    task = Task(packed(subspace, sweep.tensors), store.grid)
    if (columns := sweep.columns(client.objective)) != header.metrics:
        raise another_job(
            store.location, f"it holds {header.metrics}, and this job gives {columns}"
        )
    left = (
        0
        if store.satisfies(sweep.tolerance, store.evaluated)
        else sweep.points_to_plan_for(store.grid, store.evaluated, client.objective)
    )
    if sweep.curvature and store.evaluated < store.grid.size:
        sweep.curvature.prepare(client)
    evaluation = Evaluation(client, task, left, store.state.plans)
    if store.evaluated:
        loaders = sweep.loaded.given.loaders
        require_same_values(evaluation, store, {k: loaders[k] for k in sweep.data.unrepeatable})
    else:
        _store_check_point(sweep, store, *evaluation.check())
    return evaluation


def _finish(sweep: Sweep, evaluation: Evaluation, store: WritableStore, is_new: bool) -> None:
    store.set_better(sweep.better(evaluation.client.objective))
    if not is_new and store.satisfies(sweep.tolerance, store.evaluated):
        log.info("Nothing is left to measure.")
        return
    if not is_new and store.evaluated < store.grid.size:
        stored, size = store.evaluated, store.grid.size
        log.info("Resuming: %s of %s points are stored.", f"{stored:,}", f"{size:,}")
    store.update(_state(sweep, store.state))
    refined = _measure(sweep, evaluation, store)
    if sweep.tolerance or store.metadata.array(estimate_of(store.header.metrics[0])):
        write_estimate(store, refined, sweep.tolerance or 0.0)


def _measure(sweep: Sweep, evaluation: Evaluation, store: WritableStore) -> Refined | None:
    grid, scheduler, refined = store.grid, evaluation.client.scheduler, None
    missing, reported = grid.size - store.evaluated, set[str]()

    def record_plans() -> None:
        for name in evaluation.verified.keys() - reported:
            reported.add(name)
            choice = evaluation.verified[name]
            log.info("Path on %s: %s (%s).", name, choice.plan, choice.reason)
            store.update(replace(store.state, plans=store.state.plans | evaluation.records()))
            seconds = missing * choice.seconds_per_point
            if sweep.tolerance is None and (advice := tolerance_advice(grid, seconds)):
                log.info("This is about %s of work for one worker. %s", duration(seconds), advice)

    record_plans()
    if not missing:
        return None
    if sweep.curvature and not grid.axes:
        sweep.curvature.of_the_model(evaluation, store)
        return None
    # The writer closes before the workers do: after SIGTERM there is little time.
    with progress_display() as progress, Writer(store) as writer:

        def on_tick(workers: int) -> None:
            record_plans()
            progress.show(workers)
            writer.check()

        scheduler.on_tick = on_tick
        tolerance = (
            None
            if not sweep.curvature and _is_cheaper_to_measure(grid, evaluation)
            else sweep.tolerance
        )
        subsampling = _subsampling(evaluation, store, bool(tolerance and not sweep.curvature))
        measuring = Measuring(store, evaluation, subsampling, sweep.curvature, writer, progress)
        if tolerance:
            refined = measuring.to_tolerance(tolerance)
        else:
            measuring.everything()
    if count := measuring.not_finite:
        log.warning("The loss is NaN or infinite at %s points, stored as they are.", f"{count:,}")
    warn_of_unconverged(measuring.unconverged)
    if measuring.computation.fatal:
        raise measuring.computation.give_up()
    if store.evaluated < measuring.count:
        raise RunError(f"Part of {store.location} was damaged during the run. Run the job again.")
    return refined


def _subsampling(
    evaluation: Evaluation, store: WritableStore, is_refined: bool
) -> Subsampling | None:
    """A store that was refined on all the data goes on that way, and so reuses what it has."""
    is_worth_it = is_refined and store.evaluated < least_passes(store.grid) - audit_points(1)
    if not (is_worth_it or store.location.names(tallies.FOLDER)):
        return None
    subsets = usable_subsets(evaluation)
    return Subsampling(subsets, evaluation, store) if subsets else None


def _is_cheaper_to_measure(grid: Grid, evaluation: Evaluation) -> bool:
    """Than to interpolate, which also takes some time for each point of a large grid."""
    seconds = _INTERPOLATION_SECONDS[len(grid.axes)]
    return grid.size >= _LARGE_GRID and evaluation.first.choice.seconds_per_point < seconds


def tolerance_advice(grid: Grid, seconds: float) -> str | None:
    """For an exact run that is forecast to take this long."""
    if not seconds >= _LONG_RUN_SECONDS or 2 * least_passes(grid) > grid.size:
        return None
    return "With `tolerance = 0.01` under [grid], most points are interpolated instead."
