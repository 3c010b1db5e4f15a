"""Measures the most memory that a pass holds at once, beyond the weights and the batch."""

import weakref
from collections.abc import Callable, Mapping, Sequence

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from landscape_service.core.aliases import TorchArgument, Tree
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.reference import Prediction, add_up
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective
from landscape_service.torch_internals import DispatchMode


class _MemoryGauge(DispatchMode):
    """Counts the bytes of each storage that an operation makes, for as long as it lives."""

    live_bytes = 0
    peak_bytes = 0

    def __torch_dispatch__(
        self,
        op: Callable[..., TorchArgument],
        types: object,
        args: Sequence[TorchArgument] = (),
        kwargs: Mapping[str, TorchArgument] | None = None,
    ) -> TorchArgument:
        result = op(*args, **(kwargs or {}))
        inputs = _storages([args, kwargs])
        outputs = _storages([result])
        for key in outputs.keys() - inputs.keys():
            size = outputs[key].nbytes()
            self._add(size)
            weakref.finalize(outputs[key], self._add, -size)
        return result

    def _add(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _storages(values: Tree) -> dict[StorageWeakRef, UntypedStorage]:
    """The distinct storages behind the dense tensors in `values`."""
    storages = (t.untyped_storage() for t in tree.tensors(values) if not t.is_sparse)
    return {StorageWeakRef(storage): storage for storage in storages}


def peak_bytes(function: Callable[[], object]) -> int:
    """The most bytes that the tensors made by `function` take at once, even on the meta device."""
    gauge = _MemoryGauge()
    with gauge:
        function()
    return gauge.peak_bytes


def largest_batch(objective: Objective) -> tuple[str, int]:
    """The split and the number of the batch with the most bytes."""

    def size(place: tuple[str, int]) -> int:
        split, number = place
        return tree.byte_count(objective.splits[split][number])

    places = ((name, n) for name, batches in objective.splits.items() for n in range(len(batches)))
    return max(places, key=size)


def activation_bytes(replica: Replica) -> int | None:
    """The peak memory for running and scoring the largest batch, or None if that fails."""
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
