"""The most memory that a pass holds at once, beyond the weights and the batch."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.reference import Prediction, add_up
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective
from landscape_service.torch_internals import DispatchMode


class _Gauge(DispatchMode):
    held = peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given, made = (
            {
                StorageWeakRef(s := t.untyped_storage()): s
                for t in tree.tensors(each)
                if not t.is_sparse
            }
            for each in ([args, kwargs], [result])
        )
        for key in made.keys() - given.keys():
            self._add(size := made[key].nbytes())
            weakref.finalize(made[key], self._add, -size)
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def peak_bytes(function: Callable[[], object]) -> int:
    """It works on the meta device too."""
    gauge = _Gauge()
    with gauge:
        function()
    return gauge.peak


def largest_batch(objective: Objective) -> tuple[str, int]:
    """Its split and its number."""
    places = ((name, n) for name, batches in objective.splits.items() for n in range(len(batches)))
    return max(places, key=lambda place: tree.byte_count(objective.splits[place[0]][place[1]]))


def activation_bytes(replica: Replica) -> int | None:
    """For the largest batch, with its scores. None if that does not run."""
    split, number = largest_batch(replica.objective)
    batch = replica.splits[split][number]
    replica.load()

    def evaluate() -> None:
        outputs, own_loss = replica.forward_with_own_loss(private_copy(batch), number)
        prediction = Prediction(split, outputs, batch.targets, own_loss)
        add_up(replica.objective, [prediction], replica.device)

    try:
        return peak_bytes(evaluate)
    except Exception as error:  # The sweep will meet it again, and say where.
        if is_device_fault(error):
            raise
        return None
