"""Measures the centre and the checkpoints of a space where they are."""

from dataclasses import replace

import numpy as np

from landscape_service.core.grid import Grid
from landscape_service.core.space import Space
from landscape_service.sweeps.coordinator import SweepCoordinator


def with_landmarks_measured(
    space: Space, coordinator: SweepCoordinator, is_estimated: bool
) -> Space:
    """Measures the landmarks that lie off the grid, or all of them if the grid `is_estimated`."""
    grid, columns = coordinator.task.grid, coordinator.client.objective.columns
    points = space.checkpoints
    if grid.axes and _covers(grid, space.centre):
        points.append(("the centre", space.centre))
    for name, point in points:
        if space.values_at(point) is None and (is_estimated or not _is_node(grid, point)):
            values = coordinator.measure_at(np.array(point, dtype=float), name).values[0].tolist()
            measured = {"at": point, "values": dict(zip(columns, values, strict=True))}
            space = replace(space, measured=[*space.measured, measured])
    return space


def _covers(grid: Grid, point: list[float]) -> bool:
    return all(axis.min <= at <= axis.max for axis, at in zip(grid.axes, point, strict=True))


def _is_node(grid: Grid, point: list[float]) -> bool:
    return all(axis.has_node(at) for axis, at in zip(grid.axes, point, strict=True))
