"""The shapes of curves between two sets of weights."""

import math
from typing import Literal

import numpy as np

from landscape_service.core.grid import Floats

CurveKind = Literal["bezier", "polychain"]


def blend(kind: CurveKind, nodes: int, t: Floats) -> Floats:
    """The share of each node (first end, bends, second end) in the points at `t`, as rows."""
    last = nodes - 1
    node = np.arange(nodes)
    t = t[:, None]
    if kind == "bezier":
        binomials = np.array([math.comb(last, k) for k in range(nodes)], dtype=float)
        return np.asarray(binomials * t**node * (1 - t) ** (last - node))
    return np.asarray(np.maximum(0, 1 - np.abs(t * last - node)))
