"""Compares a module that serves as a checkpoint with the model that is to take its weights."""

import dis
import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, partial
from numbers import Number
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.settings import (
    Difference,
    are_alike,
    config_differences,
    described,
    is_transformers_config,
)
from landscape_service.core.aliases import Tree
from landscape_service.core.errors import JobError
from landscape_service.objective.seeding import seeded
from landscape_service.objective.snapshot import working_copy
from landscape_service.torch_internals import forward_hooks

_ONLY_FOR_TRAINING_OR_SPEED = {"training", "momentum", "inplace"}
_HOOKS_THAT_ONLY_WATCH = ("transformers.", "accelerate.", "wandb.")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")  # A constant may be a name for `getattr`.
_NO_SETTING = object()
"""Stands for a value that cannot be compared, and so never counts as a difference."""


def require_same_function(checkpoint: nn.Module, model: nn.Module, name: str) -> None:
    """Raises if the two would compute different things from the same weights."""
    if differences := described(_differences(checkpoint, model)):
        raise JobError(
            f"The module given as {name} is another function than the model:{differences}\n"
            "Build both with the same settings. To take its tensors alone, pass its state_dict()."
        )


def require_same_hyperparameters(contents: object, model: nn.Module, source: str) -> None:
    """Raises if Lightning's `load_from_checkpoint` would make another function than the model."""
    if not (isinstance(contents, Mapping) and hasattr(model, "hparams")):
        return
    by_hyperparameters = list(_hyperparameter_differences(contents, model))
    by_hook = list(_loading_hook_differences(contents, model))
    if differences := described(by_hyperparameters + by_hook):
        raise JobError(
            f"{source} was saved with hyper_parameters or other state that make another function "
            f"than the model:{differences}\nLet [model] build it with those. To take the tensors "
            "alone, save its `state_dict` as a file of its own."
        )


def _hyperparameter_differences(
    contents: Mapping[str, object], model: nn.Module
) -> Iterator[Difference]:
    """The differences from a model that is built with the saved hyperparameters, if one can be."""
    saved = contents.get("hyper_parameters")
    own = model.hparams
    if not (isinstance(saved, Mapping) and isinstance(own, Mapping)):
        return
    takes_any_keyword = inspect.getfullargspec(type(model).__init__).varkw
    changed = {
        key: value
        for key, value in saved.items()
        if (key in own or takes_any_keyword) and _comparable(value) != _comparable(own.get(key))
    }
    if not changed:
        return
    rebuilt = None
    with suppress(Exception), seeded(), torch.device("meta"):  # It may need other arguments.
        rebuilt = type(model)(**{**own, **changed})
    if rebuilt is not None:
        yield from _differences(rebuilt, model)


def _loading_hook_differences(
    contents: Mapping[str, Tree], model: nn.Module
) -> Iterator[Difference]:
    """The settings that the model's own `on_load_checkpoint` would change."""
    hook = getattr(model, "on_load_checkpoint", None)
    if hook is None or hook.__module__.startswith(("lightning.", "pytorch_lightning.")):
        return
    before = _settings_by_module(model)
    after = before
    with suppress(Exception), working_copy([model], torch.device("cpu"), widens=False):
        hook({**contents, "state_dict": dict(contents["state_dict"])})
        after = _settings_by_module(model)
    for name in after.keys() & before.keys():
        yield from _setting_differences(name, after[name], before[name])


def _differences(checkpoint: nn.Module, model: nn.Module) -> Iterator[Difference]:
    """The differences in two models' configs, and in their modules of the same name."""
    saved_config = getattr(checkpoint, "config", None)
    own_config = getattr(model, "config", None)
    if is_transformers_config(saved_config) and is_transformers_config(own_config):
        yield from config_differences(saved_config, own_config, model)
    own_modules = dict(model.named_modules())
    for name, saved in checkpoint.named_modules():
        if name in own_modules:
            yield from _module_differences(name, saved, own_modules[name])


def _module_differences(name: str, saved: nn.Module, own: nn.Module) -> Iterator[Difference]:
    """The differences in two modules' classes, settings and hooks, but not in their children."""
    if _leaves_outputs_alone(saved) and _leaves_outputs_alone(own):
        return
    saved_class = type(saved).__name__
    own_class = type(own).__name__
    if saved_class != own_class:
        if not [*saved.parameters(), *own.parameters()]:  # Such as another activation.
            yield Difference(name, saved_class, own_class)
        return
    yield from _setting_differences(name, _settings(saved), _settings(own))
    # Hooks that only the model has are part of the job, and often just watch.
    saved_hooks = _hooks(saved)
    if saved_hooks and _comparable(saved_hooks) != _comparable(_hooks(own)):
        yield Difference(f"{name}.hooks".lstrip("."), saved_hooks, _hooks(own))


def _leaves_outputs_alone(module: nn.Module) -> bool:
    """Whether the module is a dropout, a loss or an identity, to judge by its class's name."""
    kind = type(module).__name__
    return "Drop" in kind or kind.endswith(("Loss", "Identity"))


def _setting_differences(
    module_name: str, saved: Mapping[str, object], own: Mapping[str, object]
) -> Iterator[Difference]:
    """The differences between two results of `_settings`. A tensor shows its first values."""
    for key in sorted(saved.keys() | own.keys()):
        name = f"{module_name}.{key}".lstrip(".")
        saved_value = saved.get(key)
        own_value = own.get(key)
        if isinstance(saved_value, Tensor) and isinstance(own_value, Tensor):
            if not _could_be_the_same(saved_value, own_value):
                yield Difference(name, _first_values(saved_value), _first_values(own_value))
            continue
        saved_form = _comparable(saved_value)
        own_form = _comparable(own_value)
        if _NO_SETTING not in (saved_form, own_form) and saved_form != own_form:
            yield Difference(name, saved_value, own_value)


def _first_values(tensor: Tensor) -> list[float]:
    return tensor.flatten()[:3].tolist()


def _settings_by_module(model: nn.Module) -> dict[str, dict[str, object]]:
    return {name: _settings(module) for name, module in model.named_modules()}


def _settings(module: nn.Module) -> dict[str, object]:
    """The attributes that a module's forward pass reads, apart from its state dict.

    The fields of a config object are listed too, under dotted names.
    """
    kind: type = type(module)
    stored = module.state_dict(keep_vars=True)
    read = _read_by(kind)
    unsaved_buffers = {
        name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in stored
    }
    attributes = {**getattr(module, "hparams", {}), **vars(module), **unsaved_buffers}
    settings = {name: value for name, value in attributes.items() if name in read}
    for name, value in list(settings.items()):
        is_config = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
        if not is_config or is_transformers_config(value):
            continue
        fields = read & set(dir(value))
        if not fields:  # With none of its fields read by name, it is handed on whole.
            fields = set(getattr(value, "__dict__", ()))
        settings |= {f"{name}.{field}": getattr(value, field) for field in fields}
    return settings


def _hooks(module: nn.Module) -> tuple[object, ...]:
    """The module's forward hooks, without those of libraries that only watch."""
    return tuple(
        hook
        for hook in forward_hooks(module)
        if not str(getattr(hook, "__module__", "")).startswith(_HOOKS_THAT_ONLY_WATCH)
    )


@cache
def _read_by(kind: type) -> set[str]:
    """The names that `forward` and the methods that it calls read, and do not write as a cache."""
    read = {"forward"}
    written: set[str] = set()
    to_visit = ["forward"]
    while to_visit:
        method = inspect.getattr_static(kind, to_visit.pop(), None)
        if not inspect.isfunction(method):
            continue
        for instruction in dis.get_instructions(inspect.unwrap(method)):
            name = instruction.argval
            if instruction.opname == "STORE_ATTR":
                written.add(name)
            loads_name = instruction.opname in _LOADS and isinstance(name, str)
            if loads_name and name not in read and not hasattr(nn.Module, name):
                read.add(name)
                to_visit.append(name)
    return read - written - _ONLY_FOR_TRAINING_OR_SPEED


def _comparable(value: object) -> object:
    """A form of `value` that is equal for equal settings, or else `_NO_SETTING`."""
    if value is None or isinstance(value, Number | str):
        return value
    if isinstance(value, dict) and value:  # An empty one is a cache that has yet to be filled.
        items = sorted(value.items(), key=lambda item: str(item[0]))
        return _comparable(tuple(items))
    if isinstance(value, partial):
        keywords = tuple(sorted(value.keywords.items()))
        return _comparable((value.func, value.args, keywords))
    if inspect.isfunction(value):
        code = value.__code__
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [
            item for item in (*code.co_consts, *enclosed) if isinstance(item, Number | str)
        ]
        return code.co_code, code.co_names, tuple(constants)
    if inspect.isbuiltin(value):
        return value.__qualname__
    if isinstance(value, tuple):
        parts = tuple(map(_comparable, value))
        return _NO_SETTING if _NO_SETTING in parts else parts
    return _NO_SETTING


def _could_be_the_same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors may stand for one setting.

    Tensors of two sizes are taken for caches, and two dtypes may have rounded one value.
    """
    if first.is_meta or first.shape != second.shape or first.layout != torch.strided:
        return True
    return are_alike(first, second)
