"""The part of a forward pass that does not move, kept so that other data need not be traced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from landscape_service.core.aliases import TorchArgument
from landscape_service.torch_internals import OpOverload


def storage(tensor: Tensor) -> StorageWeakRef:
    """A key for the tensor's memory. All its views have the same, and it keeps nothing alive."""
    return StorageWeakRef(tensor.untyped_storage())


def operands(values: Iterable[object]) -> list[Tensor]:
    """The tensors among an operation's arguments or results, those in lists included."""
    groups = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [item for group in groups for item in group if isinstance(item, Tensor)]


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor by its place among the tape's inputs and its steps' results."""

    index: int


class _TapeStep(NamedTuple):
    """One operation, with slots in place of the tensors that a replay makes anew."""

    op: OpOverload
    args: list[object]
    kwargs: dict[str, object]
    seen: object
    """What `_seen_by_python` gave for its result."""


def _seen_by_python(result: object) -> object:
    """The part of a result that the model's code may have branched on: all but tensors' values."""
    if isinstance(result, list | tuple):
        return list(map(_seen_by_python, result))
    return result.shape if isinstance(result, Tensor) else result


class Tape:
    """A record of the operations that no moving weight reaches, to run again on other inputs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.is_replayable = True
        self._steps: list[_TapeStep] = []
        self._kept: dict[str, object] = {}
        # Tensors are known by their identity, so they are kept alive until `close`.
        self._tensors = list(inputs)
        self._slots = {id(tensor): _Slot(index) for index, tensor in enumerate(inputs)}
        self._owned = set(map(storage, inputs))

    def owns(self, tensor: Tensor) -> bool:
        """Whether a replay makes the tensor's memory anew."""
        return storage(tensor) in self._owned

    def _slotted(self, value: object) -> object:
        """`value`, with a slot in place of each tensor that the tape has seen."""
        if isinstance(value, list | tuple):
            return list(map(self._slotted, value))
        if isinstance(value, Tensor) and id(value) not in self._slots and self.owns(value):
            self.is_replayable = False  # No step made this alias, so a replay would not either.
        return self._slots.get(id(value), value)

    def add(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> None:
        """Records an operation that has just run."""
        slotted_args = list(map(self._slotted, args))
        slotted_kwargs = {key: self._slotted(value) for key, value in kwargs.items()}
        self._steps.append(_TapeStep(op, slotted_args, slotted_kwargs, _seen_by_python(result)))
        read = set(map(storage, operands([*args, *kwargs.values()])))
        for tensor in operands([result]):
            self._slots[id(tensor)] = _Slot(len(self._tensors))
            self._tensors.append(tensor)
            if (memory := storage(tensor)) not in read:
                self._owned.add(memory)

    def keep(self, name: str, tensor: Tensor) -> None:
        """Makes `replay` return its counterpart of `tensor` under `name`."""
        self._kept[name] = self._slotted(tensor)

    def close(self) -> None:
        """Ends the recording, and lets go of the recorded pass's tensors."""
        self._tensors = []
        self._slots = {}
        self._owned = set()

    def replay(self, inputs: Sequence[Tensor]) -> dict[str, Tensor] | None:
        """Runs the steps on other inputs, and returns the tensors that were named to `keep`.

        Returns None if the model might go another way on these inputs.
        """
        tensors = list(inputs)

        def filled(value: object) -> TorchArgument:
            if isinstance(value, list):
                return list(map(filled, value))
            return tensors[value.index] if isinstance(value, _Slot) else value

        for op, args, kwargs, seen in self._steps:
            result = op(*filled(args), **{key: filled(value) for key, value in kwargs.items()})
            if _seen_by_python(result) != seen:
                return None
            tensors += operands([result])
        return {name: filled(value) for name, value in self._kept.items()}
