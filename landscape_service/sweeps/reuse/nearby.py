"""Suggests a grid close to the job's that shares more points with an older store."""

import math
from dataclasses import replace

import numpy as np

from landscape_service.core.grid import MAX_POINTS, Axis, Grid
from landscape_service.sweeps.reuse.values import OlderValues, shared_indices


def nearby_grid(values: OlderValues) -> tuple[list[str], int, int] | None:
    """The settings of a grid that shares more, how many points it shares, and how many it has."""
    pairs = zip(values.grid.axes, values.store.grid.axes, strict=True)
    axes = tuple(_nearby_axis(new, old) for new, old in pairs)
    if axes == values.grid.axes or math.prod(axis.points for axis in axes) > MAX_POINTS:
        return None
    grid = Grid(axes)
    shared = replace(values, grid=grid).count()
    if shared <= values.count():
        return None
    settings = [
        f"grid.{name}.{key}={getattr(axis, key):.12g}"
        for name, axis, asked in zip(grid.dimensions, axes, values.grid.axes, strict=True)
        for key in ("min", "max", "points")
        if f"{getattr(axis, key):.12g}" != f"{getattr(asked, key):.12g}"
    ]
    return settings, shared, grid.size


def _nearby_axis(new: Axis, old: Axis) -> Axis:
    """An axis much like `new` that is aligned with `old`, or `new` itself if it is no worse."""
    if not (new.step and old.step):
        return new
    ratio = max(new.step, old.step) / min(new.step, old.step)
    whole = min(math.floor(ratio), math.ceil(ratio), key=lambda n: abs(math.log(n / ratio)))
    step = old.step / whole if new.step < old.step else old.step * whole
    unit = min(step, old.step)
    low = old.min + round((new.min - old.min) / unit) * unit
    steps = max(1, round((new.max - low) / step))
    aligned = Axis(_tidy(low, step), _tidy(low + steps * step, step), steps + 1)
    return max(new, aligned, key=lambda axis: _shared(axis, old))


def _tidy(value: float, step: float) -> float:
    """A limit without the rounding error of its sum."""
    return round(value, 10 - math.floor(math.log10(step))) + 0.0


def _shared(new: Axis, old: Axis) -> int:
    """How many points two axes have in common."""
    fewer, more = sorted((new, old), key=lambda axis: axis.points)
    return int((shared_indices(fewer, more, np.arange(fewer.points)) >= 0).sum())
