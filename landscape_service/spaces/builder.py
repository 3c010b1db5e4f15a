"""How to make a job's subspace."""

from collections.abc import Callable
from dataclasses import dataclass, field

from landscape_service.core.subspace import Subspace
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment
from landscape_service.workers.client import Client

WRONG_HESSIAN = "an earlier release made it from second derivatives that are wrong for this loss"


@dataclass(frozen=True)
class SubspaceBuilder:
    """Cheap to make; `build` may be costly.

    Call it before anything else uses the workers, since an inline worker moves the model.
    """

    fingerprint: str
    build: Callable[[Client], Subspace]
    attachments: dict[str, Attachment] = field(default_factory=dict)
    """What `build` leaves for the store."""
    fault_in: Callable[[Client, Store], str | None] = lambda client, store: None
    """What is wrong with the directions in a store of an earlier release, if anything is."""
