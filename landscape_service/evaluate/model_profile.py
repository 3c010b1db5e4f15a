"""What one forward pass is made of, as far as planning cares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.torch_internals import DispatchMode

_CONVOLUTIONS = {"conv1d", "conv2d", "convolution"}


@dataclass(frozen=True)
class ModelProfile:
    bytes_per_sample: float
    """Of the largest activation."""
    operations: int
    is_convolutional: bool
    is_by_sample: bool
    """Whether the outputs could be those of slices, joined."""


class _Counter(DispatchMode):
    largest, operations, convolves = 1, 0, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.operations += 1
        if not op.is_view:
            self.largest = max(self.largest, tree.byte_count(result))
        if op.overloadpacket.__name__ in _CONVOLUTIONS:
            self.convolves |= result.ndim == args[1].ndim <= 4
        return result


def profile_of(
    replica: Replica, batch: Batch, forward: Callable[[Any], Any] | None = None
) -> ModelProfile:
    """Watches the model, or else `forward`, on one batch."""
    inputs = private_copy(batch.inputs)
    replica.load()
    # As the tracer sees it: whole operations, but not torch's fused transformer layers.
    whole = torch.inference_mode(not replica.objective.scoring.gradients)
    with whole, BaseTorchFunctionMode(), _Counter() as seen:
        outputs = (forward or replica.forward)(inputs)
    is_by_sample = all(output.ndim for output in tree.tensors(outputs))
    per_sample = seen.largest / tree.rows(batch)
    return ModelProfile(per_sample, seen.operations, seen.convolves, is_by_sample)
