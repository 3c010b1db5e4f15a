"""Decides what of a subspace stays on a worker's GPU, and what is sent there for each point."""

from dataclasses import replace

import torch
from torch import Tensor

from landscape_service.core.stacks import Stack, held_bytes, placed
from landscape_service.core.subspace import Subspace
from landscape_service.evaluate.activations import activation_bytes
from landscape_service.evaluate.feed import ByteBudget
from landscape_service.evaluate.replica import Replica
from landscape_service.objective import tree
from landscape_service.objective.memory import free_memory

_LEAST_SHARE_FOR_ACTIVATIONS = 0.2  # Of the free memory, however little one pass takes.
_ACTIVATION_MARGIN = 1.5  # For the allocator's gaps, and for what a pass keeps of the last batch.
_HOST = torch.device("cpu")


def on_worker(subspace: Subspace, replica: Replica) -> Subspace:
    """The subspace on the replica's device. What does not fit there is page-locked, once."""
    device = replica.device
    if device == subspace.device:
        return subspace
    needed = held_bytes(subspace.stacks)
    forming = replace(subspace, device=device).forming_bytes
    room = ByteBudget(_room(replica, needed, forming))
    fits_whole = needed <= room.left
    # Other workers of this node may be locking memory too, so what is free is read each time.
    kept_free = free_memory(_HOST) / 2

    def place(values: Tensor) -> Tensor:
        if room.take(values.nbytes):
            return values.to(device)
        can_lock = free_memory(_HOST) - values.nbytes > kept_free
        return values.contiguous().pin_memory() if can_lock else values

    def placed_stack(name: str, stack: Stack) -> Stack:
        if isinstance(stack, Tensor) and fits_whole:
            return stack.to(device)
        origin = place(stack[0])
        replica.offer_original(name, stack[0], origin)
        return origin, *(placed(term, place, device) for term in stack[1:])

    stacks = {name: placed_stack(name, stack) for name, stack in subspace.stacks.items()}
    return replace(subspace, stacks=stacks, device=device)


def _room(replica: Replica, needed: int, forming: int) -> float:
    """The bytes that stacks may take, once the data and the activations have theirs.

    The stacks have `needed` bytes, and forming a block of weights from them takes `forming`.
    """
    if needed <= replica.budget():
        return needed
    activations = activation_bytes(replica) or 0  # If even one batch is too much, it will be cut.
    data = min(tree.byte_count(replica.objective.splits), replica.budget())
    free = replica.free_memory()
    working = _ACTIVATION_MARGIN * activations + forming
    return free - data - max(_LEAST_SHARE_FOR_ACTIVATIONS * free, working)
