"""What one forward pass is made of, as far as planning cares."""

from dataclasses import dataclass
from typing import Any

from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.torch_internals import DispatchMode


@dataclass(frozen=True)
class Survey:
    bytes_per_sample: float
    """Of the largest activation."""
    convolutional: bool


class _Surveyor(DispatchMode):
    largest, convolutional = 1, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.largest = max(self.largest, tree.byte_count(result))
        self.convolutional |= "convolution" in op.name() and args[0].ndim == 4
        return result


def survey(replica: Replica, batch: Batch) -> Survey:
    inputs = private_copy(batch.inputs)
    replica.load()
    with _Surveyor() as surveyor:
        replica.forward(inputs)
    return Survey(surveyor.largest / tree.rows(batch), surveyor.convolutional)
