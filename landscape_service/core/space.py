"""What a store and a picture need to know about a slice of weight space."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from landscape_service.core.curves import CurveKind, blend
from landscape_service.core.grid import Floats


@dataclass(frozen=True)
class Space:
    """Plain data, stored as JSON."""

    kind: str
    labels: list[str]
    """One per axis."""
    centre: list[float]
    """Where the model's own weights lie."""
    landmarks: list[dict[str, Any]] = field(default_factory=list)
    """Each has `name`, `x`, and `y` on a plane; some have more facts."""
    paths: dict[str, list[list[float]]] = field(default_factory=dict)
    """Lines to draw on a plane, by name."""
    isometric: bool = False
    """Whether a step means the same on both axes."""
    curve: CurveKind | None = None
    """Set where x runs along a curve, whose nodes after the first are the directions."""
    facts: dict[str, Any] = field(default_factory=dict)

    def coefficients(self, points: Floats, directions: int) -> Floats:
        """The multiple of each direction at each point."""
        if self.curve is None:
            return points
        return np.ascontiguousarray(blend(self.curve, directions + 1, points[:, 0])[:, 1:])


def describe_alignment(facts: dict[str, Any]) -> str:
    pinned = (
        f" {count} group(s) failed verification, and stay."
        if (count := facts["pinned_groups"])
        else ""
    )
    return (
        f"Aligned {facts['name']}: {facts['share']:.1%} of the weights could be permuted, and "
        f"the distance fell from {facts['distance_before']:.4g} to {facts['distance_after']:.4g}."
    ) + pinned
