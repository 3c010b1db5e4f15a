"""Finds the builder for a job's kind of space, and lays the grid over what it builds.

A new kind needs its keys in `job/space_tables.py`, a file here with a `builder`, and a case below.
"""

from typing import assert_never

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.job import space_tables as tables
from landscape_service.job.schema import GridTable
from landscape_service.spaces import (
    checkpoints,
    curve,
    file,
    hessian,
    merge,
    parameters,
    pca,
    random,
)
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder

_MARGIN = 0.2  # Of the landmarks' extent.
_AROUND_A_MIX = {"x": (-0.25, 1.75), "y": (-1.0, 1.0)}  # The best mix lies at (1, 0).


def builder_for(context: SpaceContext) -> SubspaceBuilder:
    """The builder of a job's space. One made of checkpoints also loads its anchor."""
    if not context.axes:
        return parameters.builder_of_no_axes(context)
    if context.loaded.given.directions is not None:
        return file.builder_of_live_directions(context, context.loaded.given.directions)
    match table := context.loaded.job.space:
        case tables.RandomSpace():
            return random.builder(table, context)
        case tables.FileSpace():
            return file.builder(table, context)
        case tables.ParameterSpace():
            return parameters.builder(table, context)
        case tables.CheckpointSpace():
            return checkpoints.builder(table, context)
        case tables.MergeSpace():
            return merge.builder(table, context)
        case tables.PcaSpace():
            return pca.builder(table, context)
        case tables.HessianSpace():
            return hessian.builder(table, context)
        case tables.CurveSpace():
            return curve.builder(table, context)
        case _:
            assert_never(table)


def grid_over(table: GridTable, space: Space) -> Grid:
    """Makes the job's grid. Missing bounds cover the landmarks, on a plane with a margin."""
    axes = []
    for name, axis in zip("xy", table.axes, strict=False):
        marks = [landmark[name] for landmark in space.landmarks] or [0.0]
        if not space.landmarks or (space.kind == "merge" and not any(marks)):  # Nothing to cover.
            marks = [-1.0, 1.0]
        margin = _MARGIN * (max(marks) - min(marks)) if table.y else 0.0
        limits = (
            _AROUND_A_MIX[name]
            if "search" in space.facts
            else (min(marks) - margin, max(marks) + margin)
        )
        low = limits[0] if axis.min is None else axis.min
        high = limits[1] if axis.max is None else axis.max
        axes.append(Axis(float(low), float(high), axis.points))
    if space.curve and (axes[0].min < 0 or axes[0].max > 1):
        raise JobError("grid.x runs along a curve, so it must lie between 0 and 1.")
    return Grid(tuple(axes))
