"""Lightning's modules and DataModules, told by their methods. Lightning itself is not imported."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor, nn

from landscape_service.core.aliases import UserBatch
from landscape_service.core.errors import JobError
from landscape_service.objective.batches import DataSource
from landscape_service.objective.objective import weight_of

StatefulMetric: TypeAlias = Any
"""A module, such as one of torchmetrics, that keeps its own state and has `compute()`."""

Scalar = Tensor | float

_STAGES = {"train": "fit", "val": "fit", "test": "test"}
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "dev": "val"}
_PREFIXES = {
    "validation": re.compile(r"^(val|valid|validation)[_/ -]"),
    "test": re.compile(r"^test[_/ -]"),
}
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def _has_own(owner: object, method: str) -> bool:
    """Whether `owner` has this method from the user, and not just Lightning's default."""
    function = getattr(type(owner), method, None)
    defined_in = getattr(function, "__module__", "lightning.")
    return not defined_in.startswith(("lightning.", "pytorch_lightning."))


def _hooked(owner: object, batch: UserBatch) -> UserBatch:
    """The batch after the hooks that the Trainer calls around moving it to the device."""
    for hook in _BATCH_HOOKS:
        if _has_own(owner, hook):
            batch = getattr(owner, hook)(batch, 0)
    return batch


def splits_of(source: DataSource) -> list[str]:
    """The splits that a DataModule offers. Anything else has none."""
    if not hasattr(source, "prepare_data") or isinstance(source, Iterable):
        return []
    return [name for name in _STAGES if _has_own(source, f"{name}_dataloader")]


@dataclass(frozen=True)
class _HookedLoader:
    """A DataModule's loader, whose batches pass through that module's hooks."""

    module: object
    loader: Iterable[UserBatch]

    def __iter__(self) -> Iterator[UserBatch]:
        return (_hooked(self.module, batch) for batch in self.loader)


def loader_of(source: DataSource, split: str) -> DataSource:
    """The loader that a DataModule has for this split, or else `source` itself."""
    offered = splits_of(source)
    if not offered:
        return source
    name = _SYNONYMS.get(split, split)
    if name not in offered:
        if len(offered) > 1 or name in _STAGES:
            raise JobError(
                f"data.{split} is a DataModule. Name the split one of: {', '.join(offered)}."
            )
        (name,) = offered
    source.prepare_data()
    source.setup(_STAGES[name])
    loader = getattr(source, f"{name}_dataloader")()
    has_hooks = any(_has_own(source, hook) for hook in _BATCH_HOOKS)
    return _HookedLoader(source, loader) if has_hooks else loader


@dataclass
class Logged:
    """What one step has logged. Its `log` and `log_dict` stand in for the module's."""

    prefix: re.Pattern[str]
    """Matches the stage in front of a name, such as "val_"."""
    calls: dict[str, list[tuple[Scalar, int | None]]] = field(default_factory=dict)
    """Each name's values, with their batch sizes where those were given."""
    summed: set[str] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)
    """What is neither a mean nor a sum, such as a metric that keeps its own state."""
    stateful: dict[str, StatefulMetric] = field(default_factory=dict)
    """Those metrics, by name."""
    is_loss_returned: bool = False
    """Whether the step logged no loss, and the one that it returned stands in."""

    def log(
        self,
        name: str,
        value: Scalar | nn.Module,
        *_: object,
        reduce_fx: object = "mean",
        batch_size: int | None = None,
        **__: object,
    ) -> None:
        reduction = getattr(reduce_fx, "__name__", reduce_fx)
        if isinstance(value, nn.Module):
            self.left_out.append(name)
            self.stateful[name] = value
        elif reduction in ("mean", "sum"):
            self.calls.setdefault(name, []).append((value, batch_size))
            if reduction == "sum":
                self.summed.add(name)
        else:
            self.left_out.append(name)

    def log_dict(
        self,
        values: Mapping[str, Scalar | nn.Module],
        *_: object,
        reduce_fx: object = "mean",
        batch_size: int | None = None,
        **__: object,
    ) -> None:
        for name, value in values.items():
            self.log(name, value, reduce_fx=reduce_fx, batch_size=batch_size)

    def stored_names(self) -> dict[str, str]:
        """Maps each logged name to its stored one: without the stage, unless two would clash."""
        names: dict[str, str] = {}
        for name in self.calls:
            short = self.prefix.sub("", name)
            is_taken = short in self.calls or _storable(short) in (*names.values(), "weight")
            names[name] = _storable(name if is_taken else short)
        if "weight" in names:  # A score's "weight" is its count.
            names["weight"] = "logged_weight"
        return names

    def values(self) -> dict[str, Scalar]:
        """Each stored name's sum or mean, and the weight of a mean whose batch size was given."""
        values: dict[str, Scalar] = {}
        for name, stored in self.stored_names().items():
            calls = self.calls[name]
            is_sum = name in self.summed
            sizes = [1 if is_sum or size is None else size for _, size in calls]
            total = sum(value * size for (value, _), size in zip(calls, sizes, strict=True))
            values[stored] = total if is_sum else total / sum(sizes)
            _, first_size = calls[0]
            if not is_sum and first_size is not None:
                values[weight_of(stored)] = sum(sizes)
        return values


def _storable(name: str) -> str:
    """The name, with an underscore for each character that an array's name cannot have."""
    return re.sub(r"[^\w.@-]", "_", name)


def step_of(model: nn.Module) -> str | None:
    """The name of a Lightning module's validation step, or else its test step, or None."""
    if not hasattr(model, "log"):
        return None
    steps = (f"{stage}_step" for stage in _PREFIXES)
    return next((step for step in steps if _has_own(model, step)), None)


def _stage_of(model: nn.Module) -> str:
    """The stage whose step is used: "validation" or "test"."""
    return str(step_of(model)).removesuffix("_step")


@contextmanager
def _logging(model: nn.Module) -> Iterator[tuple[str, Logged]]:
    """Catches what the module logs within the block. Yields its stage and that record."""
    stage = _stage_of(model)
    logged = Logged(_PREFIXES[stage])
    vars(model).update(log=logged.log, log_dict=logged.log_dict)
    try:
        yield stage, logged
    finally:
        del vars(model)["log"], vars(model)["log_dict"]


def _call_hook(model: nn.Module, hook: str, *args: object) -> None:
    if _has_own(model, hook):
        getattr(model, hook)(*args)


def start(model: nn.Module) -> None:
    """Calls the hooks that the Trainer calls before the first batch."""
    with _logging(model) as (stage, _):
        for hook in ("model_eval", "start", "epoch_start"):
            _call_hook(model, f"on_{stage}_{hook}")


def run_step(
    model: nn.Module, batch: UserBatch, number: int = 1, with_end_hook: bool = False
) -> Logged:
    """Runs the module's step and its hooks on one batch, and returns what they logged.

    The batch is not number 0 by default, on which many steps also write pictures to a logger.
    """
    with _logging(model) as (stage, logged):
        step = getattr(model, f"{stage}_step")
        batch = _hooked(model, batch)
        _call_hook(model, f"on_{stage}_batch_start", batch, number)
        takes_number = len(inspect.signature(step).parameters) > 1
        returned = step(batch, number) if takes_number else step(batch)
        if with_end_hook:
            _call_hook(model, f"on_{stage}_batch_end", returned, batch, number)
    loss = returned
    if isinstance(returned, Mapping):
        loss = returned.get("loss", returned.get("val_loss"))
    if isinstance(loss, Tensor) and loss.ndim == 0 and "loss" not in logged.stored_names().values():
        logged.log("loss", loss)
        logged.is_loss_returned = True
    return logged


def uses_batch_index(model: nn.Module) -> bool:
    """Whether the step's code names its second argument, or might pass it on."""
    stage = _stage_of(model)
    code = inspect.unwrap(getattr(type(model), f"{stage}_step")).__code__
    if _has_own(model, f"on_{stage}_batch_start") or code.co_flags & inspect.CO_VARARGS:
        return True
    if code.co_argcount <= 2:
        return False
    index_name = code.co_varnames[2]  # After `self` and the batch.
    instructions = dis.get_instructions(code)
    return any(index_name in instruction.argrepr.split(", ") for instruction in instructions)


def logged_at_the_end(model: nn.Module, batches: Sequence[UserBatch]) -> dict[str, float]:
    """What the Trainer would log only after an epoch of these batches, under the stored names.

    That is the metrics that keep their own state, and whatever the hook at the end logs.
    """
    stateful: dict[str, StatefulMetric] = {}
    for number, batch in enumerate(batches, 1):
        stateful |= run_step(model, batch, number, with_end_hook=True).stateful
    with _logging(model) as (stage, logged):
        _call_hook(model, f"on_{stage}_epoch_end")
    for name, metric in (stateful | logged.stateful).items():
        logged.log(name, metric.compute())
    values = logged.values()
    return {name: float(values[name]) for name in logged.stored_names().values()}


def may_log_a_loss_at_the_end(model: nn.Module, step: Logged) -> bool:
    """Whether a loss might be logged after an epoch, judged without running the hook at the end.

    It goes by the names that the step has left out, and the strings in that hook's code.
    """
    hook = f"on_{_stage_of(model)}_epoch_end"
    names = list(step.left_out)
    if _has_own(model, hook):
        constants = inspect.unwrap(getattr(type(model), hook)).__code__.co_consts
        names += [constant for constant in constants if isinstance(constant, str)]
    return any(step.prefix.sub("", name) == "loss" for name in names)
