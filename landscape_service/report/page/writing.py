"""Puts the page together, from its data, its scripts and plotly."""

import html
import json
import os
from collections.abc import Sequence
from importlib.resources import files
from string import Template

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from landscape_service.analysis.attributes import name_of
from landscape_service.analysis.members import Member
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.report.files import replacing
from landscape_service.report.options import PlotOptions
from landscape_service.report.page.packing import deflated
from landscape_service.report.page.views import views_of
from landscape_service.report.style import FEW_POINTS, NOT_FINITE_COLOUR, UNMEASURED_COLOUR

_SCRIPTS = (
    "values.js",
    "frame.js",
    "planes.js",
    "marks.js",
    "surface.js",
    "lines.js",
    "details.js",
    "controls.js",
)
_PALETTE_STEPS = 33


def write_page(
    members: Sequence[Member], path: str | os.PathLike[str], options: PlotOptions
) -> None:
    """Write the members as an .html page, with a view of each of their metrics."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise JobError("An .html page needs plotly: install the `html` extra.") from error
    _require_applicable(members, options)
    default_title = "landscapes" if "result" in members[0].labels else name_of(members[0].dataset)
    title = options.title or default_title
    content = {"title": title, "options": _settings(options), "views": views_of(members, options)}
    page = Template(_source("page.html")).substitute(
        title=html.escape(title),
        style=_source("page.css"),
        plotly=deflated(get_plotlyjs().encode()),
        # A "<" in a label could close the script that holds the data.
        content=json.dumps(content, allow_nan=False).replace("<", "\\u003c"),
        scripts="\n".join(map(_source, _SCRIPTS)),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _require_applicable(members: Sequence[Member], options: PlotOptions) -> None:
    """Refuse an option that this page would have to ignore."""
    if options.columns:
        raise JobError("A page shows one plane at a time, so it has no `columns`.")
    if any("y" in member.dataset.dims for member in members):
        return
    for name in ("kind", "levels"):
        if getattr(options, name) != getattr(PlotOptions, name):
            raise JobError(f"`{name}` is for planes, and this page has only lines.")


def _settings(options: PlotOptions) -> dict[str, Json]:
    """The choices that hold for every view."""
    steps = np.linspace(0, 1, _PALETTE_STEPS).tolist()
    return {
        "kind": options.kind,
        "levels": options.levels,
        "hasOwnLevels": options.levels != PlotOptions.levels,
        "size": options.size,
        "showMeasured": options.show_measured,
        "fewPoints": FEW_POINTS,
        "palette": [[at, to_hex(colormaps[options.cmap](at))] for at in steps],
        "colours": {"notFinite": NOT_FINITE_COLOUR, "unmeasured": UNMEASURED_COLOUR},
    }
