"""The commands that start or make a sweep's job: `init`, `run`, `resume`, `check` and `submit`."""

import itertools
import json
import math
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from landscape_service.cli import options
from landscape_service.console.units import duration, size
from landscape_service.core.errors import AnotherJob
from landscape_service.report.tables import describe_outcome

if TYPE_CHECKING:
    from landscape_service.job.file import JobFile
    from landscape_service.job.schema import SweepJob
    from landscape_service.sweeps.footprint import Footprint
    from landscape_service.sweeps.forecast import Forecast

_Line = tuple[str, str]
"""A label and its text, in what `check` prints."""


def read_sweep(
    job: str, settings: list[str], output: str | None, workers: int | None
) -> "JobFile[SweepJob]":
    """Read a sweep's job file, with the command line's changes."""
    from landscape_service.api.running import changes
    from landscape_service.job.file import parse_settings, read_job
    from landscape_service.job.schema import SweepJob

    return read_job(job, SweepJob, changes(parse_settings(settings), output, workers))


@click.command()
@click.argument("model")
@click.argument("data", type=Path)
@click.option("-o", "--output", "job", type=Path, default="job.toml", help="The job file to write.")
def init(model: str, data: Path, job: Path) -> None:
    """Write a job for a Hugging Face MODEL, which is an id or a saved folder.

    For a causal language model, DATA is a text file, or a CSV or JSONL file with the columns
    `prompt` and `answer`. For an image classifier, it is a folder with a folder for each class.
    """
    from landscape_service.api.starting import init

    with options.results_only():
        init(model, data, job)
    click.echo(f"Wrote {job}. Run it with:\n  landscape run {shlex.quote(str(job))}")


@click.command()
@options.job
@options.output
@options.workers
@options.address
@options.inline
@options.settings
@options.overwrite
@options.reuse
def run(
    job: str,
    output: str | None,
    workers: int | None,
    address: str | None,
    inline: bool,
    settings: list[str],
    overwrite: bool,
    reuse: str | None,
) -> None:
    """Run a job, or continue it if its store exists."""
    file = read_sweep(job, settings, output, workers)
    try:
        _run(file, address, inline, overwrite, reuse)
    except AnotherJob as error:
        if not error.is_reusable:
            raise
        words = ["landscape", "run", job, *(word for each in settings for word in ("--set", each))]
        words += ["--workers", str(workers)] if workers else []
        words += ["--address", address] if address else []
        words += ["--inline"] if inline else []
        command = _reuse_command(words, file.output())
        raise AnotherJob(f"{error}\nOr keep what it holds, in a new store:\n  {command}") from None


def _reuse_command(words: list[str], output: str) -> str:
    """The command that makes a new store beside `output`, and reuses that one."""
    from landscape_service.job.submission import Submission
    from landscape_service.store.location import Location

    submission = Submission.current()
    stem = re.sub(r"(-v\d+)?(\.zarr)?/*$", "", output, count=1)
    names = (f"{stem}-v{number}.zarr" for number in itertools.count(2))
    free = next(name for name in names if not Location(name).names())
    return shlex.join(
        [*(submission.command if submission else words), "--output", free, "--reuse", output]
    )


@click.command()
@options.store
@options.job_dir
@options.workers
@options.address
@options.inline
@options.settings
@options.reuse
def resume(
    store: str,
    job_dir: str | None,
    workers: int | None,
    address: str | None,
    inline: bool,
    settings: list[str],
    reuse: str | None,
) -> None:
    """Continue the job that is recorded in a store."""
    from landscape_service.api.running import changes, recorded_job
    from landscape_service.job.file import parse_settings

    file = recorded_job(store, job_dir, changes(parse_settings(settings), None, workers))
    _run(file, address, inline, reuse=reuse)


def _run(
    file: "JobFile[SweepJob]",
    address: str | None,
    inline: bool,
    overwrite: bool = False,
    reuse: str | None = None,
) -> None:
    """Run a job, and then print its outcome, or how to continue it if it was interrupted."""
    from landscape_service.api.running import run_file
    from landscape_service.api.status import MatrixStatus, status_of
    from landscape_service.store.location import Location
    from landscape_service.store.metadata import ROOT

    location = Location(file.output())
    quoted = shlex.quote(location.address)
    try:
        with options.results_only():
            run_file(file, address, inline, overwrite, reuse=reuse)
    except KeyboardInterrupt:
        command = f"landscape resume {quoted}"
        if address:
            command += f" --address {shlex.quote(address)}"
        elif inline:
            command += " --inline"
        if reuse:
            command += f" --reuse {shlex.quote(reuse)}"
        if location.read(ROOT):
            advice = f"Finished points are stored. Continue with:\n  {command}"
        else:
            advice = "Nothing was stored yet."
        click.echo(f"Interrupted. {advice}", err=True)
        raise
    status = status_of(location.address)
    if isinstance(status, MatrixStatus):
        click.echo(f"Completed {status.complete:,} member(s). Stored in {location}")
    else:
        click.echo(
            f"Measured {status.evaluated:,} of {status.points:,} points. Stored in {location}"
        )
        for text in describe_outcome(status):
            click.echo(text)
    click.echo(f"Plot it with:\n  landscape plot {quoted} -o landscape.png")


@click.command()
@options.job
@options.output
@options.workers
@options.address
@options.settings
@options.reuse
def check(
    job: str,
    output: str | None,
    workers: int | None,
    address: str | None,
    settings: list[str],
    reuse: str | None,
) -> None:
    """Validate a job, evaluate its origin, and forecast time and memory. Writes nothing."""
    file = read_sweep(job, settings, output, workers)
    from landscape_service.api.checking import check_file, first_member
    from landscape_service.store.location import Location
    from landscape_service.store.older import older_stores
    from landscape_service.sweeps.forecast import Forecast

    older = older_stores(reuse, Location(file.output()))
    file, members = first_member(file)
    with options.results_only():
        result = check_file(file, address, older)
    lines: list[_Line] = []
    if members:
        counts = f"{members.size:,} members, {members.left:,} to do"
        lines.append(("Matrix", f"{counts}. Below: {members.first}"))
    if isinstance(result, Forecast):
        lines += _job_lines(file.job, result)
        lines += zip(("Reuse", "Or"), result.reuse, strict=False)
        lines += _speed_lines(file.job, result, is_remote=bool(address))
        if members:
            total = duration(result.total_seconds(members.left))
            lines.append(("In all", f"{total} for the matrix"))
        lines += _memory_lines(result.footprint)
        lines += [("Note", warning) for warning in result.warnings]
    else:
        lines += _memory_lines(result)
        lines.append(("Note", "On the meta device, only memory can be forecast."))
    for label, text in lines:
        click.echo(f"{label:<9}{text}")


def _job_lines(job: "SweepJob", forecast: "Forecast") -> list[_Line]:
    """Describe the model, the data, the space, and the values at the origin."""
    grid, space = forecast.grid, forecast.space
    moving = f"{forecast.moving_weights:,} of {forecast.weights:,} weights move"
    lines = [("Model", f"{job.model.call}: {moving}")]
    lines += [("Data", f"{split}: {reading}") for split, reading in forecast.data.items()]
    lines += [("Metric", f"{name}: {how}") for name, how in forecast.metrics.items()]
    noun = "points" if grid.size > 1 else "point"
    lines.append(("Space", f"{space.kind}, {grid.size:,} {noun}"))
    for name, axis, label in zip(grid.dimensions, grid.axes, space.labels, strict=True):
        span = f"{axis.min:g} to {axis.max:g} in {axis.points:,} points"
        lines.append((f"  {name}", f"{span}: {label}"))
    for name, value in forecast.origin.items():
        remark = "" if math.isfinite(value) else " (not finite)"
        lines.append(("Origin", f"{name} = {value:.6g}{remark}"))
    return lines


def _speed_lines(job: "SweepJob", forecast: "Forecast", is_remote: bool) -> list[_Line]:
    """Describe the chosen path, and the time for a point and for the sweep."""
    unit = "passes" if job.grid.tolerance else "points"
    work = f"{forecast.points_left:,} {unit} on {forecast.workers} worker(s)"
    where = "there" if is_remote else "here"
    return [
        ("Path", f"{forecast.choice.plan} ({forecast.choice.reason})"),
        ("Speed", f"{duration(forecast.seconds_per_point)} a point on {forecast.device}"),
        ("Forecast", f"{duration(forecast.seconds)} for {work} {where}"),
    ]


def _memory_lines(footprint: "Footprint") -> list[_Line]:
    """Describe the memory of each process, and the size of the store."""
    activations = "unknown" if footprint.activations is None else size(footprint.activations)
    parts = (
        f"weights {size(footprint.weights)} and activations {activations}, on its GPU if it has "
        "one; the rest is Python, and room for the largest tensor"
    )
    lines = [
        ("Driver", f"about {size(footprint.driver)} of memory"),
        ("Worker", f"about {size(footprint.worker)} each: {parts}"),
    ]
    if footprint.eigenvectors is not None:
        hessian = "on top of that, the gradient's graph on each worker"
        if footprint.eigenvectors:
            vectors = size(footprint.eigenvectors)
            hessian += f", and {vectors} of vectors there, or in the driver if they share a point"
        lines.append(("Hessian", hessian))
    shared = size(footprint.node)
    lines.append(("Node", f"about {shared} that its workers share, in memory or temporary files"))
    lines.append(("Store", f"up to {size(footprint.store)}"))
    return lines


@click.command()
@options.job
@click.option("--address", required=True, metavar="URL", help="The cluster's dashboard.")
@options.output
@options.workers
@options.settings
@options.overwrite
@options.reuse
@click.option("--detach", is_flag=True, help="Return once the job is under way, or after 30 s.")
@click.option("--python", default="python", show_default=True, help="The cluster's interpreter.")
@click.pass_context
def submit(
    context: click.Context,
    job: str,
    address: str,
    output: str | None,
    workers: int | None,
    settings: list[str],
    overwrite: bool,
    reuse: str | None,
    detach: bool,
    python: str,
) -> None:
    """Run any job on a cluster through the Ray Jobs API. Submitting again resumes it."""
    from landscape_service.api.running import changes
    from landscape_service.api.submitting import resubmit_command, submit

    flags = changes({}, output, workers)
    settings = [*settings, *(f"{key}={json.dumps(value)}" for key, value in flags.items())]
    jobs, name, store = submit(job, address, settings, overwrite, python, reuse)
    there = ["--address", jobs.address]
    resubmit = resubmit_command(job, jobs.address, settings, python)
    resubmit += ["--reuse", reuse] if reuse else []
    hints = {
        "Follow": ["ray", "job", "logs", "--follow", name, *there],
        "Stop": ["ray", "job", "stop", name, *there],
        "Resume": resubmit,
    }
    if store:
        hints["Status"] = ["landscape", "status", store]
    click.echo(f"Submitted {name}. It goes on if you leave.")
    for purpose, words in hints.items():
        click.echo(f"  {purpose + ':':<8}{shlex.join(words)}")
    if not detach or jobs.ends_at_once(name):
        context.exit(jobs.follow(name, lambda lines: click.echo(lines, err=True, nl=False)))


COMMANDS = [init, run, resume, check, submit]
