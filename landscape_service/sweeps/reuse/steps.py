"""What reuse adds to the steps of a run."""

import logging
from dataclasses import replace

from landscape_service.core.grid import Grid
from landscape_service.core.space import CURVATURE_FACTS
from landscape_service.core.subspace import Subspace
from landscape_service.job.identity import another_job
from landscape_service.spaces.hessian import WRONG_HESSIAN
from landscape_service.store import directions, permutations
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.resuming import require_same_values
from landscape_service.sweeps.reuse.overlap import refused_as_reuse
from landscape_service.sweeps.reuse.taking import Takeover, holds_on_the_new_grid
from landscape_service.sweeps.reuse.values import OlderValues
from landscape_service.sweeps.stored_directions import stored_subspace
from landscape_service.sweeps.sweep import Sweep
from landscape_service.workers.client import Client

log = logging.getLogger(__name__)


def reused_subspace(sweep: Sweep, client: Client) -> Subspace | None:
    """The older store's directions, if there is one and they still hold."""
    if not (sweep.overlap and sweep.overlap.has_directions):
        return None
    older = sweep.overlap.store
    with refused_as_reuse():
        subspace = stored_subspace(sweep, client, older)
    if (orders := older.attachment(permutations.NAME)) is not None:
        attributes = older.metadata.attributes(f"{SUBGROUP}/{permutations.NAME}")
        sweep.builder.attachments[permutations.NAME] = Attachment(orders, attributes)
    facts = {key: fact for key, fact in subspace.space.facts.items() if key not in CURVATURE_FACTS}
    space = replace(subspace.space, measured=[], facts=facts)  # A run measures its few landmarks.
    if not sweep.overlap.has_all:
        space = sweep.builder.remeasured(client, space)
    return replace(subspace, space=space)


def offered(sweep: Sweep, client: Client, grid: Grid, resumed: Store | None) -> Takeover | None:
    """What the older store has for this grid. It has yet to be `verified`."""
    if not (overlap := sweep.overlap):
        return None
    older, objective = overlap.store, client.objective
    shared = overlap.columns(objective, sweep.curvature.request.columns if sweep.curvature else [])
    if not shared or (resumed and directions.digest_of(resumed) != directions.digest_of(older)):
        log.info(
            "No value of %s still holds, since the loss, or the data behind the directions or "
            "the BatchNorm statistics, has changed.",
            older.location,
        )
        return None
    return Takeover.of(OlderValues(older, grid, sweep.columns(objective), shared), objective)


def verified(
    takeover: Takeover | None, sweep: Sweep, coordinator: SweepCoordinator
) -> Takeover | None:
    """Checks an older store as a resume would. Returns None if none of its values may be taken."""
    if not (takeover and sweep.overlap and takeover.values.store.counts.any()):
        return None
    older = sweep.overlap.store
    loaders = sweep.loaded.given.loaders
    unrepeatable = {s: loaders[s] for s in sweep.data.unrepeatable if s in sweep.overlap.splits}
    with refused_as_reuse():
        if older.state.is_of_an_earlier_release and sweep.overlap.has_curvature:
            assert sweep.curvature
            if sweep.curvature.by_differences:
                raise another_job(older.location, WRONG_HESSIAN)
        require_same_values(coordinator, older, unrepeatable, takeover.values.shared)
    if not holds_on_the_new_grid(older, coordinator):
        log.info("%s was made with TF32, which is too coarse for this job.", older.location)
        return None
    return takeover
