"""`plot`: one figure from one or more results."""

import io
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure

from landscape_service.analysis.attributes import losses_of, space_of
from landscape_service.analysis.means import tasks_of
from landscape_service.analysis.members import Member, Results, label_counts
from landscape_service.analysis.surface import Surface, common_name, join_remarks, source_of
from landscape_service.core.errors import JobError
from landscape_service.core.space import describe_curvature
from landscape_service.report import planes
from landscape_service.report.curves import curves_of, remark_on, x_label
from landscape_service.report.files import replacing
from landscape_service.report.lines import draw_lines
from landscape_service.report.options import Kind, PlotOptions
from landscape_service.report.overlays import draw_overlays
from landscape_service.report.style import Range

_DRAW: dict[Kind, Callable[[Axes, Surface, Range, int, str], ScalarMappable]] = {
    "contour": planes.draw_contour,
    "heatmap": planes.draw_heatmap,
    "surface": planes.draw_surface,
}
_LEAST_SIDE = 257  # The points an axis that a panel may have, however many panels there are.
_MOST_PANELS = 100
_MOST_COLUMNS = 8  # For a dimension of a matrix to run across the figure.
_LINES_SIZE = (6.4, 4.4)  # Inches.
_DEFAULT_SHAPE = 0.9  # A panel's height over its width.
_COLOUR_BAR_INCHES = 1.0
_LETTERS_PER_INCH = 11  # For wrapping labels and titles.
_LEGEND_ROW_INCHES = 0.17


class Picture(Figure):
    """A Figure that shows in a notebook even if that has not set matplotlib up."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", bbox_inches="tight")
        return png.getvalue()


def plot(datasets: Results, ax: Axes | None = None, **options: Any) -> Figure:
    """Draw planes side by side on one colour scale, or lines over each other.

    It takes a Dataset or a DataArray, a list of them, or a dict that names them. Lines get a mean
    and a band over the dimension `seed`. The options are those of `PlotOptions`.
    """
    plot_options = PlotOptions(**options)
    return figure_of(plot_options.members(datasets), plot_options, ax)


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure in the format that the file's ending names."""
    # TrueType, since publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with replacing(path) as draft, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(draft, dpi=200, bbox_inches="tight")


def figure_of(
    members: Sequence[Member],
    options: PlotOptions,
    ax: Axes | None = None,
    value_range: Range | None = None,
) -> Figure:
    """Draw the members on a new figure, or on `ax`. By default their values choose the range."""
    if is_plane(members):
        return _figure_of_planes(members, options, ax, value_range)
    return _figure_of_lines(members, options, ax, value_range)


def is_plane(members: Sequence[Member]) -> bool:
    """Whether the members are planes rather than lines. Raises if there are both."""
    kinds = {"y" in member.dataset.dims for member in members}
    if len(kinds) != 1:
        raise JobError("Give one or more planes, or one or more lines, but not both.")
    return kinds.pop()


def surfaces_of(members: Sequence[Member], options: PlotOptions) -> list[Surface]:
    """One metric's surface for each member. The more panels, the coarser each is."""
    metric = source_of(members[0].dataset, options.metric).metric
    most_side = max(planes.MOST_SIDE // round(len(members) ** 0.5), _LEAST_SIDE)
    return [options.surface(member, metric, most_side) for member in members]


def _figure_of_lines(
    members: Sequence[Member], options: PlotOptions, ax: Axes | None, value_range: Range | None
) -> Figure:
    """Draw lines over each other, in one panel."""
    figure, (panel,) = _panels(1, 1, ax, options.size or _LINES_SIZE, is_3d=False)
    curves = curves_of(options.line_groups(members), options)
    entries = draw_lines(panel, curves, options, value_range)
    panel.set_xlabel(options.xlabel or textwrap.fill(x_label(curves), 70), parse_math=False)
    _caption(panel, options.title, remark_on(curves, options), _LINES_SIZE[0])
    if list(entries) == [panel.get_ylabel()]:
        entries.clear()
    legend_rows = _legend(panel if ax else figure, entries)
    if not ax and not options.size:
        extra_rows = max(legend_rows - 2, 0)
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * extra_rows)
    return figure


def _figure_of_planes(
    members: Sequence[Member], options: PlotOptions, ax: Axes | None, value_range: Range | None
) -> Figure:
    """Draw planes side by side, with one legend and one colour bar.

    A merge's tasks get a bar each, since their mean would be nearly one colour on a shared one.
    """
    results = len(members)
    members, surfaces = _panel_contents(members, options, has_one_panel=ax is not None)
    has_own_scales = len(members) > results and not value_range
    shared_range = value_range or options.range(surfaces)
    names = list(options.groups(members))
    is_3d = options.kind == "surface"
    columns = min(options.columns or _default_columns(members), len(members))
    shape = _DEFAULT_SHAPE if is_3d else _panel_shape(surfaces[0])
    bars_width = _COLOUR_BAR_INCHES * (0.8 * columns if has_own_scales else 1)
    size = options.size or _default_size(len(members), columns, shape, bars_width)
    figure, panels = _panels(len(members), columns, ax, size, is_3d)
    panel_width = (size[0] - bars_width - 0.5) / columns
    panel_size = panel_width, panel_width * shape
    axis_labels = [space_of(member.dataset).labels for member in members]
    remarks = list(map(_remark_on_plane, surfaces))
    shared_remark = remarks[0] if len(set(remarks)) == 1 and len(remarks) > 1 else ""
    panels_have_names = len(members) > 1 or bool(options.labels)
    quantity = options.quantity(common_name(surfaces))
    entries: dict[str, Artist] = {}
    for number, (panel, surface) in enumerate(zip(panels, surfaces, strict=True)):
        own_range = options.range([surface]) if has_own_scales else shared_range
        colours = _DRAW[options.kind](panel, surface, own_range, options.levels, options.cmap)
        _label_axes(panel, number, columns, axis_labels, panel_size, options)
        planes.keep_distances(panel, surface)
        if not is_3d:
            entries |= draw_overlays(panel, surface, options)
        title = names[number] if panels_have_names else options.title
        _caption(panel, title, "" if shared_remark else remarks[number], panel_width)
        if has_own_scales:
            _colour_bar(figure, [panel], colours, own_range, quantity, is_3d)
    _heading(figure, options.title if panels_have_names else None, shared_remark, size[0])
    if not has_own_scales:
        _colour_bar(figure, panels, colours, shared_range, quantity, is_3d)
    _legend(panels[0] if ax else figure, entries)
    return figure


def _panel_contents(
    members: Sequence[Member], options: PlotOptions, has_one_panel: bool
) -> tuple[Sequence[Member], list[Surface]]:
    """The member and the surface of each panel. By default a merge gets a panel for each task."""
    if len(members) > _MOST_PANELS:
        raise JobError(
            f"That would be {len(members):,} panels, and the limit is {_MOST_PANELS}. Use `select` "
            f"or `mean` on one of: {', '.join(members[0].labels)}. Or make a .gif or .html file."
        )
    tasks = tasks_of(members[0].dataset)
    if options.metric or has_one_panel or len(members) > 1 or len(tasks) < 2:
        return members, surfaces_of(members, options)
    (merge,) = members
    surfaces = [options.surface(merge, task, planes.MOST_SIDE) for task in tasks]
    return [replace(merge, labels={"task": task}) for task in tasks], surfaces


def _default_columns(members: Sequence[Member]) -> int:
    """How many panels stand side by side. With several dimensions, the last runs across."""
    varied = [count for count in label_counts(members).values() if count > 1]
    if len(varied) > 1 and varied[-1] <= _MOST_COLUMNS:
        return varied[-1]
    return len(members) if len(members) <= 3 else math.ceil(len(members) ** 0.5)


def _panel_shape(surface: Surface) -> float:
    """A panel's height over its width."""
    return planes.true_shape(surface) or _DEFAULT_SHAPE


def _default_size(count: int, columns: int, shape: float, bars_width: float) -> tuple[float, float]:
    """The width and the height in inches of a figure with `count` panels of this shape."""
    rows = math.ceil(count / columns)
    longest_side = 4.3 if count <= 2 else 2.9 if columns <= 4 else 2.0
    width = longest_side / max(1, shape**0.5)
    row_height = width * shape + (0.55 if count > 1 else 0.3)
    return (width + 0.3) * columns + 0.5 + bars_width, row_height * rows + 0.7


def _panels(
    count: int, columns: int, ax: Axes | None, size: tuple[float, float], is_3d: bool
) -> tuple[Figure, list[Axes]]:
    """A new figure with `count` empty panels, or else the user's `ax` and its figure."""
    if ax is not None:
        if count > 1 or (ax.name == "3d") != is_3d:
            raise JobError(
                "An Axes takes one plane, and must be 3D exactly when kind is 'surface'."
            )
        figure = ax.get_figure(root=True)
        assert figure
        return figure, [ax]
    figure = Picture(size, layout="compressed" if count == 1 else "constrained")
    rows = math.ceil(count / columns)
    projection = "3d" if is_3d else None
    panels = [figure.add_subplot(rows, columns, n + 1, projection=projection) for n in range(count)]
    return figure, panels


def _label_axes(
    panel: Axes,
    number: int,
    columns: int,
    axis_labels: Sequence[Sequence[str]],
    panel_size: tuple[float, float],
    options: PlotOptions,
) -> None:
    """Label the axes of the panel with this number, and thin out their ticks.

    `axis_labels` has every panel's. One that flat panels share stands only on the outer ones.
    """
    is_3d = options.kind == "surface"
    is_lowest = number + columns >= len(axis_labels)
    is_leftmost = number % columns == 0
    sides: list[tuple[Callable[..., object], str | None, bool]] = [
        (panel.set_xlabel, options.xlabel, is_lowest),
        (panel.set_ylabel, options.ylabel, is_leftmost),
    ]
    for axis, (set_label, user_label, is_outer) in enumerate(sides):
        is_shared = bool(user_label) or len({labels[axis] for labels in axis_labels}) == 1
        if is_shared and not is_outer and not is_3d:
            continue
        inches = 2.2 if is_3d else max(panel_size[axis], 1.8)
        letters = int(inches * _LETTERS_PER_INCH)
        text = user_label or textwrap.fill(
            axis_labels[number][axis], letters, break_on_hyphens=False
        )
        if is_3d:
            set_label(text, parse_math=False, fontsize=8, labelpad=12)
        else:
            set_label(text, parse_math=False)
    bins = 4 if is_3d or min(panel_size) < 3 else 5
    panel.locator_params(axis="x", nbins=bins)
    panel.locator_params(axis="y", nbins=bins)


def _remark_on_plane(surface: Surface) -> str:
    """What a reader must know about a plane's values, and about how it is drawn."""
    matrix = describe_curvature(space_of(surface.source.dataset).facts)
    is_curvature = surface.metric not in losses_of(surface.source.dataset)
    return join_remarks(
        [surface.remark, matrix if is_curvature else "", planes.stretch_remark(surface)]
    )


def _heading(figure: Figure, title: str | None, remark: str, inches: float) -> None:
    """Write a title and a remark above all the panels, if there is either."""
    wrapped = textwrap.fill(remark, int(inches * _LETTERS_PER_INCH))
    if text := "\n".join(filter(None, [title, wrapped])):
        figure.suptitle(text, parse_math=False, fontsize=12 if title else 9)


def _caption(panel: Axes, title: str | None, remark: str, inches: float) -> None:
    """Write a title, and a remark in small print, above a panel that is `inches` wide."""
    letters = int(max(inches, 2) * _LETTERS_PER_INCH)
    lines = [part for line in remark.splitlines() for part in textwrap.wrap(line, letters * 3 // 2)]
    if title:
        points = 11 if inches > 3 else 9
        wrapped = textwrap.fill(title, letters * 10 // points)
        panel.set_title(wrapped, pad=6 + 10 * len(lines), parse_math=False, fontsize=points)
    if lines:
        panel.annotate(
            "\n".join(lines),
            (0.5, 1),
            (0, 3),
            xycoords="axes fraction",
            textcoords="offset points",
            ha="center",
            va="bottom",
            fontsize=7.5,
            color="#444444",
            parse_math=False,
        )


def _colour_bar(
    figure: Figure,
    panels: list[Axes],
    colours: ScalarMappable,
    value_range: Range,
    label: str,
    is_3d: bool,
) -> None:
    """Add one colour bar beside all the panels."""
    is_contour = isinstance(colours, ContourSet)  # Contours bring their own arrows.
    bar = figure.colorbar(
        colours,
        ax=panels,
        shrink=0.85,
        pad=0.08 if is_3d else 0.03,
        format=ticker.FormatStrFormatter("%.8g"),
        aspect=20 * len(panels) ** 0.25,
        extend=None if is_contour else planes.extension(value_range),
    )
    bar.set_ticks(value_range.ticks().tolist())
    bar.set_label(f"{label} (log scale)" if value_range.log else label, parse_math=False)
    bar.minorticks_off()


def _legend(holder: Figure | Axes, entries: Mapping[str, Artist]) -> int:
    """Add a legend below the data, and return its number of rows."""
    if not entries:
        return 0
    line_letters = 15 * holder.get_figwidth() if isinstance(holder, Figure) else 60
    entry_letters = max(map(len, entries)) + 9  # With its symbol and the gap to the next.
    columns = max(1, min(len(entries), int(line_letters / entry_letters)))
    add_legend = partial(
        holder.legend,
        list(entries.values()),
        ["label"] * len(entries),
        fontsize=8,
        ncols=columns,
        frameon=False,
    )
    if isinstance(holder, Figure):
        legend = add_legend(loc="outside lower center")
    else:
        legend = add_legend(loc="upper center", bbox_to_anchor=(0.5, -0.16))
    # Set afterwards, since matplotlib drops a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)
    return math.ceil(len(entries) / columns)
