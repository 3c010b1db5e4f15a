"""The commands that need only a store."""

import json
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from landscape_service.cli import options
from landscape_service.report.files import require_ending
from landscape_service.report.tables import describe_estimate, describe_findings

if TYPE_CHECKING:
    import xarray as xr


@click.command()
@options.store
@options.as_json
def status(store: str, as_json: bool) -> None:
    """Say how far a sweep has come."""
    from landscape_service.store.store import Store

    found = Store.open(store).status()
    if as_json:
        click.echo(json.dumps(asdict(found), indent=2))
        return
    click.echo(
        f"{found.state}: {found.evaluated:,} of {found.points:,} points measured "
        f"({found.evaluated / found.points:.2%} of {' x '.join(map(str, found.shape))})"
    )
    click.echo(f"Cost: {found.passes:,.0f} passes over the data")
    click.echo(f"Metrics: {', '.join(found.metrics)}")
    if found.writer:
        click.echo(f"Writer: {found.writer}")
    for hardware, choice in found.plans.items():
        click.echo(f"Path on {hardware}: {choice['path']} ({choice['reason']})")
    if found.estimate:
        click.echo(describe_estimate(found.estimate))


def _open(store: str) -> "xr.Dataset":
    from landscape_service.store.reading import open_landscape

    with warnings.catch_warnings(record=True) as caught:
        dataset = open_landscape(store)
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    return dataset


_metric = click.option("--metric", help="Such as test_accuracy. By default the first split's loss.")
_file = click.option(
    "-o", "--output", required=True, metavar="FILE", help="Its ending chooses the format."
)


@click.command()
@options.store
@_metric
@click.option(
    "--rise", default=0.1, show_default=True, help="How far above the centre its basin reaches."
)
@options.as_json
def analyze(store: str, metric: str | None, rise: float, as_json: bool) -> None:
    """Find minima, test convexity, and measure barriers."""
    from landscape_service.analysis.findings import analyze

    findings = analyze(_open(store), metric, rise)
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
@click.option("--title")
@click.option("--size", type=(float, float), metavar="WIDTH HEIGHT", help="In inches.")
@click.option("--marks/--no-marks", default=True, help="Checkpoints, paths and minima.")
@click.option("--show-measured", is_flag=True, help="Dot the measured points.")
@click.option("--measured-only", is_flag=True, help="Leave points that are not measured blank.")
def plot(stores: list[str], output: str, **choices: Any) -> None:
    """Draw stores as .png, .pdf, .svg or an interactive .html page."""
    ending = require_ending(output, (".png", ".pdf", ".svg", ".html"))
    datasets = list(map(_open, stores))
    if ending == ".html":
        from landscape_service.report.page import write_page

        write_page(
            datasets,
            output,
            **{k: choices[k] for k in ("metric", "scale", "vmin", "vmax", "title")},
        )
    else:
        from landscape_service.report.figures import plot, save

        save(plot(datasets, **choices), output)
    click.echo(f"Wrote {output}")


@click.command()
@options.store
@_file
@_metric
def export(store: str, output: str, metric: str | None) -> None:
    """Write a store as .csv, .npz, .vts (ParaView) or .stl (printing)."""
    from landscape_service.report.exports import export

    click.echo(f"Wrote {output}. {export(_open(store), output, metric)}".rstrip(". "))


COMMANDS = [status, analyze, plot, export]
