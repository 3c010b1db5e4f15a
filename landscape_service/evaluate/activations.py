"""The most memory that a pass holds at once, beyond the weights and the batch."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.multiprocessing.reductions import StorageWeakRef

from landscape_service.objective import tree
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
