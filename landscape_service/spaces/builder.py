"""What every kind of space is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.job.identity import settings_of
from landscape_service.job.loading import LoadedJob
from landscape_service.job.schema import SweepJob
from landscape_service.objective.memory import require_memory, weight_bytes
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment
from landscape_service.workers.client import Client


@dataclass(frozen=True)
class SpaceContext:
    """The job that a space is made for."""

    loaded: LoadedJob[SweepJob]
    store: Store | None = None
    """The one to resume, whose directions the space must have."""
    directions_on_workers: bool = False
    output: Location | None = None
    """Where a search may keep what it has found, if the result is kept."""

    @property
    def axes(self) -> int:
        return len(self.loaded.job.grid.axes)

    def settings(self) -> list[object]:
        """What goes into every space's fingerprint: its keys, and the names of what moves.

        Paths are left out, since a builder adds the contents of its files.
        """
        keys = settings_of(self.loaded.job.space, "paths", "path", "restarts")
        return [keys, list(self.loaded.origin())]

    def require_memory_for(self, vectors: int) -> None:
        """Raises unless the driver has room for so many vectors of the moving weights."""
        needed = vectors * weight_bytes(self.loaded.origin().values())
        advice = "Move fewer with model.vary."
        require_memory(needed, torch.device("cpu"), "Making the directions", advice)


@dataclass(frozen=True)
class SubspaceBuilder:
    """Names a subspace, which is cheap, and builds it on request, which may be costly."""

    fingerprint: str
    """A digest of all that the directions depend on. A resume compares it with the store's."""
    build: Callable[[Client], Subspace]
    """Call it before anything else uses the workers, since an inline worker moves the model."""
    attachments: dict[str, Attachment] = field(default_factory=dict)
    """What `build` leaves for the store."""
    fault_in: Callable[[Client, Store], str | None] = lambda client, store: None
    """Says what is wrong with the directions in a store of an earlier release, if anything is."""
    made_from: Sequence[str] = ()
    """The splits on whose loss the directions depend."""
    still_holds: Callable[[Store, Sequence[str]], bool] = lambda older, same_scores: True
    """Whether an older store's directions would be made again, given those splits and the loss."""
    remeasured: Callable[[Client, Space], Space] = lambda client, space: space
    """An older store's space, with any values that it lists measured for this job."""
    without_search: Callable[[Client, Space | None], Subspace] | None = None
    """For a space that `build` searches for. See `rebuild`."""

    def rebuild(self, client: Client, earlier: Space | None) -> Subspace:
        """Builds the `earlier` space again, with no search. With none, a stand-in may serve."""
        return self.without_search(client, earlier) if self.without_search else self.build(client)
