"""Finds a model's tensors in a checkpoint, under whatever wrappers it was saved with."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.library_names import adapter_state, pretrained_state
from landscape_service.checkpoints.module_settings import require_same_hyperparameters
from landscape_service.checkpoints.settings import require_same_settings
from landscape_service.checkpoints.weight_files import read_weight_file
from landscape_service.core.errors import JobError, listed
from landscape_service.core.tensors import widened
from landscape_service.objective.vary import matches

# DataParallel, torch.compile, activation checkpointing, FSDP, and peft's name for an adapter.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "default"}
_OPTIONAL = ("num_batches_tracked", "_extra_state", "n_averaged")


@dataclass(frozen=True)
class _Match:
    key: str
    """The value of `checkpoint_key` that selects it."""
    prefix: str
    """What the file's names have in front of the model's."""
    found: dict[str, Any]
    missing: list[str]
    extra: list[str]


def read_state(
    path: Path,
    model: nn.Module,
    key: str | None = None,
    required: Collection[str] | None = None,
    vary: Sequence[str] = (),
) -> dict[str, Any]:
    """The file's tensors by the model's names: all of them, or at least those `required`.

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
            del contents
            if key is not None or (renamed := pretrained_state(path, model)) is None:
                raise
            state = match(renamed, required=required)
    require_same_settings(path, model)
    return state


def match_state(
    contents: Any,
    model: nn.Module,
    source: str,
    key: str | None = None,
    required: Collection[str] | None = None,
    vary: Sequence[str] = (),
) -> dict[str, Any]:
    expected = model.state_dict(keep_vars=True)
    tables = dict(_tables(contents, ""))
    if key is not None:
        tables = _selected(tables, key, source)
    if not tables:
        raise JobError(f"{source} holds no named tensors. Save `model.state_dict()`.")
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in expected.items():
        aliases[id(tensor)].append(name)
    needed = [
        names
        for names in aliases.values()
        if not names[0].endswith(_OPTIONAL) and (required is None or set(names) & set(required))
    ]
    found = [m for place, t in tables.items() for m in _matches(place, t, expected, needed)]
    complete = [match for match in found if not match.missing]
    if key is not None and (unprefixed := [match for match in complete if not match.prefix]):
        copies = tuple(match.prefix for match in complete if match.prefix)  # Such as "ema."
        extra = [name for name in unprefixed[0].extra if not name.startswith(copies)]
        found = complete = [replace(unprefixed[0], extra=extra)]
    if any(not _same(complete[0].found, other.found) for other in complete[1:]):
        keys = ", ".join(dict.fromkeys(f'"{match.key}"' for match in complete))
        raise JobError(
            f"{source} holds several sets of weights for this model: {keys}. "
            f'Choose one under [model], such as checkpoint_key = "{complete[0].key}".'
        )
    best = min(found, key=lambda match: (len(match.missing), len(match.extra)))
    if required is not None and not best.missing:  # What does not move may be another task's head.
        kept = {name for names in needed for name in names}
        fitting = {n: v for n, v in best.found.items() if n in kept or _has_shape(v, expected[n])}
        has_all = {name for name, _ in model.named_parameters()} <= kept
        extra = best.extra if has_all else _lost(best, fitting, model, vary)
        best = replace(best, found=fitting, extra=extra)
    _require_fit(best, expected, source)
    state = dict(best.found)
    for names in aliases.values():
        if present := [name for name in names if name in state]:
            if any(not _equal(state[present[0]], state[name]) for name in present[1:]):
                raise JobError(
                    f"{source} has different values for {listed(present)}, which the model ties "
                    "together. Build the model with them untied."
                )
            state |= dict.fromkeys(names, state[present[0]])
    return state


def _lost(
    match: _Match, taken: Collection[str], model: nn.Module, vary: Sequence[str]
) -> list[str]:
    """The extra tensors that belong with those `taken`, as a weight's scale does."""
    modules = {_unwrapped(name): m for name, m in model.named_modules(remove_duplicate=False)}
    buffers = {_unwrapped(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    layers = {_unwrapped(name).rpartition(".")[0] for name in taken}

    def is_lost(name: str) -> bool:
        owner = parent = name.rpartition(".")[0]
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        if name in buffers or hasattr(modules[owner], "from_pretrained"):  # Heads come and go.
            return False
        if any(matches(name, pattern) for pattern in vary):
            return True
        if owner != parent and any(True for _ in modules[owner].children()):  # Another branch.
            return False
        return any(f"{layer}.".startswith(f"{owner}.") for layer in layers)

    prefix = _unwrapped(match.prefix)
    names = {name: _unwrapped(name) for name in match.extra}
    return [
        n
        for n, plain in names.items()
        if plain.startswith(prefix) and is_lost(plain.removeprefix(prefix))
    ]


def load_checkpoint(
    model: nn.Module, path: Path, key: str | None = None, widens: bool = True
) -> None:
    load_state(model, read_state(path, model, key), widens)


def load_state(model: nn.Module, state: Mapping[str, Any], widens: bool = True) -> None:
    """With `widens`, a tensor in half precision that could not hold its values becomes float32."""
    for name, tensor in model.state_dict(keep_vars=True).items() if widens else ():
        is_other = isinstance(state.get(name), Tensor) and state[name].dtype != tensor.dtype
        if is_other and not nn.parameter.is_lazy(tensor):
            tensor.data = widened(tensor.data)
    model.load_state_dict(state, strict=False)


def _tables(contents: Any, place: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Every dict in the file that holds tensors, with the dotted keys that lead to it."""
    if not isinstance(contents, Mapping) or place.count(".") > 3:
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


def _selected(tables: Mapping[str, Any], key: str, source: str) -> dict[str, Any]:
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
    place: str, table: Mapping[str, Any], expected: Mapping[str, Any], needed: list[list[str]]
) -> Iterator[_Match]:
    """The table read by exact names if they fit; else with wrappers and a prefix removed."""

    def match(prefix: str, ours: Mapping[str, str]) -> _Match:
        found = {ours[name]: value for name, value in table.items() if name in ours}
        missing = [names[0] for names in needed if found.keys().isdisjoint(names)]
        extra = [name for name in table if name not in ours and not name.endswith(_OPTIONAL)]
        return _Match(f"{place}{prefix}".removesuffix("."), prefix, found, missing, extra)

    yield (exact := match("", {name: name for name in expected}))
    plain = {_unwrapped(name): name for name in expected}
    if not (exact.missing or exact.extra) or len(plain) < len(expected):
        return
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in table:
        parts = name.split(".")
        for cut in range(len(parts)):
            ours = plain.get(_unwrapped(".".join(parts[cut:])))
            if ours and parts[cut] not in _WRAPPERS:
                by_prefix[".".join([*parts[:cut], ""])][name] = ours
    # A prefix that differs only by a wrapper may hold the rest of the same model.
    for prefix, ours_by_theirs in by_prefix.items():
        yield match(prefix, ours_by_theirs)
    merged: dict[str, dict[str, str]] = defaultdict(dict)
    for prefix, ours_by_theirs in by_prefix.items():
        merged[_unwrapped(prefix)] |= ours_by_theirs
    for prefix, ours_by_theirs in merged.items():
        unambiguous = max(Counter(ours_by_theirs.values()).values()) == 1
        if unambiguous and ours_by_theirs not in by_prefix.values():
            yield match(prefix, ours_by_theirs)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _equal(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, Tensor):
        return True
    return first.shape == second.shape and bool(
        torch.isclose(first, second.to(first), 0, 0, True).all()
    )


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(_equal(first[name], second[name]) for name in first.keys() & second.keys())


def _has_shape(value: Any, tensor: Any) -> bool:
    return (
        not isinstance(value, Tensor) or nn.parameter.is_lazy(tensor) or value.shape == tensor.shape
    )


def _require_fit(match: _Match, expected: Mapping[str, Any], source: str) -> None:
    misshapen = [
        f"{name} ({list(value.shape)} in the file, {list(expected[name].shape)} in the model)"
        for name, value in match.found.items()
        if not _has_shape(value, expected[name])
    ]
    faults = {"missing": match.missing, "extra": match.extra, "wrong shape": misshapen}
    if not any(faults.values()):
        return
    lines = "".join(f"\n  {fault}: {listed(names)}" for fault, names in faults.items() if names)
    advice = "Check that [model] builds the architecture that was saved."
    if any("embed" in name or "wte" in name for name in misshapen):
        advice += " After tokens were added, its embeddings need resizing too."
    if match.missing and match.found and all("lora_" in name for name in match.found):
        advice += (
            " This is an adapter: compare its target_modules and modules_to_save with the "
            'model\'s, or move it alone with vary = ["*lora_*"].'
        )
    if match.extra and not match.missing and "." in match.key:
        advice += f' To load only one part of it, set checkpoint_key = "{match.key}".'
    raise JobError(f"{source} does not fit the model.{lines}\n{advice}")
