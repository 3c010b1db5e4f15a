"""Chooses how a store's missing points are measured, and reports on it."""

import logging
from dataclasses import replace

from landscape_service.console.progress import progress_display
from landscape_service.console.units import duration
from landscape_service.core.errors import RunError
from landscape_service.core.grid import Grid
from landscape_service.objective.objective import Objective
from landscape_service.objective.subsets import subsets_of
from landscape_service.store import tallies
from landscape_service.store.writable import WritableStore
from landscape_service.store.writer import Writer
from landscape_service.sweeps.coordinator import PlanRecords, SweepCoordinator
from landscape_service.sweeps.curvature import warn_of_unconverged
from landscape_service.sweeps.history import RunRecorder
from landscape_service.sweeps.measuring import PointMeasurer
from landscape_service.sweeps.refine.refinement import Refined, audit_points, least_passes
from landscape_service.sweeps.reuse.taking import Takeover
from landscape_service.sweeps.subsampling import Subsampling, usable_subsets
from landscape_service.sweeps.sweep import Sweep

_LONG_RUN_SECONDS = 3600
_LARGE_GRID = 500_000
_INTERPOLATION_SECONDS = {1: 1e-6, 2: 1e-7}  # For a point of a line, and of a plane.

log = logging.getLogger(__name__)


def fill(
    sweep: Sweep,
    coordinator: SweepCoordinator,
    store: WritableStore,
    announced: PlanRecords,
    takeover: Takeover | None,
    recorder: RunRecorder,
) -> Refined | None:
    """Measures what is missing. `announced` are the plans that other members have logged."""
    grid, scheduler = store.grid, coordinator.client.scheduler
    missing = grid.size - store.evaluated
    reported: set[str] = set()
    refined = None

    def record_plans() -> None:
        """Stores and logs each plan that has been verified since the last call."""
        if coordinator.tf32_errors:  # Before any value that it has made is stored.
            store.update(replace(store.state, tf32_errors=dict(coordinator.tf32_errors)))
        for name in coordinator.verified.keys() - reported:
            reported.add(name)
            choice = coordinator.verified[name]
            if announced.get(name, {}).get("path") != str(choice.plan):
                log.info("Path on %s: %s (%s).", name, choice.plan, choice.reason)
            store.update(replace(store.state, plans=store.state.plans | coordinator.plan_records()))
            seconds = missing * choice.seconds_per_point
            if sweep.tolerance is None and (
                advice := tolerance_advice(grid, coordinator.client.objective, seconds)
            ):
                log.info("This is about %s of work for one worker. %s", duration(seconds), advice)

    record_plans()
    if not missing:
        return None
    has_curvature = takeover and takeover.points and takeover.spans
    if sweep.curvature and not grid.axes and not has_curvature:
        sweep.curvature.of_the_model(coordinator, store)
        return None
    # The writer closes before the workers do: after SIGTERM there is little time.
    with progress_display() as progress, Writer(store) as writer:

        def on_tick(workers: int) -> None:
            record_plans()
            progress.show(workers)
            recorder.note(progress, workers)
            writer.check()

        scheduler.on_tick = on_tick
        is_exact = not sweep.curvature and _is_cheaper_to_measure(grid, coordinator)
        tolerance = None if is_exact else sweep.tolerance
        subsampling = _subsampling(coordinator, store, bool(tolerance and not sweep.curvature))
        measuring = PointMeasurer(
            store, coordinator, subsampling, sweep.curvature, writer, progress, takeover
        )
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
    coordinator: SweepCoordinator, store: WritableStore, is_refined: bool
) -> Subsampling | None:
    """Sets up measuring on subsets of the data, if that pays or the store has begun so.

    A store that was refined on all the data goes on that way, and so reuses what it has.
    """
    own = store.evaluated - sum(each["points"] for each in store.state.reused)
    is_worth_it = is_refined and own < least_passes(store.grid) - audit_points(1)
    if not (is_worth_it or store.location.names(tallies.FOLDER)):
        return None
    subsets = usable_subsets(coordinator)
    return Subsampling(subsets, coordinator, store) if subsets else None


def _is_cheaper_to_measure(grid: Grid, coordinator: SweepCoordinator) -> bool:
    """Whether measuring a point of this large grid is quicker than interpolating it."""
    seconds = _INTERPOLATION_SECONDS[len(grid.axes)]
    return grid.size >= _LARGE_GRID and coordinator.first_worker.choice.seconds_per_point < seconds


def tolerance_advice(grid: Grid, objective: Objective, seconds: float) -> str | None:
    """Suggests a tolerance, if an exact run of so many seconds would gain much from one."""
    if not seconds >= _LONG_RUN_SECONDS:
        return None
    subsets = subsets_of(objective, "samples")
    if 2 * least_passes(grid, subsets.costs if subsets else (1,)) > grid.size:
        return None
    return "With `tolerance = 0.01` under [grid], it would take far fewer passes over the data."
