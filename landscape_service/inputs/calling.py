"""Works out which part of a batch goes to the model, and how."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from landscape_service.core.objective import Batch

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")

Divider = Callable[[Any], Batch]
"""From a user's batch to the model's (args, kwargs) and the loss's targets.

A batch with no targets is its own, as for an autoencoder.
"""


@dataclass(frozen=True)
class ModelCall:
    logits_only: bool = False

    def __call__(self, model: nn.Module, inputs: Any) -> Any:
        args, kwargs = inputs
        outputs = model(*args, **kwargs)
        return entry(outputs, "logits") if self.logits_only else outputs


def entry(outputs: Any, name: str) -> Any:
    """`outputs.name` or `outputs[name]`, or None."""
    if isinstance(outputs, Mapping):
        return outputs.get(name)
    return None if isinstance(outputs, Tensor) else getattr(outputs, name, None)


def dividers(model: nn.Module, batch: Any) -> Iterator[Divider]:
    """The readings of `batch` that fit the model's signature, likeliest first."""
    signature = _signature(model)
    for separate in _separations(batch):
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


def _separations(batch: Any) -> Iterator[Divider]:
    if isinstance(batch, Mapping):
        if key := next((key for key in _TARGET_KEYS if key in batch), None):
            yield lambda b: Batch({k: v for k, v in b.items() if k != key}, b[key])
            # A model may need its labels, as a decoder does.
            yield lambda b: Batch(b, b[key])
        else:
            yield whole_batch
    elif isinstance(batch, list | tuple):
        for count in [*range(len(batch) - 1, 0, -1), len(batch)]:
            yield partial(_cut, count)
    else:
        yield lambda b: Batch(b, b)


def _cut(count: int, batch: Any) -> Batch:
    def one_or_all(items: Any) -> Any:
        return items[0] if len(items) == 1 else _Several(items)

    return Batch(one_or_all(batch[:count]), one_or_all(batch[count:] or batch))


class _Several(tuple[Any, ...]):
    """Items that stood side by side in a batch, as opposed to a tuple that the user made."""


def _spreadings(inputs: Any, signature: inspect.Signature) -> Iterator[Callable[[Any], Any]]:
    if isinstance(inputs, Mapping):
        yield lambda given: ((), dict(given))
        # Such as an index or a file name, which the model has no use for.
        named = [key for key in inputs if key in signature.parameters]
        if named and len(named) < len(inputs):
            yield lambda given: ((), {key: given[key] for key in named})
        tensors = [key for key, value in inputs.items() if isinstance(value, Tensor)]
        if len(tensors) == 1:
            yield lambda given: ((given[tensors[0]],), {})
    elif isinstance(inputs, list | tuple):
        yield lambda given: (tuple(given), {})
    if not isinstance(inputs, _Several):
        yield lambda given: ((given,), {})
