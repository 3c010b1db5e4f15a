"""Pictures of a plane, each on one Axes."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import QuadMesh
from matplotlib.colors import Colormap, LogNorm, Normalize
from numpy.typing import ArrayLike
from scipy import ndimage

from landscape_service.analysis.attributes import space_of
from landscape_service.analysis.surface import Surface
from landscape_service.core.grid import Floats
from landscape_service.report.style import Range

if TYPE_CHECKING:
    from mpl_toolkits.mplot3d import Axes3D

MOST_SIDE = 1100
"""The most points an axis that a picture shows, which is about one for each pixel."""

_LEAST_CONTOUR_SIDE = 200  # A coarser grid is interpolated towards this, on a log scale.
_MOST_SURFACE_SIDE = 129  # Rows and columns of a 3D surface.
_SURFACE_ZOOM = 0.82
_LONGEST_SHAPE = 2  # With one side over this many times the other, distances are not kept.


def _norm(value_range: Range) -> Normalize:
    """Matplotlib's mapping from this range to colours."""
    if value_range.log:
        return LogNorm(value_range.low, value_range.high)
    return Normalize(value_range.low, value_range.high)


def _drawable(surface: Surface, value_range: Range) -> np.ma.MaskedArray:
    """The values indexed [y, x], with gaps masked, and clipped to just outside the range."""
    clipped = np.ma.masked_invalid(surface.values.T).clip(*value_range.around(1e-6))
    return np.ma.asarray(clipped)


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
    steps = value_range.levels(levels)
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
        axes.clabel(lines, np.asarray(lines.levels)[1::2], fmt="%.8g", fontsize=7, inline=False)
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
    return draw_cells(axes, surface, values, cmap, _norm(value_range))


def draw_cells(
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
        ticks = value_range.ticks(5)
        axes.set_zticks(height(ticks), [f"{tick:.8g}" for tick in ticks])
    return ScalarMappable(_norm(value_range), cmap)


def _shape_box(axes: "Axes3D", sides: tuple[float, float, float] | None) -> None:
    """Give a 3D picture's box these proportions, or with None matplotlib's own."""
    axes.set_box_aspect(sides, zoom=_SURFACE_ZOOM)


def true_shape(surface: Surface) -> float | None:
    """A plane's height over its width, if its axes are distances and it is no mere strip."""
    width, height = (float(np.ptp(axis)) for axis in surface.axes)
    is_readable = 0 < max(width, height) <= _LONGEST_SHAPE * min(width, height)
    return height / width if space_of(surface.source.dataset).isometric and is_readable else None


def stretch_remark(surface: Surface) -> str:
    """Says so if a plane's axes are distances, but it is too narrow to be drawn to scale."""
    is_stretched = space_of(surface.source.dataset).isometric and not true_shape(surface)
    return "The axes have different scales" if is_stretched else ""


def keep_distances(axes: Axes, surface: Surface) -> None:
    """Draw a step equally long on both axes, if the plane has a true shape."""
    shape = true_shape(surface)
    if not shape:
        return
    if axes.name == "3d":
        _shape_box(axes, (1, shape, 0.7 * max(1, shape)))
    else:
        axes.set_aspect("equal")
