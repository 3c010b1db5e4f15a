"""`plot`: one figure from one or more results."""

import io
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from landscape_service.analysis.members import SEED, Member, Results
from landscape_service.analysis.surface import Surface, common_name, source_of, space_of, tasks_of
from landscape_service.core.errors import JobError
from landscape_service.report import planes
from landscape_service.report.files import replacing
from landscape_service.report.lines import curves_of, draw_lines
from landscape_service.report.options import PlotOptions
from landscape_service.report.style import Range

_DRAW = {
    "contour": planes.draw_contour,
    "heatmap": planes.draw_heatmap,
    "surface": planes.draw_surface,
}
_ON_A_SURFACE = {"fontsize": 8, "labelpad": 12}
_MOST_SIDE = 1100
_MOST_PANELS = 100
_LETTERS_PER_INCH = 11
_LEGEND_ROW_INCHES = 0.17


class Picture(Figure):
    """It shows in a notebook that has not set matplotlib up."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        return png.getvalue()


def plot(datasets: Results, ax: Axes | None = None, **options: Any) -> Figure:
    """Draw planes side by side on one colour scale, or lines over each other.

    It takes a Dataset or a DataArray, a list of them, or a dict that names them. Lines get a mean
    and a band over the dimension `seed`. The options are those of `PlotOptions`.
    """
    look = PlotOptions(**options)
    return figure_of(look.members(datasets), look, ax)


def figure_of(
    members: Sequence[Member], look: PlotOptions, ax: Axes | None = None, shown: Range | None = None
) -> Figure:
    if is_plane(members):
        return _planes(members, look, ax, shown)
    figure, (panel,) = _panels(1, 1, ax, look.size or (6.4, 4.4), False)
    curves = curves_of(look.groups(members, SEED), look)
    entries, remark = draw_lines(panel, curves, look, shown)
    labels = {space_of(member.dataset).labels[0] for member in members}
    label = labels.pop() if len(labels) == 1 else "position along each path"
    panel.set_xlabel(look.xlabel or textwrap.fill(label, 70), parse_math=False)
    _caption(panel, look.title, remark, 6.4)
    rows = _legend(panel if ax else figure, entries)
    if not (ax or look.size):
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * max(rows - 2, 0))
    return figure


def is_plane(members: Sequence[Member]) -> bool:
    if len(kinds := {"y" in member.dataset.dims for member in members}) != 1:
        raise JobError("Give one or more planes, or one or more lines, but not both.")
    return kinds.pop()


def surfaces_of(members: Sequence[Member], look: PlotOptions) -> list[Surface]:
    metric = source_of(members[0].dataset, look.metric).metric
    most = max(_MOST_SIDE // round(len(members) ** 0.5), 257)
    return [look.surface(member, metric, most) for member in members]


def _planes(
    members: Sequence[Member], look: PlotOptions, ax: Axes | None, shown: Range | None
) -> Figure:
    if len(members) > _MOST_PANELS:
        raise JobError(
            f"That would be {len(members):,} panels, and the limit is {_MOST_PANELS}. Use `select` "
            f"or `mean` on one of: {', '.join(members[0].labels)}. Or make a .gif or .html file."
        )
    tasks = tasks_of(members[0].dataset)
    if not (look.metric or ax) and len(members) == 1 and len(tasks) > 1:
        surfaces = [look.surface(members[0], task, _MOST_SIDE) for task in tasks]
        members = [replace(members[0], labels={"task": task}) for task in tasks]
    else:
        surfaces = surfaces_of(members, look)
    names = list(look.groups(members))
    shown, is_solid = shown or look.range(surfaces), look.kind == "surface"
    columns = min(look.columns or _columns(members), len(members))
    rows, inches = -(-len(members) // columns), 5.0 if len(members) <= 2 else 3.4
    shape = 0.9 if is_solid else _shape(surfaces[0])
    size = look.size or (inches * columns + 1.2, (inches * shape + 0.4) * rows + 0.7)
    figure, panels = _panels(len(members), columns, ax, size, is_solid)
    remarks = {surface.remark for surface in surfaces}
    common = remarks.pop() if len(remarks) == 1 and len(members) > 1 else ""
    labels = [space_of(member.dataset).labels for member in members]
    width, entries = (size[0] - 1.2) / columns, dict[str, Any]()
    for number, (panel, surface) in enumerate(zip(panels, surfaces, strict=True)):
        colours = _DRAW[look.kind](panel, surface, shown, look.levels, look.cmap)
        is_outer = number + columns >= len(members), number % columns == 0
        for axis, (name, given) in enumerate((("x", look.xlabel), ("y", look.ylabel))):
            if (
                is_outer[axis]
                or is_solid
                or (not given and len({each[axis] for each in labels}) > 1)
            ):
                room = 2.2 if is_solid else max(width * (shape if axis else 1), 1.8)
                text = textwrap.fill(
                    labels[number][axis], int(room * _LETTERS_PER_INCH), break_on_hyphens=False
                )
                getattr(panel, f"set_{name}label")(
                    given or text, parse_math=False, **(_ON_A_SURFACE if is_solid else {})
                )
            panel.locator_params(axis=name, nbins=3 if is_solid else 5)
        planes.keep_distances(panel, surface)
        entries |= (
            {} if is_solid else planes.draw_overlays(panel, surface, look.marks, look.show_measured)
        )
        title = names[number] if len(members) > 1 or look.labels else look.title
        _caption(panel, title, "" if common else surface.remark, width)
    heading = [look.title] if len(members) > 1 or look.labels else []
    if any(lines := [*heading, textwrap.fill(common, int(size[0] * _LETTERS_PER_INCH))]):
        figure.suptitle(
            "\n".join(filter(None, lines)), parse_math=False, fontsize=12 if look.title else 9
        )
    _colour_bar(figure, panels, colours, shown, look.quantity(common_name(surfaces)), is_solid)
    _legend(panels[0] if ax else figure, entries)
    return figure


def _columns(members: Sequence[Member]) -> int:
    """With several dimensions, the last runs across."""
    labels = members[0].labels
    counts = [len({member.labels.get(name) for member in members}) for name in labels]
    varied = [count for count in counts if count > 1]
    if len(varied) > 1 and varied[-1] <= 8:
        return varied[-1]
    return len(members) if len(members) <= 3 else int(np.ceil(len(members) ** 0.5))


def _shape(surface: Surface) -> float:
    """A panel's height over its width."""
    return float(np.clip(planes.true_shape(surface) or 0.9, 0.5, 1.3))


def _colour_bar(
    figure: Figure, panels: list[Any], colours: Any, shown: Range, label: str, is_solid: bool
) -> None:
    options: dict[str, Any] = (
        {} if hasattr(colours, "levels") else {"extend": planes.extension(shown)}
    )
    pad, digits = 0.08 if is_solid else 0.03, ticker.FormatStrFormatter("%.4g")
    aspect = 20 * len(panels) ** 0.25
    bar = figure.colorbar(
        colours, ax=panels, shrink=0.85, pad=pad, format=digits, aspect=aspect, **options
    )
    if options and shown.log and shown.high < 1000 * shown.low:
        bar.locator = ticker.LogLocator(subs=(1, 2, 5))
    bar.set_label(f"{label} (log scale)" if shown.log else label, parse_math=False)
    bar.ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    # TrueType, since publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with replacing(path) as draft, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(draft, dpi=200, bbox_inches="tight")


def _panels(
    count: int, columns: int, given: Axes | None, size: tuple[float, float], solid: bool
) -> tuple[Figure, list[Any]]:
    if given is not None:
        if count > 1 or (given.name == "3d") != solid:
            raise JobError(
                "An Axes takes one plane, and must be 3D exactly when kind is 'surface'."
            )
        figure = given.get_figure(root=True)
        assert figure
        return figure, [given]
    figure, rows = (
        Picture(size, layout="compressed" if count == 1 else "constrained"),
        -(-count // columns),
    )
    projection = "3d" if solid else None
    return figure, [
        figure.add_subplot(rows, columns, n + 1, projection=projection) for n in range(count)
    ]


def _legend(holder: Figure | Axes, entries: Mapping[str, Any]) -> int:
    """Below the data. Returns its number of rows."""
    if not entries:
        return 0
    options: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)}
    letters = 60.0
    if isinstance(holder, Figure):
        options, letters = {"loc": "outside lower center"}, 15 * holder.get_figwidth()
    columns = max(1, min(len(entries), int(letters / (max(map(len, entries)) + 9))))
    legend = holder.legend(
        list(entries.values()),
        ["label"] * len(entries),
        fontsize=8,
        ncols=columns,
        frameon=False,
        **options,
    )
    # Set afterwards, since matplotlib drops a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)
    return -(-len(entries) // columns)


def _caption(panel: Any, title: str | None, remark: str, inches: float) -> None:
    letters = int(max(inches, 2) * _LETTERS_PER_INCH)
    lines = [part for line in remark.splitlines() for part in textwrap.wrap(line, letters * 3 // 2)]
    if title:
        wrapped = title if len(title) <= letters else textwrap.fill(title, letters * 9 // 10)
        panel.set_title(wrapped, pad=6 + 10 * len(lines), parse_math=False, fontsize=11)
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
