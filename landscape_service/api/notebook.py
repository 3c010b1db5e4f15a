"""A sweep over live objects."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr
from torch import nn

from landscape_service.api.running import run_file
from landscape_service.core.errors import JobError
from landscape_service.job.data import Loader
from landscape_service.job.file import JobFile, validated
from landscape_service.job.loading import UserObjects, metric_of
from landscape_service.job.schema import SweepJob
from landscape_service.objective.lightning import loader_of, splits_of
from landscape_service.objective.objective import Better, Combine, Key, Scoring, State
from landscape_service.objective.scores import own_loss
from landscape_service.store.reading import open_landscape
from landscape_service.torch_internals import uncompiled

Function = Callable[[Any, Any], Any]
AxisRange = tuple[float, float, int] | int


def sweep(
    model: nn.Module,
    loader: Iterable[Any] | Mapping[str, Iterable[Any]],
    loss: Function | None = None,
    *,
    x: AxisRange = (-1.0, 1.0, 25),
    y: AxisRange | None = (-1.0, 1.0, 25),
    space: Mapping[str, Any] | None = None,
    directions: Sequence[Any] | None = None,
    vary: Sequence[str] | None = None,
    state: State | None = None,
    inputs: Key | Sequence[Key] | None = None,
    targets: Key | Sequence[Key] | None = None,
    better: Mapping[str, Better] | None = None,
    metrics: Mapping[str, Function] | None = None,
    measure: Function | None = None,
    gradients: bool = False,
    combine: Combine | Mapping[str, Combine] | None = None,
    tolerance: float | None = None,
    numerics: Mapping[str, Any] | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    gpus_per_worker: float | None = None,
    address: str | None = None,
) -> xr.Dataset:
    """Sweep a model that is in memory, and leave it as it was.

    `loader` is the split `data`, or a dict of splits. `x` and `y` are (min, max, points), or only
    the points where the space has landmarks; `y=None` gives a line. `space` and `numerics` are the
    job file's tables, and `directions` gives your own in place of `space`. `combine` is for the
    measure if there is one, else for the loss, or a dict by name. `vary`, `state`, `inputs`,
    `targets` and `better` are the job file's keys.
    With `output` the sweep is stored and resumes; with `workers` or
    `address` it runs on Ray.
    """
    if directions is not None and space is not None:
        raise JobError("Give `space` or `directions`, not both.")
    loaders = (
        dict(loader)
        if isinstance(loader, Mapping)
        else dict.fromkeys(splits_of(loader) or ["data"], loader)
    )
    live = {"call": "builtins:object"}  # The objects themselves take the place of each call.
    document: dict[str, Any] = {
        "model": live
        | {"vary": vary if isinstance(vary, str | None) else list(vary), "state": state},
        "data": dict.fromkeys(loaders, live | _plain({"inputs": inputs, "targets": targets})),
        "space": _plain(space or {}) if directions is None else {"kind": "file", "paths": []},
        "better": dict(better or {}),
        "grid": {"x": _axis(x), "y": None if y is None else _axis(y), "tolerance": tolerance},
        "numerics": dict(numerics or {}),
        "execution": {"workers": workers, "gpus_per_worker": gpus_per_worker},
    }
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
    scoring = Scoring(
        {name: metric_of(function, rules.get(name)) for name, function in functions.items()},
        None
        if measure is None
        else metric_of(measure, rules.get("measure", None if loss else rules.get("loss"))),
        gradients,
    )
    splits = {name: Loader(partial(loader_of, each, name)) for name, each in loaders.items()}
    objects = UserObjects(uncompiled(model), splits, scoring, directions)
    with tempfile.TemporaryDirectory() as scratch:
        document["output"] = os.fspath(output or scratch)
        file = JobFile(validated(document, SweepJob, "sweep()"), Path.cwd(), "sweep")
        inline = workers is None and address is None
        location = run_file(file, address, inline, overwrite, objects, is_kept=bool(output))
        dataset = open_landscape(location.address)
        if not output:
            del dataset.load().encoding["source"]
        return dataset


def _axis(given: Any) -> dict[str, Any]:
    if isinstance(given, int):
        return {"points": given}
    if not isinstance(given, Sequence) or len(given) != 3:
        raise JobError(f"An axis is (min, max, points), not {given!r}.")
    return {"min": float(given[0]), "max": float(given[1]), "points": given[2]}


def _plain(value: Any) -> Any:
    """As it would be read from a job file."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
