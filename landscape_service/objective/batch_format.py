"""The ways to read a batch: which entries go to the model, how, and which are the targets."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, listed
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, BatchKeys, Key

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_LEAST_INDEXED = 12

Place = tuple[Key, ...]
"""The keys that lead to an entry. The batch itself has none."""


def entry(outputs: Any, name: str) -> Any:
    """`outputs.name` or `outputs[name]`, or None."""
    if isinstance(outputs, Mapping):
        return outputs.get(name)
    return None if isinstance(outputs, Tensor) else getattr(outputs, name, None)


def entries(batch: Any) -> Mapping[Any, Any]:
    """As the user would name them. A graph keeps its entries out of sight, but has `keys()`."""
    if callable(getattr(batch, "keys", None)) and not isinstance(batch, Mapping):
        return {key: batch[key] for key in batch.keys()}  # noqa: SIM118
    return {} if isinstance(batch, Tensor) else tree.children(batch)


def at(batch: Any, place: Place) -> Any:
    for key in place:
        batch = entries(batch)[key]
    return batch


def spelled(place: Place) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in place)


@dataclass(frozen=True)
class BatchFormat:
    """Turns a user's batch into the model's (args, kwargs) and the loss's targets."""

    inputs: tuple[Place, ...]
    targets: tuple[Place, ...]
    passing: Literal["by position", "by name", "unpacked", "without"] = "by position"
    """The last two take one container: as the arguments, or as one argument."""
    left_out: frozenset[Key] = frozenset()
    """Of that container. A later batch may have entries that the first lacks."""

    def __call__(self, batch: Any) -> Batch:
        given, targets = (
            [at(batch, place) for place in side] for side in (self.inputs, self.targets)
        )
        args, kwargs = tuple(given), {}
        if self.passing == "by name":
            args, kwargs = (
                (),
                {place[-1]: value for place, value in zip(self.inputs, given, strict=True)},
            )
        elif self.passing != "by position":
            kept = {k: v for k, v in entries(given[0]).items() if k not in self.left_out}
            if self.passing == "without":
                args = (kept,)
            elif isinstance(given[0], list | tuple):
                args = tuple(kept.values())
            else:
                args, kwargs = (), kept
        return Batch((args, kwargs), targets[0] if len(targets) == 1 else tuple(targets))

    def __str__(self) -> str:
        arguments = [spelled(place) for place in self.inputs]
        if self.passing == "by name":
            arguments = [f"{place[-1]}={spelled(place)}" for place in self.inputs]
        elif self.passing != "by position":
            rest = f" without {listed(sorted(map(repr, self.left_out)))}" if self.left_out else ""
            arguments = ["the entries of " * (self.passing == "unpacked") + arguments[0] + rest]
        return f"model({', '.join(arguments)}), against {' and '.join(map(spelled, self.targets))}"


@dataclass(frozen=True)
class Reading:
    """One choice of inputs and targets, with the ways to call the model. The first to run wins."""

    formats: list[BatchFormat]
    standing: Literal["usual", "fallback", "rival"] = "usual"
    """A fallback counts only if no usual reading fits. A rival leaves data out, so it is never
    taken unasked, but it shows that a usual reading is not the only one."""


def readings(model: nn.Module, batches: Sequence[Any], keys: BatchKeys) -> list[Reading]:
    """Those that fit the model's signature, likeliest first."""
    signature, batch = _signature(model), batches[0]
    inputs, targets = (
        places_of(batch, side, getattr(keys, side)) for side in ("inputs", "targets")
    )
    found: Iterator[Reading]
    if inputs:
        found = _with_inputs(batch, inputs, targets, signature)
    elif isinstance(batch, list | tuple) and not _is_list_of_samples(batches):
        found = _by_position(batches, targets, signature)
    elif entries(batch) and not isinstance(batch, list | tuple):
        found = _by_name(batches, targets, signature)
    else:
        found = iter([Reading([BatchFormat(((),), targets or ((),))])])
    accepted = (
        replace(
            reading, formats=[f for f in reading.formats if _accepts(signature, f(batch).inputs)]
        )
        for reading in found
    )
    return [reading for reading in accepted if reading.formats]


def places_of(batch: Any, side: str, given: Sequence[Key] | None) -> tuple[Place, ...]:
    """A key with dots in it, such as "0.image", leads inside an entry."""
    places = []
    for key in given or ():
        place: Place = ()
        for step in [key] if key in entries(batch) else str(key).split("."):
            inside = list(entries(at(batch, place)))
            is_position = str(step).lstrip("-").isdecimal() and step not in inside
            if is_position and -len(inside) <= int(step) < len(inside):
                step = inside[int(step)]
            elif step in (fields := getattr(at(batch, place), "_fields", ())):
                step = fields.index(step)
            if step not in inside:
                raise JobError(
                    f"`{side}` names {key!r}, but the first batch is {tree.sketch(batch)}."
                )
            place = (*place, step)
        places.append(place)
    return tuple(places)


def _signature(model: nn.Module) -> inspect.Signature:
    if isinstance(model, torch.jit.ScriptModule):  # Only running it tells.
        return inspect.signature(lambda *args, **kwargs: None)
    return inspect.signature(model.forward)


def _accepts(signature: inspect.Signature, inputs: Any) -> bool:
    try:
        signature.bind(*inputs[0], **inputs[1])
    except TypeError:
        return False
    return True


def _is_list_of_samples(batches: Sequence[Any]) -> bool:
    return all(isinstance(item, str) for item in batches[0])


def _is_one_number_a_sample(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.ndim <= 1 and value.dtype in (torch.int32, torch.int64)
    )


def _says_which_sample(batches: Sequence[Any], place: Place, least: int = _LEAST_INDEXED) -> bool:
    """An index or a file name. Labels would repeat."""
    if not tree.tensors(first := at(batches[0], place)):
        return True
    if not _is_one_number_a_sample(first):
        return False
    numbers = torch.cat([at(batch, place).reshape(-1) for batch in batches])
    return len(numbers.unique()) == len(numbers) >= least


def _calls(
    batch: Any, inputs: Sequence[Place], targets: tuple[Place, ...], signature: inspect.Signature
) -> list[BatchFormat]:
    plain = BatchFormat(tuple(inputs), targets)
    given = at(batch, inputs[0]) if len(inputs) == 1 else None
    if isinstance(given, Mapping):
        return _calls_by_name(batch, inputs[0], set(), targets, signature)
    is_group = isinstance(given, list | tuple) and tree.tensors(given)
    return [replace(plain, passing="unpacked"), plain] if is_group else [plain]


def _calls_by_name(
    batch: Any,
    place: Place,
    withheld: set[Key],
    targets: tuple[Place, ...],
    signature: inspect.Signature,
) -> list[BatchFormat]:
    container = at(batch, place)
    items = {key: value for key, value in entries(container).items() if key not in withheld}
    unnamed = items.keys() - signature.parameters.keys()
    tensors = [key for key, value in items.items() if tree.tensors(value)]
    needed = [key for key in tensors if not _is_one_number_a_sample(items[key])]

    def unpacked(left_out: set[Key]) -> BatchFormat:
        return BatchFormat((place,), targets, "unpacked", frozenset(withheld | left_out))

    formats = [unpacked(unnamed - set(tensors)), unpacked(set())]
    # What else the model does not name might be a mask under another name.
    if len(items) - len(unnamed) == len(signature.parameters) or unnamed.isdisjoint(needed):
        formats += [unpacked(unnamed)] if len(unnamed) < len(items) else []
    if not isinstance(container, Mapping):
        formats.append(BatchFormat((place,), targets))
    if len(needed or tensors) == 1:
        formats.append(BatchFormat(((*place, (needed or tensors)[0]),), targets))
    if isinstance(container, Mapping):
        whole = BatchFormat((place,), targets, "without", frozenset(withheld))
        formats.append(whole if withheld else BatchFormat((place,), targets))
    return list(dict.fromkeys(formats))


def _with_inputs(
    batch: Any, inputs: tuple[Place, ...], targets: tuple[Place, ...], signature: inspect.Signature
) -> Iterator[Reading]:
    rest = [key for key in entries(batch) if key not in {place[0] for place in inputs}]
    choices: list[tuple[Place, ...]] = [((key,),) for key in rest if key in TARGET_KEYS]
    choices = choices or [((key,),) for key in rest] + [tuple((key,) for key in rest)] * (
        len(rest) > 1
    )
    for chosen in [targets] if targets else choices or [((),)]:
        formats = _calls(batch, inputs, chosen, signature)[::-1]
        if all(isinstance(place[-1], str) for place in inputs):
            formats.insert(0, BatchFormat(inputs, chosen, "by name"))
        yield Reading(formats)


def _by_position(
    batches: Sequence[Any], targets: tuple[Place, ...], signature: inspect.Signature
) -> Iterator[Reading]:
    batch = batches[0]
    places: list[Place] = [(position,) for position in range(len(batch))]
    has_index = len(places) > 2 and _says_which_sample(batches, places[-1])
    used = places[:-1] if has_index else places

    def reading(
        inputs: Sequence[Place], chosen: Sequence[Place], standing: Any = "usual"
    ) -> Reading:
        return Reading(_calls(batch, inputs, tuple(chosen), signature), standing)

    if targets:
        others = [place for place in used if place not in targets]
        yield from (reading(others[:count], targets) for count in range(len(others), 0, -1))
        yield reading(used, targets, "fallback")
        yield reading(targets, targets, "fallback")  # An autoencoder, on labelled data.
        return
    for count in range(len(used) - 1, 0, -1):
        yield reading(used[:count], used[count:])
        if count + 1 < len(used):
            yield reading(used[:count], [used[count]], "rival")
    for count in range(len(used), 0, -1) if has_index else ():
        yield reading(places[:count], places[count:], "fallback")
    yield reading(used, used, "fallback")


def _by_name(
    batches: Sequence[Any], targets: tuple[Place, ...], signature: inspect.Signature
) -> Iterator[Reading]:
    batch = batches[0]
    choices: list[tuple[Place, ...]] = [((key,),) for key in TARGET_KEYS if key in entries(batch)]
    for chosen in [targets] if targets else choices:
        withheld = {place[0] for place in chosen if len(place) == 1}
        yield Reading(_calls_by_name(batch, (), withheld, chosen, signature))
        # A model may need its labels, as a decoder does.
        yield Reading(_calls_by_name(batch, (), set(), chosen, signature)[:3])
        # An entry that looks like an index may be lengths, for an argument of another name.
        items = {
            k: v for k, v in entries(batch).items() if k not in withheld and isinstance(v, Tensor)
        }
        unnamed = [key for key in items if key not in signature.parameters]
        is_open = any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
        doubtful = (
            k
            for k in unnamed
            if _is_one_number_a_sample(items[k]) and not _says_which_sample(batches, (k,), 0)
        )
        if not is_open and isinstance(batch, Mapping) and any(True for _ in doubtful):
            yield Reading([BatchFormat(tuple((key,) for key in items), chosen)], "rival")
    if not targets:
        yield Reading(_calls_by_name(batch, (), set(), ((),), signature), "fallback")
