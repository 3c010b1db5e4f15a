"""`train` and `ensemble`."""

import json

import click

from landscape_service.cli import options
from landscape_service.report.tables import describe_ensemble


@click.command()
@options.job
@options.output
@options.address
@options.settings
@options.overwrite
def train(
    job: str, output: str | None, address: str | None, settings: list[str], overwrite: bool
) -> None:
    """Train a connecting curve, or collect a fast geometric ensemble. Running again resumes."""
    from landscape_service.api.running import changes
    from landscape_service.api.training import train
    from landscape_service.job.file import parse_settings

    changed = changes(parse_settings(settings), output, None)
    try:
        with options.results_only():
            folder = train(job, address=address, settings=changed, overwrite=overwrite)
    except KeyboardInterrupt:
        click.echo(
            "Interrupted. Run it again, without --overwrite, to go on from the last epoch.",
            err=True,
        )
        raise
    click.echo(f"Wrote {folder}")


@click.command()
@options.job
@options.address
@options.settings
@options.as_json
def ensemble(job: str, address: str | None, settings: list[str], as_json: bool) -> None:
    """Evaluate an ensemble of checkpoints, or of points on a curve."""
    from landscape_service.api.training import ensemble
    from landscape_service.job.file import parse_settings

    with options.results_only():
        report = ensemble(job, address=address, settings=parse_settings(settings))
    click.echo(json.dumps(report, indent=2) if as_json else describe_ensemble(report))


COMMANDS = [train, ensemble]
