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
from landscape_service.core.errors import JobError
from landscape_service.objective.seeding import seeded
from landscape_service.objective.snapshot import working_copy
from landscape_service.torch_internals import forward_hooks

_ONLY_FOR_TRAINING_OR_SPEED = {"training", "momentum", "inplace"}
_HOOKS_THAT_ONLY_WATCH = ("transformers.", "accelerate.", "wandb.")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
_NO_SETTING = object()


def require_same_function(checkpoint: nn.Module, model: nn.Module, name: str) -> None:
    """Raises if the two would compute different things from the same weights."""
    if differences := described(_differences(checkpoint, model)):
        raise JobError(
            f"The module given as {name} is another function than the model:{differences}\n"
            "Build both with the same settings. To take its tensors alone, pass its state_dict()."
        )


def require_same_hyperparameters(contents: object, model: nn.Module, source: str) -> None:
    """The same for a Lightning checkpoint, with what `load_from_checkpoint` would make of it."""
    if not (isinstance(contents, Mapping) and hasattr(model, "hparams")):
        return
    found = [*_by_hyperparameters(contents, model), *_by_loading_hook(contents, model)]
    if differences := described(found):
        raise JobError(
            f"{source} was saved with hyper_parameters or other state that make another function "
            f"than the model:{differences}\nLet [model] build it with those. To take the tensors "
            "alone, save its `state_dict` as a file of its own."
        )


def _by_hyperparameters(contents: Mapping[str, object], model: nn.Module) -> Iterator[Difference]:
    saved, own = contents.get("hyper_parameters"), model.hparams
    if not (isinstance(saved, Mapping) and isinstance(own, Mapping)):
        return
    takes_any = inspect.getfullargspec(type(model).__init__).varkw
    changed = {
        key: value
        for key, value in saved.items()
        if (key in own or takes_any) and _comparable(value) != _comparable(own.get(key))
    }
    twin = None
    with suppress(Exception), seeded(), torch.device("meta"):  # It may need other arguments.
        twin = type(model)(**{**own, **changed}) if changed else None
    if twin is not None:
        yield from _differences(twin, model)


def _by_loading_hook(contents: Mapping[str, object], model: nn.Module) -> Iterator[Difference]:
    hook = getattr(model, "on_load_checkpoint", None)
    if hook is None or hook.__module__.startswith(("lightning.", "pytorch_lightning.")):
        return
    own = saved = {name: _settings(module) for name, module in model.named_modules()}
    with suppress(Exception), working_copy([model], torch.device("cpu"), widens=False):
        hook({**contents, "state_dict": dict(contents["state_dict"])})  # type: ignore[call-overload]
        saved = {name: _settings(module) for name, module in model.named_modules()}
    for name in saved.keys() & own.keys():
        yield from _setting_differences(name, saved[name], own[name])


def _differences(checkpoint: nn.Module, model: nn.Module) -> Iterator[Difference]:
    configs = getattr(checkpoint, "config", None), getattr(model, "config", None)
    if all(map(is_transformers_config, configs)):
        yield from config_differences(*configs, model)
    own_modules = dict(model.named_modules())
    for name, theirs in checkpoint.named_modules():
        if (ours := own_modules.get(name)) is None or _leaves_outputs_alone(theirs, ours):
            continue
        kinds = type(theirs).__name__, type(ours).__name__
        if kinds[0] == kinds[1]:
            yield from _setting_differences(name, _settings(theirs), _settings(ours))
            # Hooks that only the model has are part of the job, and often just watch.
            if (hooks := _hooks(theirs)) and _comparable(hooks) != _comparable(_hooks(ours)):
                yield Difference(f"{name}.hooks".lstrip("."), hooks, _hooks(ours))
        elif not [*theirs.parameters(), *ours.parameters()]:  # Such as another activation.
            yield Difference(name, *kinds)


def _leaves_outputs_alone(*modules: nn.Module) -> bool:
    kinds = [type(module).__name__ for module in modules]
    return all("Drop" in kind or kind.endswith(("Loss", "Identity")) for kind in kinds)


def _setting_differences(
    module: str, saved: Mapping[str, object], own: Mapping[str, object]
) -> Iterator[Difference]:
    for key in sorted(saved.keys() | own.keys()):
        name, first, second = f"{module}.{key}".lstrip("."), saved.get(key), own.get(key)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if not _could_be_the_same(first, second):
                yield Difference(name, *(t.flatten()[:3].tolist() for t in (first, second)))
            continue
        forms = _comparable(first), _comparable(second)
        if _NO_SETTING not in forms and forms[0] != forms[1]:
            yield Difference(name, first, second)


def _settings(module: nn.Module) -> dict[str, object]:
    """What its forward pass reads, apart from its state dict."""
    kind: type = type(module)
    stored, read = module.state_dict(keep_vars=True), _read_by(kind)
    buffers = {n: b for n, b in module.named_buffers(recurse=False) if n not in stored}
    held = {**getattr(module, "hparams", {}), **vars(module), **buffers}
    settings = {name: value for name, value in held.items() if name in read}
    for name, value in list(settings.items()):
        is_config = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
        if is_config and not is_transformers_config(value):
            # With none of its fields read by name, it is handed on whole.
            keys = read & set(dir(value)) or set(getattr(value, "__dict__", ()))
            settings |= {f"{name}.{key}": getattr(value, key) for key in keys}
    return settings


def _hooks(module: nn.Module) -> tuple[object, ...]:
    return tuple(
        hook
        for hook in forward_hooks(module)
        if not str(getattr(hook, "__module__", "")).startswith(_HOOKS_THAT_ONLY_WATCH)
    )


@cache
def _read_by(kind: type) -> set[str]:
    """The names that `forward` and the methods that it calls read, and do not write as a cache."""
    read, written, waiting = {"forward"}, set[str](), ["forward"]
    while waiting:
        method = inspect.getattr_static(kind, waiting.pop(), None)
        if not inspect.isfunction(method):
            continue
        for step in dis.get_instructions(inspect.unwrap(method)):
            if step.opname == "STORE_ATTR":
                written.add(step.argval)
            is_name = step.opname in _LOADS and isinstance(step.argval, str)
            if is_name and step.argval not in read and not hasattr(nn.Module, step.argval):
                read.add(step.argval)
                waiting.append(step.argval)
    return read - written - _ONLY_FOR_TRAINING_OR_SPEED


def _comparable(value: object) -> object:
    """A form of `value` that is equal for equal settings, or else `_NO_SETTING`."""
    if value is None or isinstance(value, Number | str):
        return value
    if isinstance(value, dict) and value:  # An empty one is a cache that has yet to be filled.
        return _comparable(tuple(sorted(value.items(), key=lambda item: str(item[0]))))
    if isinstance(value, partial):
        return _comparable((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if inspect.isfunction(value):
        code, enclosed = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        plain = [each for each in (*code.co_consts, *enclosed) if isinstance(each, Number | str)]
        return code.co_code, code.co_names, tuple(plain)
    if inspect.isbuiltin(value):
        return value.__qualname__
    if isinstance(value, tuple):
        parts = tuple(map(_comparable, value))
        return _NO_SETTING if _NO_SETTING in parts else parts
    return _NO_SETTING


def _could_be_the_same(first: Tensor, second: Tensor) -> bool:
    """Tensors of two sizes are taken for caches, and two dtypes may have rounded one value."""
    if first.is_meta or first.shape != second.shape or first.layout != torch.strided:
        return True
    return are_alike(first, second)
