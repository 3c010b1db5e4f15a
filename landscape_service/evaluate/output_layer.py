"""Computes a language model's output layer only where there is a label, a block at a time.

The model runs up to that layer. In place of its logits, each position then gets a short summary:
the logits of a few classes, its loss, and whether it is a hit.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from landscape_service.core.tensors import wide, widened
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.numerics import autocast
from landscape_service.evaluate.padding import labels_by_position
from landscape_service.evaluate.path import CLASSES_SHOWN, some_classes
from landscape_service.evaluate.reference import Prediction
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.classification import QuickClasses
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.scores import CROSS_ENTROPY, Classes

_FEWEST_CLASSES = 256
# Logits at once. A CPU's allocator reuses a block of this size, and a GPU's hides its launches.
_BLOCK_ENTRIES = {"cpu": 7_500_000, "cuda": 1 << 26}
_CACHED_ENTRIES = 1 << 18
_LOSS, _HIT = CLASSES_SHOWN, CLASSES_SHOWN + 1

Step = Callable[[Tensor], Tensor]


class _Labelled(NamedTuple):
    positions: Tensor
    """Among all of a batch's, flattened."""
    labels: Tensor


class OutputLayer:
    def __init__(self, replica: Replica, module: nn.Module, classes: int, steps: Sequence[Step]):
        """`steps` are what the model does to the module's outputs, such as capping them."""
        self._replica, self._module, self._steps = replica, module, steps
        self.objective = _on_summaries(replica.objective)
        """The job's, with scores that read summaries."""
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self.tensor_names = {name for name, t in replica.tensors.items() if id(t) in own}
        self._criterion = (
            replica.objective.function(replica.objective.loss_score.key) or CROSS_ENTROPY
        )
        self._hits = QuickClasses("accuracy").hits
        self._block_rows = max(1, _BLOCK_ENTRIES[replica.device.type] // classes)
        self._has_cache = bool(getattr(getattr(replica.model, "config", None), "use_cache", False))
        self._received: Tensor | None = None
        # Finding them means a wait for the GPU, so it is done once for each batch.
        self._labelled: dict[Tensor, _Labelled] = WeakIdKeyDictionary()  # type: ignore[assignment]

    def inputs_of(self, forward: Callable[..., Any], inputs: Any, *more: Any) -> Tensor:
        """Runs `forward`, and returns what the model gives this layer."""
        args, kwargs = inputs
        # Without a cache, transformers would read `position_ids` as marks of packed sequences.
        if self._has_cache and "input_ids" in kwargs and "position_ids" not in kwargs:
            kwargs = kwargs | {"use_cache": False}
        vars(self._module)["forward"] = self._receive
        try:
            forward((args, kwargs), *more)
        finally:
            del vars(self._module)["forward"]
        hidden, self._received = self._received, None
        assert hidden is not None
        return hidden

    def _receive(self, hidden: Tensor) -> Tensor:
        self._received = hidden
        return hidden[..., :0]

    def summarised(self, prediction: Prediction) -> Prediction:
        """From a prediction that holds this layer's inputs."""
        hidden = prediction.outputs.flatten(0, 1)
        positions, labels = self._labelled_in(prediction.targets)
        summaries = hidden.new_zeros(len(hidden), _HIT + 1, dtype=wide(hidden.dtype))
        blocks = len(positions) // self._block_rows + 1
        for rows, wanted in zip(positions.chunk(blocks), labels.chunk(blocks), strict=True):
            summaries[rows] = self._summaries(hidden[rows], wanted)
        return prediction._replace(outputs=summaries.view(*prediction.targets.shape, -1))

    def _labelled_in(self, targets: Tensor) -> _Labelled:
        if targets not in self._labelled:
            found = labels_by_position(self.objective, targets)
            assert found
            labels, is_counted = (each.flatten() for each in found)
            positions = is_counted.nonzero()[:, 0]
            self._labelled[targets] = _Labelled(positions, labels[positions])
        return self._labelled[targets]

    def _summaries(self, hidden: Tensor, labels: Tensor) -> Tensor:
        with autocast(self.objective.precision, hidden.device):
            logits = self._module(hidden[None])[0]
            for step in self._steps:
                logits = step(logits)
        rows = max(1, _CACHED_ENTRIES // logits.shape[1]) if logits.is_cpu else len(logits)
        parts = map(self._scored, logits.split(rows or 1), labels.split(rows or 1))
        return torch.cat(list(parts))

    def _scored(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, criterion = widened(logits), self._criterion
        losses = functional.cross_entropy(
            logits,
            labels,
            criterion.weight,
            reduction="none",
            label_smoothing=criterion.label_smoothing,
        )
        return torch.column_stack([some_classes(logits), losses, self._hits(logits, labels)])


class _FromSummaries(Classes):
    def loss(self, criterion: Any, logits: Tensor, labels: Tensor) -> Tensor:
        total, is_counted = logits[:, _LOSS].sum(dtype=torch.float64), labels != self.ignore_index
        if criterion.reduction == "sum":
            return total
        if criterion.weight is None:
            return total / is_counted.sum()
        return total / (criterion.weight[labels * is_counted] * is_counted).sum()  # type: ignore[no-any-return]

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits[:, _HIT] > 0


def _on_summaries(objective: Objective) -> Objective:
    classes = objective.loss_score.call
    assert isinstance(classes, Classes)
    twin = _FromSummaries(**asdict(classes))
    scores = [
        replace(score, call=twin.accuracy if score.is_share else twin)
        for score in objective.inferred.scores
    ]
    return replace(objective, tried=replace(objective.inferred, scores=scores))


class _Finder(TorchFunctionMode):
    """Keeps the last module that maps sequences to sequences, and what is done to its outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.module: nn.Module | None = None
        self.latest: Tensor | None = None
        self.steps: list[Step] = []

    def saw_module(self, module: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        if outputs is self.latest or len(args) != 1:  # The first is a module around that one.
            return
        if all(isinstance(t, Tensor) and t.ndim == 3 for t in (args[0], outputs)):
            self.module, self.latest, self.steps = module, outputs, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_step = args and args[0] is self.latest and not tree.tensors([args[1:], kwargs])
        if is_step and isinstance(result, Tensor) and result.shape == args[0].shape:
            rest = args[1:]
            self.steps.append(lambda logits: func(logits, *rest, **kwargs))
            self.latest = result
        return result


def find_output_layer(replica: Replica, batch: Batch) -> OutputLayer | None:
    """The layer that makes the logits, if cross-entropy and accuracy are all that reads them."""
    objective = replica.objective
    criterion = objective.function(objective.loss_score.key) or CROSS_ENTROPY
    losses = [score for score in objective.inferred.scores if not score.is_share]
    if type(criterion) is not nn.CrossEntropyLoss or len(losses) > 1:
        return None
    if not labels_by_position(objective, batch.targets):
        return None
    replica.load()
    try:
        with ExitStack() as hooks, _Finder() as finder:
            for module in replica.model.modules():
                hooks.enter_context(module.register_forward_hook(finder.saw_module))
            logits = replica.forward(private_copy(batch.inputs))
    except Exception as error:  # TorchScript takes no hooks, and not every model one sample.
        if is_device_fault(error):
            raise
        return None
    if finder.module is None or logits is not finder.latest or logits.shape[2] < _FEWEST_CLASSES:
        return None
    return OutputLayer(replica, finder.module, logits.shape[2], finder.steps)
