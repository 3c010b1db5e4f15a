"""`plot`: one figure from one or more results."""

import os
import textwrap
from collections.abc import Sequence
from typing import Any, Literal

import matplotlib
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from landscape_service.analysis.surface import Surface, name_of, source_of, space_of, surface_of
from landscape_service.core.errors import JobError
from landscape_service.report import planes
from landscape_service.report.files import replacing
from landscape_service.report.lines import draw_lines
from landscape_service.report.style import Scale, choose_range

Kind = Literal["contour", "heatmap", "surface"]

_DRAW = {
    "contour": planes.draw_contour,
    "heatmap": planes.draw_heatmap,
    "surface": planes.draw_surface,
}
_MOST_SIDE = 1100
_MOST_COLUMNS = 3
_MOST_LEVELS = 500
_MOST_INCHES = 50


def plot(
    datasets: xr.Dataset | Sequence[xr.Dataset],
    ax: Axes | None = None,
    *,
    kind: Kind = "contour",
    metric: str | None = None,
    scale: Scale = "auto",
    vmin: float | None = None,
    vmax: float | None = None,
    levels: int = 20,
    title: str | None = None,
    size: tuple[float, float] | None = None,
    marks: bool = True,
    show_measured: bool = False,
    measured_only: bool = False,
) -> Figure:
    """Draw planes side by side on one colour scale, or lines over each other.

    `marks` are checkpoints, paths and minima. `show_measured` dots the measured points, and
    `measured_only` leaves the others blank instead of using an estimate or a coarser level.
    """
    results = [datasets] if isinstance(datasets, xr.Dataset) else list(datasets)
    is_plane = {"y" in result.dims for result in results}
    if len(is_plane) != 1:
        raise JobError("Give one or more planes, or one or more lines, but not both.")
    if kind not in _DRAW:
        raise JobError(f"There is no kind '{kind}'. Choose from: {', '.join(_DRAW)}.")
    if not 2 <= levels <= _MOST_LEVELS or not all(1 <= side <= _MOST_INCHES for side in size or ()):
        raise JobError(
            f"levels runs from 2 to {_MOST_LEVELS}, and size from 1 to {_MOST_INCHES} inches."
        )
    if is_plane == {False}:
        figure, (panel,) = _panels(1, ax, size or (6.4, 4.2), False)
        entries, lines = draw_lines(
            panel, results, metric, scale, (vmin, vmax), measured_only, show_measured
        )
        labels = {space_of(result).labels[0] for result in results}
        panel.set_xlabel(
            labels.pop() if len(labels) == 1 else "position along each path", parse_math=False
        )
        remarks = [
            f"{name_of(s.source.dataset)}: {s.remark}" if len(results) > 1 else s.remark
            for s in lines
            if s.remark
        ]
        _caption(panel, title, "\n".join(dict.fromkeys(remarks)))
        _legend(panel, entries, below=True)
        return figure
    metric = source_of(results[0], metric).metric
    surfaces = [
        surface_of(source_of(result, metric, measured_only), _MOST_SIDE) for result in results
    ]
    shown = choose_range([surface.finite for surface in surfaces], scale, vmin, vmax)
    figure, panels = _panels(len(results), ax, size, kind == "surface")
    for panel, surface in zip(panels, surfaces, strict=True):
        colours = _DRAW[kind](panel, surface, shown, levels)
        _decorate(panel, surface, kind != "surface", marks, show_measured)
        _caption(
            panel, name_of(surface.source.dataset) if len(results) > 1 else title, surface.remark
        )
    if len(results) > 1 and title:
        figure.suptitle(title, parse_math=False)
    options: dict[str, Any] = (
        {} if hasattr(colours, "levels") else {"extend": planes.extension(shown)}
    )
    bar = figure.colorbar(
        colours,
        ax=panels,
        shrink=0.85,
        pad=0.08 if kind == "surface" else 0.03,
        format=ticker.FormatStrFormatter("%.4g"),
        **options,
    )
    bar.set_label(f"{metric} (log scale)" if shown.log else metric, parse_math=False)
    bar.ax.yaxis.set_minor_formatter(ticker.NullFormatter())
    return figure


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    # TrueType, since publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with replacing(path) as draft, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(draft, dpi=200, bbox_inches="tight")


def _panels(
    count: int, given: Axes | None, size: tuple[float, float] | None, solid: bool
) -> tuple[Figure, list[Any]]:
    if given is not None:
        if count > 1 or (given.name == "3d") != solid:
            raise JobError(
                "An Axes takes one plane, and must be 3D exactly when kind is 'surface'."
            )
        figure = given.get_figure(root=True)
        assert figure
        return figure, [given]
    columns = min(count, _MOST_COLUMNS)
    rows = -(-count // columns)
    figure = Figure(size or (5 * columns + 1.2, 5 * rows), layout="compressed")
    projection = "3d" if solid else None
    return figure, [
        figure.add_subplot(rows, columns, n + 1, projection=projection) for n in range(count)
    ]


def _decorate(panel: Any, surface: Surface, flat: bool, marks: bool, show_measured: bool) -> None:
    labels = space_of(surface.source.dataset).labels
    panel.set_xlabel(labels[0], parse_math=False)
    panel.set_ylabel(labels[1], parse_math=False)
    panel.locator_params(axis="x", nbins=6)
    panel.locator_params(axis="y", nbins=6)
    if flat:
        planes.keep_distances(panel, surface)
        entries = planes.draw_gaps(panel, surface)
        entries += planes.draw_measured_points(panel, surface) if show_measured else []
        entries += planes.draw_marks(panel, surface) if marks else []
        _legend(panel, [(entry, entry.get_label()) for entry in entries], below=False)


def _legend(panel: Any, entries: Sequence[tuple[Any, str]], below: bool) -> None:
    if not entries:
        return
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14), "ncols": 2, "frameon": False}
    options = place if below else {"loc": "upper right", "framealpha": 0.85}
    legend = panel.legend([e for e, _ in entries], ["label"] * len(entries), fontsize=8, **options)
    # Set afterwards, since matplotlib drops a label that starts with an underscore.
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)


def _caption(panel: Any, title: str | None, remark: str) -> None:
    lines = [part for line in remark.splitlines() for part in textwrap.wrap(line, 80)]
    if title:
        panel.set_title(title, pad=6 + 10 * len(lines), parse_math=False)
    if lines:
        place = {
            "xycoords": "axes fraction",
            "textcoords": "offset points",
            "ha": "center",
            "va": "bottom",
        }
        panel.annotate(
            "\n".join(lines),
            (0.5, 1),
            (0, 3),
            fontsize=7.5,
            color="#444444",
            parse_math=False,
            **place,
        )
