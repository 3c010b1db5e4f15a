"""Pictures of lines: losses on the left axis, and accuracies on the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.surface import (
    Surface,
    losses_of,
    metrics_of,
    name_of,
    source_of,
    space_of,
    surface_of,
)
from landscape_service.report.style import Scale, choose_range

_MOST_POINTS = 4097
_STYLES = ("-", "--", "-.", ":")


def draw_lines(
    axes: Any,
    datasets: Sequence[xr.Dataset],
    metric: str | None,
    scale: Scale,
    limits: tuple[float | None, float | None],
    measured_only: bool,
    show_measured: bool,
) -> tuple[list[tuple[Any, str]], list[Surface]]:
    """Returns the legend's entries, and what was drawn."""
    entries: list[tuple[Any, str]] = []
    left: list[Surface] = []
    right_axes = None
    for number, dataset in enumerate(datasets):
        names = [metric] if metric else losses_of(dataset) or metrics_of(dataset)[:1]
        accuracies = (
            []
            if metric or len(datasets) > 1
            else [m for m in metrics_of(dataset) if m.endswith("_accuracy") and m not in names]
        )
        for on_right, group in enumerate((names, accuracies)):
            for index, name in enumerate(group):
                line = surface_of(source_of(dataset, name, measured_only), _MOST_POINTS)
                if on_right:
                    right_axes = right_axes or axes.twinx()
                else:
                    left.append(line)
                label = f"{name_of(dataset)}: {name}" if len(datasets) > 1 else name
                style = {"color": f"C{number + on_right}", "linestyle": _STYLES[index % 4]}
                entries.append(
                    (_draw(right_axes if on_right else axes, line, show_measured, style), label)
                )
    if any((~np.isfinite(line.values) & ~line.missing).any() for line in left):
        entries.append((_mark_gaps(axes, left), "NaN or infinite"))
    shown = choose_range([line.finite for line in left], scale, *limits)
    padded = shown.around(0.04)
    axes.set_ylim(
        *(auto if given is None else given for auto, given in zip(padded, limits, strict=True))
    )
    axes.set_yscale("log" if shown.log else "linear")
    are_losses = all(line.metric.endswith("_loss") for line in left)
    axes.set_ylabel(
        metric or ("loss" if are_losses else left[0].metric.partition("_")[2]), parse_math=False
    )
    axes.grid(alpha=0.25)
    if right_axes:
        right_axes.set_ylabel("accuracy")
    for landmark in space_of(datasets[0]).landmarks:
        axes.axvline(landmark["x"], color="grey", linewidth=0.6, linestyle=":")
    return entries, left


def _draw(axes: Any, line: Surface, show_measured: bool, style: dict[str, Any]) -> Any:
    values = np.where(np.isfinite(line.values), line.values, np.nan)
    dots = {"marker": ".", "markersize": 4} if line.missing.any() or len(values) < 3 else {}
    if show_measured:
        dataset = line.source.dataset
        at = np.flatnonzero(dataset["evaluated"].values)
        axes.plot(
            dataset["x"].values[at], line.source.read((at,)), "k.", markersize=2, rasterized=True
        )
    return axes.plot(line.axes[0], values, **style, **dots)[0]


def _mark_gaps(axes: Any, lines: Sequence[Surface]) -> Any:
    x = np.concatenate([line.axes[0][~np.isfinite(line.values) & ~line.missing] for line in lines])
    return axes.plot(
        x, np.full(len(x), 0.98), "x", color="#d6336c", transform=axes.get_xaxis_transform()
    )[0]
