"""What can be told of a model or a function that has no source file to fingerprint."""

import dis
import inspect
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor, nn

_PLAIN = int | float | str | Tensor | None
_DEPTH = 3


def describe(value: Any, depth: int = _DEPTH) -> Any:
    """Its code and settings, and those of the functions that it calls, ready for a digest."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, nn.Module):
        settings = {
            k: v for k, v in vars(value).items() if isinstance(v, _PLAIN) and k != "training"
        }
        children = [describe(child, depth) for child in value.children()]
        return [type(value).__name__, settings, describe(type(value).forward, depth), children]
    if isinstance(value, partial):
        return [
            describe(part, depth) for part in (value.func, *value.args, *value.keywords.values())
        ]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, [describe(each) for each in value.co_consts]]
    if not inspect.isfunction(value) or "-packages/" in value.__code__.co_filename or not depth:
        return getattr(value, "__qualname__", type(value).__name__)
    seen = inspect.getclosurevars(value)
    # A name that the function assigns to is a counter, not a setting.
    assigned = {
        step.argval for step in dis.get_instructions(value) if step.opname.startswith("STORE")
    }
    outer = {**seen.globals, **seen.nonlocals, **(value.__kwdefaults__ or {})}
    used = {
        name: describe(found, depth - 1) for name, found in outer.items() if name not in assigned
    }
    return [
        describe(value.__code__),
        used,
        [describe(each, 0) for each in value.__defaults__ or ()],
    ]
