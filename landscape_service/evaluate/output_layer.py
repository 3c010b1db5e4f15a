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
from landscape_service.evaluate.path import CLASSES_SHOWN, shown_classes
from landscape_service.evaluate.reference import Prediction
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.tracer import onednn
from landscape_service.objective import tree
from landscape_service.objective.classification import first_highest, is_plain_cross_entropy
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.scores import CROSS_ENTROPY, ClassLoss

_FEWEST_CLASSES = 256
# A block's positions and classes. A CPU's fits its cache, and a GPU's hides its launches.
_BLOCK = {"cpu": (1024, 512), "cuda": (4096, 8192)}
_PROBED_POSITIONS = 8
_LOSS, _HIT = CLASSES_SHOWN, CLASSES_SHOWN + 1

Step = Callable[[Tensor], Tensor]


class _Labelled(NamedTuple):
    positions: Tensor
    """Among all of a batch's, flattened."""
    labels: Tensor


class _Partial(NamedTuple):
    """What one block of classes says about each position."""

    highest: Tensor
    is_label_highest: Tensor
    log_sum: Tensor
    of_label: Tensor
    """Its logit, or zero if it lies in another block."""


class OutputLayer:
    def __init__(self, replica: Replica, module: nn.Linear, steps: Sequence[Step]) -> None:
        """`steps` are what the model does to the module's outputs, such as capping them."""
        self._module, self._steps = module, steps
        self.objective = _on_summaries(replica.objective)
        """The job's, with scores that read summaries."""
        own = set(map(id, module.parameters()))
        self.tensor_names = {name for name, t in replica.tensors.items() if id(t) in own}
        self._block_rows, self._block_classes = _BLOCK[replica.device.type]
        is_plain = module.weight.dtype == torch.float32 and not self.objective.is_autocast
        takes_onednn = is_plain and onednn.HAS_AVX512 and replica.device.type == "cpu"
        self._linear = onednn.linear if takes_onednn else functional.linear
        self._has_cache = bool(getattr(getattr(replica.model, "config", None), "use_cache", False))
        self._received: Tensor | None = None
        # Finding them means a wait for the GPU, so it is done once for each batch.
        self._labelled: dict[Tensor, _Labelled] = WeakIdKeyDictionary()  # type: ignore[assignment]

    @property
    def classes(self) -> int:
        return self._module.out_features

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
        for start in range(0, len(positions), self._block_rows):
            block = slice(start, start + self._block_rows)
            summaries[positions[block]] = self._summaries(hidden[positions[block]], labels[block])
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
        starts = range(0, self.classes, self._block_classes)
        blocks = [self._of_block(hidden, labels, start) for start in starts]
        highest, is_label_highest, log_sums, of_labels = map(torch.stack, zip(*blocks, strict=True))
        losses = log_sums.logsumexp(0) - of_labels.sum(0)
        best, first_with_best = highest.max(0, keepdim=True)
        hits = is_label_highest.gather(0, first_with_best) & ~best.isnan()
        shown = self._logits(hidden, shown_classes(self.classes))
        return torch.column_stack([shown, losses, hits[0]])

    def _of_block(self, hidden: Tensor, labels: Tensor, start: int) -> _Partial:
        logits = self._logits(hidden, slice(start, start + self._block_classes))
        top, within = first_highest(logits)[:, None], (labels - start)[:, None]
        nearest = within.clamp(0, logits.shape[1] - 1)
        highest = logits.gather(1, top)
        # Several times as fast on a CPU as `logsumexp`.
        log_sum = highest - logits.log_softmax(1).gather(1, top)
        of_label = logits.gather(1, nearest).where(nearest == within, 0)
        return _Partial(highest[:, 0], (top == within)[:, 0], log_sum[:, 0], of_label[:, 0])

    def _logits(self, hidden: Tensor, classes: slice) -> Tensor:
        weight, bias = self._module.weight, self._module.bias
        with autocast(self.objective.precision, hidden.device):
            logits = self._linear(hidden, weight[classes], None if bias is None else bias[classes])
            for step in self._steps:
                logits = step(logits)
        return widened(logits)


class _FromSummaries(ClassLoss):
    def loss(self, criterion: Any, logits: Tensor, labels: Tensor) -> Tensor:
        total = logits[:, _LOSS].sum(dtype=torch.float64)
        return (
            total if criterion.reduction == "sum" else total / (labels != self.ignore_index).sum()
        )

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits[:, _HIT] > 0


def _on_summaries(objective: Objective) -> Objective:
    classes = objective.loss_score.call
    assert isinstance(classes, ClassLoss)
    twin = _FromSummaries(**asdict(classes))
    scores = [
        replace(score, call=twin.accuracy if score.is_share else twin)
        for score in objective.inferred.scores
    ]
    return replace(objective, tried=replace(objective.inferred, scores=scores))


class _Finder(TorchFunctionMode):
    """Keeps the last linear layer that has run, and each step that is taken on its outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.module: nn.Linear | None = None
        self.latest: Tensor | None = None
        self.steps: list[Step] = []

    def saw_layer(self, module: nn.Linear, inputs: object, outputs: Tensor) -> None:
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
    if not (is_plain_cross_entropy(criterion) and len(losses) == 1):
        return None
    layers = [module for module in replica.model.modules() if type(module) is nn.Linear]
    layers = [layer for layer in layers if layer.out_features >= _FEWEST_CLASSES]
    if not (layers and labels_by_position(objective, batch.targets)):
        return None

    inputs = private_copy(batch.inputs)
    if all(tensor.shape == batch.targets.shape for tensor in tree.tensors(inputs)):
        inputs = tree.mapped(lambda tensor: tensor[:, :_PROBED_POSITIONS], inputs)
    replica.load()
    try:
        with ExitStack() as hooks, _Finder() as finder:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(finder.saw_layer))
            logits = replica.forward(inputs)
    except Exception as error:  # Not every model takes part of a batch.
        if is_device_fault(error):
            raise
        return None
    if finder.module is None or logits is not finder.latest or logits.ndim != 3:
        return None
    return OutputLayer(replica, finder.module, finder.steps)
