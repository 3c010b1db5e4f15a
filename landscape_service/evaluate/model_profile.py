"""What one forward pass is made of, as far as planning cares."""

from collections import defaultdict
from collections.abc import Mapping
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
    bytes_by_width: Mapping[int, float]
    """A sample's share of the largest activation with each size of last dimension."""
    operations: int
    is_convolutional: bool
    is_by_sample: bool
    """Whether the outputs could be those of slices, joined."""

    def bytes_per_sample(self, without_width: int | None = None) -> float:
        """Of the largest activation, other than logits of `without_width` classes."""
        sizes = (size for width, size in self.bytes_by_width.items() if width != without_width)
        return max(sizes, default=1.0)


class _Counter(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.largest: dict[int, int] = defaultdict(lambda: 1)
        self.operations, self.convolves = 0, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.operations += 1
        if not op.is_view and (made := tree.tensors(result)):
            width = made[0].shape[-1:].numel()
            self.largest[width] = max(self.largest[width], tree.byte_count(made))
        if op.overloadpacket.__name__ in _CONVOLUTIONS:
            self.convolves |= result.ndim == args[1].ndim <= 4
        return result


def profile_of(replica: Replica, batch: Batch) -> ModelProfile:
    """Watches the model on one batch."""
    inputs = private_copy(batch.inputs)
    replica.load()
    # As the tracer sees it: whole operations, but not torch's fused transformer layers.
    whole = torch.inference_mode(not replica.objective.scoring.gradients)
    with whole, BaseTorchFunctionMode(), _Counter() as seen:
        outputs = replica.forward(inputs)
    is_by_sample = all(output.ndim for output in tree.tensors(outputs))
    per_sample = {width: size / tree.rows(batch) for width, size in seen.largest.items()}
    return ModelProfile(per_sample, seen.operations, seen.convolves, is_by_sample)
