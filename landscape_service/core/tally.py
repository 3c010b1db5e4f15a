"""What part of the data adds to the metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Floats, Mask


@dataclass(frozen=True)
class Tally:
    """Tallies of the same points on different batches add up."""

    totals: Floats
    """[points, columns]"""
    counts: Floats
    """How many items each total covers. One row serves if all points have the same."""
    is_mean: Mask
    """For each column. The others are sums."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.totals + other.totals, self.counts + other.counts, self.is_mean)

    @classmethod
    def stacked(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Of different points on the same batches."""
        if len(tallies) == 1:
            return tallies[0]
        counts = tallies[0].counts[:1]
        if not all(np.array_equal(each.counts, counts) for each in tallies):
            counts = np.concatenate([np.broadcast_to(t.counts, t.totals.shape) for t in tallies])
        return cls(np.concatenate([each.totals for each in tallies]), counts, tallies[0].is_mean)

    @property
    @np.errstate(all="ignore")
    def values(self) -> Floats:
        return np.asarray(self.totals / np.where(self.is_mean, self.counts, 1))
