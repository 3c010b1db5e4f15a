"""Lightning's modules and DataModules, told by their methods. Lightning itself is not imported."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from landscape_service.core.errors import JobError

_STAGES = {"train": "fit", "val": "fit", "test": "test"}
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "dev": "val"}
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
    values: dict[str, Any] = field(default_factory=dict)
    summed: set[str] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)
    """What is neither a mean nor a sum, such as a metric that keeps its own state."""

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
            return
        name = re.sub(r"[^\w.@-]", "_", re.sub(r"^(val|valid|validation|test)[_/ -]", "", name))
        self.values[name] = value
        self.summed |= {name} if how == "sum" else set()
        if batch_size is not None and self.values.setdefault("weight", batch_size) != batch_size:
            raise JobError("The step logs with several values of batch_size. Use a [measure].")

    def log_dict(self, values: Mapping[str, Any], *args: Any, **options: Any) -> None:
        for name, value in values.items():
            self.log(name, value, **options)


def step_of(model: nn.Module) -> str | None:
    steps = (step for step in ("validation_step", "test_step") if _has_own(model, step))
    return next(steps, None) if hasattr(model, "log") else None


def run_step(model: nn.Module, batch: Any) -> Logged:
    step, logged = getattr(model, step_of(model) or ""), Logged()
    # Not batch 0, on which many steps also write pictures to a logger.
    number = [1][: len(inspect.signature(step).parameters) - 1]
    vars(model).update(log=logged.log, log_dict=logged.log_dict)
    try:
        returned = step(_hooked(model, batch), *number)
    finally:
        del vars(model)["log"], vars(model)["log_dict"]
    loss = (
        returned.get("loss", returned.get("val_loss"))
        if isinstance(returned, Mapping)
        else returned
    )
    if isinstance(loss, Tensor) and loss.ndim == 0:
        logged.values.setdefault("loss", loss)
    return logged


def step_values(model: nn.Module, batch: Any) -> dict[str, Any]:
    return run_step(model, batch).values
