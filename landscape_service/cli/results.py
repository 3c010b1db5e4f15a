"""The commands that need only a store."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from landscape_service.cli import options


def describe_estimate(estimate: Mapping[str, Any]) -> str:
    return ""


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
    click.echo(f"Metrics: {', '.join(found.metrics)}")
    if found.writer:
        click.echo(f"Writer: {found.writer}")
    for hardware, choice in found.plans.items():
        click.echo(f"Path on {hardware}: {choice['path']} ({choice['reason']})")
    if found.estimate:
        click.echo(describe_estimate(found.estimate))


COMMANDS = [status]
