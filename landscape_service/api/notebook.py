"""A sweep over live objects."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr
from torch import nn

from landscape_service.api.executors import executor_for
from landscape_service.console.signals import interruptible
from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution
from landscape_service.job.fetching import inputs_of
from landscape_service.job.file import JobFile, validated
from landscape_service.job.loading import uncompiled, with_numerics
from landscape_service.job.schema import SweepJob
from landscape_service.job.spaces import Recipe, grid_over, space_recipe
from landscape_service.job.sweeps import sweep_fingerprints
from landscape_service.objective.batches import draw
from landscape_service.objective.digests import digest
from landscape_service.objective.inference import Combine, Metric, Scoring, bind
from landscape_service.objective.live_code import describe
from landscape_service.spaces.file import as_direction, given_space
from landscape_service.spaces.selection import select
from landscape_service.store.location import Location
from landscape_service.store.reading import open_landscape
from landscape_service.store.store import Store
from landscape_service.store.writable import require_ours
from landscape_service.sweeps.data import Data, Source, fixed_data
from landscape_service.sweeps.sweep import Sweep, run_sweep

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
    loss, or a dict by metric. With `output` the sweep is stored and resumes; with `workers` or
    `address` it runs on Ray.
    """
    if directions is not None and space is not None:
        raise JobError("Give `space` or `directions`, not both.")
    loaders = dict(loader) if isinstance(loader, Mapping) else {"data": loader}
    live = {"call": "live:object"}
    document = {
        "model": live | {"vary": vary if isinstance(vary, str | None) else list(vary)},
        "data": dict.fromkeys(loaders, live),
        "space": _plain(space or {}),
        "grid": {"x": _axis(x), "y": None if y is None else _axis(y), "tolerance": tolerance},
        "numerics": dict(numerics or {}),
        "execution": {"workers": workers, "gpus_per_worker": gpus_per_worker},
    }
    job = validated(document, SweepJob, "sweep()")
    rules = combine if isinstance(combine, Mapping) else {"loss": combine}
    scoring = Scoring(
        None if loss is None else Metric(loss, rules.get("loss")),
        None if measure is None else Metric(measure, rules.get("loss")),
        {name: Metric(function, rules.get(name)) for name, function in (metrics or {}).items()},
        gradients,
    )
    model, execution = uncompiled(model), Execution(**job.execution.model_dump())
    with ExitStack() as stack:
        location = Location(output or stack.enter_context(tempfile.TemporaryDirectory()))
        require_ours(location)
        store = None if overwrite else Store.find(location)
        stack.enter_context(interruptible())
        inline = workers is None and address is None
        executor = stack.enter_context(
            executor_for(execution, address, inline, None, store is None)
        )
        if job.has_landmarks:  # The space's anchor is about to be loaded into the model.
            stack.callback(
                model.load_state_dict, {k: v.clone() for k, v in model.state_dict().items()}
            )
        inputs = stack.enter_context(inputs_of(JobFile(job, Path.cwd(), "sweep")))
        recipe = (
            space_recipe(job, model, inputs)
            if directions is None
            else _given(job, model, directions)
        )
        sources = {name: Source(partial(_itself, each)) for name, each in loaders.items()}
        data = (
            fixed_data(sources, store)
            if output
            else Data({n: draw(s.call, n) for n, s in sources.items()})
        )
        objective = with_numerics(bind(model, data.splits, scoring)[0], job.numerics, job.batchnorm)
        fingerprints = {
            "model": digest(describe(model)),
            "measure (loss and metrics)": digest(
                [list(map(describe, (loss, measure, *(metrics or {}).values()))), rules]
            ),
            **sweep_fingerprints(job, objective, data, recipe),
        }
        plan = Sweep(
            objective,
            data,
            fingerprints,
            partial(recipe.build, objective),
            partial(grid_over, job.grid),
            tolerance,
        )
        run_sweep(plan, location, executor, overwrite)
        dataset = open_landscape(location.address)
        if not output:
            del dataset.load().encoding["source"]
        return dataset


def _itself(value: Any) -> Any:
    return value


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


def _given(job: SweepJob, model: nn.Module, directions: Sequence[Any]) -> Recipe:
    if len(directions) != len(job.grid.axes):
        raise JobError("Give one direction for each axis. For a line, pass y=None.")
    origin = select(model, job.model.vary)
    named = [as_direction(each, model, origin, "The direction") for each in directions]
    return Recipe(digest(named), lambda _: given_space(origin, named))
