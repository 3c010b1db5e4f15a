"""Works out which part of a batch goes to the model, and how."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.objective import tree
from landscape_service.objective.objective import Batch, Objective

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_LEAST_INDEXED = 12

Divider = Callable[[Any], Batch]
"""From a user's batch to the model's (args, kwargs) and the loss's targets.

A batch with no targets is its own, as for an autoencoder.
"""


@dataclass(frozen=True)
class ModelCall:
    logits_only: bool = False

    def __call__(self, objective: Objective, inputs: Any) -> Any:
        args, kwargs = inputs
        outputs = objective.model(*args, **kwargs)
        return entry(outputs, "logits") if self.logits_only else outputs


def entry(outputs: Any, name: str) -> Any:
    """`outputs.name` or `outputs[name]`, or None."""
    if isinstance(outputs, Mapping):
        return outputs.get(name)
    return None if isinstance(outputs, Tensor) else getattr(outputs, name, None)


def dividers(model: nn.Module, batches: Sequence[Any]) -> Iterator[Divider]:
    """The readings of a split's batches that fit the model's signature, likeliest first."""
    signature, batch = _signature(model), batches[0]
    for separate in _separations(batches):
        inputs = separate(batch).inputs
        for spread in _spreadings(inputs, signature):
            args, kwargs = spread(inputs)
            if _accepts(signature, args, kwargs):
                yield partial(_divide, separate, spread)


def whole_batch(batch: Any) -> Batch:
    """For a function that takes the batch as it is."""
    return Batch(batch, batch)


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(model.forward)
    except ValueError:  # A traced ScriptModule has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _accepts(signature: inspect.Signature, args: Any, kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _divide(separate: Divider, spread: Callable[[Any], Any], batch: Any) -> Batch:
    inputs, targets = separate(batch)
    return Batch(spread(inputs), targets)


def _separations(batches: Sequence[Any]) -> Iterator[Divider]:
    batch = batches[0]
    if isinstance(batch, Mapping):
        if key := next((key for key in TARGET_KEYS if key in batch), None):
            yield lambda b: Batch({k: v for k, v in b.items() if k != key}, b[key])
            # A model may need its labels, as a decoder does.
            yield lambda b: Batch(b, b[key])
        else:
            yield whole_batch
    elif isinstance(batch, list | tuple):
        length = len(batch) - (len(batch) > 2 and _ends_in_an_index(batches))
        for count in [*range(length - 1, 0, -1), length]:
            yield partial(_cut, count, length)
    else:
        yield lambda b: Batch(b, b)


def _could_be_an_index(value: Any) -> bool:
    """Or a file name: something that says which sample this is."""
    return not isinstance(value, Tensor) or (
        value.ndim <= 1 and value.dtype in (torch.int32, torch.int64)
    )


def _ends_in_an_index(batches: Sequence[Any]) -> bool:
    """As in (inputs, targets, index). Labels would repeat."""
    column = [batch[-1] for batch in batches]
    if not tree.tensors(column[0]):
        return True
    if not all(isinstance(part, Tensor) and _could_be_an_index(part) for part in column):
        return False
    numbers = torch.cat([part.reshape(-1) for part in column])
    return len(numbers.unique()) == len(numbers) >= _LEAST_INDEXED


def _cut(count: int, length: int, batch: Any) -> Batch:
    def one_or_all(items: Any) -> Any:
        return items[0] if len(items) == 1 else _Several(items)

    return Batch(one_or_all(batch[:count]), one_or_all(batch[count:length] or batch[:length]))


class _Several(tuple[Any, ...]):
    """Items that stood side by side in a batch, as opposed to a tuple that the user made."""


def _spreadings(inputs: Any, signature: inspect.Signature) -> Iterator[Callable[[Any], Any]]:
    if isinstance(inputs, Mapping):
        yield lambda given: ((), dict(given))
        # Anything else that the model does not name might be a mask under another name.
        needed = [key for key, value in inputs.items() if not _could_be_an_index(value)]
        named = [key for key in inputs if key in signature.parameters]
        fills_all = len(named) == len(signature.parameters)
        if 0 < len(named) < len(inputs) and (fills_all or set(needed) <= set(named)):
            yield lambda given: ((), {key: given[key] for key in named})
        needed = needed or [key for key, value in inputs.items() if isinstance(value, Tensor)]
        if len(needed) == 1:
            yield lambda given: ((given[needed[0]],), {})
    elif isinstance(inputs, list | tuple):
        yield lambda given: (tuple(given), {})
    if not isinstance(inputs, _Several):
        yield lambda given: ((given,), {})
