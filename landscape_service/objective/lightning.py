"""Lightning's modules and DataModules, told by their methods. Lightning itself is not imported."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from landscape_service.core.errors import JobError
from landscape_service.objective.objective import weight_of

_STAGES = {"train": "fit", "val": "fit", "test": "test"}
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "dev": "val"}
_PREFIXES = {
    "validation": re.compile(r"^(val|valid|validation)[_/ -]"),
    "test": re.compile(r"^test[_/ -]"),
}
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def _has_own(owner: Any, method: str) -> bool:
    module = getattr(getattr(type(owner), method, None), "__module__", "lightning.")
    return not module.startswith(("lightning.", "pytorch_lightning."))


def _hooked(owner: Any, batch: Any) -> Any:
    for hook in _BATCH_HOOKS:
        batch = getattr(owner, hook)(batch, 0) if _has_own(owner, hook) else batch
    return batch


def splits_of(source: Any) -> list[str]:
    """Those that a DataModule offers. Anything else has none."""
    is_module = hasattr(source, "prepare_data") and not isinstance(source, Iterable)
    return [name for name in _STAGES if is_module and _has_own(source, f"{name}_dataloader")]


@dataclass(frozen=True)
class _HookedLoader:
    module: Any
    loader: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return (_hooked(self.module, batch) for batch in self.loader)


def loader_of(source: Any, split: str) -> Any:
    """The loader that a DataModule has for this split, or else `source` itself."""
    if not (offered := splits_of(source)):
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
    return (
        _HookedLoader(source, loader) if any(_has_own(source, h) for h in _BATCH_HOOKS) else loader
    )


@dataclass
class Logged:
    """What one step has logged, under the names that are stored."""

    stage: re.Pattern[str]
    calls: dict[str, list[tuple[Any, int | None]]] = field(default_factory=dict)
    """Each name's values, with their batch sizes where those were given."""
    summed: set[str] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)
    """What is neither a mean nor a sum, such as a metric that keeps its own state."""
    stateful: dict[str, Any] = field(default_factory=dict)
    """Those metrics, by name."""
    is_loss_returned: bool = False
    """Whether the step logged no loss, and the one that it returned stands in."""

    def log(
        self,
        name: str,
        value: Any,
        *_: Any,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        how = getattr(reduce_fx, "__name__", reduce_fx)
        if isinstance(value, nn.Module) or how not in ("mean", "sum"):
            self.left_out.append(name)
            self.stateful |= {name: value} if isinstance(value, nn.Module) else {}
            return
        self.calls.setdefault(name, []).append((value, batch_size))
        self.summed |= {name} if how == "sum" else set()

    def log_dict(self, values: Mapping[str, Any], *args: Any, **options: Any) -> None:
        for name, value in values.items():
            self.log(name, value, **options)

    def stored_names(self) -> dict[str, str]:
        """Without the stage in front, unless two would then be one."""
        names: dict[str, str] = {}
        for name in self.calls:
            short = self.stage.sub("", name)
            is_taken = short in self.calls or _plain(short) in (*names.values(), "weight")
            names[name] = _plain(name if is_taken else short)
        return names | ({"weight": "logged_weight"} if "weight" in names else {})

    def values(self) -> dict[str, Any]:
        found = {}
        for name, stored in self.stored_names().items():
            calls, is_sum = self.calls[name], name in self.summed
            sizes = [1 if is_sum or size is None else size for _, size in calls]
            total = sum(value * size for (value, _), size in zip(calls, sizes, strict=True))
            found[stored] = total if is_sum else total / sum(sizes)
            if not is_sum and calls[0][1] is not None:
                found[weight_of(stored)] = sum(sizes)
        return found


def _plain(name: str) -> str:
    return re.sub(r"[^\w.@-]", "_", name)


def step_of(model: nn.Module) -> str | None:
    steps = (f"{stage}_step" for stage in _PREFIXES if _has_own(model, f"{stage}_step"))
    return next(steps, None) if hasattr(model, "log") else None


@contextmanager
def _logging(model: nn.Module) -> Iterator[tuple[str, Logged]]:
    stage = str(step_of(model)).removesuffix("_step")
    logged = Logged(_PREFIXES[stage])
    vars(model).update(log=logged.log, log_dict=logged.log_dict)
    try:
        yield stage, logged
    finally:
        del vars(model)["log"], vars(model)["log_dict"]


def _call_hook(model: nn.Module, hook: str, *args: Any) -> None:
    if _has_own(model, hook):
        getattr(model, hook)(*args)


def start(model: nn.Module) -> None:
    """What the Trainer does before the first batch."""
    with _logging(model) as (stage, _):
        for hook in ("model_eval", "start", "epoch_start"):
            _call_hook(model, f"on_{stage}_{hook}")


def run_step(model: nn.Module, batch: Any, number: int = 1, with_end_hook: bool = False) -> Logged:
    """Not as batch 0, on which many steps also write pictures to a logger."""
    with _logging(model) as (stage, logged):
        step, batch = getattr(model, f"{stage}_step"), _hooked(model, batch)
        _call_hook(model, f"on_{stage}_batch_start", batch, number)
        returned = step(batch, *[number][: len(inspect.signature(step).parameters) - 1])
        if with_end_hook:
            _call_hook(model, f"on_{stage}_batch_end", returned, batch, number)
    loss = (
        returned.get("loss", returned.get("val_loss"))
        if isinstance(returned, Mapping)
        else returned
    )
    if isinstance(loss, Tensor) and loss.ndim == 0 and "loss" not in logged.stored_names().values():
        logged.log("loss", loss)
        logged.is_loss_returned = True
    return logged


def step_values(model: nn.Module, batch: Any) -> dict[str, Any]:
    return run_step(model, batch).values()


def uses_batch_index(model: nn.Module) -> bool:
    """Whether the step's code names its second argument, or might pass it on."""
    step = str(step_of(model))
    code = inspect.unwrap(getattr(type(model), step)).__code__
    has_hook = _has_own(model, f"on_{step.removesuffix('_step')}_batch_start")
    if has_hook or code.co_flags & inspect.CO_VARARGS:
        return True
    index = code.co_varnames[2] if code.co_argcount > 2 else None
    return any(index in each.argrepr.split(", ") for each in dis.get_instructions(code))


def logged_at_the_end(model: nn.Module, batches: Sequence[Any]) -> dict[str, float]:
    """What the Trainer would log only after an epoch of these batches, under the stored names.

    That is the metrics that keep their own state, and whatever the hook at the end logs.
    """
    stateful: dict[str, Any] = {}
    for number, batch in enumerate(batches, 1):
        stateful |= run_step(model, batch, number, with_end_hook=True).stateful
    with _logging(model) as (stage, logged):
        _call_hook(model, f"on_{stage}_epoch_end")
    for name, metric in (stateful | logged.stateful).items():
        logged.log(name, metric.compute())
    values = logged.values()
    return {name: float(values[name]) for name in logged.stored_names().values()}


def may_log_a_loss_at_the_end(model: nn.Module, step: Logged) -> bool:
    """By the names that the step has left out, and those that the hook at the end spells."""
    hook = f"on_{str(step_of(model)).removesuffix('_step')}_epoch_end"
    names = list(step.left_out)
    if _has_own(model, hook):
        constants = inspect.unwrap(getattr(type(model), hook)).__code__.co_consts
        names += [each for each in constants if isinstance(each, str)]
    return any(step.stage.sub("", name) == "loss" for name in names)
