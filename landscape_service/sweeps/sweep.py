"""One run of a sweep: opens or creates its store, and measures what is missing."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Protocol

import numpy as np
import torch

from landscape_service.console.progress import progress_display
from landscape_service.console.units import duration
from landscape_service.core.errors import JobError, RunError, listed
from landscape_service.core.execution import Execution
from landscape_service.core.grid import Grid
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.objective.objective import Objective
from landscape_service.objective.snapshot import best_device
from landscape_service.store import directions
from landscape_service.store.location import Location
from landscape_service.store.metadata import SUBGROUP, Header, estimate_of
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment, WritableStore, leased
from landscape_service.store.writer import Writer
from landscape_service.sweeps.data import Data
from landscape_service.sweeps.measuring import Measuring, write_estimate
from landscape_service.sweeps.pool import Pool, Ready
from landscape_service.sweeps.refine.refinement import Refined, least_refined_points
from landscape_service.sweeps.scheduler import Driver
from landscape_service.sweeps.worker import Task, inline_pool

_LIBRARIES = ("landscape-service", "torch", "numpy", "ray", "zarr")
_LONG_RUN_SECONDS = 3600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """A job as plain objects. The subspace may be costly, so a resume reads it from the store."""

    objective: Objective
    data: Data
    fingerprints: dict[str, str]
    make_subspace: Callable[[], Subspace]
    make_grid: Callable[[Space], Grid]
    tolerance: float | None = None
    retries: int = 2
    job: dict[str, Any] | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Facts about this run for the store to keep, such as the job's folder."""

    def task(self) -> Task:
        subspace = self.make_subspace()
        return Task(self.objective, subspace, self.make_grid(subspace.space))


class Executor(Protocol):
    def prepare(self, task: Task) -> None:
        """Raise if the task can never run here. Nothing has been written yet."""

    def pool(
        self, task: Task, points: int, plans: Mapping[str, Any]
    ) -> AbstractContextManager[Pool]: ...


@dataclass(frozen=True)
class Inline:
    execution: Execution

    def prepare(self, task: Task) -> None:
        if self.execution.gpus_per_worker and best_device().type != "cuda":
            raise JobError(
                "execution.gpus_per_worker asks for a GPU, and this machine has none. Remove it."
            )

    def pool(
        self, task: Task, points: int, plans: Mapping[str, Any]
    ) -> AbstractContextManager[Pool]:
        device = torch.device("cpu") if self.execution.gpus_per_worker == 0 else best_device()
        return inline_pool(task, device, points, plans)


def run_sweep(
    sweep: Sweep, location: Location, executor: Executor, overwrite: bool = False
) -> None:
    existing = None if overwrite else Store.find(location)
    task = None
    if existing:
        require_same_job(existing, sweep)
    else:
        task = _with_known_point(sweep.task())
        executor.prepare(task)
    with leased(location) as guard:
        # Another driver may have come and gone while this one was loading.
        if not overwrite and (existing := Store.find(location)):
            require_same_job(existing, sweep)
            store = WritableStore(existing, guard)
            task = _resumed(store, sweep)
        elif task:
            attachments = {directions.NAME: _attachment(task.subspace), **sweep.data.attachments()}
            store = WritableStore.create(
                location, guard, _header(sweep, task), attachments, sweep.notes
            )
            del attachments
        else:
            raise RunError(f"{location} was removed while this run started. Run the job again.")
        if is_done(store, sweep.tolerance):
            log.info("Nothing is left to measure.")
            return
        store.update(**sweep.notes)
        refined = None
        if store.evaluated < store.grid.size:
            refined = _measure(store, sweep, task, executor)
        if sweep.tolerance or store.metadata.array(estimate_of(store.header.metrics[0])):
            write_estimate(store, refined, sweep.tolerance or 0.0)


def is_done(store: WritableStore, tolerance: float | None) -> bool:
    if not store.is_finished(store.evaluated):
        return False
    reached = store.state.get("estimate")
    if tolerance is None:
        return store.evaluated == store.grid.size
    return bool(reached and reached["tolerance"] <= tolerance)


def require_same_job(store: Store, sweep: Sweep) -> None:
    stored, ours = store.header.fingerprints, sweep.fingerprints
    if differing := [part for part in stored | ours if stored.get(part) != ours.get(part)]:
        raise _another_job(store, f"these differ: {', '.join(differing)}")


def _another_job(store: Store, difference: str) -> JobError:
    return JobError(
        f"{store.location} belongs to a different job; {difference}. Choose another output, undo "
        "the change, or replace the store with --overwrite."
    )


def _with_known_point(task: Task) -> Task:
    device = best_device()
    at_origin = task.quick_losses(np.array(task.subspace.space.centre), device)
    if at_origin and not np.isfinite(at_origin).all():
        log.warning(
            "The loss is not finite at the origin: %s. That is stored like any result.", at_origin
        )
    task = replace(task, known_point=task.measure_known_point(device))
    still = task.subspace.space.facts.get("zero_weights")
    if still and task.known_point and task.known_point["losses"] == at_origin:
        raise JobError(
            f"The picture would be flat: {listed(still, 2)} are all zero, as in an untrained "
            'adapter, so they stay put and the loss does not change. Set normalize = "unit".'
        )
    if not task.reproduces(again := task.measure_known_point(device)):
        raise JobError(
            f"Evaluating one point twice gave {task.known_point} and then {again}. The model or "
            "loss keeps state between calls, or has a random generator of its own. Remove that, "
            "or draw from torch's global generator, which is seeded at every point."
        )
    return task


def _attachment(subspace: Subspace) -> Attachment:
    stacks = {name: stack.numpy() for name, stack in subspace.stacks.items()}
    return directions.as_attachment(stacks, subspace.logarithmic)


def _header(sweep: Sweep, task: Task) -> Header:
    return Header(
        task.grid,
        task.subspace.space,
        task.objective.columns,
        task.objective.loss_columns,
        sweep.fingerprints,
        dict(task.known_point) if task.known_point else None,
        sweep.job,
        {library: version(library) for library in _LIBRARIES},
    )


def _resumed(store: WritableStore, sweep: Sweep) -> Task:
    if stacks := directions.read_stacks(store):
        logarithmic = frozenset(e["name"] for e in directions.layout_of(store) if e["logarithmic"])
        tensors = {name: torch.from_numpy(stack) for name, stack in stacks.items()}
        subspace = Subspace(tensors, store.header.space, logarithmic)
    else:
        log.warning("The stored directions are damaged. They will be computed again.")
        attachment = _attachment(subspace := sweep.make_subspace())
        if attachment.attributes != store.metadata.attributes(f"{SUBGROUP}/{directions.NAME}"):
            raise _another_job(
                store, "its directions are damaged, and do not come out the same again"
            )
        store.restore_attachment(directions.NAME, attachment.array)
    task = Task(sweep.objective, subspace, store.grid, store.header.known_point)
    found = task.measure_known_point(best_device())
    if sweep.objective.columns != store.header.metrics or not task.reproduces(found):
        raise _another_job(
            store, f"the code or a library now gives {found} where it gave {task.known_point}"
        )
    return task


def _measure(store: WritableStore, sweep: Sweep, task: Task, executor: Executor) -> Refined | None:
    grid, refined = store.grid, None
    missing = grid.size - store.evaluated
    if store.evaluated:
        log.info("Resuming: %s of %s points are stored.", f"{store.evaluated:,}", f"{grid.size:,}")
    plans = store.state.get("plans", {})
    reported: set[str] = set()

    def note_plan(ready: Ready) -> None:
        if ready.hardware in reported:
            return
        reported.add(ready.hardware)
        log.info(
            "Path on %s: %s (%s).", ready.hardware, ready.choice["path"], ready.choice["reason"]
        )
        plans[ready.hardware] = ready.choice
        store.update(plans=plans)
        seconds = missing * ready.seconds_per_point
        if sweep.tolerance is None and (advice := tolerance_advice(grid, seconds)):
            log.info("This is about %s of work for one worker. %s", duration(seconds), advice)

    expected = missing if sweep.tolerance is None else min(missing, least_refined_points(grid))
    with ExitStack() as stack:
        pool = stack.enter_context(executor.pool(task, expected, plans))
        progress = stack.enter_context(progress_display())
        writer = Writer(store)
        stack.callback(writer.close)  # Before the pool closes: after SIGTERM there is little time.
        driver = Driver(pool, grid, sweep.retries, progress, note_plan, writer.check)
        measuring = Measuring(store, driver, writer, progress)
        if sweep.tolerance is None:
            measuring.everything()
        else:
            refined = measuring.to_tolerance(sweep.tolerance, task.objective.share_columns)
    if count := measuring.not_finite:
        log.warning("The loss is NaN or infinite at %s points, stored as they are.", f"{count:,}")
    driver.require_no_fatal_points()
    if store.evaluated < measuring.count:
        raise RunError(f"Part of {store.location} was damaged during the run. Run the job again.")
    return refined


def tolerance_advice(grid: Grid, seconds: float) -> str | None:
    """For an exact run that is forecast to take this long."""
    if seconds < _LONG_RUN_SECONDS or 2 * least_refined_points(grid) > grid.size:
        return None
    return "With `tolerance = 0.01` under [grid], most points are interpolated instead."
