"""Checks what can be checked of a job away from its cluster, and sends it there."""

import ast
import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.job.fetching import Inputs
from landscape_service.job.file import (
    JobFile,
    Kind,
    is_path_key,
    matrix_lists,
    parse_settings,
    read_any_job,
)
from landscape_service.job.patterns import as_glob
from landscape_service.job.submission import Submission, git_commit
from landscape_service.store.urls import is_url, require_no_secret
from landscape_service.workers.jobs_api import JobsClient, entry_point, new_job_id
from landscape_service.workers.staging import files_to_upload, staged


def submit(
    job: str,
    address: str,
    settings: Sequence[str],
    overwrite: bool,
    python: str,
    reuse: str | None = None,
) -> tuple[JobsClient, str, str | None]:
    """Send a job and its folder to a cluster.

    Returns the cluster's client, the job's id there, and for a sweep the store's address.
    """
    changes = parse_settings(settings)
    command, file = read_any_job(job, changes)
    output = changes.get("output", file.job.output) or ""
    if output or command != "ensemble":
        _require_lasting(output)
    if overwrite and command == "ensemble":
        raise JobError("An ensemble's report is always written afresh. Remove --overwrite.")
    uploads = files_to_upload(file.folder)
    _require_uploaded_inputs(file, set(uploads))
    _require_valid_syntax(file, set(uploads))
    arguments = [command, f"./{Path(job).name}", "--address", "auto"]
    if overwrite:
        arguments.append("--overwrite")
    if reuse:
        _require_shared(reuse, command)
        arguments += ["--reuse", reuse]
    for setting in settings:
        arguments += ["--set", _setting_on_cluster(setting, file.folder)]
    jobs = JobsClient(address)
    kept = [setting for setting in settings if "output" not in parse_settings([setting])]
    again = resubmit_command(job, jobs.address, kept, python)
    submission = Submission(new_job_id(), str(file.folder), git_commit(file.folder), again)
    with staged(file.folder, uploads) as folder:
        jobs.submit(
            submission.id, folder, entry_point(arguments, python, submission.as_environment())
        )
    return jobs, submission.id, output if command == "run" else None


def resubmit_command(job: str, address: str, settings: Sequence[str], python: str) -> list[str]:
    """The words that submit a job again."""
    words = ["landscape", "submit", job, "--address", address]
    for setting in settings:
        words += ["--set", setting]
    return words if python == "python" else [*words, "--python", python]


def _require_shared(reuse: str, command: str) -> None:
    """Refuse a store to reuse that the cluster could not find."""
    if command != "run":
        raise JobError("Only a sweep can reuse a store. Remove --reuse.")
    if not reuse.startswith(("s3://", "/")):
        raise JobError(
            f"Stores are not uploaded, so the cluster would not find {reuse}. Give --reuse an "
            "s3:// URL or an absolute path on shared storage."
        )
    require_no_secret(reuse)


def _require_lasting(output: str) -> None:
    """Refuse an output that would lie in the job's temporary folder on the cluster."""
    if output.startswith("s3://") or output.startswith("/"):
        return
    subject = f"The output '{output}'" if output else "The job names no output, and the default"
    raise JobError(
        f"{subject} would vanish with the job's temporary folder on the cluster. Give "
        "--output an s3:// URL or an absolute path on shared storage."
    )


def _setting_on_cluster(setting: str, folder: Path) -> str:
    """A KEY=VALUE from the command line, with any input's path as the cluster will find it."""
    key, value = parse_settings([setting]).popitem()
    is_input = is_path_key(key) and key != "output" and value is not None
    return f"{key}={json.dumps(_uploaded(value, folder))}" if is_input else setting


def _uploaded(path: Json, folder: Path) -> Json:
    """A path from the command line, as the cluster will find it."""
    if isinstance(path, list):
        return [_uploaded(each, folder) for each in path]
    if is_url(path):
        return path
    absolute = Path(path).expanduser().absolute()
    return (
        absolute.relative_to(folder) if absolute.is_relative_to(folder) else absolute
    ).as_posix()


def _input_paths(file: JobFile[Kind]) -> list[str]:
    """The files that a job names, with those of every member of its matrix."""
    paths = list(file.job.input_files)
    for key, values in matrix_lists(file.matrix).items():
        if is_path_key(key):
            for value in values:
                paths += value if isinstance(value, list) else [value]
    return paths


def _require_uploaded_inputs(file: JobFile[Kind], uploads: set[Path]) -> None:
    """Refuse an input that is not uploaded. Absolute paths, URLs and Hub ids need not be."""
    present = uploads.union(*(path.parents for path in uploads))
    inputs = Inputs(file, file.folder)
    for given in _input_paths(file):
        if is_url(given) or given.startswith("/") or inputs.is_hub_id(given):
            continue
        matches = glob.glob(given, root_dir=file.folder) or glob.glob(
            as_glob(given), root_dir=file.folder
        )
        paths = {Path(os.path.normpath(file.folder / match)) for match in matches}
        if not paths or not paths <= present or given.startswith(".."):
            raise JobError(
                f"{given} is not among the files uploaded from {file.folder}. Put it there, "
                "or name it by a URL or a shared absolute path."
            )


def _require_valid_syntax(file: JobFile[Kind], uploads: set[Path]) -> None:
    """Parse each uploaded module that the job calls. Installed ones are the cluster's to find."""
    for table in file.job.calls.values():
        module = table.call.partition(":")[0]
        source = file.folder / f"{module.replace('.', '/')}.py"
        if source in uploads:
            with as_job_error(f"Reading {source}"):
                ast.parse(source.read_bytes(), source)
