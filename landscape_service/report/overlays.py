"""What is drawn over a flat picture of a plane: gaps, points, guides and marks."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib import patheffects
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.contour import ContourSet
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Annotation, Text
from matplotlib.typing import LineStyleType
from numpy.typing import ArrayLike

from landscape_service.analysis.surface import Surface
from landscape_service.core.grid import Floats, Mask
from landscape_service.report.marks import Marks, marks_of
from landscape_service.report.options import PlotOptions
from landscape_service.report.planes import MOST_SIDE, draw_cells
from landscape_service.report.style import FEW_POINTS, NOT_FINITE_COLOUR, UNMEASURED_COLOUR

_MOST_DOTS = 10_000  # A finished grid of more points is dense, and gets none.
_GUIDE_COLOUR = "#f03e3e"
_GUIDE_STYLES: tuple[LineStyleType, ...] = ("--", ":", "-.")
_CLEARANCE = 0.1  # Of the picture, around a label.
_OUTLINE = [patheffects.withStroke(linewidth=2.2, foreground="#222222")]


def draw_overlays(axes: Axes, surface: Surface, options: PlotOptions) -> dict[str, Artist]:
    """Draw gaps, points, guides and marks over a flat picture, and return the legend's entries."""
    # The axes may be the user's, with text of their own.
    contours = [each for each in axes.collections if isinstance(each, ContourSet)]
    contour_labels = list(contours[-1].labelTexts) if contours else []
    entries = _draw_gaps(axes, surface)
    is_coarse = options.kind == "contour" and min(surface.values.shape) <= FEW_POINTS
    if options.show_measured or is_coarse:
        entries += _draw_points(axes, surface, is_coarse)
    entries += _draw_guides(axes, surface, options.labelled_guides())
    if options.marks:
        entries += _draw_marks(axes, surface)
    _thin_out(axes, surface, contour_labels)
    return {str(entry.get_label()): entry for entry in entries}


def _relative_positions(surface: Surface, points: ArrayLike) -> Floats:
    """A row of x and y for each point, scaled to run from 0 to 1 across the picture."""
    low, high = np.array([(axis[0], axis[-1]) for axis in surface.axes]).T
    spans = np.where(high > low, high - low, 1)
    return np.asarray((np.reshape(points, (-1, 2)) - low) / spans)


def _are_inside(surface: Surface, points: Floats) -> Mask:
    """Whether each point lies within the picture, or on its border."""
    return np.asarray((np.abs(_relative_positions(surface, points) - 0.5) <= 0.5 + 1e-9).all(1))


def _thin_out(axes: Axes, surface: Surface, contour_labels: list[Text]) -> None:
    """Remove the contours' labels that would touch the border, a mark or each other."""
    marked = [line.get_xydata() for line in axes.lines if not line.get_rasterized()]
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
        "not measured": (surface.missing, UNMEASURED_COLOUR),
        "NaN or infinite": (surface.not_finite, NOT_FINITE_COLOUR),
    }
    entries: list[Artist] = []
    for label, (where, colour) in gaps.items():
        if where.any():
            only_gaps = np.ma.masked_equal(where.T.astype(int), 0)
            draw_cells(axes, surface, only_gaps, ListedColormap([colour]))
            entries.append(Patch(color=colour, label=label))
    return entries


def _draw_marks(axes: Axes, surface: Surface) -> list[Artist]:
    """Draw paths, landmarks, the centre and minima, and return their legend entries."""
    marks = marks_of(surface)
    plot = partial(axes.plot, scalex=False, scaley=False, in_layout=False)
    draw = partial(plot, color="white", path_effects=_OUTLINE)
    entries: list[Artist] = []
    for name, path in marks.paths.items():
        style = "--" if name == "segment" else "-"
        entries += draw(*path.T, style, linewidth=1.2, label=name)
    # A mark on the border is drawn whole, and one beyond it not at all.
    draw(
        *marks.points[_are_inside(surface, marks.points)].T,
        "o",
        markersize=4,
        clip_on=False,
        zorder=3,
    )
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
            markeredgewidth=1.5,
            clip_on=not _are_inside(surface, marks.minima).all(),
            zorder=3,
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


def _draw_guides(axes: Axes, surface: Surface, guides: Sequence[tuple[float, str]]) -> list[Artist]:
    """Draw a contour at each guide's value, and return their legend entries."""
    entries: list[Artist] = []
    finite = surface.finite
    for (value, label), style in zip(guides, itertools.cycle(_GUIDE_STYLES), strict=False):
        if min(surface.values.shape) > 1 and (finite < value).any() and (finite > value).any():
            values = np.ma.masked_invalid(surface.values.T)
            axes.contour(*surface.axes, values, [value], colors=_GUIDE_COLOUR, linestyles=style)
        name = label or f"{value:g}"
        entries.append(Line2D([], [], color=_GUIDE_COLOUR, linestyle=style, label=name))
    return entries


def _draw_points(axes: Axes, surface: Surface, is_coarse: bool) -> list[Artist]:
    """Dot the measured points, and return their legend entry. Of a mean, dot the grid's points."""
    dataset = surface.source.dataset
    mask = dataset["evaluated"].transpose("x", "y").values
    is_derived = surface.source.basis == "derived"
    if not is_coarse and (is_derived or (mask.all() and mask.size > _MOST_DOTS)):
        return []
    if is_derived:
        mask = np.ones_like(mask)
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
        label="grid points" if is_derived else "measured",
        scalex=False,
        scaley=False,
        color="black",
        markersize=2.2 if len(rows) <= _MOST_DOTS // 4 else 1,
        markeredgewidth=0,
        rasterized=True,
    )
    return list(dots)
