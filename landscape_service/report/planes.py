"""Pictures of a plane, each on one Axes."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from matplotlib import patheffects, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import QuadMesh
from matplotlib.colors import Colormap, ListedColormap, LogNorm, Normalize
from matplotlib.contour import ContourSet
from matplotlib.patches import Patch
from matplotlib.text import Annotation, Text
from numpy.typing import ArrayLike
from scipy import ndimage

from landscape_service.analysis.surface import Surface, space_of
from landscape_service.core.grid import Floats
from landscape_service.report.marks import Marks, marks_of
from landscape_service.report.style import NOT_FINITE_COLOUR, Range

if TYPE_CHECKING:
    from mpl_toolkits.mplot3d import Axes3D

MOST_SIDE = 1100
"""The most points an axis that a picture shows, which is about one for each pixel."""

_LEAST_CONTOUR_SIDE = 200  # A coarser grid is interpolated towards this, on a log scale.
_MOST_SURFACE_SIDE = 129  # Rows and columns of a 3D surface.
_SURFACE_ZOOM = 0.82
_LONGEST_SHAPE = 8  # With one side over this many times the other, distances are not kept.
_CLEARANCE = 0.1  # Of the picture, around a label.
_UNMEASURED_COLOUR = "#d9d9d9"
_OUTLINE = [patheffects.withStroke(linewidth=2.2, foreground="#222222")]


def _norm(value_range: Range) -> Normalize:
    """Matplotlib's mapping from this range to colours."""
    if value_range.log:
        return LogNorm(value_range.low, value_range.high)
    return Normalize(value_range.low, value_range.high)


def _drawable(surface: Surface, value_range: Range) -> np.ma.MaskedArray:
    """The values indexed [y, x], with gaps masked, and clipped to just outside the range."""
    clipped = np.ma.masked_invalid(surface.values.T).clip(*value_range.around(1e-6))
    return np.ma.asarray(clipped)


def _levels(value_range: Range, count: int) -> Floats:
    """About `count` contour levels at round numbers, from one end of the range to the other."""
    if not value_range.log:
        locator = ticker.MaxNLocator(count, steps=[1, 2, 2.5, 5, 10])
        return np.asarray(locator.tick_values(value_range.low, value_range.high))
    steps = value_range.steps(count + 1)
    digits = 2 if steps[1] / steps[0] > 1.1 else 6  # Two would not tell closer levels apart.
    units = 10 ** (np.floor(np.log10(steps)) - digits + 1)
    multiples = np.round(steps / units)
    multiples[0] = np.floor(steps[0] / units[0])
    multiples[-1] = np.ceil(steps[-1] / units[-1])
    return np.unique(multiples * units)


def extension(value_range: Range) -> Literal["neither", "min", "max", "both"]:
    """The ends of the colour bar that get an arrow, since values lie beyond them."""
    below, above = value_range.clipped
    if below:
        return "both" if above else "min"
    return "max" if above else "neither"


def draw_contour(
    axes: Axes, surface: Surface, value_range: Range, levels: int, cmap: str
) -> ScalarMappable:
    """Draw filled and labelled contours, and return what the colour bar shows.

    A plane that has no contours, as it is one point wide or has no finite value, gets a heat map.
    """
    steps = _levels(value_range, levels)
    values = _drawable(surface, replace(value_range, low=steps[0], high=steps[-1]))
    if min(values.shape) < 2 or not values.count():
        return draw_heatmap(axes, surface, value_range, levels, cmap)
    x, y = surface.axes
    if value_range.log:
        x, y, values = _smoothed(x, y, values)
    filled = axes.contourf(
        x,
        y,
        values,
        steps,
        norm=_norm(value_range),
        cmap=cmap,
        extend=extension(value_range),
        corner_mask=False,
    )
    if values.min() < values.max():
        lines = axes.contour(
            x,
            y,
            values,
            steps,
            colors="white",
            linewidths=0.4,
            alpha=0.7,
            corner_mask=False,
            negative_linestyles="solid",
        )
        axes.clabel(lines, np.asarray(lines.levels)[1::2], fmt="%.4g", fontsize=7, inline=False)
    return filled


def _smoothed(
    x: Floats, y: Floats, values: np.ma.MaskedArray
) -> tuple[Floats, Floats, np.ma.MaskedArray]:
    """The axes and the values on a finer grid, interpolated on a log scale.

    Contours are interpolated linearly, which on a coarse grid bunches them at steep cells.
    """

    def zoom_for(count: int) -> float:
        subdivisions = max(1, _LEAST_CONTOUR_SIDE // count)
        return ((count - 1) * subdivisions + 1) / count

    zoom = partial(ndimage.zoom, order=1, mode="nearest")
    x_zoom, y_zoom = zoom_for(len(x)), zoom_for(len(y))
    finer = np.exp(zoom(np.log(values.filled(np.nan)), [y_zoom, x_zoom]))
    clipped = np.ma.masked_invalid(finer).clip(values.min(), values.max())
    return zoom(x, x_zoom), zoom(y, y_zoom), np.ma.asarray(clipped)


def draw_heatmap(
    axes: Axes, surface: Surface, value_range: Range, levels: int, cmap: str
) -> ScalarMappable:
    """Draw a coloured cell for each point, and return what the colour bar shows."""
    values = _drawable(surface, value_range)
    return _draw_cells(axes, surface, values, cmap, _norm(value_range))


def _draw_cells(
    axes: Axes,
    surface: Surface,
    values: ArrayLike,
    cmap: str | Colormap,
    norm: Normalize | None = None,
) -> QuadMesh:
    """Colour the surface's cells by `values`, which are indexed [y, x]."""
    x_edges, y_edges = map(_edges, surface.axes)
    return axes.pcolormesh(x_edges, y_edges, values, cmap=cmap, norm=norm, rasterized=True)


def _edges(centres: Floats) -> Floats:
    """The borders of the cells along an axis. The outer cells end at their own points."""
    if len(centres) == 1:
        return np.asarray(centres + np.array([-0.5, 0.5]))
    return np.concatenate([centres[:1], (centres[1:] + centres[:-1]) / 2, centres[-1:]])


def draw_surface(
    axes: "Axes3D", surface: Surface, value_range: Range, levels: int, cmap: str
) -> ScalarMappable:
    """Draw the values as heights in 3D, and return what the colour bar shows."""
    values = _drawable(surface, value_range).filled(np.nan)
    # A 3D axis cannot be logarithmic, so the heights are, and the ticks say the values.
    height = np.log10 if value_range.log else np.asarray
    limits = float(height(value_range.low)), float(height(value_range.high))
    axes.plot_surface(
        *np.meshgrid(*surface.axes),
        height(values),
        norm=Normalize(*limits),
        cmap=cmap,
        rcount=_MOST_SURFACE_SIDE,
        ccount=_MOST_SURFACE_SIDE,
        linewidth=0,
        antialiased=False,
        rasterized=True,
    )
    axes.set_zlim(*limits)
    _shape_box(axes, None)
    if value_range.log:
        axes.zaxis.set_major_formatter(lambda power, _: f"{10**power:.3g}")
    return ScalarMappable(_norm(value_range), cmap)


def _shape_box(axes: "Axes3D", sides: tuple[float, float, float] | None) -> None:
    """Give a 3D picture's box these proportions, or with None matplotlib's own."""
    axes.set_box_aspect(sides, zoom=_SURFACE_ZOOM)


def draw_overlays(
    axes: Axes, surface: Surface, marks: bool, show_measured: bool
) -> dict[str, Artist]:
    """Draw gaps, measured points and marks over a flat picture, and return the legend's entries."""
    # The axes may be the user's, with text of their own.
    contours = [each for each in axes.collections if isinstance(each, ContourSet)]
    contour_labels = list(contours[-1].labelTexts) if contours else []
    entries = _draw_gaps(axes, surface)
    if show_measured:
        entries += _draw_measured_points(axes, surface)
    if marks:
        entries += _draw_marks(axes, surface)
    _thin_out(axes, surface, contour_labels)
    return {str(entry.get_label()): entry for entry in entries}


def _relative_positions(surface: Surface, points: ArrayLike) -> Floats:
    """A row of x and y for each point, scaled to run from 0 to 1 across the picture."""
    low, high = np.array([(axis[0], axis[-1]) for axis in surface.axes]).T
    spans = np.where(high > low, high - low, 1)
    return np.asarray((np.reshape(points, (-1, 2)) - low) / spans)


def _thin_out(axes: Axes, surface: Surface, contour_labels: list[Text]) -> None:
    """Remove the contours' labels that would touch the border, a mark or each other."""
    marked = [line.get_xydata() for line in axes.lines if line.get_label() != "measured"]
    taken = list(_relative_positions(surface, np.concatenate([np.empty((0, 2)), *marked])))
    to_both_sides = np.outer([-1, 1], [1.5 * _CLEARANCE, 0])  # A name is wider than its point.
    for text in axes.texts:
        if isinstance(text, Annotation) and text not in contour_labels and text.get_text():
            taken += list(_relative_positions(surface, text.xy) + to_both_sides)
    for label in contour_labels:
        (at,) = _relative_positions(surface, label.get_position())
        is_inside = min(*at, *(1 - at)) > _CLEARANCE / 2
        if is_inside and all(np.abs(at - other).max() > _CLEARANCE for other in taken):
            label.set(path_effects=_OUTLINE, alpha=1)
            taken.append(at)
        else:
            label.remove()


def _draw_gaps(axes: Axes, surface: Surface) -> list[Artist]:
    """Colour the cells that hold no number, and return their legend entries."""
    gaps = {
        "not measured": (surface.missing, _UNMEASURED_COLOUR),
        "NaN or infinite": (surface.not_finite, NOT_FINITE_COLOUR),
    }
    entries: list[Artist] = []
    for label, (where, colour) in gaps.items():
        if where.any():
            only_gaps = np.ma.masked_equal(where.T.astype(int), 0)
            _draw_cells(axes, surface, only_gaps, ListedColormap([colour]))
            entries.append(Patch(color=colour, label=label))
    return entries


def _draw_marks(axes: Axes, surface: Surface) -> list[Artist]:
    """Draw paths, landmarks, the centre and minima, and return their legend entries."""
    marks = marks_of(surface)
    draw = partial(axes.plot, color="white", path_effects=_OUTLINE, scalex=False, scaley=False)
    entries: list[Artist] = []
    for name, path in marks.paths.items():
        style = "--" if name == "segment" else "-"
        entries += draw(*path.T, style, linewidth=1.2, label=name)
    draw(*marks.points.T, "o", markersize=4)
    _name_landmarks(axes, surface, marks)
    if len(marks.centre):
        entries += draw(*marks.centre.T, "+", markersize=7, label="model's weights")
    if len(marks.minima):
        entries += draw(
            *marks.minima.T,
            "o",
            label=marks.optimum,
            color="#ff8c1a",
            markerfacecolor="none",
            path_effects=[],
            markersize=12,
        )
    return entries


def _name_landmarks(axes: Axes, surface: Surface, marks: Marks) -> None:
    """Write each landmark's name above it, or below it at the top edge.

    Names that are close together take turns above and below.
    """
    positions = _relative_positions(surface, marks.points)
    has_name = np.array([bool(name) for name in marks.names], dtype=bool)
    for index, (name, point) in enumerate(zip(marks.names, marks.points, strict=True)):
        across, up = positions[index]
        earlier = positions[:index][has_name[:index]]
        is_near = (np.abs(earlier - positions[index]) < (3 * _CLEARANCE, _CLEARANCE / 2)).all(1)
        is_below = up > 1 - _CLEARANCE or np.count_nonzero(is_near) % 2 == 1
        axes.annotate(
            name,
            point,
            (0, -7 if is_below else 7),
            textcoords="offset points",
            ha=_alignment(across),
            va="top" if is_below else "bottom",
            color="white",
            fontsize=8,
            path_effects=_OUTLINE,
            parse_math=False,
        )


def _alignment(across: float) -> str:
    """The alignment that keeps a text inside the picture, at this share of its width."""
    if across > 0.75:
        return "right"
    return "center" if across > 0.25 else "left"


def _draw_measured_points(axes: Axes, surface: Surface) -> list[Artist]:
    """Dot the measured points, unless all are, and return their legend entry."""
    dataset = surface.source.dataset
    mask = dataset["evaluated"].transpose("x", "y").values
    if mask.all() or surface.source.basis == "derived":
        return []
    # One dot for each block of about a pixel in which any point is measured.
    first_rows, first_columns = (
        np.arange(0, size, math.ceil(size / MOST_SIDE)) for size in mask.shape
    )
    bands = np.logical_or.reduceat(mask, first_rows, axis=0)
    blocks = np.logical_or.reduceat(bands, first_columns, axis=1)
    rows, columns = np.nonzero(blocks)
    dots = axes.plot(
        dataset["x"].values[first_rows[rows]],
        dataset["y"].values[first_columns[columns]],
        "o",
        label="measured",
        scalex=False,
        scaley=False,
        color="black",
        markersize=1,
        markeredgewidth=0,
        rasterized=True,
    )
    return list(dots)


def true_shape(surface: Surface) -> float | None:
    """A plane's height over its width, if its axes are distances and it is no mere strip."""
    width, height = (float(np.ptp(axis)) for axis in surface.axes)
    is_readable = 0 < max(width, height) <= _LONGEST_SHAPE * min(width, height)
    return height / width if space_of(surface.source.dataset).isometric and is_readable else None


def keep_distances(axes: Axes, surface: Surface) -> None:
    """Draw a step equally long on both axes, if the plane has a true shape."""
    shape = true_shape(surface)
    if not shape:
        return
    if axes.name == "3d":
        _shape_box(axes, (1, shape, 0.7 * max(1, shape)))
    else:
        axes.set_aspect("equal")
