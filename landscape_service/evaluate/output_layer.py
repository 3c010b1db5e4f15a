"""Computes a language model's output layer only where there is a label, a block at a time.

The model runs up to that layer. In place of its logits, each position then gets a short summary:
the logits of a few classes, its loss, and whether it is a hit.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from landscape_service.core.aliases import ModelInputs, TorchArgument
from landscape_service.core.tensors import wide, widened
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.excerpts import CLASSES_SHOWN, shown_classes
from landscape_service.evaluate.numerics import autocast
from landscape_service.evaluate.padding import labels_by_position
from landscape_service.evaluate.reference import Prediction
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.tracer import onednn
from landscape_service.objective import tree
from landscape_service.objective.classification import first_highest, is_plain_cross_entropy
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.scores import CROSS_ENTROPY, ClassLoss

_FEWEST_CLASSES = 256  # A narrower layer is not taken for a vocabulary's.
# A block's positions and classes. A CPU's fits its cache, and a GPU's hides its launches.
_BLOCK = {"cpu": (1024, 512), "cuda": (4096, 8192)}
_PROBED_POSITIONS = 8  # Of one sample, in the pass that looks for the layer.

# The columns of a summary that follow the logits.
_LOSS = CLASSES_SHOWN
_HIT = CLASSES_SHOWN + 1
_SUMMARY_WIDTH = CLASSES_SHOWN + 2

LogitStep = Callable[[Tensor], Tensor]
"""Something that the model does to the layer's outputs, such as capping them."""


class _Labelled(NamedTuple):
    """The positions of a flattened batch that have a label, and those labels."""

    positions: Tensor
    labels: Tensor


class _BlockSummary(NamedTuple):
    """What one block of classes says about each position."""

    highest: Tensor
    is_label_highest: Tensor
    log_sum: Tensor
    label_logit: Tensor
    """Zero if the label lies in another block."""


class OutputLayer:
    """The linear layer that makes a language model's logits, run apart from the model."""

    def __init__(self, replica: Replica, module: nn.Linear, steps: Sequence[LogitStep]) -> None:
        self._module = module
        self._steps = steps
        self.objective = _on_summaries(replica.objective)
        """The job's objective, with scores that read summaries."""
        parameter_ids = set(map(id, module.parameters()))
        self.tensor_names = {name for name, t in replica.tensors.items() if id(t) in parameter_ids}
        self._block_rows, self._block_classes = _BLOCK[replica.device.type]
        is_float32 = module.weight.dtype == torch.float32 and not self.objective.is_autocast
        takes_onednn = is_float32 and onednn.HAS_AVX512 and replica.device.type == "cpu"
        self._linear = onednn.linear if takes_onednn else functional.linear
        config = getattr(replica.model, "config", None)
        self._has_cache = bool(getattr(config, "use_cache", False))
        self._received: Tensor | None = None
        self._labelled: dict[Tensor, _Labelled] = WeakIdKeyDictionary()  # type: ignore[assignment]

    @property
    def classes(self) -> int:
        return self._module.out_features

    def inputs_of(
        self, forward: Callable[..., object], inputs: ModelInputs, *more: object
    ) -> Tensor:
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
        hidden = self._received
        self._received = None
        assert hidden is not None
        return hidden

    def _receive(self, hidden: Tensor) -> Tensor:
        """Stands in for the layer: keeps its input, and returns the logits of no classes."""
        self._received = hidden
        return hidden[..., :0]

    def summarised(self, prediction: Prediction) -> Prediction:
        """Replaces this layer's inputs in a prediction with a summary of each position."""
        hidden = prediction.outputs.flatten(0, 1)
        positions, labels = self._labelled_in(prediction.targets)
        summaries = hidden.new_zeros(len(hidden), _SUMMARY_WIDTH, dtype=wide(hidden.dtype))
        for start in range(0, len(positions), self._block_rows):
            block = slice(start, start + self._block_rows)
            summaries[positions[block]] = self._summaries(hidden[positions[block]], labels[block])
        return prediction._replace(outputs=summaries.view(*prediction.targets.shape, -1))

    def _labelled_in(self, targets: Tensor) -> _Labelled:
        """Finds a batch's labelled positions. That means a wait for the GPU, so it is done once."""
        if targets not in self._labelled:
            by_position = labels_by_position(self.objective, targets)
            assert by_position
            positions = by_position.is_counted.flatten().nonzero()[:, 0]
            self._labelled[targets] = _Labelled(positions, by_position.labels.flatten()[positions])
        return self._labelled[targets]

    def _summaries(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The summaries of some labelled positions, put together from each block of classes."""
        starts = range(0, self.classes, self._block_classes)
        blocks = [self._block_summary(hidden, labels, start) for start in starts]
        stacked = _BlockSummary(*map(torch.stack, zip(*blocks, strict=True)))
        losses = stacked.log_sum.logsumexp(0) - stacked.label_logit.sum(0)
        highest, block_of_highest = stacked.highest.max(0, keepdim=True)
        hits = stacked.is_label_highest.gather(0, block_of_highest) & ~highest.isnan()
        shown = self._logits(hidden, shown_classes(self.classes))
        return torch.column_stack([shown, losses, hits[0]])

    def _block_summary(self, hidden: Tensor, labels: Tensor, start: int) -> _BlockSummary:
        """Summarises the block of classes that begins at `start`."""
        logits = self._logits(hidden, slice(start, start + self._block_classes))
        top_column = first_highest(logits)[:, None]
        label_column = (labels - start)[:, None]
        nearest_column = label_column.clamp(0, logits.shape[1] - 1)
        highest = logits.gather(1, top_column)
        # Several times as fast on a CPU as `logsumexp`.
        log_sum = highest - logits.log_softmax(1).gather(1, top_column)
        label_logit = logits.gather(1, nearest_column).where(nearest_column == label_column, 0)
        return _BlockSummary(
            highest=highest[:, 0],
            is_label_highest=(top_column == label_column)[:, 0],
            log_sum=log_sum[:, 0],
            label_logit=label_logit[:, 0],
        )

    def _logits(self, hidden: Tensor, classes: slice) -> Tensor:
        """The logits of some classes, as the model would return them."""
        weight = self._module.weight[classes]
        bias = None if self._module.bias is None else self._module.bias[classes]
        with autocast(self.objective.precision, hidden.device):
            logits = self._linear(hidden, weight, bias)
            for step in self._steps:
                logits = step(logits)
        return widened(logits)


class _SummaryLoss(ClassLoss):
    """Cross-entropy and accuracy, read from summaries that stand where the logits would."""

    def loss(self, criterion: Any, logits: Tensor, labels: Tensor) -> Tensor:
        total = logits[:, _LOSS].sum(dtype=torch.float64)
        if criterion.reduction == "sum":
            return total
        return total / (labels != self.ignore_index).sum()

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits[:, _HIT] > 0


def _on_summaries(objective: Objective) -> Objective:
    """The objective with scores that read summaries in place of logits."""
    class_loss = objective.loss_score.call
    assert isinstance(class_loss, ClassLoss)
    summary_loss = _SummaryLoss(**asdict(class_loss))
    scores = [
        replace(score, call=summary_loss.accuracy if score.is_share else summary_loss)
        for score in objective.inferred.scores
    ]
    return replace(objective, tried=replace(objective.inferred, scores=scores))


class _LayerFinder(TorchFunctionMode):
    """Keeps the last linear layer that has run, and each step that is taken on its outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.module: nn.Linear | None = None
        self.latest: Tensor | None = None
        """The layer's outputs, after the steps so far."""
        self.steps: list[LogitStep] = []

    def saw_layer(self, module: nn.Linear, inputs: object, outputs: Tensor) -> None:
        """The forward hook for each layer that may be the one."""
        self.module = module
        self.latest = outputs
        self.steps = []

    def __torch_function__(
        self,
        func: Callable[..., TorchArgument],
        types: object,
        args: Sequence[TorchArgument] = (),
        kwargs: Mapping[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        keywords = kwargs or {}
        result = func(*args, **keywords)
        if self.latest is None or not args or args[0] is not self.latest:
            return result
        rest = args[1:]
        keeps_shape = isinstance(result, Tensor) and result.shape == self.latest.shape
        if not tree.tensors([rest, keywords]) and keeps_shape:
            self.steps.append(lambda logits: func(logits, *rest, **keywords))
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
        with ExitStack() as hooks, _LayerFinder() as finder:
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
