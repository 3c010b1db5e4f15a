"""A store's origin and directions."""

from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from landscape_service.api.running import Place, loaded_with_workers, recorded_job
from landscape_service.core.errors import JobError
from landscape_service.core.execution import usable_cores
from landscape_service.store import directions
from landscape_service.store.store import Store


def open_directions(path: Place, job_dir: Place | None = None) -> dict[str, NDArray[np.generic]]:
    """For each tensor that moves, an array of its origin followed by its part of each direction.

    Large random directions are not stored. They are made again from the store's job, whose files
    are looked for in `job_dir` if they have moved.
    """
    store = Store.open(path)
    if directions.DIGEST in store.header.space.facts:
        return _made_again(store, job_dir)
    if (stacks := directions.read_stacks(store)) is None:
        raise JobError(
            f"The directions in {store.location} are damaged. Run `landscape resume` on it."
        )
    return stacks


def _made_again(store: Store, job_dir: Place | None) -> dict[str, NDArray[np.generic]]:
    """Makes a store's large random directions again, from its job and its seed."""
    from landscape_service.core.stacks import as_tensor
    from landscape_service.job.identity import another_job, weights_digest
    from landscape_service.spaces.builder import SpaceContext
    from landscape_service.spaces.random import require_same_noise, seeded_directions

    file = recorded_job(store.location.address, job_dir, {})
    with loaded_with_workers(file, None, inline=True) as (loaded, _), ExitStack() as held:
        if weights_digest(loaded) != store.header.fingerprints["weights"]:
            raise another_job(store.location, "the model's weights have changed")
        found = seeded_directions(SpaceContext(loaded, store)).subspace(
            loaded.model, loaded.origin(), usable_cores(), held
        )
        require_same_noise(found.space, store)
        return {name: as_tensor(stack).numpy() for name, stack in found.stacks.items()}
