"""Turns a subspace into what a store keeps of it, and back."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from landscape_service.core.stacks import (
    Endpoint,
    Stack,
    as_tensors_if_small,
    dense,
    dtype_of,
    values_of,
)
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import row_blocks
from landscape_service.job.identity import another_job
from landscape_service.spaces.random import require_same_noise
from landscape_service.store import directions
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment, WritableStore
from landscape_service.sweeps.sweep import Sweep
from landscape_service.workers.client import Client

log = logging.getLogger(__name__)


def directions_attachment(subspace: Subspace) -> Attachment:
    """Lays the origin and the directions out as the one array that a store keeps."""

    def pieces(name: str, row: int) -> Iterator[NDArray[np.generic]]:
        term = subspace.stacks[name][row]
        assert not isinstance(term, Endpoint), "only a task's subspace has those"
        return (dense(term, rows).numpy() for rows in row_blocks(values_of(term)))

    layout = [
        directions.entry(name, _array_like(stack), name in subspace.logarithmic)
        for name, stack in subspace.stacks.items()
    ]
    return directions.as_attachment(layout, subspace.directions + 1, pieces)


def _array_like(stack: Stack) -> NDArray[np.generic]:
    """An array with the shape and the dtype of a stack's weights, which takes no memory."""
    return torch.zeros((), dtype=dtype_of(stack), device="cpu").expand_as(stack[0]).numpy()


def stored_subspace(sweep: Sweep, client: Client, store: Store) -> Subspace:
    """Reads a store's subspace, or makes it again. Raises if an earlier release got it wrong."""
    if store.state.is_of_an_earlier_release and (fault := sweep.builder.fault_in(client, store)):
        raise another_job(store.location, fault)
    if sweep.directions_on_workers:
        subspace = sweep.builder.build(client)
        require_same_noise(subspace.space, store)
        return subspace
    if not (stacks := directions.read_stacks(store)):
        return _repaired_subspace(sweep, client, store)
    layout = directions.layout_of(store)
    logarithmic = frozenset(entry["name"] for entry in layout if entry["logarithmic"])
    tensors = {name: torch.from_numpy(stack) for name, stack in stacks.items()}
    return Subspace(as_tensors_if_small(tensors), store.header.space, logarithmic)


def _repaired_subspace(sweep: Sweep, client: Client, store: Store) -> Subspace:
    """Computes damaged directions again, and stores them if they have the stored digest."""
    log.warning("The stored directions are damaged. They will be computed again.")
    subspace = sweep.builder.rebuild(client, store.header.space)
    attachment = directions_attachment(subspace)
    if attachment.attributes != store.metadata.attributes(f"{SUBGROUP}/{directions.NAME}"):
        raise another_job(
            store.location, "its directions are damaged, and do not come out the same again"
        )
    if isinstance(store, WritableStore):
        store.restore_attachment(directions.NAME, attachment.array)
    return subspace
