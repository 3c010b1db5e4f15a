"""A worker imports the user's modules afresh, which would undo what has happened to their globals.

A global that holds the model, or that has changed since the import, is sent along with the model.
The others stay the worker's own, so that a `DEVICE` means the worker's device.
"""

import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.objective import tree
from landscape_service.objective.snapshot import Snapshot, equal
from landscape_service.torch_internals import version

Globals = dict[str, dict[str, Any]]
"""By module, and then by name."""

_AS_IMPORTED = "__as_imported__"
_PLAIN = (Tensor, nn.Module, np.ndarray, np.generic, bool, int, float, bytes, str, type(None))


class _Record:
    def __init__(self, value: Any) -> None:
        self._value, self._snapshot = value, Snapshot([value])
        self._versions = list(map(version, self._snapshot.tensors))

    def still_is(self, value: Any) -> bool:
        versions = list(map(version, self._snapshot.tensors))
        return value is self._value and versions == self._versions and self._snapshot.is_current()


def remember(modules: Iterable[str]) -> None:
    """Call this straight after an import."""
    for attributes in (vars(sys.modules[name]) for name in modules):
        if _AS_IMPORTED not in attributes:
            attributes[_AS_IMPORTED] = {k: _Record(v) for k, v in _data_in(attributes).items()}


def to_send(modules: Iterable[str], model: nn.Module) -> Globals:
    """For a module that was not remembered, all data may have changed."""
    ours, found = set(map(id, Snapshot([model]).tensors)), {}
    for name in filter(sys.modules.__contains__, modules):
        records = (attributes := vars(sys.modules[name])).get(_AS_IMPORTED, {})
        found[name] = {
            key: value
            for key, value in _data_in(attributes).items()
            if not (key in records and records[key].still_is(value))
            or not ours.isdisjoint(map(id, Snapshot([value]).tensors))
        }
    return found


def restore(module: ModuleType, sent: Mapping[str, Any]) -> None:
    for name, value in sent.items():
        own = getattr(module, name, None)
        if (
            isinstance(own, Tensor)
            and isinstance(value, Tensor)
            and not isinstance(value, nn.Parameter)
        ):
            value = own if equal(own.cpu(), value.to(own.dtype)) and own.is_cuda else value
        elif isinstance(own, nn.Module) and any(p.is_cuda for p in own.parameters()):
            value = value.cuda()
        setattr(module, name, value)


def _data_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in attributes.items() if not k.startswith("__") and _is_data(v, 4)}


def _is_data(value: Any, depth: int) -> bool:
    if isinstance(value, torch.device) or (
        isinstance(value, str) and value.split(":")[0] in ("cpu", "cuda")
    ):
        return depth < 4
    if isinstance(value, _PLAIN):
        return True
    is_container = isinstance(value, dict | list | tuple) or hasattr(value, "__dict__")
    if not depth or callable(value) or isinstance(value, ModuleType) or not is_container:
        return False
    return all(_is_data(inner, depth - 1) for inner in tree.children(value).values())
