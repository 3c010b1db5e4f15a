"""What part of the data adds to the metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from landscape_service.core.grid import Floats, Mask


@dataclass(frozen=True)
class Tally:
    """The metrics' totals at some points. Tallies of the same points on other batches add up."""

    totals: Floats
    """One row for each point, and one column for each metric."""
    counts: Floats
    """How many items each total covers. One row serves if all points have the same."""
    is_mean: Mask
    """Whether each column is a mean. The others are sums."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.totals + other.totals, self.counts + other.counts, self.is_mean)

    @classmethod
    def stacked(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Join the tallies of different points on the same batches."""
        if len(tallies) == 1:
            return tallies[0]
        counts = tallies[0].counts[:1]
        if not all(np.array_equal(each.counts, counts) for each in tallies):
            counts = np.concatenate([np.broadcast_to(t.counts, t.totals.shape) for t in tallies])
        return cls(np.concatenate([each.totals for each in tallies]), counts, tallies[0].is_mean)

    @property
    @np.errstate(all="ignore")
    def values(self) -> Floats:
        """The metrics at each point: the totals, over their counts where they are means."""
        return np.asarray(self.totals / np.where(self.is_mean, self.counts, 1))
