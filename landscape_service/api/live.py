"""Live objects in the form of a job: its document, and what its calls would have returned."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import xarray as xr
from torch import nn

from landscape_service.checkpoints.module_settings import require_same_function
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

Function = Callable[[Any, Any], Any]
Data = Iterable[Any] | Mapping[str, Iterable[Any]]
Checkpoint = str | os.PathLike[str] | nn.Module | Mapping[str, Any]
Keys = Key | Sequence[Key] | None

CALL = {"call": "builtins:object"}  # The objects themselves take the place of each call.


@dataclass(frozen=True)
class CheckpointFolder:
    """Modules and state dicts are saved here, and are then checkpoints like any other."""

    folder: Path
    models: Sequence[nn.Module] = ()
    """Those that will take the checkpoints' weights."""

    def file(self, checkpoint: Any, name: str) -> Any:
        if isinstance(checkpoint, nn.Module):
            for model in self.models:
                require_same_function(uncompiled(checkpoint), uncompiled(model), name)
            checkpoint = uncompiled(checkpoint).state_dict()
        if not isinstance(checkpoint, Mapping):
            return plain(checkpoint)
        path = self.folder / str(len(os.listdir(self.folder))) / quote(name, " ()[],=+")[:200]
        path.parent.mkdir()
        with scratch_space(), path.open("wb") as file:
            torch.save(dict(checkpoint), file)
        return str(path)

    def files(self, checkpoints: Any) -> Any:
        """A dict names them."""
        if isinstance(checkpoints, Mapping):
            return [self.file(each, str(name)) for name, each in checkpoints.items()]
        if isinstance(checkpoints, list | tuple):
            return [self.file(each, f"checkpoint {n}") for n, each in enumerate(checkpoints, 1)]
        return plain(checkpoints)

    def table(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: self.files(value) if key in ("paths", "endpoints") else plain(value)
            for key, value in table.items()
        }


@dataclass(frozen=True)
class LiveJob:
    file: JobFile[SweepJob]
    matrix: Matrix | None
    objects: Callable[[Labels], UserObjects]
    has_output: bool


_JOBS: dict[str, Callable[[CheckpointFolder], LiveJob]] = {}


def remember(dataset: xr.Dataset, job: Callable[[CheckpointFolder], LiveJob]) -> None:
    """For as long as the result lives. It holds only a key, so that it can still be pickled."""
    _JOBS[key := uuid.uuid4().hex] = job
    dataset.encoding["live"] = key
    weakref.finalize(dataset, _JOBS.pop, key)


def remembered(dataset: xr.Dataset) -> Callable[[CheckpointFolder], LiveJob] | None:
    return _JOBS.get(dataset.encoding.get("live", ""))


def loaders_of(data: Data, default: str = "data") -> dict[str, Loader]:
    given = data if isinstance(data, Mapping) else dict.fromkeys(splits_of(data) or [default], data)
    return {name: Loader(partial(loader_of, each, name)) for name, each in given.items()}


def document_of(
    splits: Iterable[str],
    checkpoint: Any = None,
    checkpoint_key: str | None = None,
    vary: Sequence[str] | None = None,
    state: State | None = None,
    inputs: Keys = None,
    targets: Keys = None,
) -> dict[str, Any]:
    model = {
        "checkpoint": checkpoint,
        "checkpoint_key": checkpoint_key,
        "vary": vary,
        "state": state,
    }
    keys = plain({"inputs": inputs, "targets": targets})
    return {"model": CALL | plain(model), "data": dict.fromkeys(splits, CALL | keys)}


def execution_of(table: Mapping[str, Any] | None, **keywords: Any) -> dict[str, Any]:
    return dict(table or {}) | {key: value for key, value in keywords.items() if value is not None}


def scoring_of(
    loss: Function | None,
    metrics: Mapping[str, Function] | None = None,
    measure: Function | None = None,
    gradients: bool = False,
    combine: Combine | Mapping[str, Combine] | None = None,
) -> Scoring:
    rules = (
        dict(combine)
        if isinstance(combine, Mapping)
        else {"measure" if measure else "loss": combine}
    )
    if unknown := rules.keys() - {"loss", "measure", *(metrics or ())}:
        raise JobError(
            f"`combine` names '{unknown.pop()}', which is not loss, measure or one of `metrics`."
        )
    if loss is None and rules.get("loss") and not measure:
        loss = own_loss
    functions = ({} if loss is None else {"loss": loss}) | dict(metrics or {})
    rule = rules.get("measure", None if loss else rules.get("loss"))
    return Scoring(
        {name: metric_of(function, rules.get(name)) for name, function in functions.items()},
        None if measure is None else metric_of(measure, rule),
        gradients,
    )


def objects_of(
    model: Any, loaders: Mapping[str, Loader], scoring: Scoring, directions: Any = None
) -> UserObjects:
    if not isinstance(model, nn.Module):
        raise JobError(f"A model is a torch.nn.Module, not a {type(model).__name__}.")
    return UserObjects(uncompiled(model), loaders, scoring, directions)


def plain(value: Any) -> Any:
    """As it would be read from a job file."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
