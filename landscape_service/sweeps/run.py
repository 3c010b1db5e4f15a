"""One run of a sweep, step by step as `docs/architecture.md` tells it."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from landscape_service.console.progress import announced
from landscape_service.core.errors import RunError
from landscape_service.core.subspace import Subspace
from landscape_service.job.identity import another_job
from landscape_service.spaces.hessian import WRONG_HESSIAN
from landscape_service.store.location import Location
from landscape_service.store.metadata import estimate_of
from landscape_service.store.ownership import is_in_an_array, leased
from landscape_service.store.store import Store
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.creating import new_store, store_verification_point, with_job
from landscape_service.sweeps.filling import fill
from landscape_service.sweeps.history import RunRecorder
from landscape_service.sweeps.landmarks import with_landmarks_measured
from landscape_service.sweeps.measuring import write_estimate
from landscape_service.sweeps.resuming import require_same_values
from landscape_service.sweeps.reuse import steps as reuse
from landscape_service.sweeps.reuse.taking import Takeover, record_reuse, take_over
from landscape_service.sweeps.stored_directions import stored_subspace
from landscape_service.sweeps.sweep import Precedents, Sweep
from landscape_service.sweeps.task import SweepTask
from landscape_service.workers.client import Client

log = logging.getLogger(__name__)


class _StoreAppeared(Exception):
    """Another driver made the store while this one was preparing to."""


def run_sweep(
    sweep: Sweep,
    location: Location,
    client: Client,
    overwrite: bool,
    precedents: Precedents,
    on_open: Callable[[], None] = lambda: None,
) -> None:
    """Measures what the store at `location` lacks. If there is no store, it makes one.

    `precedents` are what like jobs have found, and this one adds to them.
    `on_open` is called once the store is known to be this job's.
    """
    steps = partial(_run_steps, sweep, location, client, overwrite, precedents, on_open)
    with client:
        try:
            steps()
        except _StoreAppeared:
            steps()


def _run_steps(
    sweep: Sweep,
    location: Location,
    client: Client,
    overwrite: bool,
    precedents: Precedents,
    on_open: Callable[[], None],
) -> None:
    """Steps 2 to 7. Step 1 has loaded `sweep`. No store is written or erased before step 6."""
    with (
        ExitStack() as lease,
        RunRecorder(client, sweep.loaded.file.folder, sweep.has_output) as recorder,
    ):
        resumed = None if overwrite else _store_to_resume(sweep, location, lease)
        recorder.store = resumed
        if not resumed:
            sweep.loaded.inputs.require_kept(partial(is_in_an_array, location))
        elif resumed.satisfies(sweep.tolerance, resumed.evaluated):
            sweep = replace(sweep, overlap=None)

        subspace = _build_space(sweep, client, resumed)
        _try_model(sweep, client, resumed)
        task = sweep.task(subspace, client, resumed, precedents)
        takeover = reuse.offered(sweep, client, task.grid, resumed)
        coordinator = _choose_path(sweep, client, task, resumed, takeover, precedents)
        _verify_path(sweep, coordinator, resumed)
        takeover = reuse.verified(takeover, sweep, coordinator)
        store = resumed or _create_store(sweep, coordinator, subspace, location, overwrite, lease)
        recorder.store = store
        on_open()
        _measure_landmarks(sweep, coordinator, store)
        if resumed and resumed.satisfies(sweep.tolerance, resumed.evaluated):
            log.info("Nothing is left to measure.")
        else:
            if resumed and store.evaluated < store.grid.size:
                stored, size = store.evaluated, store.grid.size
                log.info("Resuming: %s of %s points are stored.", f"{stored:,}", f"{size:,}")
            recorder.begin(coordinator)
            _measure_points(sweep, coordinator, store, precedents, takeover, recorder)

        precedents.plans.update(coordinator.plan_records())


def _store_to_resume(sweep: Sweep, location: Location, lease: ExitStack) -> WritableStore | None:
    """Opens the store under a lease, if there is one. Raises if it is another job's."""
    if not (store := Store.find(location)):
        return None
    sweep.identity.require_same(store.header.fingerprints, location)
    guard = lease.enter_context(leased(location))
    if not (store := Store.find(location)):  # Another driver may have come and gone meanwhile.
        raise RunError(f"{location} was removed while this run started. Run the job again.")
    sweep.identity.require_same(store.header.fingerprints, location)
    return WritableStore(store, guard)


def _build_space(sweep: Sweep, client: Client, resumed: WritableStore | None) -> Subspace:
    """Step 2: makes the origin and the directions, or reads those of a store."""
    if sweep.directions_on_workers:  # Or starting the workers would be announced as this step.
        client.try_the_model()
    if resumed:
        if not sweep.builder.still_holds(resumed, list(sweep.loaded.job.metrics)):
            raise another_job(resumed.location, "its best mix was searched for by another goal")
        with announced("Reading the directions"):
            return stored_subspace(sweep, client, resumed)
    with announced("Making the directions"):
        return reuse.reused_subspace(sweep, client) or sweep.builder.build(client)


def _try_model(sweep: Sweep, client: Client, resumed: WritableStore | None) -> None:
    """Step 3: finds the job's metrics, and raises if the job or the store does not fit them."""
    client.try_the_model()
    sweep.better(client.objective)
    if not resumed:
        if sweep.curvature:
            sweep.curvature.prepare(client)
        return
    columns, stored_columns = sweep.columns(client.objective), resumed.header.metrics
    if columns != stored_columns:
        difference = f"it holds {stored_columns}, and this job gives {columns}"
        raise another_job(resumed.location, difference)
    is_unchecked = resumed.state.is_of_an_earlier_release
    if sweep.curvature and (resumed.evaluated < resumed.grid.size or is_unchecked):
        sweep.curvature.prepare(client)
        if sweep.curvature.by_differences and is_unchecked:
            raise another_job(resumed.location, WRONG_HESSIAN)


def _choose_path(
    sweep: Sweep,
    client: Client,
    task: SweepTask,
    resumed: WritableStore | None,
    takeover: Takeover | None,
    precedents: Precedents,
) -> SweepCoordinator:
    """Step 4: lets one worker climb the ladder, for as many points as are left."""
    if not resumed:
        done = max(1, int(takeover.passes_saved) if takeover else 0)
        points = sweep.points_to_plan_for(task.grid, done, client.objective)
        return SweepCoordinator.planned(client, task, points, dict(precedents.plans))
    points = 0
    if not resumed.satisfies(sweep.tolerance, resumed.evaluated):
        points = sweep.points_to_plan_for(task.grid, resumed.evaluated, client.objective)
    coordinator = SweepCoordinator.planned(client, task, points, resumed.state.plans)
    coordinator.allow_for(resumed.state.tf32_errors or {})
    return coordinator


def _verify_path(
    sweep: Sweep, coordinator: SweepCoordinator, resumed: WritableStore | None
) -> None:
    """Step 5: compares the path with the reference on all the data, and with any stored values."""
    if resumed and resumed.evaluated:
        loaders = sweep.loaded.given.loaders
        unrepeatable = {split: loaders[split] for split in sweep.data.unrepeatable}
        require_same_values(coordinator, resumed, unrepeatable)
        return
    if not resumed:
        _warn_if_origin_is_not_finite(coordinator)
    coordinator.verify()
    if resumed:
        store_verification_point(sweep, resumed, coordinator)


def _warn_if_origin_is_not_finite(coordinator: SweepCoordinator) -> None:
    at_origin = coordinator.first_worker.at_origin or {}
    losses = [at_origin.get(column, 0.0) for column in coordinator.client.objective.loss_columns]
    if faults := [loss for loss in losses if not math.isfinite(loss)]:
        log.warning(
            "The loss is not finite at the origin: %s. That is stored like any result.", faults
        )


def _create_store(
    sweep: Sweep,
    coordinator: SweepCoordinator,
    subspace: Subspace,
    location: Location,
    overwrite: bool,
    lease: ExitStack,
) -> WritableStore:
    """Step 6: takes the lease, and writes a new store that holds the verification point."""
    guard = lease.enter_context(leased(location))
    if not overwrite and Store.find(location):
        raise _StoreAppeared
    return new_store(sweep, coordinator, subspace, location, guard)


def _measure_landmarks(sweep: Sweep, coordinator: SweepCoordinator, store: WritableStore) -> None:
    """Measures the centre and the checkpoints, where the grid does not."""
    space = with_landmarks_measured(store.header.space, coordinator, bool(sweep.tolerance))
    better = sweep.better(coordinator.client.objective)
    store.set_header(replace(store.header, space=space, better=better))


def _measure_points(
    sweep: Sweep,
    coordinator: SweepCoordinator,
    store: WritableStore,
    precedents: Precedents,
    takeover: Takeover | None,
    recorder: RunRecorder,
) -> None:
    """Step 7: takes over an older store's points, measures the rest, and writes any estimate."""
    store.update(with_job(store.state, sweep))
    if takeover:
        log.info("Reusing %s.", takeover.describe(store.grid))
        take_over(takeover, store, coordinator)
    refined = fill(sweep, coordinator, store, precedents.plans, takeover, recorder)
    if takeover and not takeover.values.is_whole:
        record_reuse(takeover, store)
    has_estimate = store.metadata.array(estimate_of(store.header.metrics[0]))
    if sweep.tolerance or has_estimate:
        write_estimate(store, refined, sweep.tolerance or 0.0)
