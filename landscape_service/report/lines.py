"""Draws curves on an Axes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from landscape_service.analysis.surface import Surface, common_name
from landscape_service.report.curves import LossCurve, left_surfaces
from landscape_service.report.marks import names_to_show
from landscape_service.report.options import PlotOptions
from landscape_service.report.style import NOT_FINITE_COLOUR, Range

_MOST_TICKS = 16  # With a name each.


def draw_lines(
    axes: Axes, curves: Sequence[LossCurve], options: PlotOptions, value_range: Range | None
) -> dict[str, Artist]:
    """Draw the curves with their y axes, guides and landmarks, and return the legend's entries."""
    left = left_surfaces(curves)
    right_axes = axes.twinx() if any(curve.on_right for curve in curves) else None
    entries: dict[str, Artist] = {}
    for number, curve in enumerate(curves):
        if curve.space.kind == "layers":
            entries[curve.label] = _draw_bars(axes, curve, number, len(curves))
            continue
        target = right_axes if right_axes and curve.on_right else axes
        entries[curve.label] = _draw_curve(target, curve)
        if options.show_measured:
            _draw_measured_points(target, curve)
    if any(line.not_finite.any() for line in left):
        entries["NaN or infinite"] = _mark_not_finite(axes, left)
    _scale_y_axis(axes, value_range or options.range(left), options)
    axes.set_ylabel(options.ylabel or options.quantity(common_name(left)), parse_math=False)
    _draw_guides(axes, options.labelled_guides(), has_margin=right_axes is None)
    if ticks := curves[0].space.facts.get("ticks"):
        _name_ticks(axes, ticks)
    axes.grid(alpha=0.25)
    if right_axes:
        right_axes.set_ylabel(options.quantity("accuracy"))
    if options.marks:
        _draw_landmarks(axes, curves)
    return entries


def _scale_y_axis(axes: Axes, value_range: Range, options: PlotOptions) -> None:
    """Set the scale and the limits. Where the user gave no limit, guides and a margin fit in."""
    guides = [value for value, _ in options.labelled_guides() if value > 0 or not value_range.log]
    shown = [value_range.low, value_range.high, *guides]
    low, high = replace(value_range, low=min(shown), high=max(shown)).around(0.05)
    low = low if options.vmin is None else options.vmin
    high = high if options.vmax is None else options.vmax
    axes.set_ylim(low, high)
    if value_range.log:
        axes.set_yscale("log")
        axes.set_yticks(replace(value_range, low=low, high=high).ticks())
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def _draw_guides(axes: Axes, guides: Sequence[tuple[float, str]], has_margin: bool) -> None:
    """Draw a level line at each value, with its label in the right margin, or else above it."""
    for value, label in guides:
        axes.axhline(value, color="grey", linewidth=0.8, linestyle="--")
        axes.annotate(
            label,
            (1 if has_margin else 0, value),
            (4, -3 if has_margin else 2),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            fontsize=8,
            color="#444444",
            parse_math=False,
        )


def _name_ticks(axes: Axes, names: Sequence[str]) -> None:
    """Write a name at each whole x. Many names stand upright, and very many are thinned out."""
    places = range(0, len(names), math.ceil(len(names) / (3 * _MOST_TICKS)))
    axes.set_xticks(places, [names[place] for place in places], parse_math=False)
    if len(names) > _MOST_TICKS:
        axes.tick_params("x", rotation=90, labelsize=7)
    elif sum(map(len, names)) > 3 * _MOST_TICKS:
        axes.tick_params("x", rotation=30)
        for label in axes.get_xticklabels():
            label.set_horizontalalignment("right")


def _draw_landmarks(axes: Axes, curves: Sequence[LossCurve]) -> None:
    """Draw an upright line wherever every curve has a landmark, with its name if they share it."""
    first = curves[0].landmarks
    places = [{landmark["x"] for landmark in curve.landmarks} for curve in curves]
    for landmark, name in zip(first, names_to_show(first), strict=True):
        if not all(landmark["x"] in each for each in places):
            continue
        axes.axvline(landmark["x"], color="grey", linewidth=0.6, linestyle=":")
        axes.annotate(
            name if all(landmark in curve.landmarks for curve in curves) else "",
            (landmark["x"], 1),
            (-1, -4),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            rotation=90,
            ha="right",
            va="top",
            fontsize=8,
            color="#444444",
            parse_math=False,
        )


def _draw_bars(axes: Axes, curve: LossCurve, number: int, count: int) -> Artist:
    """Draw a bar at each x with its band as an error bar, as one of `count` that share that x."""
    width = 0.8 / count
    x = curve.x + (number - (count - 1) / 2) * width
    errors = np.abs(np.array(curve.band) - curve.mean) if curve.band else None
    bars = axes.bar(
        x, curve.mean, width, yerr=errors, color=curve.colour, error_kw={"linewidth": 0.8}
    )
    return bars.patches[0]


def _draw_curve(axes: Axes, curve: LossCurve) -> Line2D:
    """Draw the mean over the seeds and its band, and return the mean's line."""
    (line,) = axes.plot(curve.x, curve.mean, color=curve.colour, linestyle=curve.style)
    if curve.shows_points:
        line.set(marker="o", markersize=3)
    if "ticks" in curve.space.facts:  # Nothing lies between two names.
        line.set(linestyle="none", markersize=5)
    if band := curve.band:
        axes.fill_between(curve.x, *band, color=curve.colour, alpha=0.2, linewidth=0)
    return line


def _draw_measured_points(axes: Axes, curve: LossCurve) -> None:
    for seed in curve.seeds:
        if seed.source.basis == "derived":
            continue
        dataset = seed.source.dataset
        x = dataset["x"].values[dataset["evaluated"].values.nonzero()]
        values = np.interp(x, seed.axes[0], seed.values)
        axes.plot(x, values, "k.", markersize=2, rasterized=True)


def _mark_not_finite(axes: Axes, lines: Sequence[Surface]) -> Line2D:
    """Put a cross at the top edge wherever a value is NaN or infinite."""
    x = np.concatenate([line.axes[0][line.not_finite] for line in lines])
    near_top = np.full(len(x), 0.98)
    (crosses,) = axes.plot(
        x, near_top, "x", color=NOT_FINITE_COLOUR, transform=axes.get_xaxis_transform()
    )
    return crosses
