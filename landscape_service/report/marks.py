"""What is drawn over a plane: checkpoints, paths and minima."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from landscape_service.analysis.attributes import space_of
from landscape_service.analysis.findings import best_of, optima_of
from landscape_service.analysis.surface import Surface
from landscape_service.core.aliases import Json
from landscape_service.core.grid import Floats

_MOST_NAMES = 4  # With more landmarks than this, only the first and the last are named.
_MOST_MINIMA = 8
_MOST_SIDE = 513  # Points an axis at which minima are told apart.


@dataclass(frozen=True)
class Marks:
    """The marks on one plane. Each array has a row of x and y for each point."""

    paths: dict[str, Floats]
    points: Floats
    """The landmarks."""
    names: list[str]
    """The name of each landmark. Along a trajectory, only the ends have one."""
    minima: Floats
    optimum: str
    """The legend's word for `minima`. A merge or a score has only its "best" point there."""
    centre: Floats
    """The model's own weights, where the axes are steps away from them."""


def marks_of(surface: Surface) -> Marks:
    """Work out what to mark on a plane, for a figure or for the page."""
    space = space_of(surface.source.dataset)
    only_best = surface.source.better == "higher" or space.kind == "merge"
    has_centre = not space.landmarks and space.kind != "parameters"
    return Marks(
        paths={name: np.array(path) for name, path in space.paths.items()},
        points=_coordinates(space.landmarks),
        names=names_to_show(space.landmarks),
        minima=_coordinates(_marked_optima(surface, only_best)),
        optimum="best" if only_best else "minimum",
        centre=np.array(space.centre if has_centre else []).reshape(-1, 2),
    )


def names_to_show(landmarks: Sequence[Mapping[str, Json]]) -> list[str]:
    """Each landmark's name. Of many, such as along a trajectory, only the ends keep theirs."""
    names = [landmark["name"] for landmark in landmarks]
    if len(names) > _MOST_NAMES:
        names[1:-1] = [""] * (len(names) - 2)
    return names


def _marked_optima(surface: Surface, only_best: bool) -> Sequence[Mapping[str, Json]]:
    """The lowest minima inside the border, or only the best point. A flat surface has none."""
    is_flat = len(np.unique(surface.finite)) < 2
    if is_flat or not surface.source.better:
        return []
    optima = optima_of(surface.source, _MOST_SIDE)
    if optima and only_best and (best := best_of(surface.source, optima)):
        return [best]
    inside = [optimum for optimum in optima if not optimum["on_border"]]
    return inside[:_MOST_MINIMA]


def _coordinates(points: Sequence[Mapping[str, Json]]) -> Floats:
    return np.array([[point["x"], point["y"]] for point in points]).reshape(-1, 2)
