"""What is interpolated: a metric's values, or their signed logarithm."""

from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Floats

FLOOR = 1e-6
"""Errors are relative to max(|true|, FLOOR x the starting grid's median size)."""


@dataclass(frozen=True)
class Scale:
    floor: float
    logarithmic: bool

    def encode(self, values: Floats) -> Floats:
        return np.arcsinh(values / self.floor) if self.logarithmic else values

    def decode(self, encoded: Floats) -> Floats:
        return np.sinh(encoded) * self.floor if self.logarithmic else encoded

    def relative(self, error: Floats, encoded: Floats) -> Floats:
        return error if self.logarithmic else error / np.fmax(np.abs(encoded), self.floor)


def scales_for(values: Floats, is_share: bool) -> list[Scale]:
    """Those that suit these values. The logarithm is last, if it does."""
    if is_share:  # Near zero, a share's relative error would say nothing.
        return [Scale(1.0, False)]
    finite = values[np.isfinite(values)]
    sizes = np.abs(finite[finite != 0])
    floor = FLOOR * float(np.median(sizes)) if len(sizes) else FLOOR
    is_positive = bool(len(finite) and finite.min() > 0)
    return [Scale(floor, False), *[Scale(floor, True)] * is_positive]
