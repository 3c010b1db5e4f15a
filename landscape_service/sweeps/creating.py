"""Writes a sweep's new store: its header, its directions and its first point."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from landscape_service.core.subspace import Subspace
from landscape_service.job.submission import as_recorded
from landscape_service.store import directions
from landscape_service.store.location import Location
from landscape_service.store.metadata import Header, State
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.stored_directions import directions_attachment
from landscape_service.sweeps.sweep import Sweep


def new_store(
    sweep: Sweep,
    coordinator: SweepCoordinator,
    subspace: Subspace,
    location: Location,
    guard: Callable[[], None],
) -> WritableStore:
    """Creates the store, in place of any that is there. `guard` checks the writer's lease."""
    attachments = {}
    if not sweep.directions_on_workers:
        attachments[directions.NAME] = directions_attachment(subspace)
    attachments |= sweep.data.attachments() | sweep.builder.attachments
    state = with_job(State(tf32_errors={}), sweep)
    store = WritableStore.create(location, guard, _header(sweep, coordinator), attachments, state)
    store_verification_point(sweep, store, coordinator)
    return store


def store_verification_point(
    sweep: Sweep, store: WritableStore, coordinator: SweepCoordinator
) -> None:
    """Stores the point at which the path was verified, unless it still lacks its curvature."""
    if not sweep.curvature:
        cell, tally = coordinator.verification_point
        store.put(cell // store.grid.chunk_size, [(np.array([cell]), tally.values)])


def with_job(state: State, sweep: Sweep) -> State:
    """Adds the job that `resume` would run. Live objects leave none."""
    if sweep.loaded.is_live:
        return state
    job, folder = as_recorded(sweep.loaded.file)
    return replace(state, job=job, job_folder=folder)


def _header(sweep: Sweep, coordinator: SweepCoordinator) -> Header:
    """Collects what never changes about a store."""
    objective, first_worker = coordinator.client.objective, coordinator.first_worker
    known_point = None
    if first_worker.first_batches:
        losses = [first_worker.first_batches[name] for name in objective.loss_columns]
        known_point = {"losses": losses, "device": first_worker.device}
    space = coordinator.task.subspace.space
    if sweep.curvature:
        space = replace(space, facts=space.facts | sweep.curvature.facts)
    return Header(
        coordinator.task.grid,
        space,
        sweep.columns(objective),
        objective.loss_columns,
        sweep.identity.parts,
        known_point,
        with_job(State(), sweep).job,
        sweep.versions,
        sweep.better(objective),
        sweep.revisions,
    )
