"""A .gif that runs along one dimension of a matrix, on one scale throughout."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from landscape_service.analysis.members import Member, grouped
from landscape_service.core.errors import JobError, suggest
from landscape_service.report.curves import curves_of, left_surfaces
from landscape_service.report.figures import figure_of, is_plane, surfaces_of
from landscape_service.report.files import replacing
from landscape_service.report.options import PlotOptions
from landscape_service.report.style import Range

_MOST_FRAMES = 1000
_FRAME_MILLISECONDS = 400


def write_film(
    members: Sequence[Member], path: str | os.PathLike[str], options: PlotOptions
) -> None:
    """Write a .gif with one frame for each label along a dimension."""
    along = _film_dimension(members, options.along, options.averaged)
    frames = _frames(members, along)
    value_range = _common_range(members, frames, options)

    def images() -> Iterator[Image.Image]:
        for name, frame in frames.items():
            title = f"{options.title}: {name}" if options.title else name
            figure = figure_of(frame, replace(options, title=title), value_range=value_range)
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            yield Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    with replacing(path) as draft:
        remaining = images()
        first = next(remaining)
        first.save(
            draft, save_all=True, append_images=remaining, duration=_FRAME_MILLISECONDS, loop=0
        )


def _film_dimension(members: Sequence[Member], along: str | None, averaged: list[str]) -> str:
    """The dimension that the film runs through: `along`, or the only one not `averaged`."""
    names = [name for name in members[0].labels if all(name in m.labels for m in members)]
    if not names:
        raise JobError("A film needs a matrix, or several stores.")
    if along is not None and along not in names:
        raise JobError(f"There is no dimension '{along}'. {suggest(along, names)}")
    likely = [name for name in names if name not in averaged] or names
    if along is None and len(likely) > 1:
        raise JobError(
            f"Say with `along` which dimension the film runs through: {', '.join(names)}."
        )
    return along or likely[0]


def _frames(members: Sequence[Member], along: str) -> dict[str, list[Member]]:
    """The members that each frame shows, by the frame's name."""
    groups = grouped([replace(member, labels={along: member.labels[along]}) for member in members])
    if len(groups) > _MOST_FRAMES:
        raise JobError(f"That would be {len(groups):,} frames, and the limit is {_MOST_FRAMES:,}.")
    frames = {}
    for name, group in groups.items():
        label = group[0].labels[along]
        frames[name] = [
            member.without(along) for member in members if member.labels[along] == label
        ]
    return frames


def _common_range(
    members: Sequence[Member], frames: Mapping[str, Sequence[Member]], options: PlotOptions
) -> Range:
    """One range of values that suits every frame."""
    if is_plane(members):
        return options.range(surfaces_of(members, options))
    surfaces = []
    for frame in frames.values():
        curves = curves_of(options.line_groups(frame), options)
        surfaces += left_surfaces(curves)
    return options.range(surfaces)
