"""A sweep over live objects."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import xarray as xr
from torch import nn

from landscape_service.api import live
from landscape_service.api.live import (
    Checkpoint,
    CheckpointFolder,
    Data,
    Function,
    Keys,
    Keyword,
    LiveJob,
    plain,
)
from landscape_service.api.running import run_file, run_matrix
from landscape_service.core.aliases import Json, Tree
from landscape_service.core.errors import JobError
from landscape_service.job.file import job_file
from landscape_service.job.loading import UserObjects
from landscape_service.job.matrix import Dimension, matrix_of
from landscape_service.job.schema import SweepJob
from landscape_service.objective.objective import Better, Combine, State
from landscape_service.store.matrix import Label, Labels
from landscape_service.store.reading import open_landscape

AxisRange = tuple[float, float, int] | int


def sweep(
    model: nn.Module | Mapping[str, nn.Module],
    loader: Data,
    loss: Function | None = None,
    *,
    x: AxisRange | None = (-1.0, 1.0, 25),
    y: AxisRange | None = (-1.0, 1.0, 25),
    space: Mapping[str, Keyword] | None = None,
    directions: Sequence[Tree] | None = None,
    matrix: Mapping[str, Keyword] | None = None,
    curvature: Mapping[str, Keyword] | None = None,
    checkpoint: Checkpoint | None = None,
    checkpoint_key: str | None = None,
    vary: Sequence[str] | None = None,
    state: State | None = None,
    inputs: Keys = None,
    targets: Keys = None,
    better: Mapping[str, Better] | None = None,
    metrics: Mapping[str, Function] | None = None,
    measure: Function | None = None,
    gradients: bool = False,
    combine: Combine | Mapping[str, Combine] | None = None,
    tolerance: float | None = None,
    numerics: Mapping[str, Json] | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    reuse: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    gpus_per_worker: float | None = None,
    address: str | None = None,
    execution: Mapping[str, Json] | None = None,
) -> xr.Dataset:
    """Sweep a model that is in memory, and leave it as it was.

    - `model`: a module, or a dict of them, which gives the dimension `model`.
    - `loader`: the batches of the split `data`, or a dict of splits.
    - `loss`, `metrics`: functions of outputs and targets. `measure` takes the model and a batch,
      and may use autograd if `gradients` is set.
    - `x`, `y`: (min, max, points), or only the points, to have the range chosen. `y=None` gives
      a line, and `x=None` with it only the model itself, for `curvature`.
    - `space`, `curvature`, `numerics`, `better`, `execution`: the job file's tables.
      `directions` gives your own in place of `space`. `curvature["optimizer"]` may be live.
    - `matrix`: lists of values by key, as in `{"space.seed": range(5)}`. A dict in place of a list
      labels the values.
    - `checkpoint`, and each of a space's `paths`: a path, a module or a state dict. A dict of
      `paths` names them.
    - `combine`: for the measure if there is one, else for the loss, or a dict by name.
    - `checkpoint_key`, `vary`, `state`, `inputs`, `targets`, `tolerance`: the job file's keys.
    - `output`, `overwrite`: with a place to store it, the sweep resumes.
    - `reuse`: an older store, from which this sweep takes its directions and all that it can.
    - `workers`, `gpus_per_worker`, `address`: with `workers` or `address`, it runs on Ray.
    """
    if directions is not None and space is not None:
        raise JobError("Give `space` or `directions`, not both.")
    loaders = live.loaders_of(loader)
    scoring = live.scoring_of(loss, metrics, measure, gradients, combine)
    models = model if isinstance(model, Mapping) else {"": model}
    objects: dict[Label, UserObjects] = {
        name: live.objects_of(module, loaders, scoring, directions)
        for name, module in models.items()
    }
    if not objects:
        raise JobError("The dict of models is empty.")
    keys = checkpoint_key, vary, state, inputs, targets
    resources = live.execution_of(execution, workers=workers, gpus_per_worker=gpus_per_worker)

    def objects_at(labels: Labels) -> UserObjects:
        return objects[labels["model"] if isinstance(model, Mapping) else ""]

    def job(scratch: CheckpointFolder) -> LiveJob:
        """These arguments as a job, with its checkpoints in `scratch`. `save` calls it again."""
        lists, labels = _matrix_lists(matrix or {}, scratch)
        document = live.document_of(loaders, scratch.save(checkpoint, "checkpoint"), *keys)
        given_space = space if directions is None else {"kind": "file", "paths": []}
        document |= {
            "space": scratch.table(given_space or {}),
            "better": dict(better or {}),
            "grid": {"x": _axis(x), "y": _axis(y), "tolerance": tolerance},
            "curvature": None if curvature is None else scratch.table(curvature),
            "numerics": dict(numerics or {}),
            "execution": resources,
            "output": os.fspath(output or scratch.folder / "result"),
            "matrix": lists,
        }
        file = job_file(document, SweepJob, "sweep()", Path.cwd(), "sweep")
        by_model = [Dimension("model", None, objects)] if isinstance(model, Mapping) else []
        members = matrix_of(file, by_model, labels) if file.matrix or by_model else None
        return LiveJob(file, members, objects_at, has_output=bool(output))

    inline = resources.get("workers") is None and address is None
    modules = [each.model for each in objects.values()]
    with tempfile.TemporaryDirectory() as folder:
        made = job(CheckpointFolder(Path(folder), modules))
        if made.matrix:
            location = run_matrix(
                made.matrix, address, inline, overwrite, made.objects, made.has_output, reuse
            )
        else:
            location = run_file(
                made.file, address, inline, overwrite, made.objects({}), made.has_output, reuse
            )
        dataset = open_landscape(location.address)
        if not output:
            dataset.load()  # The store is about to be removed.
            del dataset.encoding["source"]
    live.remember(dataset, job)
    return dataset


def _matrix_lists(
    matrix: Mapping[str, Keyword], scratch: CheckpointFolder
) -> tuple[dict[str, Json], dict[str, list[Label]]]:
    """Each key's values as a job file would have them, and the labels of those that have any."""
    lists, labels = {}, {}
    for key, given in matrix.items():
        if key.endswith(".call") or ".args" in key:
            raise JobError(f"matrix.{key}: live objects have no calls. Pass a dict of models.")
        is_labelled = isinstance(given, Mapping) and "." in key
        values = list(given.values()) if is_labelled else given
        if key in ("model.checkpoint", "space.paths", "curvature.optimizer") and isinstance(
            values, list | tuple
        ):
            if key == "space.paths":
                lists[key] = [scratch.save_all(paths) for paths in values]
            else:
                lists[key] = [scratch.save(checkpoint, "checkpoint") for checkpoint in values]
            if str(scratch.folder) in str(lists[key]):  # These names would differ in each run.
                labels[key] = list[Label](range(len(values)))
        else:
            lists[key] = plain(values)
        if is_labelled:
            labels[key] = list(given)
    return lists, labels


def _axis(given: AxisRange | None) -> dict[str, Json] | None:
    """An axis as its table in a job file."""
    if given is None:
        return None
    if isinstance(given, int):
        return {"points": given}
    if not isinstance(given, Sequence) or len(given) != 3:
        raise JobError(f"An axis is (min, max, points), not {given!r}.")
    return {"min": float(given[0]), "max": float(given[1]), "points": given[2]}
