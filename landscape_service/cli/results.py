"""The commands that start from a store."""

import json
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from landscape_service.cli import options
from landscape_service.report.files import PICTURE_ENDINGS, require_ending
from landscape_service.report.status import describe_matrix, describe_status
from landscape_service.report.tables import (
    describe_findings,
    describe_point,
)

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@options.store
@options.as_json
def status(store: str, as_json: bool) -> None:
    """Say how far a sweep has come, how it is going, and what it has cost."""
    from landscape_service.api.status import MatrixStatus, status_of

    progress = status_of(store)
    if isinstance(progress, MatrixStatus):
        document = progress.as_json()
        text = describe_matrix(document)
    else:
        document, text = asdict(progress), describe_status(progress)
    click.echo(json.dumps(document, indent=2) if as_json else text)


def _open(store: str) -> "xr.Dataset":
    """Open a store, and print any warning as a plain line."""
    from landscape_service.store.reading import open_landscape

    with warnings.catch_warnings(record=True) as caught:
        dataset = open_landscape(store)
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    return dataset


def _parse_selection(
    _context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]
) -> dict[str, str]:
    """Turn each DIMENSION=LABEL into an entry of a dict."""
    parts = (word.partition("=") for word in words)
    return {dimension: label for dimension, _, label in parts}


def _parse_guides(
    context: click.Context, parameter: click.Parameter, words: tuple[str, ...]
) -> list[tuple[float, str]]:
    """Turn each VALUE[=LABEL] into a number and a label."""
    parts = (word.partition("=") for word in words)
    return [(click.FLOAT(value, parameter, context), label) for value, _, label in parts]


_metric = click.option("--metric", help="Such as test_accuracy. By default the first split's loss.")
_select = click.option(
    "--select",
    multiple=True,
    metavar="DIMENSION=LABEL",
    callback=_parse_selection,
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
    help="For planes. A page opens with it.",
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
@click.option(
    "--guide",
    "guides",
    multiple=True,
    metavar="VALUE[=LABEL]",
    callback=_parse_guides,
    help="A level line at this value.",
)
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

    datasets = [_open(store) for store in stores]
    save_plot(datasets if len(datasets) > 1 else datasets[0], output, **choices)
    click.echo(f"Wrote {output}")


@click.command()
@options.store
@_file
@_metric
@_select
def export(store: str, output: str, metric: str | None, select: dict[str, str]) -> None:
    """Write a store as .csv, .npz, .vts (ParaView) or .stl (printing)."""
    from landscape_service.report.exports import export

    note = export(_open(store), output, metric, select=select)
    click.echo(f"Wrote {output}. {note}".rstrip(". "))


@click.command()
@options.store
@click.option("--at", required=True, metavar="X[,Y]", help="A point, or `best`.")
@_file
@_metric
@_select
@options.job_dir
@options.address
@click.option("--overwrite", is_flag=True, help="Replace a file that `save` did not write.")
def save(
    store: str,
    output: str,
    at: str,
    metric: str | None,
    select: dict[str, str],
    job_dir: str | None,
    address: str | None,
    overwrite: bool,
) -> None:
    """Write the model's weights at a point, as .safetensors, .pt or a folder, and evaluate them."""
    from landscape_service.api.saving import save

    with options.results_only():
        saved = save(
            store,
            output,
            at,
            metric=metric,
            select=select,
            job_dir=job_dir,
            address=address,
            overwrite=overwrite,
        )
    where = ", ".join(f"{name} = {value:.10g}" for name, value in saved["at"].items())
    why = f", where {saved['metric']} is best" if where and saved["metric"] else ""
    click.echo(f"Wrote {output}, the weights at {where or 'the origin'}{why}. On that file:")
    click.echo(describe_point(saved["values"]))


COMMANDS = [status, analyze, plot, export, save]
