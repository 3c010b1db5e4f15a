"""Which tensors go to the GPU, beyond the parameters and buffers that `Module.to` moves."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.objective import tree
from landscape_service.objective.objective import Objective, Placement
from landscape_service.objective.snapshot import Snapshot, memory_of

_WRONG_DEVICE = re.compile(r"same device|\b(CPU|cpu)\b|to numpy|and weight type \(")


def is_misplacement(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, says that a tensor is on the wrong device."""
    if error is None:
        return False
    is_from_torch = type(error) in (RuntimeError, TypeError)
    is_about_device = is_from_torch and _WRONG_DEVICE.search(str(error)) is not None
    return is_about_device or is_misplacement(error.__cause__)


def held_by_scores(objective: Objective) -> list[Any]:
    """The tensors and modules that the loss and the metrics are, or hold."""
    functions = objective.scoring.functions
    return [*objective.modules[1:], *(held for each in functions for held in _captured(each))]


def loose_tensors(objective: Objective) -> dict[str, list[Tensor]]:
    """The tensors on the host that a user's own script would leave there, by who holds them."""
    registered = [t for each in objective.modules for t in (*each.parameters(), *each.buffers())]
    taken = set(map(memory_of, [*registered, *objective.on_gpu]))
    found = {}
    for holder, roots in {"model": [objective.model], "scores": held_by_scores(objective)}.items():
        loose = [t for t in Snapshot(roots).tensors if t.is_cpu and memory_of(t) not in taken]
        taken.update(map(memory_of, loose))
        if loose:
            found[holder] = loose
    return found


def placements(batch: Any, holders: list[str], device: torch.device) -> Iterator[Placement]:
    """Those to try, starting with what a user's own script would do."""
    if device.type == "cpu":
        yield Placement()
        return
    # Torch wants the lengths of sequences on the host, and they look like any labels.
    tensors = enumerate(tree.tensors(batch))
    lengths = [index for index, t in tensors if t.ndim == 1 and t.dtype == torch.int64]
    on_host = map(frozenset, [[], *([each] for each in lengths), lengths[:-1]])
    moved = map(frozenset, [[], holders, *([each] for each in holders)])
    yield from dict.fromkeys(Placement(*each) for each in product(on_host, moved))


def _captured(function: Any) -> list[Any]:
    """The tensors and modules that a function holds, such as class weights."""
    if isinstance(function, partial):
        held = [*function.args, *function.keywords.values(), *_captured(function.func)]
    elif inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        held = [*seen.nonlocals.values(), *seen.globals.values(), *(function.__defaults__ or ())]
    else:
        held = list(getattr(getattr(function, "__self__", function), "__dict__", {}).values())
    held = [value for value in held if not inspect.ismodule(value)]
    return tree.flatten(held, Tensor | nn.Module)[0]
