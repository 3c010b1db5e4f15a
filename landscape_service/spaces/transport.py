"""Sends a subspace to the workers without what they hold already, or can make."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from landscape_service.core.stacks import as_terms
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import row_blocks
from landscape_service.spaces.endpoints import with_endpoints
from landscape_service.spaces.random import WorkerMadeSubspace
from landscape_service.workers.worker import Worker


@dataclass(frozen=True)
class _SubspaceWithoutOrigins(Subspace):
    """A subspace in which some large stacks have an empty tensor in place of their origin."""

    own_origins: frozenset[str] = frozenset()
    """The names of those stacks. Their origin is the model's own tensor."""


def packed(subspace: Subspace, own: Mapping[str, Tensor]) -> Subspace:
    """Makes a subspace as small as it can be sent. `own` are the model's tensors."""
    if isinstance(subspace, WorkerMadeSubspace):
        return subspace
    stacks = dict(with_endpoints(subspace, own).stacks)
    own_origins = set()
    for name, stack in stacks.items():
        if isinstance(stack, tuple) and _has_same_values(stack[0], own[name]):
            stacks[name] = torch.empty(0, device="cpu"), *stack[1:]
            own_origins.add(name)
    return _SubspaceWithoutOrigins(
        stacks, subspace.space, subspace.logarithmic, own_origins=frozenset(own_origins)
    )


def _has_same_values(origin: Tensor, tensor: Tensor) -> bool:
    return all(torch.equal(origin[rows], tensor[rows].to(origin)) for rows in row_blocks(origin))


def unpacked(subspace: Subspace, worker: Worker) -> Subspace:
    """Completes a packed subspace on a worker."""
    if isinstance(subspace, WorkerMadeSubspace) and subspace.seeded:
        return subspace.seeded.subspace_on(worker)
    assert isinstance(subspace, _SubspaceWithoutOrigins)
    stacks = dict(subspace.stacks)
    for name in subspace.own_origins:
        stacks[name] = worker.replica.original(name), *as_terms(stacks[name])[1:]
    return Subspace(stacks, subspace.space, subspace.logarithmic)
