"""The commands that start from a store."""

import json
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from landscape_service.cli import options
from landscape_service.report.files import PICTURE_ENDINGS, require_ending
from landscape_service.report.tables import (
    describe_findings,
    describe_matrix,
    describe_outcome,
    describe_point,
)

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@options.store
@options.as_json
def status(store: str, as_json: bool) -> None:
    """Say how far a sweep has come."""
    from landscape_service.api.status import MatrixStatus, status_of

    if isinstance(found := status_of(store), MatrixStatus):
        click.echo(
            json.dumps(found.as_json(), indent=2) if as_json else describe_matrix(found.as_json())
        )
        return
    if as_json:
        click.echo(json.dumps(asdict(found), indent=2))
        return
    click.echo(
        f"{found.state}: {found.evaluated:,} of {found.points:,} points measured "
        f"({found.evaluated / found.points:.2%} of {' x '.join(map(str, found.shape)) or 1})"
    )
    if found.passes is not None:
        beside = ", beside the directions" if "eigenvalues" in found.facts else ""
        click.echo(f"Cost: {found.passes:,.0f} passes over the data{beside}")
    click.echo(f"Metrics: {', '.join(found.metrics)}")
    if found.writer:
        click.echo(f"Writer: {found.writer}")
    for hardware, choice in found.plans.items():
        click.echo(f"Path on {hardware}: {choice['path']} ({choice['reason']})")
    if errors := [f"{error:.2g} in {name}" for name, error in found.tf32_errors.items()]:
        click.echo(f"TF32 was used. Its largest measured relative error: {', '.join(errors)}")
    for text in describe_outcome(found):
        click.echo(text)


def _open(store: str) -> "xr.Dataset":
    from landscape_service.store.reading import open_landscape

    with warnings.catch_warnings(record=True) as caught:
        dataset = open_landscape(store)
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    return dataset


_metric = click.option("--metric", help="Such as test_accuracy. By default the first split's loss.")
_select = click.option(
    "--select",
    multiple=True,
    metavar="DIMENSION=LABEL",
    callback=lambda _, __, given: dict(each.partition("=")[::2] for each in given),
    help="Of a matrix, only this.",
)
_file = click.option(
    "-o", "--output", required=True, metavar="FILE", help="Its ending chooses the format."
)


@click.command()
@options.store
@_metric
@click.option(
    "--rise", default=0.1, show_default=True, help="How far above the centre its basin reaches."
)
@_select
@options.as_json
def analyze(
    store: str, metric: str | None, rise: float, select: dict[str, str], as_json: bool
) -> None:
    """Find minima, test convexity, and measure barriers."""
    from landscape_service.analysis.findings import analyze

    findings = analyze(_open(store), metric, rise, select=select)
    click.echo(json.dumps(findings, indent=2) if as_json else describe_findings(findings))


@click.command()
@click.argument("stores", metavar="STORE...", nargs=-1, required=True)
@_file
@_metric
@click.option(
    "--kind",
    type=click.Choice(["contour", "heatmap", "surface"]),
    default="contour",
    help="For planes.",
)
@click.option("--scale", type=click.Choice(["auto", "linear", "log"]), default="auto")
@click.option("--vmin", type=float, help="The lowest value shown.")
@click.option("--vmax", type=float, help="The highest value shown.")
@click.option("--levels", default=20, show_default=True, help="About how many contour levels.")
@click.option("--cmap", default="viridis", show_default=True, help="A colour map of matplotlib.")
@click.option("--columns", type=int, help="Of panels.")
@click.option("--relative", is_flag=True, help="Subtract the value at the centre.")
@_select
@click.option("--mean", multiple=True, metavar="DIMENSION", help="Of a matrix, average this.")
@click.option(
    "--along", metavar="DIMENSION", help="What a .gif, or a plot with no grid, runs through."
)
@click.option("--label", "labels", multiple=True, help="Once for each panel or colour, in order.")
@click.option("--guide", "guides", type=float, multiple=True, help="A level line at this value.")
@click.option("--xlabel")
@click.option("--ylabel")
@click.option("--title")
@click.option("--size", type=(float, float), metavar="WIDTH HEIGHT", help="In inches.")
@click.option("--marks/--no-marks", default=True, help="Checkpoints, paths and minima.")
@click.option("--show-measured", is_flag=True, help="Dot the measured points.")
@click.option("--measured-only", is_flag=True, help="Leave points that are not measured blank.")
def plot(stores: list[str], output: str, **choices: Any) -> None:
    """Draw stores as .png, .pdf or .svg, as an interactive .html page, or as a .gif film."""
    require_ending(output, PICTURE_ENDINGS)
    from landscape_service.report.pictures import save_plot

    save_plot(list(map(_open, stores)) if stores[1:] else _open(stores[0]), output, **choices)
    click.echo(f"Wrote {output}")


@click.command()
@options.store
@_file
@_metric
@_select
def export(store: str, output: str, metric: str | None, select: dict[str, str]) -> None:
    """Write a store as .csv, .npz, .vts (ParaView) or .stl (printing)."""
    from landscape_service.report.exports import export

    click.echo(
        f"Wrote {output}. {export(_open(store), output, metric, select=select)}".rstrip(". ")
    )


@click.command()
@options.store
@click.option("--at", required=True, metavar="X[,Y]", help="A point, or `best`.")
@_file
@_metric
@_select
@options.job_dir
@options.address
@click.option("--overwrite", is_flag=True, help="Replace a file that `save` did not write.")
def save(store: str, output: str, at: str, **how: Any) -> None:
    """Write the model's weights at a point, as .safetensors or .pt, and evaluate them."""
    from landscape_service.api.saving import save

    with options.results_only():
        found = save(store, output, at, **how)
    where = ", ".join(f"{name} = {value:.10g}" for name, value in found["at"].items())
    why = f", where {found['metric']} is best" if where and found["metric"] else ""
    click.echo(f"Wrote {output}, the weights at {where or 'the origin'}{why}. On that file:")
    click.echo(describe_point(found["values"]))


COMMANDS = [status, analyze, plot, export, save]
