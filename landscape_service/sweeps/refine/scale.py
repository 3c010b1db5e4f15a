"""What is interpolated: a metric's values, or their signed logarithm."""

from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Floats

FLOOR = 1e-6
"""Errors are relative to max(|true|, FLOOR x the starting grid's median size)."""


@dataclass(frozen=True)
class Scale:
    """Maps a metric's values to those that are interpolated, and back."""

    floor: float
    """The least size that an error is relative to. The logarithm is linear below it."""
    logarithmic: bool

    def encode(self, values: Floats) -> Floats:
        return np.arcsinh(values / self.floor) if self.logarithmic else values

    def decode(self, encoded: Floats) -> Floats:
        return np.sinh(encoded) * self.floor if self.logarithmic else encoded

    def relative(self, error: Floats, encoded: Floats) -> Floats:
        """Turns the error of encoded values into the relative error of the metric."""
        return error if self.logarithmic else error / np.fmax(np.abs(encoded), self.floor)


def scales_for(values: Floats, is_share: bool) -> list[Scale]:
    """The scales that suit these values: the linear one, then the logarithm if all are positive."""
    if is_share:  # Near zero, a share's relative error would say nothing.
        return [Scale(1.0, logarithmic=False)]
    finite = values[np.isfinite(values)]
    sizes = np.abs(finite[finite != 0])
    floor = FLOOR * float(np.median(sizes)) if len(sizes) else FLOOR
    scales = [Scale(floor, logarithmic=False)]
    if len(finite) and finite.min() > 0:
        scales.append(Scale(floor, logarithmic=True))
    return scales
