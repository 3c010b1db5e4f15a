"""Along a trained curve, or over the plane through its ends and its bend."""

from dataclasses import replace

import numpy as np

from landscape_service.core.curves import CurveKind, blend
from landscape_service.core.space import Space
from landscape_service.core.subspace import Subspace
from landscape_service.spaces.checkpoints import plane, plane_positions
from landscape_service.spaces.span import Span


def curve_space(span: Span, kind: CurveKind, axes: int) -> Subspace:
    """`span` holds the offsets of the bends, then of the second end, from the first."""
    gram = span.gram()
    if axes == 1:
        ends = [{"name": "start", "x": 0.0}, {"name": "end", "x": 1.0}]
        space = Space(
            "curve",
            [f"t along the {kind} curve"],
            [0.0],
            ends,
            curve=kind,
            facts={"gram": gram.tolist()},
        )
        return span.subspace(np.eye(span.count), space)
    names = ["start", "end", "bend"]
    start, end, bend = positions = plane_positions(gram[::-1, ::-1], names)
    path = blend(kind, 3, np.linspace(0, 1, 101)) @ np.array([start, bend, end])
    paths = {"curve": path.tolist(), "segment": positions[:2].tolist()}
    space = replace(plane("curve", names, positions), paths=paths)
    return span.subspace(np.linalg.inv([bend, end]), space)
