"""Remembers what modules are made of, so that whatever they do to themselves can be undone."""

import logging
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, Dataset

from landscape_service.core.tensors import wide
from landscape_service.torch_internals import version, versions_kept

# A cache may be an object that holds objects. What lies further off is not the model's.
_OBJECT_DEPTH = 2
_NOT_STATE = (ModuleType, logging.Logger, torch.optim.Optimizer, Dataset, DataLoader)
_LEAVES = (bool, int, float, str, type(None))

_MutableCollection = list[object] | set[object] | deque[object]


class Snapshot:
    """Every attribute of some modules, and the memory that each of their tensors points to.

    The values in that memory are not copied.
    """

    def __init__(self, roots: Iterable[object], skipped: type | None = None) -> None:
        """Values of the type `skipped` are neither entered nor listed among the `tensors`."""
        self._leaves = (*_LEAVES, skipped) if skipped else _LEAVES
        self.tensors: list[Tensor] = []
        self._dicts: list[dict[object, object]] = []
        self._collections: list[_MutableCollection] = []
        self._scripted: list[tuple[nn.Module, str, object]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen: set[int] = set()
        self._visit(list(roots), _OBJECT_DEPTH)
        self.memory = [tensor.data for tensor in self.tensors]
        self._gradients = [(t, t.requires_grad, t.grad) for t in self.tensors if t.is_leaf]
        self._saved_dicts = list(map(dict, self._dicts))
        self._saved_collections = list(map(list, self._collections))
        self._entries = self._present_entries()
        self._addresses = self._present_addresses()

    def _visit(self, values: Iterable[object], depth: int) -> None:
        """Notes everything mutable among `values`, entering at most `depth` plain objects."""
        for value in values:
            if isinstance(value, self._leaves) or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, Tensor):
                if not nn.parameter.is_lazy(value):
                    self.tensors.append(value)
            elif isinstance(value, np.ndarray):
                if value.flags.writeable and value.dtype.kind in "biufc":
                    self._arrays.append((value, value.copy()))
            elif isinstance(value, dict):
                self._dicts.append(value)
                self._visit(value.values(), depth)
            elif isinstance(value, list | set | deque | tuple):
                if not isinstance(value, tuple):
                    self._collections.append(value)
                self._visit(value, depth)
            elif isinstance(value, torch.jit.ScriptModule):  # Its attributes live outside Python.
                state = {"training": value.training, **dict(value.named_buffers(recurse=False))}
                self._scripted += [(value, name, each) for name, each in state.items()]
                parameters = value.parameters(recurse=False)
                self._visit(chain(state.values(), parameters, value.children()), depth)
            elif isinstance(value, nn.Module):
                self._visit([vars(value)], depth)
            elif depth and not callable(value) and not isinstance(value, _NOT_STATE):
                self._visit([getattr(value, "__dict__", None)], depth - 1)

    def _present_entries(self) -> list[object]:
        """What the noted containers hold now, as one list."""
        filled = map(dict.values, filter(None, self._dicts))
        return list(chain(*filled, *self._collections))

    def _present_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors if tensor.layout == torch.strided]

    def is_current(self) -> bool:
        """Whether no attribute has been assigned, and no tensor pointed elsewhere."""
        entries = self._present_entries()
        return (
            len(entries) == len(self._entries)
            and _are_identical(entries, self._entries)
            and self._present_addresses() == self._addresses
            and all(np.array_equal(now, then, equal_nan=True) for now, then in self._arrays)
            and all(getattr(module, name) is value for module, name, value in self._scripted)
        )

    def restore(self) -> None:
        """Puts every attribute back, and points each tensor at the memory that it had."""
        self._restore_containers()
        for array, values in self._arrays:
            array[...] = values
        for module, name, value in self._scripted:
            setattr(module, name, value)
        self._restore_tensors()

    def _restore_containers(self) -> None:
        for table, entries in zip(self._dicts, self._saved_dicts, strict=True):
            if list(table) != list(entries) or not _are_identical(table.values(), entries.values()):
                table.clear()
                for key, value in entries.items():
                    table[key] = value
        for collection, items in zip(self._collections, self._saved_collections, strict=True):
            if len(collection) != len(items) or not _are_identical(collection, items):
                collection.clear()
                if isinstance(collection, set):
                    collection.update(items)
                else:
                    collection.extend(items)

    def _restore_tensors(self) -> None:
        # A gradient must match its tensor's device and dtype, so it returns after the memory.
        for tensor, requires_grad, _ in self._gradients:
            tensor.grad = None
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
        for tensor, memory in zip(self.tensors, self.memory, strict=True):
            tensor.data = memory
        for tensor, _, gradient in self._gradients:
            if gradient is not None:
                tensor.grad = gradient


def _are_identical(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))


@contextmanager
def working_copy(
    roots: Sequence[object],
    device: torch.device,
    widens: bool = True,
    on_host: Collection[Tensor] = (),
) -> Iterator[Snapshot]:
    """Gives every tensor memory of its own, on `device` or `on_host`, and then undoes it all.

    The modules themselves are used, since hooks and losses may refer to them and would miss a
    copy. The snapshot has the memory that they came with, which is never written.
    """
    original = Snapshot(roots)
    staying = set(map(id, on_host))
    with versions_kept([t for t in original.tensors if version(t) is not None]):
        try:
            move([t for t in original.tensors if id(t) not in staying], device, widens)
            move(on_host, torch.device("cpu"), widens)
            yield original
        finally:
            original.restore()


def memory_of(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are views of one piece of memory."""
    is_dense = tensor.layout == torch.strided and type(tensor.data) is Tensor
    storage = StorageWeakRef(tensor.untyped_storage()) if is_dense else id(tensor)
    return storage, tensor.dtype


def move(tensors: Iterable[Tensor], device: torch.device, widens: bool) -> None:
    """Points each tensor at a copy of its memory on `device`."""

    def copied(memory: Tensor) -> Tensor:
        dtype = wide(memory.dtype) if widens else memory.dtype
        return memory.to(device, dtype, copy=True)

    convert(tensors, copied)


def convert(tensors: Iterable[Tensor], conversion: Callable[[Tensor], Tensor]) -> None:
    """Points each tensor at what `conversion` makes of its memory."""
    sharing: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        sharing[memory_of(tensor)].append(tensor)
    for views in sharing.values():
        _convert_together(views, conversion)


def _convert_together(tensors: list[Tensor], conversion: Callable[[Tensor], Tensor]) -> None:
    """Converts views of one memory, such as a weight and its transpose, into views of one."""
    is_shared = len(tensors) > 1
    memory = tensors[0].data
    if is_shared:
        length = memory.untyped_storage().nbytes() // memory.element_size()
        memory = memory.as_strided((length,), (1,), 0)
    converted = conversion(memory)
    for tensor in tensors:
        if tensor.is_leaf:
            tensor.grad = None
        if is_shared:
            offset = tensor.storage_offset()
            tensor.data = converted.as_strided(tensor.shape, tensor.stride(), offset)
        else:
            tensor.data = converted


class StateWatch:
    """Notices, and undoes, the state that forward passes leave in some modules.

    Parameters are left to whoever moves them.
    """

    def __init__(self, roots: Sequence[nn.Module], ignored: Collection[Tensor] = ()) -> None:
        self._snapshot = Snapshot(roots, skipped=nn.Parameter)
        ignored_ids = set(map(id, ignored))
        watched = [tensor for tensor in self._snapshot.tensors if id(tensor) not in ignored_ids]
        self._values = [(tensor, tensor.detach().clone()) for tensor in watched]
        self._parameters = [(p, version(p)) for p in nn.ModuleList(roots).parameters()]
        self.has_seen_state = False

    def has_changed(self) -> bool:
        """Whether the modules differ from how they started. `has_seen_state` remembers if so."""
        has_changed = (
            not self._snapshot.is_current()
            or any(version(parameter) != before for parameter, before in self._parameters)
            or not all(equal(tensor, before) for tensor, before in self._values)
        )
        self.has_seen_state |= has_changed
        return has_changed

    def rewind(self) -> None:
        """Puts the modules back as they started, except for the values of their parameters."""
        if self.has_changed():
            self._snapshot.restore()
            for tensor, before in self._values:
                tensor.data.copy_(before)


def equal(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same shape and values, with NaN equal to NaN."""
    first = first.detach().to_dense()
    second = second.detach().to_dense()
    if first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
