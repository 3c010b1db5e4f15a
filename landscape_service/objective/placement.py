"""Which tensors go to the GPU, beyond the parameters and buffers that `Module.to` moves."""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import UserBatch, UserFunction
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


def held_by_scores(objective: Objective) -> list[Tensor | nn.Module]:
    """The tensors and modules that the loss and the metrics are, or hold."""
    _, *loss_modules = objective.modules
    captured = [value for function in objective.scoring.functions for value in _captured(function)]
    return [*loss_modules, *captured]


def loose_tensors(objective: Objective) -> dict[str, list[Tensor]]:
    """The tensors on the host that a user's own script would leave there, by who holds them."""
    claimed = set(map(memory_of, objective.on_gpu))
    for module in objective.modules:
        claimed.update(map(memory_of, [*module.parameters(), *module.buffers()]))
    roots_of: dict[str, Sequence[object]] = {
        "model": [objective.model],
        "scores": held_by_scores(objective),
    }
    by_holder = {}
    for holder, roots in roots_of.items():
        loose = [t for t in Snapshot(roots).tensors if t.is_cpu and memory_of(t) not in claimed]
        claimed.update(map(memory_of, loose))
        if loose:
            by_holder[holder] = loose
    return by_holder


def placements(batch: UserBatch, holders: list[str], device: torch.device) -> Iterator[Placement]:
    """Yields the placements to try, starting with what a user's own script would do."""
    if device.type == "cpu":
        yield Placement()
        return
    # Torch wants the lengths of sequences on the host, and they look like any labels.
    tensors = enumerate(tree.tensors(batch))
    lengths = [index for index, t in tensors if t.ndim == 1 and t.dtype == torch.int64]
    on_host_choices = [[], *([index] for index in lengths), lengths[:-1]]
    moved_choices = [[], holders, *([holder] for holder in holders)]
    yield from dict.fromkeys(
        Placement(frozenset(on_host), frozenset(moved))
        for on_host, moved in product(on_host_choices, moved_choices)
    )


def _captured(function: UserFunction) -> list[Tensor | nn.Module]:
    """The tensors and modules that a function holds, such as class weights."""
    if isinstance(function, partial):
        values = [*function.args, *function.keywords.values(), *_captured(function.func)]
    elif inspect.isfunction(function):
        closure = inspect.getclosurevars(function)
        defaults = function.__defaults__ or ()
        values = [*closure.nonlocals.values(), *closure.globals.values(), *defaults]
    else:
        owner = getattr(function, "__self__", function)
        values = list(getattr(owner, "__dict__", {}).values())
    values = [value for value in values if not inspect.ismodule(value)]
    captured, _ = tree.flatten(values, Tensor | nn.Module)
    return captured
