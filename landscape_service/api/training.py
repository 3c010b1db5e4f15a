"""`train` and `ensemble`, from their job files."""

import json
from collections.abc import Mapping
from typing import Any

from landscape_service.api.running import Place, loaded_with_workers
from landscape_service.core.errors import JobError
from landscape_service.job.file import read_job
from landscape_service.job.training_schema import EnsembleJob, TrainJob
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.training.ensemble import evaluate_ensemble
from landscape_service.training.folder import require_training_folder
from landscape_service.training.train import run_training


def train(
    job: Place,
    *,
    address: str | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> str:
    """Train a curve or collect a fast geometric ensemble, or go on doing so. Returns the output.

    It runs in this process, unless there is an `address` or the job asks for a worker.
    """
    file = read_job(job, TrainJob, settings)
    location = Location(file.output(""))
    require_training_folder(location)
    location.require_writable()
    inline = not (address or file.job.execution.workers)
    with loaded_with_workers(file, address, inline) as (loaded, launcher):
        run_training(loaded, location, launcher, overwrite)
    return location.address


def ensemble(
    job: Place, *, address: str | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluate an ensemble of checkpoints, or of points on a curve.

    It runs in this process, unless there is an `address` or the job asks for workers.
    """
    file = read_job(job, EnsembleJob, settings)
    if location := Location(file.output()) if file.job.output else None:
        if Store.find(location):
            raise JobError(f"{location} is a sweep's store. Choose another output, or none.")
        location.require_writable()
    inline = not (address or file.job.execution.workers)
    with loaded_with_workers(file, address, inline) as (loaded, launcher):
        found = evaluate_ensemble(loaded, launcher)
    if location:
        location.write("ensemble.json", json.dumps(found, indent=2).encode())
    return found
