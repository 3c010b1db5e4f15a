"""What a store and a picture need to know about a slice of weight space."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from landscape_service.core.aliases import Json
from landscape_service.core.curves import CurveKind, blend
from landscape_service.core.grid import Floats

Value = TypeVar("Value")

BY_DIFFERENCES = (
    "Autograd has no true second derivative of this loss, so the Hessian's products are "
    "differences of gradients, in float64."
)
"""What is said of a space with the fact `by_differences`."""
CURVATURE_FACTS = "curvature_of", "preconditioner"
"""The facts that say which matrix a store's curvature is of."""


@dataclass(frozen=True)
class Space:
    """A description of a slice of weight space, as plain data that is stored as JSON."""

    kind: str
    labels: list[str]
    """The label of each axis."""
    centre: list[float]
    """Where the model's own weights lie."""
    landmarks: list[dict[str, Json]] = field(default_factory=list)
    """Points to mark. Each has `name`, `x`, and `y` on a plane; some have more facts."""
    paths: dict[str, list[list[float]]] = field(default_factory=dict)
    """Lines to draw on a plane, by name."""
    isometric: bool = False
    """Whether a step means the same on both axes."""
    curve: CurveKind | None = None
    """The curve that x runs along, if any. Its nodes after the first are the directions."""
    facts: dict[str, Json] = field(default_factory=dict)
    measured: list[dict[str, Json]] = field(default_factory=list)
    """The centre and the checkpoints, where the grid does not measure them. Each has its
    coordinates as `at`, and each metric under `values`.
    """

    @property
    def checkpoints(self) -> list[tuple[str, list[float]]]:
        """The name and the coordinates of each landmark that lies in the space."""
        if self.kind == "pca":  # Those are only projections.
            return []
        return [(mark["name"], [mark[n] for n in "xy" if n in mark]) for mark in self.landmarks]

    def values_at(self, point: Sequence[float]) -> dict[str, float] | None:
        """Each metric, if this point is among those that were `measured` beside the grid."""
        return next((each["values"] for each in self.measured if each["at"] == list(point)), None)

    def coefficients(self, points: Floats, directions: int) -> Floats:
        """The multiple of each direction at each point."""
        if self.curve is None:
            return points
        return np.ascontiguousarray(blend(self.curve, directions + 1, points[:, 0])[:, 1:])


def shared_by(spaces: Sequence[Space]) -> Space:
    """A space with only what is true of all of these, such as the members of a matrix."""
    first = spaces[0]

    def common(values: Sequence[Value], otherwise: Value) -> Value:
        return values[0] if all(value == values[0] for value in values) else otherwise

    def label(axis: int) -> str:
        own = [space.labels[axis] for space in spaces]
        without_figures = [text.partition(" (")[0] for text in own]
        return common(own, common(without_figures, "xy"[axis]))

    return Space(
        kind=common([space.kind for space in spaces], "unknown"),
        labels=[label(axis) for axis in range(len(first.labels))],
        centre=common([space.centre for space in spaces], [math.nan] * len(first.centre)),
        landmarks=common([space.landmarks for space in spaces], []),
        paths=common([space.paths for space in spaces], {}),
        isometric=all(space.isometric for space in spaces),
        curve=common([space.curve for space in spaces], None),
        facts={
            key: fact
            for key, fact in first.facts.items()
            if all(space.facts.get(key) == fact for space in spaces)
        },
    )


def describe_alignment(facts: dict[str, Json]) -> str:
    """Say what aligning one checkpoint achieved."""
    text = (
        f"Aligned {facts['name']}: {facts['share']:.1%} of the weights could be permuted, and "
        f"the distance fell from {facts['distance_before']:.4g} to {facts['distance_after']:.4g}."
    )
    if facts["pinned_groups"]:
        text += f" {facts['pinned_groups']} group(s) failed verification, and stay."
    return text


def describe_curvature(facts: Mapping[str, Json]) -> str:
    """Say which matrix a store's curvature is of, unless that is the plain Hessian."""
    if facts.keys().isdisjoint(CURVATURE_FACTS):
        return ""
    matrix = "Gauss-Newton matrix" if "curvature_of" in facts else "Hessian"
    scaled = ", preconditioned as by Adam" if "preconditioner" in facts else ""
    return f"The curvature is that of the {matrix}{scaled}"
