"""What one forward pass is made of, as far as planning cares."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from landscape_service.evaluate.native import winograd
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.torch_internals import DispatchMode

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_CONVOLUTIONS = {"conv1d", "conv2d", "convolution"}


@dataclass(frozen=True)
class Survey:
    bytes_per_sample: float
    """Of the largest activation."""
    operations: int
    channels: float
    """Of the narrowest convolution, heads aside, if there is one."""
    suits_winograd: bool
    is_recurrent: bool
    is_by_sample: bool
    """Whether the outputs could be those of slices, joined."""

    @property
    def convolutional(self) -> bool:
        return self.channels < math.inf


class _Surveyor(DispatchMode):
    largest, operations, channels, is_recurrent = 1, 0, math.inf, False
    suits_winograd = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        self.operations += 1
        if not op.is_view:
            self.largest = max(self.largest, tree.byte_count(result))
        if name in _CONVOLUTIONS and result.ndim == args[1].ndim <= 4:
            is_head = args[1].shape[2:].numel() == 1 and self.channels < math.inf
            self.channels = self.channels if is_head else min(self.channels, result.shape[1])
            self.suits_winograd |= winograd.suits(result.shape, args[1].shape)
        self.is_recurrent |= name in _RECURRENT
        return result


def survey(replica: Replica, batch: Batch) -> Survey:
    inputs = private_copy(batch.inputs)
    replica.load()
    # As the tracer sees it: whole operations, but not torch's fused transformer layers.
    whole = torch.inference_mode(not replica.objective.scoring.gradients)
    with whole, BaseTorchFunctionMode(), _Surveyor() as seen:
        outputs = replica.forward(inputs)
    replica.restore()
    is_by_sample = all(output.ndim for output in tree.tensors(outputs))
    per_sample = seen.largest / tree.rows(batch)
    return Survey(
        per_sample,
        seen.operations,
        seen.channels,
        seen.suits_winograd,
        seen.is_recurrent,
        is_by_sample,
    )
