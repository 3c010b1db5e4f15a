"""A .gif that runs along one dimension of a matrix, on one scale throughout."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from landscape_service.analysis.members import SEED, Member, grouped
from landscape_service.core.errors import JobError, suggest
from landscape_service.report.figures import figure_of, is_plane, surfaces_of
from landscape_service.report.files import replacing
from landscape_service.report.lines import curves_of
from landscape_service.report.options import PlotOptions

_MOST_FRAMES = 1000
_FRAME_MILLISECONDS = 400


def write_film(members: Sequence[Member], path: str | os.PathLike[str], look: PlotOptions) -> None:
    along = _dimension(members, look.along)
    frames = grouped([replace(m, labels={along: m.labels[along]}) for m in members])
    if len(frames) > _MOST_FRAMES:
        raise JobError(f"That would be {len(frames):,} frames, and the limit is {_MOST_FRAMES:,}.")
    scenes = {
        name: [
            replace(m, labels={k: v for k, v in m.labels.items() if k != along})
            for m in members
            if m.labels[along] == first.labels[along]
        ]
        for name, (first, *_) in frames.items()
    }
    if is_plane(members):
        shown = look.range(surfaces_of(members, look))
    else:
        curves = (c for scene in scenes.values() for c in curves_of(look.groups(scene, SEED), look))
        shown = look.range([seed for curve in curves if not curve.on_right for seed in curve.seeds])

    def images() -> Iterator[Image.Image]:
        for name, scene in scenes.items():
            title = f"{look.title}: {name}" if look.title else name
            canvas = FigureCanvasAgg(figure_of(scene, replace(look, title=title), shown=shown))
            canvas.draw()
            yield Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    with replacing(path) as draft:
        next(rest := images()).save(
            draft, save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0
        )


def _dimension(members: Sequence[Member], given: str | None) -> str:
    names = [name for name in members[0].labels if all(name in m.labels for m in members)]
    if not names:
        raise JobError("A film needs a matrix, or several stores.")
    if given is not None and given not in names:
        raise JobError(f"There is no dimension '{given}'. {suggest(given, names)}")
    likely = [name for name in names if name != SEED] or names
    if given is None and len(likely) > 1:
        raise JobError(
            f"Say with `along` which dimension the film runs through: {', '.join(names)}."
        )
    return given or likely[0]
