"""Carries the globals of the user's modules to a worker, which imports those modules afresh.

A global that holds the model, or that has changed since the import, is sent along with the model.
The others stay the worker's own, so that a `DEVICE` means the worker's device.
"""

import sys
from collections.abc import Iterable, Mapping
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.aliases import Tree
from landscape_service.objective import tree
from landscape_service.objective.snapshot import Snapshot, equal
from landscape_service.torch_internals import version

Globals = dict[str, dict[str, object]]
"""The values of globals, by module and then by name."""

_AS_IMPORTED = "__as_imported__"
_PLAIN = (Tensor, nn.Module, np.ndarray, np.generic, bool, int, float, bytes, str, type(None))
_DEEPEST = 4  # Containers within containers. What is nested further does not count as data.


class _Record:
    """A global's value as it was imported, by which a later change is noticed."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._snapshot = Snapshot([value])
        self._versions = list(map(version, self._snapshot.tensors))

    def still_is(self, value: object) -> bool:
        """Whether `value` is the recorded object, and nothing in it has changed."""
        versions = list(map(version, self._snapshot.tensors))
        return value is self._value and versions == self._versions and self._snapshot.is_current()


def remember(modules: Iterable[str]) -> None:
    """Records the data among these modules' globals. Call it straight after their import."""
    for name in modules:
        attributes = vars(sys.modules[name])
        if _AS_IMPORTED not in attributes:
            data = _data_in(attributes)
            attributes[_AS_IMPORTED] = {key: _Record(value) for key, value in data.items()}


def to_send(modules: Iterable[str], model: nn.Module) -> Globals:
    """The globals that have changed since the import, or that hold a tensor of the model.

    Of a module that was not remembered, all data may have changed.
    """
    model_tensors = _tensor_ids(model)
    sent: Globals = {}
    for name in modules:
        if name not in sys.modules:
            continue
        attributes = vars(sys.modules[name])
        records = attributes.get(_AS_IMPORTED, {})
        sent[name] = {}
        for key, value in _data_in(attributes).items():
            is_unchanged = key in records and records[key].still_is(value)
            if not is_unchanged or model_tensors & _tensor_ids(value):
                sent[name][key] = value
    return sent


def _tensor_ids(value: object) -> set[int]:
    return set(map(id, Snapshot([value]).tensors))


def restore(module: ModuleType, sent: Mapping[str, object]) -> None:
    """Sets the globals that were sent on a module that a worker has just imported."""
    for name, value in sent.items():
        imported = getattr(module, name, None)
        setattr(module, name, _placed_like(imported, value))


def _placed_like(imported: object, sent: Tree) -> object:
    """The value for a global: the one that was sent, but on the GPU if the import put it there.

    A tensor stays on the GPU only if its values have not changed.
    """
    is_plain_tensor = isinstance(sent, Tensor) and not isinstance(sent, nn.Parameter)
    if isinstance(imported, Tensor) and is_plain_tensor:
        is_unchanged = equal(imported.cpu(), sent.to(imported.dtype))
        return imported if is_unchanged and imported.is_cuda else sent
    if isinstance(imported, nn.Module) and any(p.is_cuda for p in imported.parameters()):
        return sent.cuda()
    return sent


def _data_in(attributes: Mapping[str, object]) -> dict[str, object]:
    """Those of a module's globals that are data."""
    return {
        name: value
        for name, value in attributes.items()
        if not name.startswith("__") and _is_data(value, depth=0)
    }


def _is_data(value: object, depth: int) -> bool:
    """Whether a value, `depth` containers deep, holds only tensors, modules and plain values."""
    names_a_device = isinstance(value, str) and value.split(":")[0] in ("cpu", "cuda")
    if names_a_device or isinstance(value, torch.device):
        return depth > 0  # A global that is itself a device stays the worker's own.
    if isinstance(value, _PLAIN):
        return True
    is_container = isinstance(value, dict | list | tuple) or hasattr(value, "__dict__")
    is_code = callable(value) or isinstance(value, ModuleType)
    if depth == _DEEPEST or is_code or not is_container:
        return False
    return all(_is_data(child, depth + 1) for child in tree.children(value).values())
