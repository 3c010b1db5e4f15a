"""The line through two checkpoints, and the plane through three."""

from collections.abc import Sequence

import numpy as np

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.spaces.span import Span

# Rounding to float32 alone can move a checkpoint about this far off a line.
_LEAST_SINE = 1e-4


def checkpoint_space(span: Span, names: Sequence[str], may_coincide: bool = False) -> Subspace:
    """`span` holds the offsets of the later checkpoints from the first.

    Two that `may_coincide`, since they were aligned, give a flat line.
    """
    gram = span.gram()
    if gram[0, 0] == 0 and not (may_coincide and span.count == 1):
        raise JobError(
            f"{names[0]} and {names[1]} have identical weights wherever they may move, so no line "
            "passes through them. Give different checkpoints, or widen model.vary."
        )
    if span.count == 1:
        landmarks = [{"name": name, "x": float(x)} for x, name in enumerate(names)]
        label = f"from {names[0]} (0) to {names[1]} (1)"
        facts = {"distance": float(np.sqrt(gram[0, 0]))}
        return span.subspace(
            np.eye(1), Space("checkpoints", [label], [0.0], landmarks, facts=facts)
        )
    positions = plane_positions(gram, names)
    return span.subspace(np.linalg.inv(positions[1:]), plane("checkpoints", names, positions))


def plane_positions(gram: Floats, names: Sequence[str]) -> Floats:
    """Three points' coordinates: the origin, one on the x axis, and one above it."""
    if np.linalg.det(gram) <= _LEAST_SINE**2 * gram[0, 0] * gram[1, 1]:
        raise JobError(
            f"{', '.join(names)} are collinear, so they span no plane. Sweep the line through "
            "two of them, or give a third that is off it."
        )
    return np.vstack([np.zeros(2), np.linalg.cholesky(gram)])


def plane(kind: str, names: Sequence[str], positions: Floats) -> Space:
    landmarks = [
        {"name": name, "x": x, "y": y}
        for name, (x, y) in zip(names, positions.tolist(), strict=True)
    ]
    labels = [f"distance from {names[0]} towards {names[1]}", f"distance towards {names[2]}"]
    return Space(kind, labels, [0.0, 0.0], landmarks, isometric=True)
