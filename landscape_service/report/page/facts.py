"""What the page says in words: how a result was made, and how to save one of its points."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import DERIVED, space_of
from landscape_service.analysis.points import GRIDLESS_KINDS
from landscape_service.analysis.surface import MetricSource
from landscape_service.core.aliases import Json
from landscape_service.core.provenance import OUTDATED
from landscape_service.report.tables import point_rows
from landscape_service.store.urls import is_url

_HIDDEN_FACTS = ("gram", "ticks", "report", "search")
_POINT_FILE = "point.safetensors"


def facts_of(datasets: Sequence[xr.Dataset]) -> dict[str, str]:
    """The facts that hold for all these results. Unknown facts are left out."""
    first, *others = map(_facts, datasets)
    return {
        key: text
        for key, text in first.items()
        if text and all(other.get(key) == text for other in others)
    }


def _facts(dataset: xr.Dataset) -> dict[str, str | None]:
    space = space_of(dataset)
    job = json.loads(dataset.attrs.get("job", "{}")) or {}
    model = job.get("model", {})
    loss = job.get("loss") or job.get("measure") or {}
    splits = job.get("data", {})
    versions = json.loads(dataset.attrs.get("versions", "{}"))
    facts: dict[str, str | None] = {
        name: f"{_text(value)} ({note})" if note else _text(value)
        for name, value, note in point_rows(space.facts.get("report", {}))
    }
    facts |= {
        "model": model.get("call"),
        "checkpoint": PurePath(model.get("checkpoint") or "").name,
        "data": ", ".join(f"{name}: {table['call']}" for name, table in splits.items()),
        "loss": loss.get("call"),
    }
    facts |= {
        key.replace("_", " "): _text(value)
        for key, value in space.facts.items()
        if key not in _HIDDEN_FACTS
    }
    if search := space.facts.get("search"):
        facts["best mix"] = ", ".join(f"{n} {c:.4g}" for n, c in search["coefficients"].items())
    if space.kind not in GRIDLESS_KINDS:
        mask = dataset["evaluated"].values
        facts |= {"space": space.kind, "grid": " x ".join(map(str, mask.shape))}
        if not json.loads(dataset.attrs[DERIVED]):
            facts["measured"] = f"{np.count_nonzero(mask):,} points"
    facts["versions"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    return facts


def _text(value: Json) -> str:
    """A fact as a reader would write it, with its numbers to six digits."""
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_text(part)}" for key, part in value.items())
    if isinstance(value, list):
        is_nested = any(isinstance(part, dict | list) for part in value)
        return ("; " if is_nested else ", ").join(map(_text, value))
    if value is None:
        return "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def save_command(source: MetricSource) -> list[str] | None:
    """What saves the weights at a point: the texts before and after its coordinates.

    None where the points are not those of one sweep, such as in a mean of several.
    """
    dataset = source.dataset
    is_sweep = space_of(dataset).kind not in ("slice", "unknown", *GRIDLESS_KINDS)
    if source.basis == "derived" or not is_sweep:
        return None
    selection = {
        str(name): coordinate.item()
        for name, coordinate in dataset.coords.items()
        if "member" in dataset.coords and not coordinate.dims and name not in ("member", OUTDATED)
    }
    if "source" not in dataset.encoding or not json.loads(dataset.attrs.get("job", "null")):
        select = f", select={selection!r}" if selection else ""
        return [f'save(result, "{_POINT_FILE}", at=[', f"]{select})"]
    selects = [word for pair in selection.items() for word in ("--select", "{}={}".format(*pair))]
    before = shlex.join(["landscape", "save", _as_typed(dataset.encoding["source"]), "--at"])
    return [f"{before} ", " " + shlex.join([*selects, "-o", _POINT_FILE])]


def _as_typed(address: str) -> str:
    """A store's URL, its path below the current folder, or else only its name.

    Pages are passed on, so they name no folder of the machine that made them.
    """
    if is_url(address):
        return address
    path = Path(address)
    relative = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
    return f"./{relative}" if relative.startswith("-") else relative
