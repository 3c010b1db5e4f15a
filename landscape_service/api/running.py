"""Running and resuming job files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landscape_service.api.executors import executor_for
from landscape_service.console.signals import interruptible
from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution
from landscape_service.job.file import JobFile, read_job, validated, with_changes
from landscape_service.job.schema import SweepJob
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.store.writable import require_ours

if TYPE_CHECKING:
    import xarray as xr

Place = str | os.PathLike[str]


def run(
    job: Place,
    *,
    output: Place | None = None,
    workers: int | None = None,
    address: str | None = None,
    inline: bool = False,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> "xr.Dataset":
    """Run a job file, or continue it if its store exists, and return the result.

    `settings` changes keys of the file, as in `{"grid.x.points": 101}`. Workers run on the Ray
    cluster at `address`, else on the one this process has joined, else on an embedded one.
    """
    from landscape_service.store.reading import open_landscape

    file = read_job(job, SweepJob, changes(settings or {}, output, workers))
    return open_landscape(run_file(file, address, inline, overwrite).address)


def changes(
    settings: Mapping[str, Any], output: Place | None, workers: int | None
) -> dict[str, Any]:
    flags = {"output": output, "execution.workers": workers}
    return {**settings, **{key: value for key, value in flags.items() if value is not None}}


def run_file(
    file: JobFile[SweepJob], address: str | None, inline: bool, overwrite: bool
) -> Location:
    location = Location(file.output())
    require_ours(location)
    store = None if overwrite else Store.find(location)
    is_complete = store is not None and store.status().state == "complete"
    execution = Execution(**file.job.execution.model_dump())
    with (
        interruptible(),
        executor_for(execution, address, inline, file.folder, not is_complete) as executor,
    ):
        # Imported here, so that torch loads while the cluster starts.
        from landscape_service.job.loading import opened
        from landscape_service.job.sweeps import load_sweep
        from landscape_service.sweeps.sweep import run_sweep

        with opened(file) as inputs:
            run_sweep(load_sweep(file, inputs, store), location, executor, overwrite)
    return location


def recorded_job(
    path: Place, folder: Place | None, settings: Mapping[str, Any]
) -> JobFile[SweepJob]:
    """The job that last ran on a store, with that store as its output."""
    store = Store.open(path)
    document = store.state.get("job") or store.header.job
    if document is None:
        raise JobError(
            f"{store.location} was made by sweep(), from live objects. Call sweep() again to "
            "resume it."
        )
    home = Path(folder or store.state.get("job_folder", "")).expanduser()
    if not (folder or home.is_absolute()) or not home.is_dir():
        raise JobError(
            f"The job's folder {home} is not there. Name it with --job-dir, or, for a submitted "
            "job, submit it again."
        )
    document = with_changes(document, {**settings, "output": store.location.address})
    return JobFile(
        validated(document, SweepJob, f"the job in {store.location}"), home.resolve(), "job"
    )
