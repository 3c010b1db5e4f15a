"""A large subspace on its way to the workers: without what they hold already, or can make."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.core.execution import usable_cores
from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import row_blocks
from landscape_service.job.identity import another_job
from landscape_service.job.loading import LoadedJob
from landscape_service.job.schema import RandomSpace, SweepJob
from landscape_service.objective.digests import digest
from landscape_service.objective.memory import weight_bytes
from landscape_service.spaces.directions import Direction
from landscape_service.spaces.endpoints import with_endpoints
from landscape_service.spaces.random import NOISE_BITS, Fill, Normalize, random_space
from landscape_service.store.directions import DIGEST
from landscape_service.store.store import Store
from landscape_service.workers.node_memory import shared_tensors
from landscape_service.workers.worker import Worker


@dataclass(frozen=True)
class Drawing:
    """How to make a random space."""

    names: Sequence[str]
    axes: int
    seed: int
    normalize: Normalize
    biases: bool
    is_compact: bool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def subspace(
        self, model: nn.Module, origin: Direction, threads: int, held: ExitStack
    ) -> Subspace:
        checksums = []

        def allocate(seed: Sequence[int], like: Direction, fill: Fill) -> dict[str, Tensor]:
            parts, sums = shared_tensors(f"{self.key}-{seed[-1]}", like, fill, threads, held)
            checksums.append(sums)
            return parts

        options = self.axes, self.seed, self.normalize, self.biases
        found = random_space(model, origin, *options, allocate, self.is_compact)
        # Of the noise before it is scaled, since sums round differently on other processors.
        facts = found.space.facts | {DIGEST: digest(checksums)}
        return replace(found, space=replace(found.space, facts=facts))

    def on(self, worker: Worker) -> Subspace:
        if self.key not in worker.kept:
            replica = worker.replica
            origin = {name: replica.original(name).cpu() for name in self.names}
            # A GPU worker is given one core, and the node's others would stand idle.
            threads = torch.get_num_threads() if replica.device.type == "cpu" else usable_cores()
            worker.kept[self.key] = self.subspace(replica.model, origin, threads, worker.resources)
        found: Subspace = worker.kept[self.key]
        return found


@dataclass(frozen=True)
class DrawnSubspace(Subspace):
    """It has no stacks. Each node makes them."""

    drawing: Drawing | None = None
    moving_weights: int = 0


def drawing_of(loaded: LoadedJob[SweepJob], store: Store | None) -> Drawing:
    """`store` is the one to resume, whose directions these must be."""
    table, axes = loaded.job.space, len(loaded.job.grid.axes)
    assert isinstance(table, RandomSpace)
    options = table.seed, table.normalize, table.biases, has_compact_noise(loaded, store)
    return Drawing(list(loaded.origin()), axes, *options)


def are_directions_large(loaded: LoadedJob[SweepJob]) -> bool:
    """Whether the origin and the directions would be large in float32."""
    return weight_bytes(loaded.origin().values()) * (len(loaded.job.grid.axes) + 1) > LARGE_BYTES


def has_compact_noise(loaded: LoadedJob[SweepJob], store: Store | None) -> bool:
    if store:
        return NOISE_BITS in store.header.space.facts
    is_real = not any(tensor.is_complex() for tensor in loaded.origin().values())
    return is_real and are_directions_large(loaded)


def require_same_noise(space: Space, store: Store) -> None:
    if space.facts[DIGEST] != store.header.space.facts[DIGEST]:
        raise another_job(store.location, "its seed now gives other directions")


def draw(worker: Worker, drawing: Drawing) -> DrawnSubspace:
    found = drawing.on(worker)
    count = sum(stack[0].numel() for stack in found.stacks.values())
    return DrawnSubspace({}, found.space, drawing=drawing, moving_weights=count)


def packed(subspace: Subspace, own: Mapping[str, Tensor]) -> Subspace:
    """As compact as it can be sent. An origin that is the model's `own` tensor is left out."""
    subspace = with_endpoints(subspace, own)

    def light(name: str, stack: Any) -> Any:
        if isinstance(stack, Tensor):
            return stack
        pairs = ((stack[0][rows], own[name][rows]) for rows in row_blocks(stack[0]))
        is_own = all(torch.equal(ours, theirs.to(ours)) for ours, theirs in pairs)
        return (None, *stack[1:]) if is_own else stack

    return replace(subspace, stacks={n: light(n, s) for n, s in subspace.stacks.items()})


def unpacked(subspace: Subspace, worker: Worker) -> Subspace:
    if isinstance(subspace, DrawnSubspace) and subspace.drawing:
        return subspace.drawing.on(worker)

    def whole(name: str, stack: Any) -> Any:
        return (worker.replica.original(name), *stack[1:]) if stack[0] is None else stack

    return replace(subspace, stacks={n: whole(n, s) for n, s in subspace.stacks.items()})
