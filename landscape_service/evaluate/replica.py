"""The one place where weights are put into the model, and where it is run."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from landscape_service.core.aliases import ModelInputs, Outputs, StateValue, Tree
from landscape_service.core.tensors import (
    Blocks,
    batchnorm_layers,
    is_extra_state,
    named_tensors,
    statistics_names,
    widened,
    write,
)
from landscape_service.evaluate.device import current
from landscape_service.evaluate.feed import ByteBudget, DeviceBatches, Splits, UserSplits
from landscape_service.evaluate.numerics import autocast, numerics, tf32
from landscape_service.objective import lightning, tree
from landscape_service.objective.inference import infer
from landscape_service.objective.memory import free_memory, require_memory
from landscape_service.objective.objective import Batch, ModelConventions, Objective, Placement
from landscape_service.objective.placement import held_by_scores, loose_tensors
from landscape_service.objective.seeding import seed_all
from landscape_service.objective.snapshot import Snapshot, StateWatch, move, working_copy
from landscape_service.torch_internals import version

SMALL_TENSOR = 1 << 16
"""Copying back a tensor of up to this many entries costs less than finding out whether to."""

Weights = Iterable[tuple[str, Tensor | Blocks]]
"""New values for some of the model's tensors, by name."""


class Replica:
    """The model on its device. Build one with `replica_of`."""

    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        original: Snapshot,
        loose: Mapping[str, list[Tensor]],
        memory_share: float,
    ) -> None:
        """`loose` are the tensors that are neither parameters nor buffers, by who holds them."""
        self.objective = objective
        self.device = device
        self.model = objective.model
        self._memory_share = memory_share
        self._loose = loose
        self._moved_holders: frozenset[str] = frozenset()
        self.tensors = named_tensors(self.model)
        self.originals = dict(zip(map(id, original.tensors), original.memory, strict=True))
        """The values that each tensor was handed over with, by its id."""
        # Copies of originals on the device, from which restoring is quicker.
        self._nearby: dict[tuple[int, torch.device], Tensor] = {}
        self._offered: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._room_nearby = ByteBudget(self.budget() / 4)
        self._batchnorm = batchnorm_layers(self.model)
        self._unfrozen_batchnorm = self._batchnorm
        self._handed_over = Snapshot(objective.modules)
        self._versioned = [t for t in self._handed_over.tensors if version(t) is not None]
        self.on_load: Callable[[], None] = lambda: None
        """Called at the end of each `load`."""
        self.loads = 0
        """How often the model has been restored, which undoes whatever a fast path set up."""
        self.seconds_to_load = 0.0

    def original(self, name: str) -> Tensor:
        """The values that a tensor had when the model was handed over."""
        return self.originals[id(self.tensors[name])]

    def budget(self) -> float:
        """The bytes that the data, cached values and activations may each take: a third."""
        return self.free_memory() / 3

    def free_memory(self) -> float:
        """This worker's share of what is free on its device."""
        return free_memory(self.device) * self._memory_share

    def offer_original(self, name: str, source: Tensor, copy: Tensor) -> None:
        """Restores this tensor from `copy` while that lives, if `source` is its original."""
        if source.is_set_to(self.original(name)):
            self._offered[id(self.tensors[name])] = copy

    def infer(self) -> ModelConventions:
        """Tries the model on a few batches, to learn how it is called and scored."""
        with tf32(False):  # Trials tell reductions apart by small differences.
            return infer(self.objective, self.device, list(self._loose), self._load_with)

    def use(self, inferred: ModelConventions) -> None:
        """Takes on the conventions that this worker, or another, has inferred."""
        self._place(inferred.placement)
        self.objective = replace(self.objective, tried=inferred)

    def _load_with(self, placement: Placement) -> None:
        self._place(placement)
        self.load()

    def _place(self, placement: Placement) -> None:
        """Moves the tensors that are neither parameters nor buffers to where they belong."""
        changed_holders = placement.moved ^ self._moved_holders
        for holder in self._loose.keys() & changed_holders:
            self.restore()
            device = self.device if holder in placement.moved else torch.device("cpu")
            move(self._loose[holder], device, self.objective.widens)
            self._handed_over = Snapshot(self.objective.modules)
        self._moved_holders = placement.moved

    @cached_property
    def splits(self) -> Splits:
        """The job's batches, on the device."""
        return self.fed(self.objective.splits)

    def fed(self, batches: UserSplits) -> Splits:
        """Wraps each split so that its batches come to the device when they are asked for."""
        room_on_device = ByteBudget(self.budget())
        # Torch rounds page-locked memory up to a power of two.
        room_to_lock = ByteBudget(free_memory(torch.device("cpu")) * self._memory_share / 3)
        inferred = self.objective.inferred
        return {
            name: DeviceBatches(split, name, inferred, self.device, room_on_device, room_to_lock)
            for name, split in batches.items()
        }

    def restore(self, but: Collection[Tensor] = ()) -> None:
        """Puts the model back as it was handed over, `but` for values about to be written."""
        self.loads += 1
        skipped = set(map(id, but))
        snapshot = self._handed_over
        snapshot.restore()
        for tensor, memory in zip(snapshot.tensors, snapshot.memory, strict=True):
            if id(tensor) not in skipped:
                memory.copy_(self._original_nearby(tensor))
        torch.autograd.graph.increment_version(self._versioned)  # Some caches go by it.

    def _original_nearby(self, tensor: Tensor) -> Tensor:
        """The nearest copy of a tensor's original values. A small tensor's is kept beside it."""
        if (offered := self._offered.get(id(tensor))) is not None:
            return offered
        original = self.originals[id(tensor)]
        key = id(tensor), tensor.device
        needs_copy = original.numel() <= SMALL_TENSOR and key not in self._nearby
        if needs_copy and self._room_nearby.take(tree.byte_count(original)):
            self._nearby[key] = original.to(tensor.device)
        return self._nearby.get(key, original)

    def load(self, weights: Weights = (), adjust: Callable[[], None] = lambda: None) -> None:
        """Restores the model, writes `weights`, and readies it as a user's script would.

        `adjust` may change the weights before `.to()` and `.eval()` see them.
        """
        started = time.perf_counter()
        weights = list(weights)
        self.restore(but=[self.tensors[name] for name, _ in weights if name in self.tensors])
        for name, value in weights:
            if is_extra_state(name):
                module_name, _, _ = name.rpartition(".")
                self.model.get_submodule(module_name).set_extra_state(value)
            else:
                write(self.tensors[name], value)
        adjust()
        for module in self.objective.modules:
            module.to(self.device)
            module.train()  # Some models drop what they have cached when they start to train.
        self._unfrozen_batchnorm = {
            name: layer for name, layer in self._batchnorm.items() if layer.training
        }
        for module in self.objective.modules:
            module.eval()
        if self.objective.tried and self.objective.tried.is_lightning_step:
            lightning.start(self.model)
        if weights:
            self.seconds_to_load = time.perf_counter() - started
        self.on_load()

    @property
    def recomputed_statistics(self) -> list[str]:
        """The names of the buffers that `recompute_statistics` sets. `load` must have run.

        Layers that the model keeps frozen while it trains are left out.
        """
        return statistics_names(self.model, self._unfrozen_batchnorm)

    def known(self, state: Mapping[str, StateValue]) -> Weights:
        """The entries of a state dict that are this model's tensors, or its extra state."""
        return [(n, value) for n, value in state.items() if n in self.tensors or is_extra_state(n)]

    def forward(
        self, inputs: ModelInputs, batch_number: int = 0, part: int | None = None
    ) -> Outputs:
        """The outputs for `inputs`, which the model is free to change."""
        return self._run(batch_number, self.objective.forward, inputs, part)

    def forward_with_own_loss(
        self, batch: Batch, batch_number: int
    ) -> tuple[Outputs, Tensor | None]:
        """The outputs, and the model's own loss if the job's loss stands in for that."""
        outputs, own_loss = self._run(batch_number, self.objective.forward_with_own_loss, batch)
        return outputs, own_loss

    def _run(self, batch_number: int, forward: Callable[..., Tree], *args: object) -> Tree:
        """Calls `forward` with the batch's seed and the job's precision, and widens its results."""
        objective = self.objective
        if objective.inferred.random:
            seed_all(batch_number)
        with autocast(objective.precision, self.device):
            if not objective.scoring.gradients:
                return tree.mapped(widened, forward(*args))
            self.model.zero_grad()
            with torch.enable_grad():
                return tree.mapped(lambda t: widened(t.detach()), forward(*args))

    def recompute_statistics(
        self, batches: Iterable[Batch], channels_last: bool = False
    ) -> list[tuple[str, Tensor]]:
        """Recomputes BatchNorm's statistics from these batches, and returns copies of them.

        It does what `torch.optim.swa_utils.update_bn` does, with everything else in eval mode.
        """
        layers = self._unfrozen_batchnorm.values()
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum = None
            layer.training = True
            # It is read in Python at every step, which on a GPU would mean a wait.
            layer.num_batches_tracked = torch.zeros((), dtype=torch.int64, device="cpu")
        watch = None
        if self.objective.state == "reset":
            statistics = [buffer for layer in layers for buffer in layer.buffers()]
            watch = StateWatch(self.objective.modules, statistics)
        for number, batch in enumerate(batches):
            self.forward(private_copy(batch.inputs, channels_last), number)
            if watch:
                watch.rewind()
        for layer in layers:
            layer.training = False
        return [(n, self.model.get_buffer(n).clone()) for n in self.recomputed_statistics]


def private_copy(inputs: Tree, channels_last: bool = False) -> Tree:
    """A copy of a batch or its inputs, which the model is free to change."""
    return tree.mapped(_channels_last_copy, inputs) if channels_last else tree.cloned(inputs)


def _channels_last_copy(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4:
        return tensor.clone(memory_format=torch.channels_last)
    return tensor.clone()


@contextmanager
def replica_of(
    objective: Objective, device: torch.device, memory_share: float = 1.0
) -> Iterator[Replica]:
    """Puts a working copy of the model's tensors on `device`, under the job's numerics.

    Afterwards the model, the generators and torch's settings are as they were.
    """
    require_memory(objective.working_bytes, device, "A worker's copy of the weights")
    roots: list[object] = list(objective.modules)
    loose: dict[str, list[Tensor]] = {}
    if device.type != "cpu":
        roots += [objective.on_gpu, held_by_scores(objective)]
        loose = loose_tensors(objective)
    on_host = [tensor for tensors in loose.values() for tensor in tensors]
    with (
        torch.inference_mode(False),
        current(device),
        numerics(objective),
        working_copy(roots, device, objective.widens, on_host) as original,
    ):
        yield Replica(objective, device, original, loose, memory_share)
