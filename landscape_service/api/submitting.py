"""Checks what can be checked of a job away from its cluster, and sends it there."""

import ast
import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from landscape_service.core.errors import JobError, as_job_error
from landscape_service.job.fetching import Inputs
from landscape_service.job.file import (
    JobFile,
    is_path_key,
    matrix_lists,
    parse_settings,
    read_any_job,
)
from landscape_service.store.urls import is_url
from landscape_service.workers.jobs_api import JobsClient, entry_point
from landscape_service.workers.staging import files_to_upload, staged


def submit(
    job: str, address: str, settings: Sequence[str], overwrite: bool, python: str
) -> tuple[JobsClient, str, str | None]:
    """Returns the cluster's client, the job's id there, and for a sweep the store's address."""
    changes = parse_settings(settings)
    command, file = read_any_job(job, changes)
    output = changes.get("output", file.job.output) or ""
    if (output or command != "ensemble") and not (
        output.startswith("s3://") or os.path.isabs(output)
    ):
        subject = f"The output '{output}'" if output else "The job names no output, and the default"
        raise JobError(
            f"{subject} would vanish with the job's temporary folder on the cluster. Give "
            "--output an s3:// URL or an absolute path on shared storage."
        )
    if overwrite and command == "ensemble":
        raise JobError("An ensemble's report is always written afresh. Remove --overwrite.")
    uploads = files_to_upload(file.folder)
    _require_files(file, set(uploads))
    arguments = [command, f"./{Path(job).name}", "--address", "auto", *["--overwrite"] * overwrite]
    for setting in settings:
        key, value = parse_settings([setting]).popitem()
        is_input = is_path_key(key) and key != "output" and value is not None
        arguments += [
            "--set",
            f"{key}={json.dumps(_uploaded(value, file.folder))}" if is_input else setting,
        ]
    jobs = JobsClient(address)
    with staged(file.folder, uploads) as folder:
        return (
            jobs,
            jobs.submit(folder, entry_point(arguments, python)),
            output if command == "run" else None,
        )


def _uploaded(path: Any, folder: Path) -> Any:
    """A path from the command line, as the cluster will find it."""
    if isinstance(path, list):
        return [_uploaded(each, folder) for each in path]
    if is_url(path):
        return path
    absolute = Path(path).expanduser().absolute()
    return str(absolute.relative_to(folder) if absolute.is_relative_to(folder) else absolute)


def _require_files(file: JobFile[Any], uploads: set[Path]) -> None:
    """Absolute paths, URLs and installed modules are the cluster's to find."""
    present = uploads.union(*(path.parents for path in uploads))
    lists = (values for key, values in matrix_lists(file.matrix).items() if is_path_key(key))
    varied = [p for values in lists for v in values for p in (v if isinstance(v, list) else [v])]
    for given in [*file.job.input_files, *varied]:
        if not (
            is_url(given) or os.path.isabs(given) or Inputs(file, file.folder).is_hub_id(given)
        ):
            matches = [
                os.path.normpath(file.folder / m) for m in glob.glob(given, root_dir=file.folder)
            ]
            if not matches or not present.issuperset(map(Path, matches)) or given.startswith(".."):
                raise JobError(
                    f"{given} is not among the files uploaded from {file.folder}. Put it there, "
                    "or name it by a URL or a shared absolute path."
                )
    for table in file.job.calls.values():
        source = file.folder / f"{table.call.partition(':')[0].replace('.', '/')}.py"
        if source in uploads:
            with as_job_error(f"Reading {source}"):
                ast.parse(source.read_bytes(), source)
