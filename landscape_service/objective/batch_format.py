"""The ways to read a batch: which entries go to the model, how, and which are the targets."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import ModelInputs, Outputs, Tree, UserBatch
from landscape_service.core.errors import JobError, listed
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, BatchKeys, Key

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_FEWEST_INDICES = 12  # Fewer numbers that never repeat might still be labels.

Place = tuple[Key, ...]
"""The keys that lead to an entry. The batch itself has none."""

Places = tuple[Place, ...]
WHOLE_BATCH: Places = ((),)

Standing = Literal["usual", "fallback", "rival"]
"""When a reading counts. A fallback counts only if no usual reading fits. A rival leaves data out,
so it is never taken unasked, but it shows that a usual reading is not the only one."""


def entry(outputs: Outputs, name: str) -> Tree:
    """`outputs.name` or `outputs[name]`, or None."""
    if isinstance(outputs, Mapping):
        return outputs.get(name)
    return None if isinstance(outputs, Tensor) else getattr(outputs, name, None)


def entries(batch: UserBatch) -> Mapping[tree.ChildKey, Tree]:
    """A batch's entries, by the keys that the user would name them with."""
    # A graph keeps its entries out of sight, but has `keys()`.
    if callable(getattr(batch, "keys", None)) and not isinstance(batch, Mapping):
        return {key: batch[key] for key in batch.keys()}  # noqa: SIM118
    return {} if isinstance(batch, Tensor) else tree.children(batch)


def at(batch: UserBatch, place: Place) -> Tree:
    """The entry of `batch` that `place` leads to."""
    for key in place:
        batch = entries(batch)[key]
    return batch


def _spelled(place: Place) -> str:
    """A place as Python would index it, such as batch[0]['image']."""
    return "batch" + "".join(f"[{key!r}]" for key in place)


@dataclass(frozen=True)
class BatchFormat:
    """Turns a user's batch into the model's (args, kwargs) and the loss's targets."""

    inputs: Places
    targets: Places
    passing: Literal["by position", "by name", "unpacked", "without"] = "by position"
    """How the inputs are passed. The last two take one container, less what is `left_out`:
    "unpacked" passes its entries as the arguments, and "without" passes them as one dict."""
    left_out: frozenset[Key] = frozenset()
    """The keys of that container to withhold. A later batch may have some that the first lacks."""

    def __call__(self, batch: UserBatch) -> Batch:
        inputs = [at(batch, place) for place in self.inputs]
        targets = [at(batch, place) for place in self.targets]
        return Batch(self._arguments(inputs), targets[0] if len(targets) == 1 else tuple(targets))

    def _arguments(self, inputs: list[Tree]) -> ModelInputs:
        """The (args, kwargs) that pass these entries to the model."""
        if self.passing == "by position":
            return tuple(inputs), {}
        if self.passing == "by name":
            return (), {place[-1]: value for place, value in zip(self.inputs, inputs, strict=True)}
        container = inputs[0]
        kept = {key: value for key, value in entries(container).items() if key not in self.left_out}
        if self.passing == "without":
            return (kept,), {}
        if isinstance(container, list | tuple):
            return tuple(kept.values()), {}
        return (), kept

    def __str__(self) -> str:
        if self.passing == "by position":
            arguments = ", ".join(map(_spelled, self.inputs))
        elif self.passing == "by name":
            arguments = ", ".join(f"{place[-1]}={_spelled(place)}" for place in self.inputs)
        else:
            arguments = _spelled(self.inputs[0])
            if self.passing == "unpacked":
                arguments = f"the entries of {arguments}"
            if self.left_out:
                arguments += f" without {listed(sorted(map(repr, self.left_out)))}"
        targets = " and ".join(map(_spelled, self.targets))
        return f"model({arguments}), against {targets}"


@dataclass(frozen=True)
class Reading:
    """One choice of inputs and targets, with the ways to call the model. The first to run wins."""

    formats: list[BatchFormat]
    standing: Standing = "usual"


def readings(model: nn.Module, batches: Sequence[UserBatch], keys: BatchKeys) -> list[Reading]:
    """The readings of these batches that fit the model's signature, likeliest first."""
    signature = _signature(model)
    batch = batches[0]
    inputs = places_of(batch, "inputs", keys.inputs)
    targets = places_of(batch, "targets", keys.targets)
    candidates: Iterator[Reading]
    if inputs:
        candidates = _readings_with_inputs(batch, inputs, targets, signature)
    elif isinstance(batch, list | tuple) and not is_text(batch):
        candidates = _readings_by_position(batches, targets, signature)
    elif entries(batch) and not isinstance(batch, list | tuple):
        candidates = _readings_by_name(batches, targets, signature)
    else:
        candidates = iter([Reading([BatchFormat(WHOLE_BATCH, targets or WHOLE_BATCH)])])
    fitting = []
    for reading in candidates:
        formats = [form for form in reading.formats if _accepts(signature, form(batch).inputs)]
        if formats:
            fitting.append(replace(reading, formats=formats))
    return fitting


def places_of(batch: UserBatch, side: str, keys: Sequence[Key] | None) -> Places:
    """The places that the user's keys name. `side` is "inputs" or "targets", for the error.

    A key with dots in it, such as "0.image", leads inside an entry.
    """
    places = []
    for key in keys or ():
        steps = [key] if key in entries(batch) else str(key).split(".")
        place: Place = ()
        for step in steps:
            container = at(batch, place)
            child = _child_key(container, step)
            if child not in list(entries(container)):
                raise JobError(
                    f"`{side}` names {key!r}, but the first batch is {tree.sketch(batch)}."
                )
            place = (*place, child)
        places.append(place)
    return tuple(places)


def _child_key(container: Tree, step: Key) -> Key:
    """The key that `step` stands for, if it is a position or a named tuple's field, or `step`."""
    keys: list[Key] = list(entries(container))
    is_position = str(step).lstrip("-").isdecimal() and step not in keys
    if is_position and -len(keys) <= int(step) < len(keys):
        return keys[int(step)]
    fields = getattr(container, "_fields", ())
    return fields.index(step) if step in fields else step


def _signature(model: nn.Module) -> inspect.Signature:
    if isinstance(model, torch.jit.ScriptModule):  # Only running it tells.
        return inspect.signature(lambda *args, **kwargs: None)
    return inspect.signature(model.forward)


def _accepts(signature: inspect.Signature, inputs: ModelInputs) -> bool:
    args, kwargs = inputs
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def is_text(batch: UserBatch) -> bool:
    """Whether a batch is a list of strings, each of which is a sample."""
    return isinstance(batch, list | tuple) and all(isinstance(item, str) for item in batch)


def _is_one_integer_a_sample(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.ndim <= 1 and value.dtype in (torch.int32, torch.int64)
    )


def _identifies_samples(
    batches: Sequence[UserBatch], place: Place, fewest: int = _FEWEST_INDICES
) -> bool:
    """Whether an entry looks like an index or a file name. Labels would repeat."""
    first = at(batches[0], place)
    if not tree.tensors(first):
        return True
    if not _is_one_integer_a_sample(first):
        return False
    numbers = torch.cat([at(batch, place).reshape(-1) for batch in batches])
    never_repeats = len(numbers.unique()) == len(numbers)
    return never_repeats and len(numbers) >= fewest


def _calls(
    batch: UserBatch, inputs: Sequence[Place], targets: Places, signature: inspect.Signature
) -> list[BatchFormat]:
    """The ways to pass these inputs to the model. A lone container may also be unpacked."""
    plain = BatchFormat(tuple(inputs), targets)
    if len(inputs) != 1:
        return [plain]
    only_input = at(batch, inputs[0])
    if isinstance(only_input, Mapping):
        return _calls_by_name(batch, inputs[0], set(), targets, signature)
    if isinstance(only_input, list | tuple) and tree.tensors(only_input):
        return [replace(plain, passing="unpacked"), plain]
    return [plain]


def _calls_by_name(
    batch: UserBatch,
    place: Place,
    withheld: set[Key],
    targets: Places,
    signature: inspect.Signature,
) -> list[BatchFormat]:
    """The ways to pass the named entries at `place`, except those `withheld`, likeliest first.

    They go as keywords, or the only one that matters goes alone, or they stay in their container.
    """
    container = at(batch, place)
    items = {key: value for key, value in entries(container).items() if key not in withheld}
    unnamed = items.keys() - signature.parameters.keys()
    with_tensors = [key for key, value in items.items() if tree.tensors(value)]
    needed = [key for key in with_tensors if not _is_one_integer_a_sample(items[key])]

    def unpacked(left_out: set[Key]) -> BatchFormat:
        return BatchFormat((place,), targets, "unpacked", frozenset(withheld | left_out))

    formats = [unpacked(unnamed - set(with_tensors)), unpacked(set())]
    named_count = len(items) - len(unnamed)
    # What else the model does not name might be a mask under another name.
    may_drop_unnamed = named_count == len(signature.parameters) or unnamed.isdisjoint(needed)
    if named_count and may_drop_unnamed:
        formats.append(unpacked(unnamed))
    as_it_is = BatchFormat((place,), targets)
    if not isinstance(container, Mapping):
        formats.append(as_it_is)
    main_keys = needed or with_tensors
    if len(main_keys) == 1:
        main_place = (*place, main_keys[0])
        formats.append(BatchFormat((main_place,), targets))
    if isinstance(container, Mapping):
        reduced = BatchFormat((place,), targets, "without", frozenset(withheld))
        formats.append(reduced if withheld else as_it_is)
    return list(dict.fromkeys(formats))


def _readings_with_inputs(
    batch: UserBatch, inputs: Places, targets: Places, signature: inspect.Signature
) -> Iterator[Reading]:
    """The readings of a batch whose inputs the user has named."""
    choices = [targets] if targets else _targets_beside(batch, inputs)
    for chosen in choices:
        formats = _calls(batch, inputs, chosen, signature)[::-1]
        if all(isinstance(place[-1], str) for place in inputs):
            formats.insert(0, BatchFormat(inputs, chosen, "by name"))
        yield Reading(formats)


def _targets_beside(batch: UserBatch, inputs: Places) -> list[Places]:
    """The possible targets: an entry that is named like them, or else any or all of the rest."""
    input_keys = {place[0] for place in inputs}
    rest: list[Place] = [(key,) for key in entries(batch) if key not in input_keys]
    if not rest:
        return [WHOLE_BATCH]
    if named := [place for place in rest if place[0] in TARGET_KEYS]:
        return [(place,) for place in named]
    choices: list[Places] = [(place,) for place in rest]
    if len(rest) > 1:
        choices.append(tuple(rest))
    return choices


def _readings_by_position(
    batches: Sequence[UserBatch], targets: Places, signature: inspect.Signature
) -> Iterator[Reading]:
    """The readings of a list or tuple: its first entries are inputs, and the rest targets."""
    batch = batches[0]
    places: list[Place] = [(position,) for position in range(len(batch))]
    has_index = len(places) > 2 and _identifies_samples(batches, places[-1])
    used = places[:-1] if has_index else places

    def reading(
        inputs: Sequence[Place], chosen: Sequence[Place], standing: Standing = "usual"
    ) -> Reading:
        return Reading(_calls(batch, inputs, tuple(chosen), signature), standing)

    if targets:
        others = [place for place in used if place not in targets]
        for count in range(len(others), 0, -1):
            yield reading(others[:count], targets)
        yield reading(used, targets, "fallback")
        yield reading(targets, targets, "fallback")  # An autoencoder, on labelled data.
        return
    for count in range(len(used) - 1, 0, -1):
        yield reading(used[:count], used[count:])
        if count + 1 < len(used):
            yield reading(used[:count], [used[count]], "rival")
    if has_index:  # It may be a target after all.
        for count in range(len(used), 0, -1):
            yield reading(places[:count], places[count:], "fallback")
    yield reading(used, used, "fallback")


def _readings_by_name(
    batches: Sequence[UserBatch], targets: Places, signature: inspect.Signature
) -> Iterator[Reading]:
    """The readings of a dict or an object, whose targets go by one of the usual names."""
    batch = batches[0]
    usual: list[Places] = [((key,),) for key in TARGET_KEYS if key in entries(batch)]
    choices = [targets] if targets else usual
    for chosen in choices:
        withheld = {place[0] for place in chosen if len(place) == 1}
        yield Reading(_calls_by_name(batch, (), withheld, chosen, signature))
        # A model may need its labels, as a decoder does.
        yield Reading(_calls_by_name(batch, (), set(), chosen, signature)[:3])
        tensors = {
            key: value
            for key, value in entries(batch).items()
            if key not in withheld and isinstance(value, Tensor)
        }
        if _may_hide_lengths(batches, tensors, signature):
            in_order = tuple((key,) for key in tensors)
            yield Reading([BatchFormat(in_order, chosen)], "rival")
    if not targets:
        yield Reading(_calls_by_name(batch, (), set(), WHOLE_BATCH, signature), "fallback")


def _may_hide_lengths(
    batches: Sequence[UserBatch], tensors: Mapping[Key, Tensor], signature: inspect.Signature
) -> bool:
    """Whether an entry that the model does not name may be lengths, for another argument."""
    parameters = signature.parameters
    takes_any_keyword = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if takes_any_keyword or not isinstance(batches[0], Mapping):
        return False
    return any(
        _is_one_integer_a_sample(tensor) and not _identifies_samples(batches, (key,), fewest=0)
        for key, tensor in tensors.items()
        if key not in parameters
    )
