"""The one place where weights are put into the model, and where it is run."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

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
from landscape_service.evaluate.feed import Feed, Room, Splits
from landscape_service.evaluate.native import memory as native_memory
from landscape_service.evaluate.numerics import autocast, numerics, tf32
from landscape_service.objective import lightning, tree
from landscape_service.objective.inference import infer
from landscape_service.objective.memory import free_memory, require_memory
from landscape_service.objective.objective import Batch, Inferred, Objective
from landscape_service.objective.seeding import seed_all
from landscape_service.objective.snapshot import Snapshot, Watch, working_copy
from landscape_service.torch_internals import version

Weights = Iterable[tuple[str, Tensor | Blocks]]


class Replica:
    """The model on its device. Build one with `replica_of`."""

    def __init__(
        self, objective: Objective, device: torch.device, original: Snapshot, memory_share: float
    ) -> None:
        self.objective, self.device, self.model = objective, device, objective.model
        self._memory_share = memory_share
        self.tensors = named_tensors(self.model)
        self.originals = {id(t): m for t, m in zip(original.tensors, original.memory, strict=True)}
        self._batchnorm = self._learning = batchnorm_layers(self.model)
        self._handed_over = Snapshot(objective.modules)
        self._versioned = [t for t in self._handed_over.tensors if version(t) is not None]
        self.on_load: Callable[[], None] = lambda: None
        self.loads = 0
        """How often the model has been restored, which undoes whatever a fast path set up."""

    def original(self, name: str) -> Tensor:
        """As it was handed over."""
        return self.originals[id(self.tensors[name])]

    def budget(self) -> float:
        """A third each for the data, for cached values, and for activations."""
        return free_memory(self.device) * self._memory_share / 3

    def infer(self) -> Inferred:
        with tf32(False):  # Trials tell reductions apart by small differences.
            return infer(self.objective, self.device, self.load)

    def use(self, inferred: Inferred) -> None:
        self.objective = replace(self.objective, tried=inferred)

    @cached_property
    def splits(self) -> Splits:
        return self.fed(self.objective.splits)

    def fed(self, batches: Mapping[str, Sequence[Any]]) -> Splits:
        room, inferred = Room(self.budget()), self.objective.inferred
        return {k: Feed(v, k, inferred, self.device, room) for k, v in batches.items()}

    def restore(self) -> None:
        """Back to the model as it was handed over, whatever has happened to it."""
        self.loads += 1
        snapshot = self._handed_over
        snapshot.restore()
        for tensor, memory in zip(snapshot.tensors, snapshot.memory, strict=True):
            memory.copy_(self.originals[id(tensor)])
        torch.autograd.graph.increment_version(self._versioned)  # Some caches go by it.

    def load(self, weights: Weights = ()) -> None:
        """What a user's script does before it evaluates."""
        self.restore()
        for name, value in weights:
            if is_extra_state(name):
                self.model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
            else:
                write(self.tensors[name], value)
        for module in self.objective.modules:
            module.to(self.device)
            module.train()  # Some models drop what they have cached when they start to train.
        self._learning = {name: layer for name, layer in self._batchnorm.items() if layer.training}
        for module in self.objective.modules:
            module.eval()
        if self.objective.tried and self.objective.tried.is_lightning_step:
            lightning.start(self.model)
        self.on_load()

    @property
    def recomputed_statistics(self) -> list[str]:
        """Not those of layers that the model keeps frozen while it trains. `load` must have run."""
        return statistics_names(self.model, self._learning)

    def known(self, state: Mapping[str, Any]) -> Weights:
        """The entries of a state dict that are this model's tensors, or its extra state."""
        return [(n, value) for n, value in state.items() if n in self.tensors or is_extra_state(n)]

    def forward(self, inputs: Any, batch_number: int = 0, part: int | None = None) -> Any:
        """The outputs for `inputs`, which the model is free to change."""
        objective = self.objective
        if objective.inferred.random:
            seed_all(batch_number)
        with autocast(objective.precision, self.device):
            if not objective.scoring.gradients:
                return tree.mapped(widened, objective.forward(inputs, part))
            self.model.zero_grad()
            with torch.enable_grad():
                return tree.mapped(lambda t: widened(t.detach()), objective.forward(inputs, part))

    def recompute_statistics(
        self, batches: Iterable[Batch], channels_last: bool = False
    ) -> list[tuple[str, Tensor]]:
        """What `torch.optim.swa_utils.update_bn` does, with everything else in eval mode."""
        layers = self._learning.values()
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True
            # It is read in Python at every step, which on a GPU would mean a wait.
            layer.num_batches_tracked = torch.zeros((), dtype=torch.int64, device="cpu")
        watch = None
        if self.objective.state == "reset":
            watch = Watch(self.objective.modules, [b for layer in layers for b in layer.buffers()])
        for number, batch in enumerate(batches):
            self.forward(private_copy(batch.inputs, channels_last), number)
            if watch:
                watch.rewind()
        for layer in layers:
            layer.training = False
        return [(n, self.model.get_buffer(n).clone()) for n in self.recomputed_statistics]


def private_copy(inputs: Any, channels_last: bool = False) -> Any:
    if not channels_last:
        return tree.cloned(inputs)
    return tree.mapped(
        lambda t: t.clone(memory_format=torch.channels_last) if t.ndim == 4 else t.clone(), inputs
    )


def _captured(function: Any) -> list[Any]:
    """The tensors and modules that a loss holds without being a module, such as class weights."""
    if isinstance(function, partial):
        held = [*function.args, *function.keywords.values(), *_captured(function.func)]
    elif inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        held = [*seen.nonlocals.values(), *seen.globals.values(), *(function.__defaults__ or ())]
    else:
        held = list(getattr(getattr(function, "__self__", function), "__dict__", {}).values())
    held = [value for value in held if not inspect.ismodule(value)]
    return tree.flatten(held, Tensor | torch.nn.Module)[0]


@contextmanager
def replica_of(
    objective: Objective, device: torch.device, memory_share: float = 1.0
) -> Iterator[Replica]:
    """Afterwards the model, the generators and torch's settings are as they were."""
    require_memory(objective.working_bytes, device, "A worker's copy of the weights")
    others = (
        [objective.on_gpu, *map(_captured, objective.scoring.functions)]
        if device.type != "cpu"
        else []
    )
    with (
        torch.inference_mode(False),
        current(device),
        numerics(objective),
        working_copy([*objective.modules, *others], device, objective.widens) as original,
    ):
        try:
            yield Replica(objective, device, original, memory_share)
        finally:
            native_memory.release()
