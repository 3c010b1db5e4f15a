"""Finds a model's tensors in a checkpoint, under whatever wrappers it was saved with."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.library_names import adapter_state, pretrained_state
from landscape_service.checkpoints.module_settings import require_same_hyperparameters
from landscape_service.checkpoints.settings import require_same_settings
from landscape_service.checkpoints.weight_files import read_weight_file
from landscape_service.core.aliases import StateValue
from landscape_service.core.errors import JobError, listed
from landscape_service.core.tensors import widened
from landscape_service.objective.vary import matches

# DataParallel, torch.compile, activation checkpointing, FSDP, and peft's name for an adapter.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "default"}
# The endings of names that a checkpoint may have or lack, whatever the model has.
_OPTIONAL = ("num_batches_tracked", "_extra_state", "n_averaged")
_DEEPEST_TABLE = 3  # The most dots in the keys that lead to a dict that is searched.

_StateTable = Mapping[str, StateValue]
"""A state dict, or a dict in a checkpoint that may be one."""


@dataclass(frozen=True)
class _TableMatch:
    """One way to read a table of the checkpoint as the model's state."""

    key: str
    """The value of `checkpoint_key` that selects it."""
    prefix: str
    """What the file's names have in front of the model's."""
    state: dict[str, StateValue]
    """The table's values, by the model's names."""
    missing: list[str]
    """The model's names that are needed and have no value."""
    extra: list[str]
    """The file's names that the model has no place for."""


def read_state(
    path: Path,
    model: nn.Module,
    key: str | None = None,
    required: Collection[str] | None = None,
    vary: Sequence[str] = (),
) -> dict[str, StateValue]:
    """Reads a file's tensors by the model's names: all of them, or at least those `required`.

    Raises if they do not fit the model, or were saved with other settings than it has.
    """
    match = partial(match_state, model=model, source=str(path), key=key, vary=vary)
    contents = read_weight_file(path)
    require_same_hyperparameters(contents, model, str(path))
    if adapter := adapter_state(contents, model):
        state = match(adapter, required=adapter if required is None else required)
    else:
        try:
            state = match(contents, required=required)
        except JobError:
            del contents  # The model's library reads the file again.
            renamed = pretrained_state(path, model) if key is None else None
            if renamed is None:
                raise
            state = match(renamed, required=required)
    require_same_settings(path, model)
    return state


def match_state(
    contents: object,
    model: nn.Module,
    source: str,
    key: str | None = None,
    required: Collection[str] | None = None,
    vary: Sequence[str] = (),
) -> dict[str, StateValue]:
    """Finds the model's state in a checkpoint's `contents`, and returns it by the model's names.

    `key` selects a part of the contents. Only the `required` names must be there, if any are given.
    Raises, naming `source`, if no set of tensors fits or if several different ones do.
    """
    expected = model.state_dict(keep_vars=True)
    tables = dict(_tables(contents, ""))
    if key is not None:
        tables = _selected(tables, key, source)
    if not tables:
        raise JobError(f"{source} holds no named tensors. Save `model.state_dict()`.")
    tied_names = _tied_names(expected)
    needed = [names for names in tied_names if _is_needed(names, required)]
    candidates = [
        match
        for place, table in tables.items()
        for match in _matches(place, table, expected, needed)
    ]
    best = _best_match(candidates, source, has_key=key is not None)
    if required is not None and not best.missing:
        best = _without_other_heads(best, model, expected, needed, vary)
    _require_fit(best, expected, source)
    return _with_tied_names(best.state, tied_names, source)


def _tied_names(state: _StateTable) -> list[list[str]]:
    """For each tensor of a state dict, all the names that it has."""
    names_by_id: dict[int, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        names_by_id[id(tensor)].append(name)
    return list(names_by_id.values())


def _is_needed(names: list[str], required: Collection[str] | None) -> bool:
    """Whether a checkpoint must hold the tensor that has these names."""
    if names[0].endswith(_OPTIONAL):
        return False
    return required is None or not set(names).isdisjoint(required)


def _best_match(candidates: list[_TableMatch], source: str, has_key: bool) -> _TableMatch:
    """The match with the fewest missing names, and then the fewest extra ones.

    Raises if several are complete and hold different weights, unless the user's key decides.
    """
    complete = [match for match in candidates if not match.missing]
    unprefixed = [match for match in complete if not match.prefix]
    if has_key and unprefixed:
        chosen = unprefixed[0]
        copies = tuple(match.prefix for match in complete if match.prefix)  # Such as "ema."
        return replace(chosen, extra=[name for name in chosen.extra if not name.startswith(copies)])
    if any(not _agree(complete[0].state, other.state) for other in complete[1:]):
        keys = ", ".join(dict.fromkeys(f'"{match.key}"' for match in complete))
        raise JobError(
            f"{source} holds several sets of weights for this model: {keys}. "
            f'Choose one under [model], such as checkpoint_key = "{complete[0].key}".'
        )
    return min(candidates, key=lambda match: (len(match.missing), len(match.extra)))


def _without_other_heads(
    match: _TableMatch,
    model: nn.Module,
    expected: _StateTable,
    needed: list[list[str]],
    vary: Sequence[str],
) -> _TableMatch:
    """Drops the misshapen and extra tensors that are not needed, as another task's head is not."""
    needed_names = {name for names in needed for name in names}
    fitting = {
        name: value
        for name, value in match.state.items()
        if name in needed_names or _fits_shape(value, expected[name])
    }
    needs_every_parameter = all(name in needed_names for name, _ in model.named_parameters())
    if needs_every_parameter:
        return replace(match, state=fitting)
    return replace(match, state=fitting, extra=_extras_that_matter(match, fitting, model, vary))


def _with_tied_names(
    state: _StateTable, tied_names: list[list[str]], source: str
) -> dict[str, StateValue]:
    """The state with each tied tensor under all of its names. Raises if their values differ."""
    completed = dict(state)
    for names in tied_names:
        present = [name for name in names if name in state]
        if not present:
            continue
        value = state[present[0]]
        if any(not _equal(value, state[name]) for name in present[1:]):
            raise JobError(
                f"{source} has different values for {listed(present)}, which the model ties "
                "together. Build the model with them untied."
            )
        completed |= dict.fromkeys(names, value)
    return completed


def _extras_that_matter(
    match: _TableMatch, taken: Collection[str], model: nn.Module, vary: Sequence[str]
) -> list[str]:
    """The extra tensors that belong with those `taken`, as a weight's scale does."""
    modules = {
        _unwrapped(name): module for name, module in model.named_modules(remove_duplicate=False)
    }
    buffers = {_unwrapped(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    taken_layers = {_parent(_unwrapped(name)) for name in taken}

    def matters(name: str) -> bool:
        owner = _parent(name)  # The nearest module above the tensor that the model has.
        while owner not in modules:
            owner = _parent(owner)
        if name in buffers or hasattr(modules[owner], "from_pretrained"):  # Heads come and go.
            return False
        if any(matches(name, pattern) for pattern in vary):
            return True
        is_another_branch = owner != _parent(name) and bool(list(modules[owner].children()))
        if is_another_branch:
            return False
        return any(f"{layer}.".startswith(f"{owner}.") for layer in taken_layers)

    prefix = _unwrapped(match.prefix)
    extras = []
    for name in match.extra:
        plain = _unwrapped(name)
        if plain.startswith(prefix) and matters(plain.removeprefix(prefix)):
            extras.append(name)
    return extras


def load_checkpoint(
    model: nn.Module, path: Path, key: str | None = None, widens: bool = True
) -> None:
    """Reads the checkpoint at `path` into the model. Raises if it does not fit."""
    load_state(model, read_state(path, model, key), widens)


def load_state(model: nn.Module, state: Mapping[str, StateValue], widens: bool = True) -> None:
    """Copies `state`, which may be partial, into the model.

    With `widens`, a tensor in half precision that could not hold its values becomes float32.
    """
    if widens:
        for name, tensor in model.state_dict(keep_vars=True).items():
            value = state.get(name)
            has_other_dtype = isinstance(value, Tensor) and value.dtype != tensor.dtype
            if has_other_dtype and not nn.parameter.is_lazy(tensor):
                tensor.data = widened(tensor.data)
    model.load_state_dict(state, strict=False)


def _tables(contents: object, place: str) -> Iterator[tuple[str, _StateTable]]:
    """Every dict in the file that holds tensors, with the dotted keys that lead to it."""
    if not isinstance(contents, Mapping) or place.count(".") > _DEEPEST_TABLE:
        return
    table = {
        name: value
        for name, value in contents.items()
        if isinstance(name, str) and (isinstance(value, Tensor) or name.endswith("_extra_state"))
    }
    if table:
        yield place, table
    for name, value in contents.items():
        yield from _tables(value, f"{place}{name}.")


def _selected(tables: Mapping[str, _StateTable], key: str, source: str) -> dict[str, _StateTable]:
    """The one table that `key` selects: a dict of the file, or the names that start with it."""
    start = f"{key}." if key else ""
    if start in tables:
        return {start: tables[start]}
    inside = {
        f"{place}{name}".removeprefix(start): value
        for place, table in tables.items()
        for name, value in table.items()
        if f"{place}{name}".startswith(start)
    }
    if not inside:
        places = listed(place[:-1] or "(the top level)" for place in tables)
        raise JobError(f'{source} has nothing under checkpoint_key = "{key}". It has: {places}.')
    return {start: inside}


def _matches(
    place: str, table: _StateTable, expected: _StateTable, needed: list[list[str]]
) -> Iterator[_TableMatch]:
    """The ways to read a table: by exact names, and unless those fit, without each prefix."""

    def match(prefix: str, renaming: Mapping[str, str]) -> _TableMatch:
        state = {renaming[name]: value for name, value in table.items() if name in renaming}
        missing = [names[0] for names in needed if state.keys().isdisjoint(names)]
        extra = [name for name in table if name not in renaming and not name.endswith(_OPTIONAL)]
        key = f"{place}{prefix}".removesuffix(".")
        return _TableMatch(key, prefix, state, missing, extra)

    exact = match("", {name: name for name in expected})
    yield exact
    if exact.missing or exact.extra:
        for prefix, renaming in _renamings(table, expected):
            yield match(prefix, renaming)


def _renamings(
    saved_names: Collection[str], model_names: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each prefix that the file's names may have, with the model's name for each that has it.

    Wrappers are ignored on both sides.
    """
    by_plain_name = {_unwrapped(name): name for name in model_names}
    if len(by_plain_name) < len(model_names):  # Only wrappers tell some of its names apart.
        return
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in saved_names:
        parts = name.split(".")
        for cut in range(len(parts)):
            model_name = by_plain_name.get(_unwrapped(".".join(parts[cut:])))
            if model_name and parts[cut] not in _WRAPPERS:
                prefix = "".join(f"{part}." for part in parts[:cut])
                by_prefix[prefix][name] = model_name
    yield from by_prefix.items()
    # A prefix that differs only by a wrapper may hold the rest of the same model.
    merged: dict[str, dict[str, str]] = defaultdict(dict)
    for prefix, renaming in by_prefix.items():
        merged[_unwrapped(prefix)] |= renaming
    for prefix, renaming in merged.items():
        is_unambiguous = len(set(renaming.values())) == len(renaming)
        if is_unambiguous and renaming not in by_prefix.values():
            yield prefix, renaming


def _unwrapped(name: str) -> str:
    """A dotted name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _parent(name: str) -> str:
    """A dotted name without its last part."""
    return name.rpartition(".")[0]


def _equal(first: StateValue, second: StateValue) -> bool:
    """Whether two tensors hold exactly the same values, NaNs included. True for extra state."""
    if first is second or not isinstance(first, Tensor):
        return True
    if first.shape != second.shape:
        return False
    return bool(torch.isclose(first, second.to(first), rtol=0, atol=0, equal_nan=True).all())


def _agree(first: _StateTable, second: _StateTable) -> bool:
    """Whether two states are equal in the names that both have."""
    return all(_equal(first[name], second[name]) for name in first.keys() & second.keys())


def _fits_shape(value: object, target: StateValue) -> bool:
    """Whether a saved value has its target's shape. Extra state and lazy tensors always fit."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(target):
        return True
    return bool(value.shape == target.shape)


def _require_fit(match: _TableMatch, expected: _StateTable, source: str) -> None:
    """Raises, with advice, if any tensor is missing, extra or of the wrong shape."""
    misshapen = [
        f"{name} ({list(value.shape)} in the file, {list(expected[name].shape)} in the model)"
        for name, value in match.state.items()
        if not _fits_shape(value, expected[name])
    ]
    faults = {"missing": match.missing, "extra": match.extra, "wrong shape": misshapen}
    if not any(faults.values()):
        return
    lines = "".join(f"\n  {fault}: {listed(names)}" for fault, names in faults.items() if names)
    advice = "Check that [model] builds the architecture that was saved."
    if any("embed" in name or "wte" in name for name in misshapen):
        advice += " After tokens were added, its embeddings need resizing too."
    if match.missing and match.state and all("lora_" in name for name in match.state):
        advice += (
            " This is an adapter: compare its target_modules and modules_to_save with the "
            'model\'s, or move it alone with vary = ["*lora_*"].'
        )
    if match.extra and not match.missing and "." in match.key:
        advice += f' To load only one part of it, set checkpoint_key = "{match.key}".'
    raise JobError(f"{source} does not fit the model.{lines}\n{advice}")
