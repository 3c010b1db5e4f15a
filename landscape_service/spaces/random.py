"""The `random` space: Gaussian directions, scaled to the weights as in Li et al. (2018).

Small directions are made by the driver and stored. Large ones are made on each node from the seed.
"""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.execution import usable_cores
from landscape_service.core.scratch import LARGE_BYTES
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.job.identity import another_job
from landscape_service.job.loading import LoadedJob
from landscape_service.job.schema import SweepJob
from landscape_service.job.space_tables import RandomSpace
from landscape_service.objective.digests import digest
from landscape_service.objective.memory import weight_bytes
from landscape_service.spaces import noise
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.directions import (
    AnyDirection,
    Direction,
    cosine,
    moves_nothing,
    stacked,
)
from landscape_service.store.directions import DIGEST
from landscape_service.store.store import Store
from landscape_service.workers.node_memory import shared_tensors
from landscape_service.workers.worker import Worker

NOISE_BITS = "noise_bits"
"""The fact that a space has if its noise is rounded."""

_MOST_COSINE = 0.5  # Between the two directions. Only a model of very few weights exceeds it.
_MOST_DRAWS = 200


def builder(table: RandomSpace, context: SpaceContext) -> SubspaceBuilder:
    """The builder of a random line or plane, on the driver or on the workers."""
    fingerprint = digest(context.settings())
    if context.directions_on_workers:
        directions = seeded_directions(context)
        return SubspaceBuilder(fingerprint, lambda client: client.call(_make_on_node, directions))
    context.require_memory_for(context.axes)
    model, origin = context.loaded.model, context.loaded.origin()
    options = context.axes, table.seed, table.normalize, table.biases
    is_compact = _has_compact_noise(context)
    return SubspaceBuilder(
        fingerprint, lambda _: random_space(model, origin, *options, is_compact=is_compact)
    )


def random_space(
    model: nn.Module,
    origin: Direction,
    axes: int,
    seed: int = 0,
    normalize: noise.Normalize = "filter",
    biases: bool = False,
    allocate: noise.Allocate = noise.in_own_memory,
    is_compact: bool = False,
) -> Subspace:
    """Makes one or two random directions. A space that `is_compact` holds its noise in 8 bits."""

    def direction(number: int) -> AnyDirection:
        make = noise.compact_direction if is_compact else noise.random_direction
        return make(model, origin, normalize, biases, [seed, number], allocate)

    directions = [direction(0)]
    facts: dict[str, Json] = {NOISE_BITS: 8} if is_compact else {}
    if still := [name for name, part in directions[0].items() if moves_nothing(part)]:
        facts["zero_weights"] = still
    if axes == 2:
        for number in range(1, _MOST_DRAWS):
            second = direction(number)
            facts["cosine"] = cosine(directions[0], second)
            if not abs(facts["cosine"]) > _MOST_COSINE:
                break
        else:
            raise JobError(
                "Too few weights move for two independent random directions. Sweep a line, set "
                'biases = true, or use kind = "parameters".'
            )
        directions.append(second)
    cause = (
        f'Under normalize = "{normalize}", weights that are all zero stay put, and so do biases '
        'and other 1-dimensional tensors. Set biases = true or normalize = "unit", or widen vary.'
    )
    scale = "standard deviations" if normalize == "none" else f"{normalize}-normalised"
    labels = [f"random direction {n} ({scale})" for n in range(1, axes + 1)]
    space = Space("random", labels, [0.0] * axes, isometric=True, facts=facts)
    return Subspace(stacked(origin, directions, cause), space)


def are_directions_large(loaded: LoadedJob[SweepJob]) -> bool:
    """Whether the origin and the directions would be large in float32."""
    return weight_bytes(loaded.origin().values()) * (len(loaded.job.grid.axes) + 1) > LARGE_BYTES


def _has_compact_noise(context: SpaceContext) -> bool:
    """Whether the noise is rounded to 8 bits. A store goes on as it began."""
    if context.store:
        return NOISE_BITS in context.store.header.space.facts
    is_real = not any(tensor.is_complex() for tensor in context.loaded.origin().values())
    return is_real and are_directions_large(context.loaded)


@dataclass(frozen=True)
class SeededDirections:
    """All that a node needs to make a random space, besides the model."""

    names: Sequence[str]
    """Of the parameters that move."""
    axes: int
    table: RandomSpace
    is_compact: bool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def subspace(
        self, model: nn.Module, origin: Direction, threads: int, held: ExitStack
    ) -> Subspace:
        """Makes the space in memory that this node's workers share, until `held` is closed."""
        checksums = []

        def allocate(seed: Sequence[int], like: Direction, fill: noise.Fill) -> dict[str, Tensor]:
            parts, sums = shared_tensors(f"{self.key}-{seed[-1]}", like, fill, threads, held)
            checksums.append(sums)
            return parts

        options = self.axes, self.table.seed, self.table.normalize, self.table.biases
        subspace = random_space(model, origin, *options, allocate, self.is_compact)
        # Of the noise before it is scaled, since sums round differently on other processors.
        facts = subspace.space.facts | {DIGEST: digest(checksums)}
        return replace(subspace, space=replace(subspace.space, facts=facts))

    def subspace_on(self, worker: Worker) -> Subspace:
        """The space around this worker's model, which the worker makes once."""
        if self.key not in worker.subspaces:
            replica = worker.replica
            origin = {name: replica.original(name).cpu() for name in self.names}
            # A GPU worker is given one core, and the node's others would stand idle.
            threads = torch.get_num_threads() if replica.device.type == "cpu" else usable_cores()
            subspace = self.subspace(replica.model, origin, threads, worker.resources)
            worker.subspaces[self.key] = subspace
        return worker.subspaces[self.key]


@dataclass(frozen=True)
class WorkerMadeSubspace(Subspace):
    """Stands in for a large random subspace. It has no stacks, since each node makes them."""

    seeded: SeededDirections | None = None
    moving_weights: int = 0


def seeded_directions(context: SpaceContext) -> SeededDirections:
    """Describes a job's random directions, so that any node can make them."""
    table = context.loaded.job.space
    assert isinstance(table, RandomSpace)
    names = list(context.loaded.origin())
    return SeededDirections(names, context.axes, table, _has_compact_noise(context))


def _make_on_node(worker: Worker, seeded: SeededDirections) -> WorkerMadeSubspace:
    """Makes the directions on a worker's node, and returns their stand-in for the driver."""
    subspace = seeded.subspace_on(worker)
    count = sum(stack[0].numel() for stack in subspace.stacks.values())
    return WorkerMadeSubspace({}, subspace.space, seeded=seeded, moving_weights=count)


def require_same_noise(space: Space, store: Store) -> None:
    """Raises unless a space's noise has the digest that the store keeps."""
    if space.facts[DIGEST] != store.header.space.facts[DIGEST]:
        raise another_job(store.location, "its seed now gives other directions")
