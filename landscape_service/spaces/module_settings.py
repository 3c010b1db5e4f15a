"""Compares a module that serves as a checkpoint with the model that is to take its weights."""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.objective.seeding import seeded
from landscape_service.spaces.settings import (
    Difference,
    config_differences,
    described,
    is_transformers_config,
)

_ONLY_FOR_TRAINING_OR_SPEED = {"training", "momentum", "inplace"}


def require_same_function(checkpoint: nn.Module, model: nn.Module, name: str) -> None:
    """Raises if the two would compute different things from the same weights."""
    if differences := described(_differences(checkpoint, model)):
        raise JobError(
            f"The module given as {name} is another function than the model:{differences}\n"
            "Build both with the same settings. To take its tensors alone, pass its state_dict()."
        )


def require_same_hyperparameters(contents: object, model: nn.Module, source: str) -> None:
    """The same for a Lightning checkpoint, by building the module that it describes."""
    saved = contents.get("hyper_parameters") if isinstance(contents, Mapping) else None
    own = getattr(model, "hparams", None)
    if not (isinstance(saved, Mapping) and isinstance(own, Mapping)):
        return
    changed = {k: v for k, v in saved.items() if k in own and _is_plain(v) and v != own[k]}
    twin = None
    with suppress(Exception), seeded(), torch.device("meta"):  # It may need other arguments.
        twin = type(model)(**{**own, **changed}) if changed else None
    if twin is not None and (differences := described(_differences(twin, model))):
        raise JobError(
            f"{source} was saved with hyper_parameters {changed}, which make another function "
            f"than the model:{differences}\nLet [model] build it with those. To take the tensors "
            "alone, save its `state_dict` as a file of its own."
        )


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
            for difference in _attribute_differences(theirs, ours):
                yield difference._replace(key=f"{name}.{difference.key}".lstrip("."))
        elif not [*theirs.parameters(), *ours.parameters()]:  # Such as another activation.
            yield Difference(name, *kinds)


def _leaves_outputs_alone(*modules: nn.Module) -> bool:
    kinds = [type(module).__name__ for module in modules]
    return all("Drop" in kind or kind.endswith(("Loss", "Identity")) for kind in kinds)


def _attribute_differences(theirs: nn.Module, ours: nn.Module) -> Iterator[Difference]:
    saved, own = _attributes(theirs), _attributes(ours)
    for key in sorted(saved.keys() & own.keys() & _read_by(type(ours).forward)):
        first, second = saved[key], own[key]
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if not _could_be_the_same(first, second):
                yield Difference(key, *(t.flatten()[:3].tolist() for t in (first, second)))
        elif _is_plain(first) and _is_plain(second) and first != second:
            yield Difference(key, first, second)


def _attributes(module: nn.Module) -> dict[str, object]:
    """What it holds that is no part of its state dict."""
    stored = module.state_dict(keep_vars=True)
    buffers = {n: b for n, b in module.named_buffers(recurse=False) if n not in stored}
    return {**getattr(module, "hparams", {}), **vars(module), **buffers}


@cache
def _read_by(forward: Callable[..., object]) -> set[str]:
    """The attributes that it reads and does not write, as it would a cache or a counter."""
    is_python = inspect.isfunction(forward)
    steps = list(dis.get_instructions(inspect.unwrap(forward))) if is_python else []
    read = {step.argval for step in steps if step.opname == "LOAD_ATTR"}
    written = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return read - written - _ONLY_FOR_TRAINING_OR_SPEED


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(_is_plain, value.values()))
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)


def _could_be_the_same(first: Tensor, second: Tensor) -> bool:
    """Tensors of two sizes are taken for caches, and two dtypes may have rounded one value."""
    if first.is_meta or first.shape != second.shape or first.layout != torch.strided:
        return True
    rounding = 1e-6 if first.dtype == second.dtype else 1e-2
    return torch.allclose(first.cpu(), second.cpu().to(first.dtype), rounding, equal_nan=True)
