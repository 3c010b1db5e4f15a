"""Live objects in the form of a job: its document, and what its calls would have returned."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote

import torch
import xarray as xr
from torch import nn

from landscape_service.checkpoints.module_settings import require_same_function
from landscape_service.core.aliases import Json, StateValue, Tree, UserBatch, UserFunction
from landscape_service.core.errors import JobError, scratch_space
from landscape_service.job.data import Loader
from landscape_service.job.file import JobFile
from landscape_service.job.loading import UserObjects, metric_of
from landscape_service.job.matrix import Matrix
from landscape_service.job.schema import SweepJob
from landscape_service.objective.lightning import loader_of, splits_of
from landscape_service.objective.objective import Combine, Key, Scoring, State
from landscape_service.objective.scores import own_loss
from landscape_service.store.matrix import Labels
from landscape_service.torch_internals import uncompiled

Keyword: TypeAlias = Any
"""A value that the user passed for a job's key: plain data, or live objects. The job checks it."""

Function = UserFunction
"""A loss or a metric, of outputs and targets, or a measure, of the model and a batch."""
Data = Iterable[UserBatch] | Mapping[str, Iterable[UserBatch]]
"""One split's batches, or those of each split by name."""
Checkpoint = str | os.PathLike[str] | nn.Module | Mapping[str, StateValue]
Keys = Key | Sequence[Key] | None

CALL = {"call": "builtins:object"}  # The objects themselves take the place of each call.


@dataclass(frozen=True)
class CheckpointFolder:
    """Modules and state dicts are saved here, and are then checkpoints like any other."""

    folder: Path
    models: Sequence[nn.Module] = ()
    """The models that will take the checkpoints' weights."""

    def save(self, checkpoint: object, name: str) -> Json:
        """Save a module, an optimiser or a state dict, and return its path. The rest is `plain`."""
        if isinstance(checkpoint, nn.Module):
            for model in self.models:
                require_same_function(uncompiled(checkpoint), uncompiled(model), name)
            checkpoint = uncompiled(checkpoint).state_dict()
        if isinstance(checkpoint, torch.optim.Optimizer):
            checkpoint = self._named_state(checkpoint)
        if not isinstance(checkpoint, Mapping):
            return plain(checkpoint)
        own_folder = self.folder / str(len(os.listdir(self.folder)))  # Names may repeat.
        own_folder.mkdir()
        path = own_folder / quote(name, safe=" ()[],=+")[:200]
        with scratch_space(), path.open("wb") as file:
            torch.save(dict(checkpoint), file)
        return str(path)

    def _named_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Tree]:
        """An optimiser's state, with the name that each of its parameters has in the models."""
        names = {id(p): name for model in self.models for name, p in model.named_parameters()}
        state = optimizer.state_dict()
        if not any(id(p) in names for group in optimizer.param_groups for p in group["params"]):
            return state  # It belongs to a copy of the model.
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            owned = {
                key: names[id(p)]
                for key, p in zip(saved["params"], group["params"], strict=True)
                if id(p) in names
            }
            saved.update(params=list(owned), param_names=list(owned.values()))
        return state

    def save_all(self, checkpoints: object) -> Json:
        """Save a list of live checkpoints, or a dict that names them, and return their paths."""
        if isinstance(checkpoints, Mapping):
            return [self.save(each, str(name)) for name, each in checkpoints.items()]
        if isinstance(checkpoints, list | tuple):
            return [self.save(each, f"checkpoint {n}") for n, each in enumerate(checkpoints, 1)]
        return plain(checkpoints)

    def table(self, table: Mapping[str, object]) -> dict[str, Json]:
        """A table as a job file would have it, with its checkpoints saved as files."""
        savers: dict[str, Callable[[object], Json]] = {
            "paths": self.save_all,
            "endpoints": self.save_all,
            "optimizer": partial(self.save, name="optimizer"),
        }
        return {key: savers.get(key, plain)(value) for key, value in table.items()}


@dataclass(frozen=True)
class LiveJob:
    """A call of `sweep()` as a job. `objects` gives a member's live objects from its labels."""

    file: JobFile[SweepJob]
    matrix: Matrix | None
    objects: Callable[[Labels], UserObjects]
    has_output: bool


_JOBS: dict[str, Callable[[CheckpointFolder], LiveJob]] = {}


def remember(dataset: xr.Dataset, job: Callable[[CheckpointFolder], LiveJob]) -> None:
    """Keep the job of a result for as long as the result lives.

    The result holds only a key, so that it can still be pickled.
    """
    key = uuid.uuid4().hex
    _JOBS[key] = job
    dataset.encoding["live"] = key
    weakref.finalize(dataset, _JOBS.pop, key)


def remembered(dataset: xr.Dataset) -> Callable[[CheckpointFolder], LiveJob] | None:
    """The job that `remember` kept for a result, if there is one."""
    return _JOBS.get(dataset.encoding.get("live", ""))


def loaders_of(data: Data, default: str = "data") -> dict[str, Loader]:
    """A loader for each split. Data that names no splits is the split `default`."""
    if not isinstance(data, Mapping):
        data = dict.fromkeys(splits_of(data) or [default], data)
    return {split: Loader(partial(loader_of, source, split)) for split, source in data.items()}


def document_of(
    splits: Iterable[str],
    checkpoint: str | None = None,
    checkpoint_key: str | None = None,
    vary: Sequence[str] | None = None,
    state: State | None = None,
    inputs: Keys = None,
    targets: Keys = None,
) -> dict[str, Json]:
    """The `model` and `data` tables of a job whose calls are replaced by live objects."""
    model = {
        "checkpoint": checkpoint,
        "checkpoint_key": checkpoint_key,
        "vary": vary,
        "state": state,
    }
    keys = plain({"inputs": inputs, "targets": targets})
    return {"model": CALL | plain(model), "data": dict.fromkeys(splits, CALL | keys)}


def execution_of(table: Mapping[str, object] | None, **keywords: float | None) -> dict[str, Json]:
    """The `execution` table, overridden by the keywords that are not None."""
    return dict(table or {}) | {key: value for key, value in keywords.items() if value is not None}


def scoring_of(
    loss: Function | None,
    metrics: Mapping[str, Function] | None = None,
    measure: Function | None = None,
    gradients: bool = False,
    combine: Combine | Mapping[str, Combine] | None = None,
) -> Scoring:
    """Gather the user's functions, each with its rule for combining batches.

    A single rule is for the measure if there is one, and otherwise for the loss.
    """
    rules: Mapping[str, Combine | None]
    if isinstance(combine, Mapping):
        rules = dict(combine)
    else:
        rules = {"measure" if measure else "loss": combine}
    if unknown := rules.keys() - {"loss", "measure", *(metrics or ())}:
        raise JobError(
            f"`combine` names '{unknown.pop()}', which is not loss, measure or one of `metrics`."
        )
    if loss is None and rules.get("loss") and not measure:
        loss = own_loss
    functions = {} if loss is None else {"loss": loss}
    functions.update(metrics or {})
    measure_rule = rules.get("measure", None if loss else rules.get("loss"))
    return Scoring(
        {name: metric_of(function, rules.get(name)) for name, function in functions.items()},
        None if measure is None else metric_of(measure, measure_rule),
        gradients,
    )


def objects_of(
    model: object,
    loaders: Mapping[str, Loader],
    scoring: Scoring,
    directions: Sequence[Tree] | None = None,
) -> UserObjects:
    """Bundle the live objects, and refuse a model that is not a module."""
    if not isinstance(model, nn.Module):
        raise JobError(f"A model is a torch.nn.Module, not a {type(model).__name__}.")
    return UserObjects(uncompiled(model), loaders, scoring, directions)


def plain(value: object) -> Json:
    """A value as it would be read from a job file: dicts, lists, text and numbers."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
