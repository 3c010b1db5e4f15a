"""What is drawn over a plane: checkpoints, paths and minima."""

from dataclasses import dataclass

import numpy as np

from landscape_service.analysis.findings import best_of, optima_of
from landscape_service.analysis.surface import Surface, space_of
from landscape_service.core.grid import Floats

_MOST_NAMES = 4
_MOST_MINIMA = 8


@dataclass(frozen=True)
class Marks:
    paths: dict[str, Floats]
    points: Floats
    names: list[str]
    """Of each point. Along a trajectory, only the ends have one."""
    minima: Floats
    optimum: str
    """What those are. In a merge, or where higher is better, there is only the best point."""
    centre: Floats
    """The model's own weights, where the axes are steps away from them."""


def marks_of(surface: Surface) -> Marks:
    dataset = surface.source.dataset
    space = space_of(dataset)
    names = [landmark["name"] for landmark in space.landmarks]
    if len(names) > _MOST_NAMES:
        names[1:-1] = [""] * (len(names) - 2)
    is_flat = len(np.unique(surface.finite)) < 2
    better = surface.source.better
    optima = optima_of(surface.source, 513) if better and not is_flat else []
    is_best = better == "higher" or space.kind == "merge"
    best = best_of(surface.source, optima) if optima and is_best else None
    minima = [best] if best else [m for m in optima if not m["on_border"]]
    return Marks(
        {name: np.array(path) for name, path in space.paths.items()},
        np.array([[mark["x"], mark["y"]] for mark in space.landmarks]).reshape(-1, 2),
        names,
        np.array([[m["x"], m["y"]] for m in minima][:_MOST_MINIMA]).reshape(-1, 2),
        "best" if is_best else "minimum",
        np.array([] if space.landmarks or space.kind == "parameters" else space.centre).reshape(
            -1, 2
        ),
    )
