"""One run of a sweep: creates its store, or opens it and checks that it is this job's."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from landscape_service.console.progress import announced
from landscape_service.core.errors import RunError
from landscape_service.core.stacks import (
    Endpoint,
    Stack,
    as_tensors_if_small,
    dense,
    dtype_of,
    values_of,
)
from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.core.tensors import row_blocks
from landscape_service.job.identity import another_job
from landscape_service.spaces.builder import WRONG_HESSIAN
from landscape_service.spaces.on_workers import packed, require_same_noise
from landscape_service.store import directions
from landscape_service.store.location import Location
from landscape_service.store.metadata import SUBGROUP, Header, State, estimate_of
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment, WritableStore, is_in_an_array, leased
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.filling import fill
from landscape_service.sweeps.landmarks import with_landmarks_measured
from landscape_service.sweeps.measuring import write_estimate
from landscape_service.sweeps.resuming import require_same_values
from landscape_service.sweeps.sweep import Sweep
from landscape_service.sweeps.task import SweepTask
from landscape_service.workers.client import Client

_LIBRARIES = ("landscape-service", "torch", "numpy", "ray", "zarr")

log = logging.getLogger(__name__)


def run_sweep(
    sweep: Sweep,
    location: Location,
    client: Client,
    overwrite: bool,
    plans: dict[str, Any],
    on_open: Callable[[], None] = lambda: None,
) -> None:
    """`plans` are those of like jobs, which are tried first. This one's are added.

    `on_open` is called once the store is known to be this job's.
    """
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
                coordinator = _resumed(sweep, client, store)
            elif started:
                subspace, coordinator, cell, tally = started
                attachments = (
                    {} if sweep.directions_on_workers else {directions.NAME: _attachment(subspace)}
                )
                attachments |= sweep.data.attachments() | sweep.builder.attachments
                header = _header(sweep, coordinator)
                store = WritableStore.create(
                    location, guard, header, attachments, _state(sweep, State(tf32_errors={}))
                )
                del attachments
                _store_verification_point(sweep, store, cell, tally)
            else:
                raise RunError(f"{location} was removed while this run started. Run the job again.")
            on_open()
            _finish(sweep, coordinator, store, not existing, plans)
            plans.update(coordinator.records())


def _started(
    sweep: Sweep, client: Client, plans: dict[str, Any]
) -> tuple[Subspace, SweepCoordinator, int, Tally]:
    if (
        sweep.directions_on_workers
    ):  # So that starting the workers is not announced as making directions.
        client.try_the_model()
    with announced("Making the directions"):
        task = sweep.task(subspace := sweep.builder.build(client))
    sweep.better(client.objective)
    if sweep.curvature:
        sweep.curvature.prepare(client)
    coordinator = SweepCoordinator(
        client, task, sweep.points_to_plan_for(task.grid, 1, client.objective), dict(plans)
    )
    origin = coordinator.first.at_origin or {}
    if losses := [
        v for k, v in origin.items() if k in client.objective.loss_columns and not math.isfinite(v)
    ]:
        log.warning(
            "The loss is not finite at the origin: %s. That is stored like any result.", losses
        )
    return subspace, coordinator, *coordinator.check()


def _store_verification_point(sweep: Sweep, store: WritableStore, cell: int, tally: Tally) -> None:
    if not sweep.curvature:
        store.put(cell // store.grid.chunk_size, [(np.array([cell]), tally.values)])


def _attachment(subspace: Subspace) -> Attachment:
    def pieces(name: str, row: int) -> Iterator[NDArray[Any]]:
        term = subspace.stacks[name][row]
        assert not isinstance(term, Endpoint), "only a task's subspace has those"
        return (dense(term, rows).numpy() for rows in row_blocks(values_of(term)))

    layout = [
        directions.entry(name, _like(stack), name in subspace.logarithmic)
        for name, stack in subspace.stacks.items()
    ]
    return directions.as_attachment(layout, subspace.directions + 1, pieces)


def _like(stack: Stack) -> NDArray[Any]:
    """An array of the shape and the dtype of its weights, which takes no memory."""
    return torch.zeros((), dtype=dtype_of(stack), device="cpu").expand_as(stack[0]).numpy()


def _header(sweep: Sweep, coordinator: SweepCoordinator) -> Header:
    objective, first = coordinator.client.objective, coordinator.first
    losses = (
        [first.first_batches[name] for name in objective.loss_columns]
        if first.first_batches
        else None
    )
    space = coordinator.task.subspace.space
    if sweep.curvature and sweep.curvature.by_differences:
        space = replace(space, facts=space.facts | {"by_differences": True})
    return Header(
        coordinator.task.grid,
        space,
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
    if store.state.is_of_an_earlier_release and (fault := sweep.builder.fault_in(client, store)):
        raise another_job(store.location, fault)
    if sweep.directions_on_workers:
        subspace = sweep.builder.build(client)
        require_same_noise(subspace.space, store)
        return subspace
    if stacks := directions.read_stacks(store):
        logarithmic = frozenset(e["name"] for e in directions.layout_of(store) if e["logarithmic"])
        tensors = {name: torch.from_numpy(stack) for name, stack in stacks.items()}
        return Subspace(as_tensors_if_small(tensors), store.header.space, logarithmic)
    log.warning("The stored directions are damaged. They will be computed again.")
    attachment = _attachment(subspace := sweep.builder.build(client))
    if attachment.attributes != store.metadata.attributes(f"{SUBGROUP}/{directions.NAME}"):
        raise another_job(
            store.location, "its directions are damaged, and do not come out the same again"
        )
    if isinstance(store, WritableStore):
        store.restore_attachment(directions.NAME, attachment.array)
    return subspace


def _resumed(sweep: Sweep, client: Client, store: WritableStore) -> SweepCoordinator:
    with announced("Reading the directions"):
        subspace, header = stored_subspace(sweep, client, store), store.header
    arithmetic = sweep.arithmetic_on_resume(store)
    task = SweepTask(packed(subspace, sweep.tensors), store.grid, arithmetic)
    if (columns := sweep.columns(client.objective)) != header.metrics:
        raise another_job(
            store.location, f"it holds {header.metrics}, and this job gives {columns}"
        )
    left = (
        0
        if store.satisfies(sweep.tolerance, store.evaluated)
        else sweep.points_to_plan_for(store.grid, store.evaluated, client.objective)
    )
    is_unchecked = store.state.is_of_an_earlier_release
    if sweep.curvature and (store.evaluated < store.grid.size or is_unchecked):
        sweep.curvature.prepare(client)
        if sweep.curvature.by_differences and is_unchecked:
            raise another_job(store.location, WRONG_HESSIAN)
    coordinator = SweepCoordinator(client, task, left, store.state.plans)
    coordinator.allow_for(store.state.tf32_errors or {})
    if store.evaluated:
        loaders = sweep.loaded.given.loaders
        require_same_values(coordinator, store, {k: loaders[k] for k in sweep.data.unrepeatable})
    else:
        _store_verification_point(sweep, store, *coordinator.check())
    return coordinator


def _finish(
    sweep: Sweep,
    coordinator: SweepCoordinator,
    store: WritableStore,
    is_new: bool,
    plans: dict[str, Any],
) -> None:
    space = with_landmarks_measured(store.header.space, coordinator, bool(sweep.tolerance))
    better = sweep.better(coordinator.client.objective)
    store.set_header(replace(store.header, space=space, better=better))
    if not is_new and store.satisfies(sweep.tolerance, store.evaluated):
        log.info("Nothing is left to measure.")
        return
    if not is_new and store.evaluated < store.grid.size:
        stored, size = store.evaluated, store.grid.size
        log.info("Resuming: %s of %s points are stored.", f"{stored:,}", f"{size:,}")
    store.update(_state(sweep, store.state))
    refined = fill(sweep, coordinator, store, plans)
    if sweep.tolerance or store.metadata.array(estimate_of(store.header.metrics[0])):
        write_estimate(store, refined, sweep.tolerance or 0.0)
