"""`run`, `resume` and `check`."""

import json
import math
import shlex
from typing import TYPE_CHECKING, Any

import click

from landscape_service.cli import options
from landscape_service.console.units import duration, size
from landscape_service.report.tables import describe_outcome

if TYPE_CHECKING:
    from landscape_service.job.file import JobFile
    from landscape_service.job.schema import SweepJob
    from landscape_service.sweeps.footprint import Footprint


def read_sweep(
    job: str, settings: list[str], output: str | None, workers: int | None
) -> "JobFile[SweepJob]":
    from landscape_service.api.running import changes
    from landscape_service.job.file import parse_settings, read_job
    from landscape_service.job.schema import SweepJob

    return read_job(job, SweepJob, changes(parse_settings(settings), output, workers))


@click.command()
@options.job
@options.output
@options.workers
@options.address
@options.inline
@options.settings
@options.overwrite
def run(job: str, output: str | None, workers: int | None, settings: list[str], **how: Any) -> None:
    """Run a job, or continue it if its store exists."""
    _run(read_sweep(job, settings, output, workers), **how)


@click.command()
@options.store
@options.job_dir
@options.workers
@options.address
@options.inline
@options.settings
def resume(
    store: str, job_dir: str | None, workers: int | None, settings: list[str], **how: Any
) -> None:
    """Continue the job that is recorded in a store."""
    from landscape_service.api.running import changes, recorded_job
    from landscape_service.job.file import parse_settings

    _run(recorded_job(store, job_dir, changes(parse_settings(settings), None, workers)), **how)


def _run(
    file: "JobFile[SweepJob]", address: str | None, inline: bool, overwrite: bool = False
) -> None:
    from landscape_service.api.running import run_file
    from landscape_service.api.status import MatrixStatus, status_of
    from landscape_service.store.location import Location
    from landscape_service.store.metadata import ROOT

    location = Location(file.output())
    quoted = shlex.quote(location.address)
    try:
        with options.results_only():
            run_file(file, address, inline, overwrite)
    except KeyboardInterrupt:
        flags = f" --address {shlex.quote(address)}" if address else " --inline" * inline
        advice = f"Finished points are stored. Continue with:\n  landscape resume {quoted}{flags}"
        click.echo(
            f"Interrupted. {advice if location.read(ROOT) else 'Nothing was stored yet.'}",
            err=True,
        )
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
def check(
    job: str, output: str | None, workers: int | None, address: str | None, settings: list[str]
) -> None:
    """Validate a job, evaluate its origin, and forecast time and memory. Writes nothing."""
    file = read_sweep(job, settings, output, workers)
    from landscape_service.api.checking import check_file, first_member
    from landscape_service.sweeps.forecast import Forecast

    file, members = first_member(file)
    with options.results_only():
        found = check_file(file, address)
    if members:
        _echo(
            [
                (
                    "Matrix",
                    f"{members.size:,} members, {members.left:,} to do. Below: {members.first}",
                )
            ]
        )
    if not isinstance(found, Forecast):
        _echo([*_sizes(found), ("Note", "On the meta device, only memory can be forecast.")])
        return
    grid, unit = found.grid, "passes" if file.job.grid.tolerance else "points"
    lines = [
        (
            "Model",
            f"{file.job.model.call}: {found.moving_weights:,} of {found.weights:,} weights move",
        ),
        *(("Data", f"{split}: {reading}") for split, reading in found.data.items()),
        *(("Metric", f"{name}: {how}") for name, how in found.metrics.items()),
        ("Space", f"{found.space.kind}, {grid.size:,} point{'s' * (grid.size > 1)}"),
        *(
            (f"  {name}", f"{axis.min:g} to {axis.max:g} in {axis.points:,} points: {label}")
            for name, axis, label in zip(
                grid.dimensions, grid.axes, found.space.labels, strict=True
            )
        ),
        *(
            ("Origin", f"{name} = {value:.6g}" + ("" if math.isfinite(value) else " (not finite)"))
            for name, value in found.origin.items()
        ),
        ("Path", f"{found.choice.plan} ({found.choice.reason})"),
        ("Speed", f"{duration(found.seconds_per_point)} a point on {found.device}"),
        (
            "Forecast",
            f"{duration(found.seconds)} for {found.points_left:,} {unit} on {found.workers} "
            f"worker(s) {'there' if address else 'here'}",
        ),
        *(
            [("In all", f"{duration(found.total_seconds(members.left))} for the matrix")]
            if members
            else []
        ),
        *_sizes(found.footprint),
        *(("Note", warning) for warning in found.warnings),
    ]
    _echo(lines)


def _echo(lines: list[tuple[str, str]]) -> None:
    for label, text in lines:
        click.echo(f"{label:<9}{text}")


def _sizes(found: "Footprint") -> list[tuple[str, str]]:
    activations = "unknown" if found.activations is None else size(found.activations)
    parts = (
        f"weights {size(found.weights)} and activations {activations}, on its GPU if it has one; "
        "the rest is Python, and room for the largest tensor"
    )
    curved = "the gradient's graph on each worker" + (
        f", and {size(found.eigenvectors)} of vectors there, or in the driver if they share a point"
        if found.eigenvectors
        else ""
    )
    return [
        ("Driver", f"about {size(found.driver)} of memory"),
        ("Worker", f"about {size(found.worker)} each: {parts}"),
        *([] if found.eigenvectors is None else [("Hessian", f"on top of that, {curved}")]),
        ("Node", f"about {size(found.node)} that its workers share, in memory or temporary files"),
        ("Store", f"up to {size(found.store)}"),
    ]


@click.command()
@options.job
@click.option("--address", required=True, metavar="URL", help="The cluster's dashboard.")
@options.output
@options.workers
@options.settings
@options.overwrite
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
    detach: bool,
    python: str,
) -> None:
    """Run any job on a cluster through the Ray Jobs API. Submitting again resumes it."""
    from landscape_service.api.running import changes
    from landscape_service.api.submitting import submit

    flags = changes({}, output, workers)
    settings = [*settings, *(f"{key}={json.dumps(value)}" for key, value in flags.items())]
    jobs, name, store = submit(job, address, settings, overwrite, python)
    there = ["--address", jobs.address]
    again = [job, *there, *(word for setting in settings for word in ("--set", setting))]
    hints = {
        "Follow": ["ray", "job", "logs", "--follow", name, *there],
        "Stop": ["ray", "job", "stop", name, *there],
        "Resume": ["landscape", "submit", *again, *(["--python", python] * (python != "python"))],
    } | ({"Status": ["landscape", "status", store]} if store else {})
    click.echo(f"Submitted {name}. It goes on if you leave.")
    for purpose, words in hints.items():
        click.echo(f"  {purpose + ':':<8}{shlex.join(words)}")
    if not detach or jobs.ends_at_once(name):
        context.exit(jobs.follow(name, lambda lines: click.echo(lines, err=True, nl=False)))


COMMANDS = [run, resume, check, submit]
