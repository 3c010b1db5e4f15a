"""One run of a sweep: opens or creates its store, and measures what is missing."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Protocol

import numpy as np
import torch

from landscape_service.core.borrowing import best_device
from landscape_service.core.errors import JobError, RunError
from landscape_service.core.execution import Execution
from landscape_service.core.grid import Floats, Grid, Integers
from landscape_service.core.objective import Objective
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.driver.data import Data
from landscape_service.driver.loop import Driver
from landscape_service.driver.order import missing_cells
from landscape_service.driver.pool import Pool, Ready
from landscape_service.driver.progress import Progress, progress_display
from landscape_service.driver.worker import Task, inline_pool
from landscape_service.store import directions
from landscape_service.store.location import Location
from landscape_service.store.metadata import SUBGROUP, Header
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment, WritableStore, leased
from landscape_service.store.writer import Writer

_LIBRARIES = ("landscape-service", "torch", "numpy", "ray", "zarr")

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
        executor.prepare(task)
        with progress_display() as progress:
            _measure(store, sweep, task, executor, progress)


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


@contextmanager
def _driving(
    store: WritableStore,
    sweep: Sweep,
    task: Task,
    executor: Executor,
    progress: Progress,
    points: int,
) -> Iterator[tuple[Driver, Writer]]:
    plans = store.state.get("plans", {})
    reported: set[str] = set()

    def note_plan(ready: Ready) -> None:
        if ready.hardware not in reported:
            reported.add(ready.hardware)
            log.info(
                "Path on %s: %s (%s).", ready.hardware, ready.choice["path"], ready.choice["reason"]
            )
            plans[ready.hardware] = ready.choice
            store.update(plans=plans)

    with ExitStack() as stack:
        pool = stack.enter_context(executor.pool(task, points, plans))
        writer = Writer(store)
        stack.callback(writer.close)  # Before the pool closes: after SIGTERM there is little time.
        yield Driver(pool, store.grid, sweep.retries, progress, note_plan, writer.check), writer


def _measure(
    store: WritableStore, sweep: Sweep, task: Task, executor: Executor, progress: Progress
) -> None:
    grid, broken = store.grid, 0
    missing = grid.size - store.evaluated
    if store.evaluated:
        log.info("Resuming: %s of %s points are stored.", f"{store.evaluated:,}", f"{grid.size:,}")
    losses = [store.header.metrics.index(name) for name in store.header.losses]
    with _driving(store, sweep, task, executor, progress, missing) as (driver, writer):

        def deliver(cells: Integers, values: Floats) -> None:
            nonlocal broken
            writer.add(cells, values)
            if not np.isfinite(values.sum()):
                broken += int((~np.isfinite(values[:, losses])).any(1).sum())

        progress.begin(store.evaluated, grid.size)
        driver.measure(missing_cells(store), missing, deliver, last=True)
    if broken:
        log.warning("The loss is NaN or infinite at %s points, stored as they are.", f"{broken:,}")
    driver.require_no_fatal_points()
    if store.evaluated < grid.size:
        raise RunError(f"Part of {store.location} was damaged during the run. Run the job again.")
