"""What one forward pass is made of, as far as planning cares."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from landscape_service.core.aliases import TorchArgument
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.torch_internals import DispatchMode

_CONVOLUTIONS = {"conv1d", "conv2d", "convolution"}


@dataclass(frozen=True)
class ModelProfile:
    """The sizes and the kinds of the operations in one forward pass."""

    bytes_by_width: Mapping[int, float]
    """For each size of last dimension, a sample's share of the largest activation that has it."""
    operations: int
    is_convolutional: bool
    is_by_sample: bool
    """Whether the outputs could be those of slices, joined."""

    def bytes_per_sample(self, without_width: int | None = None) -> float:
        """A sample's share of the largest activation, except logits of `without_width` classes."""
        sizes = (size for width, size in self.bytes_by_width.items() if width != without_width)
        return max(sizes, default=1.0)


class _OperationCounter(DispatchMode):
    """Counts operations, and notes the largest result of each width."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes_by_width: dict[int, int] = defaultdict(lambda: 1)
        self.operations = 0
        self.convolves = False

    def __torch_dispatch__(
        self,
        op: Any,  # Its class is private to torch.
        types: object,
        args: Sequence[TorchArgument] = (),
        kwargs: Mapping[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        result = op(*args, **(kwargs or {}))
        self.operations += 1
        if not op.is_view and (outputs := tree.tensors(result)):
            width = outputs[0].shape[-1] if outputs[0].ndim else 1
            self.bytes_by_width[width] = max(self.bytes_by_width[width], tree.byte_count(outputs))
        if op.overloadpacket.__name__ in _CONVOLUTIONS:
            kernel = args[1]
            is_batched = result.ndim == kernel.ndim
            if is_batched and kernel.ndim <= 4:  # Sequences and images, but not volumes.
                self.convolves = True
        return result


def profile_of(replica: Replica, batch: Batch) -> ModelProfile:
    """Profiles the model by watching it run on one batch."""
    inputs = private_copy(batch.inputs)
    replica.load()
    # As the tracer sees it: whole operations, but not torch's fused transformer layers.
    whole_operations = torch.inference_mode(not replica.objective.scoring.gradients)
    with whole_operations, BaseTorchFunctionMode(), _OperationCounter() as counter:
        outputs = replica.forward(inputs)
    samples = tree.rows(batch)
    return ModelProfile(
        bytes_by_width={width: size / samples for width, size in counter.bytes_by_width.items()},
        operations=counter.operations,
        is_convolutional=counter.convolves,
        is_by_sample=all(output.ndim for output in tree.tensors(outputs)),
    )
