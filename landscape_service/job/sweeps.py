"""From a job file to a sweep, with the fingerprints that say which job it is."""

import hashlib
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from landscape_service.core.subspace import batchnorm_layers, named_tensors
from landscape_service.job.fetching import Inputs
from landscape_service.job.file import JobFile
from landscape_service.job.loading import data_calls, load_model, load_scoring, with_numerics
from landscape_service.job.schema import Job, SweepJob, Table
from landscape_service.job.spaces import Recipe, grid_over, space_recipe
from landscape_service.objective.digests import digest
from landscape_service.objective.inference import bind
from landscape_service.objective.objective import Objective
from landscape_service.objective.user_code import code_fingerprints
from landscape_service.store.store import Store
from landscape_service.sweeps.data import Data, Source, fixed_data
from landscape_service.sweeps.sweep import Sweep

log = logging.getLogger(__name__)


def load_sweep(file: JobFile[SweepJob], inputs: Inputs, store: Store | None) -> Sweep:
    """`store` is the one to resume, which may hold data that cannot be drawn again."""
    job = file.job
    model = load_model(job, inputs)
    if not (job.model.checkpoint or job.has_landmarks):
        log.info("No checkpoint is loaded: the weights are those that %s returns.", job.model.call)
    recipe = space_recipe(job, model, inputs)
    scoring = load_scoring(job, model)
    sources = {
        name: Source(call, described(job.data[name])) for name, call in data_calls(job).items()
    }
    data = fixed_data(sources, store)
    objective = with_numerics(bind(model, data.splits, scoring)[0], job.numerics, job.batchnorm)
    fingerprints = common_fingerprints(job, file.folder) | sweep_fingerprints(
        job, objective, data, recipe
    )
    return Sweep(
        objective,
        data,
        fingerprints,
        partial(recipe.build, objective),
        partial(grid_over, job.grid),
        job.grid.tolerance,
        retries=job.execution.retries,
        job=file.as_json(),
        notes={"job": file.as_json(), "job_folder": str(file.folder)},
    )


def sweep_fingerprints(
    job: SweepJob, objective: Objective, data: Data, recipe: Recipe
) -> dict[str, str]:
    has_statistics = bool(batchnorm_layers(objective.model))
    batchnorm = [job.batchnorm, objective.batchnorm_split] if has_statistics else None
    return {
        "weights": digest(named_tensors(objective.model)),
        **data.fingerprints,
        "directions (space)": recipe.fingerprint,
        "axes (grid)": digest([axis.model_dump() for axis in job.grid.axes]),
        "numerics": digest([job.numerics.precision, batchnorm]),
    }


def common_fingerprints(job: Job, folder: Path) -> dict[str, str]:
    """Call this once the user's code has run, and has imported all that it needs."""
    measure = {"loss": job.loss, "measure": job.measure, "metrics": job.metrics}
    return {
        "model": digest([job.model.call, described(job.model.args)]),
        "measure (loss and metrics)": digest(described(measure)),
        **code_fingerprints(folder),
    }


def described(value: Any) -> Any:
    """Settings with each file's contents in place of its location."""
    if isinstance(value, Table):
        return described(value.model_dump())
    if isinstance(value, dict):
        return {key: described(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(described, value))
    if isinstance(value, str) and os.path.isfile(value):
        with open(value, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(value, str) and os.path.isabs(value) and os.path.isdir(value):
        return os.path.basename(value.rstrip("/"))
    return value if isinstance(value, int | float | None) else str(value)
