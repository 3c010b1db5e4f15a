"""Pictures of a plane, each on one Axes."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import patheffects, ticker
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.patches import Patch
from scipy import ndimage

from landscape_service.analysis.surface import Surface, space_of
from landscape_service.core.grid import Floats
from landscape_service.report.marks import marks_of
from landscape_service.report.style import Range

_LEAST_CONTOUR_SIDE = 200
_LONGEST_SHAPE = 8
_CLEARANCE = 0.1  # Of the picture, around a label.
_NOT_FINITE, _UNMEASURED = "#d6336c", "#d9d9d9"
_OUTLINE = [patheffects.withStroke(linewidth=2.2, foreground="#222222")]


def _norm(shown: Range) -> Normalize:
    return (LogNorm if shown.log else Normalize)(shown.low, shown.high)


def _drawable(surface: Surface, shown: Range) -> Any:
    """Indexed [y, x], as matplotlib wants it, and just outside the range at most."""
    return np.ma.masked_invalid(surface.values.T).clip(*shown.around(1e-6))


def _levels(shown: Range, count: int) -> Floats:
    """Round numbers, from one end of the range to the other."""
    if not shown.log:
        return np.asarray(
            ticker.MaxNLocator(count, steps=[1, 2, 2.5, 5, 10]).tick_values(shown.low, shown.high)
        )
    steps = shown.steps(count + 1)
    digits = 2 if steps[1] / steps[0] > 1.1 else 6
    units = 10 ** (np.floor(np.log10(steps)) - digits + 1)
    multiples = np.round(steps / units)
    multiples[0], multiples[-1] = np.floor(steps[0] / units[0]), np.ceil(steps[-1] / units[-1])
    return np.unique(multiples * units)


def extension(shown: Range) -> str:
    return [["neither", "max"], ["min", "both"]][int(shown.clipped[0])][int(shown.clipped[1])]


def draw_contour(axes: Any, surface: Surface, shown: Range, levels: int, cmap: str) -> Any:
    steps = _levels(shown, levels)
    values = _drawable(surface, replace(shown, low=steps[0], high=steps[-1]))
    if min(values.shape) < 2 or not values.count():
        return draw_heatmap(axes, surface, shown, levels, cmap)
    *mesh, values = _smoothed(surface, values) if shown.log else (*surface.axes, values)
    filled = axes.contourf(
        *mesh,
        values,
        steps,
        norm=_norm(shown),
        cmap=cmap,
        extend=extension(shown),
        corner_mask=False,
    )
    if values.min() < values.max():
        lines = axes.contour(
            *mesh,
            values,
            steps,
            colors="white",
            linewidths=0.4,
            alpha=0.7,
            corner_mask=False,
            negative_linestyles="solid",
        )
        axes.clabel(lines, lines.levels[1::2], fmt="%.4g", fontsize=7, inline=False)
    return filled


def _smoothed(surface: Surface, values: Any) -> tuple[Any, ...]:
    """Contours are interpolated linearly, which on a coarse grid bunches them at steep cells."""
    zoom = [((n - 1) * max(1, _LEAST_CONTOUR_SIDE // n) + 1) / n for n in values.shape]
    finer = np.exp(ndimage.zoom(np.log(values.filled(np.nan)), zoom, order=1, mode="nearest"))
    x, y = (
        ndimage.zoom(a, z, order=1, mode="nearest")
        for a, z in zip(surface.axes, zoom[::-1], strict=True)
    )
    return x, y, np.ma.masked_invalid(finer).clip(values.min(), values.max())


def draw_heatmap(axes: Any, surface: Surface, shown: Range, levels: int, cmap: str) -> Any:
    values = _drawable(surface, shown)
    return _cells(axes, surface, values, norm=_norm(shown), cmap=cmap)


def _cells(axes: Any, surface: Surface, values: Any, **options: Any) -> Any:
    return axes.pcolormesh(*map(_edges, surface.axes), values, rasterized=True, **options)


def _edges(centres: Floats) -> Floats:
    if len(centres) == 1:
        return np.asarray(centres + np.array([-0.5, 0.5]))
    return np.concatenate([centres[:1], (centres[1:] + centres[:-1]) / 2, centres[-1:]])


def draw_surface(axes: Any, surface: Surface, shown: Range, levels: int, cmap: str) -> Any:
    values = _drawable(surface, shown).filled(np.nan)
    # A 3D axis cannot be logarithmic, so the heights are, and the ticks say the values.
    height = np.log10 if shown.log else np.asarray
    limits = float(height(shown.low)), float(height(shown.high))
    mesh = np.meshgrid(*surface.axes)
    options = {
        "rcount": 129,
        "ccount": 129,
        "linewidth": 0,
        "antialiased": False,
        "rasterized": True,
    }
    axes.plot_surface(*mesh, height(values), norm=Normalize(*limits), cmap=cmap, **options)
    axes.set_zlim(*limits)
    axes.set_box_aspect(None, zoom=0.82)
    if shown.log:
        axes.zaxis.set_major_formatter(lambda power, _: f"{10**power:.3g}")
    return ScalarMappable(_norm(shown), cmap)


def draw_overlays(axes: Any, surface: Surface, marks: bool, show_measured: bool) -> dict[str, Any]:
    """Returns the legend's entries."""
    values = list(axes.texts)
    entries = _draw_gaps(axes, surface)
    entries += _draw_measured_points(axes, surface) if show_measured else []
    entries += _draw_marks(axes, surface) if marks else []
    _thin_out(axes, surface, values)
    return {entry.get_label(): entry for entry in entries}


def _scaled(surface: Surface, points: Any) -> Floats:
    """From 0 to 1 across the picture."""
    low, high = np.array([(axis[0], axis[-1]) for axis in surface.axes]).T
    return np.asarray((np.reshape(points, (-1, 2)) - low) / np.where(high > low, high - low, 1))


def _thin_out(axes: Any, surface: Surface, values: list[Any]) -> None:
    """Removes the contours' values that would touch the border, a mark or each other."""
    marked = [line.get_xydata() for line in axes.lines if line.get_label() != "measured"]
    taken = list(_scaled(surface, np.concatenate([np.empty((0, 2)), *marked])))
    for name in (text for text in axes.texts if text not in values and text.get_text()):
        taken += list(_scaled(surface, name.xy) + np.outer([-1, 1], [1.5 * _CLEARANCE, 0]))
    for text in values:
        (at,) = _scaled(surface, text.get_position())
        is_inside = min(*at, *(1 - at)) > _CLEARANCE / 2
        if is_inside and all(np.abs(at - other).max() > _CLEARANCE for other in taken):
            text.set(path_effects=_OUTLINE, alpha=1)
            taken.append(at)
        else:
            text.remove()


def _draw_gaps(axes: Any, surface: Surface) -> list[Any]:
    """Colours the cells that hold no number, and returns their legend entries."""
    gaps = {
        "not measured": (surface.missing, _UNMEASURED),
        "NaN or infinite": (~np.isfinite(surface.values) & ~surface.missing, _NOT_FINITE),
    }
    entries = []
    for label, (where, colour) in gaps.items():
        if where.any():
            _cells(
                axes,
                surface,
                np.ma.masked_equal(where.T.astype(int), 0),
                cmap=ListedColormap([colour]),
            )
            entries.append(Patch(color=colour, label=label))
    return entries


def _draw_marks(axes: Any, surface: Surface) -> list[Any]:
    marks, entries = marks_of(surface), []
    light = {"color": "white", "path_effects": _OUTLINE, "scalex": False, "scaley": False}
    for name, path in marks.paths.items():
        entries += axes.plot(
            *path.T, "--" if name == "segment" else "-", linewidth=1.2, label=name, **light
        )
    axes.plot(*marks.points.T, "o", markersize=4, **light)
    places = _scaled(surface, marks.points)
    for index, (name, point) in enumerate(zip(marks.names, marks.points, strict=True)):
        (across, up), named = places[index], places[:index][list(map(bool, marks.names[:index]))]
        is_crowded = (np.abs(named - places[index]) < (3 * _CLEARANCE, _CLEARANCE / 2)).all(
            1
        ).sum() % 2
        is_below = up > 1 - _CLEARANCE or is_crowded
        axes.annotate(
            name,
            point,
            (0, -7 if is_below else 7),
            textcoords="offset points",
            ha=("left", "center", "right")[int(across > 0.25) + int(across > 0.75)],
            va="top" if is_below else "bottom",
            color="white",
            fontsize=8,
            path_effects=_OUTLINE,
            parse_math=False,
        )
    if len(marks.centre):
        entries += axes.plot(*marks.centre.T, "+", markersize=7, label="model's weights", **light)
    if len(marks.minima):
        ring = {"color": "#ff8c1a", "markerfacecolor": "none", "path_effects": [], "markersize": 12}
        entries += axes.plot(*marks.minima.T, "o", label=marks.optimum, **light | ring)
    return entries


def _draw_measured_points(axes: Any, surface: Surface) -> list[Any]:
    dataset = surface.source.dataset
    mask = dataset["evaluated"].transpose("x", "y").values
    if mask.all() or surface.source.basis == "derived":
        return []
    # At most one dot for each pixel or so.
    starts = [np.arange(0, n, -(-n // 1100)) for n in mask.shape]
    rows, columns = np.nonzero(
        np.logical_or.reduceat(np.logical_or.reduceat(mask, starts[0], 0), starts[1], 1)
    )
    x, y = dataset["x"].values[starts[0][rows]], dataset["y"].values[starts[1][columns]]
    options = {"color": "black", "markersize": 1, "markeredgewidth": 0, "rasterized": True}
    return list(axes.plot(x, y, "o", label="measured", scalex=False, scaley=False, **options))


def true_shape(surface: Surface) -> float | None:
    """Its height over its width, if its axes are distances and it is no mere strip."""
    width, height = (float(np.ptp(axis)) for axis in surface.axes)
    is_readable = 0 < max(width, height) <= _LONGEST_SHAPE * min(width, height)
    return height / width if space_of(surface.source.dataset).isometric and is_readable else None


def keep_distances(axes: Any, surface: Surface) -> None:
    if shape := true_shape(surface):
        if axes.name == "3d":
            axes.set_box_aspect((1, shape, 0.7 * max(1, shape)), zoom=0.82)
        else:
            axes.set_aspect("equal")
