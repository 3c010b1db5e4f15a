"""The part of a forward pass that does not move, kept so that other data need not be traced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def operands(values: Iterable[Any]) -> list[Tensor]:
    groups = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [item for group in groups for item in group if isinstance(item, Tensor)]


@dataclass(frozen=True)
class _Slot:
    index: int


def _seen_by_python(result: Any) -> Any:
    """What the model's code may have branched on."""
    if isinstance(result, list | tuple):
        return list(map(_seen_by_python, result))
    return result.shape if isinstance(result, Tensor) else result


class Tape:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.is_replayable = True
        self._steps: list[tuple[Any, list[Any], dict[str, Any], Any]] = []
        self._results: dict[str, Any] = {}
        # Tensors are known by their identity, so they are kept alive until `close`.
        self._values = list(inputs)
        self._slots = {id(tensor): _Slot(index) for index, tensor in enumerate(inputs)}
        self._own = set(map(storage, inputs))

    def owns(self, tensor: Tensor) -> bool:
        """Whether a replay makes its memory anew."""
        return storage(tensor) in self._own

    def _slotted(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._slotted, value))
        if isinstance(value, Tensor) and id(value) not in self._slots and self.owns(value):
            self.is_replayable = False
        return self._slots.get(id(value), value)

    def add(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        keywords = {key: self._slotted(value) for key, value in kwargs.items()}
        self._steps.append((op, self._slotted(args), keywords, _seen_by_python(result)))
        given = set(map(storage, operands([*args, *kwargs.values()])))
        for tensor in operands([result]):
            self._slots[id(tensor)] = _Slot(len(self._values))
            self._values.append(tensor)
            self._own |= {storage(tensor)} - given

    def keep(self, name: str, tensor: Tensor) -> None:
        self._results[name] = self._slotted(tensor)

    def close(self) -> None:
        self._values, self._slots, self._own = [], {}, set()

    def replay(self, inputs: Sequence[Tensor]) -> dict[str, Any] | None:
        """The tensors that were kept, or None if the model might go another way on `inputs`."""
        values = list(inputs)

        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(filled, value))
            return values[value.index] if isinstance(value, _Slot) else value

        for op, args, kwargs, seen in self._steps:
            result = op(*filled(args), **{key: filled(value) for key, value in kwargs.items()})
            if _seen_by_python(result) != seen:
                return None
            values += operands([result])
        return {name: filled(value) for name, value in self._results.items()}
