"""`train` and `ensemble`, from job files or from live objects."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from landscape_service.api import live
from landscape_service.api.live import CheckpointFolder, Data, Function, Keyword
from landscape_service.api.running import Place, loaded_with_workers
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.job.file import JobFile, Kind, job_file, read_job, with_changes
from landscape_service.job.loading import UserObjects
from landscape_service.job.training_schema import EnsembleJob, TrainJob
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.training.ensemble import evaluate_ensemble
from landscape_service.training.folder import require_training_folder
from landscape_service.training.train import run_training

_MODEL_KEYWORDS = ("checkpoint", "checkpoint_key", "vary", "state", "inputs", "targets")
_SCORING_KEYWORDS = ("metrics", "measure", "gradients", "combine")


def train(
    job: Place | nn.Module,
    loader: Data | None = None,
    loss: Function | None = None,
    *,
    address: str | None = None,
    settings: Mapping[str, Json] | None = None,
    overwrite: bool = False,
    **keys: Keyword,
) -> str:
    """Train a curve or collect a fast geometric ensemble, or go on doing so. Returns the output.

    `job` is a job file, or a model with its `loader` and `loss`. A model takes `output` and the
    keys of `[train]` as keywords, and those of `sweep` that apply, as in
    `train(a, loader, loss, kind="bezier", endpoints=[a, b], epochs=5, lr=0.01, output="curve")`.
    It runs in this process, unless there is an `address` or the job asks for a worker.
    """
    if isinstance(job, nn.Module):
        if not keys.get("output"):
            raise JobError("Training needs an `output`: the folder for what it trains.")
        keys = {"checkpoint": job if keys.get("kind") == "fge" else None} | keys
    with _job(TrainJob, "train", job, loader, loss, settings, keys) as (file, objects):
        location = Location(file.output(""))
        require_training_folder(location)
        location.require_writable()
        inline = not (address or file.job.execution.workers)
        with loaded_with_workers(file, address, inline, objects) as (loaded, launcher):
            run_training(loaded, location, launcher, overwrite)
    return location.address


def ensemble(
    job: Place | nn.Module,
    loader: Data | None = None,
    *,
    address: str | None = None,
    settings: Mapping[str, Json] | None = None,
    **keys: Keyword,
) -> dict[str, Json]:
    """Evaluate an ensemble of checkpoints, or of points on a curve.

    `job` is a job file, or a model with its `loader`. A model takes the keys of `[ensemble]` as
    keywords, as in `ensemble(a, loader, paths=[a, b])`. It runs in this process, unless there is an
    `address` or the job asks for workers.
    """
    loss = keys.pop("loss", nn.CrossEntropyLoss()) if isinstance(job, nn.Module) else None
    with _job(EnsembleJob, "ensemble", job, loader, loss, settings, keys) as (file, objects):
        location = Location(file.output()) if file.job.output else None
        if location:
            if Store.find(location):
                raise JobError(f"{location} is a sweep's store. Choose another output, or none.")
            location.require_writable()
        inline = not (address or file.job.execution.workers)
        with loaded_with_workers(file, address, inline, objects) as (loaded, launcher):
            report = evaluate_ensemble(loaded, launcher)
    if location:
        location.write("ensemble.json", json.dumps(report, indent=2).encode())
    return report


@contextmanager
def _job(
    kind: type[Kind],
    table: str,
    job: Place | nn.Module,
    loader: Data | None,
    loss: Function | None,
    settings: Mapping[str, Json] | None,
    keys: dict[str, Keyword],
) -> Iterator[tuple[JobFile[Kind], UserObjects | None]]:
    """Read a job file, or make a job of a live model and `keys`, and yield it with its objects.

    A job file has no live objects. The keys that belong nowhere else go to the job's `table`.
    """
    if not isinstance(job, nn.Module):
        if keys or loader is not None:
            raise JobError("A job file has its own data and keys. Change them with `settings`.")
        yield read_job(job, kind, settings), None
        return
    if loader is None:
        raise JobError("A model needs a `loader`: its batches, or a dict of splits.")
    loaders = live.loaders_of(loader, "train")
    scoring = live.scoring_of(loss, **_popped(keys, _SCORING_KEYWORDS))
    model_keys = _popped(keys, _MODEL_KEYWORDS)
    resources = _popped(keys, ("workers", "gpus_per_worker"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = CheckpointFolder(Path(folder), [job])
        output = keys.pop("output", None)
        model_keys["checkpoint"] = scratch.save(model_keys.get("checkpoint"), "checkpoint")
        document = live.document_of(loaders, **model_keys) | {
            "output": output and os.fspath(output),
            "numerics": dict(keys.pop("numerics", {})),
            "execution": live.execution_of(keys.pop("execution", None), **resources),
            "metrics": dict.fromkeys(scoring.metrics.keys() - {"loss"}, live.CALL),
            table: scratch.table(keys),
        }
        document = with_changes(document, settings or {})
        file = job_file(document, kind, f"{table}()", Path.cwd(), table)
        yield file, live.objects_of(job, loaders, scoring)


def _popped(keys: dict[str, Keyword], names: tuple[str, ...]) -> dict[str, Keyword]:
    """Remove those of `names` that are in `keys`, and return them with their values."""
    return {name: keys.pop(name) for name in names if name in keys}
