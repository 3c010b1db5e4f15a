"""Whether two random draws come from the same data, as far as that can be told."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from landscape_service.core.grid import Floats
from landscape_service.objective import tree
from landscape_service.objective.digests import digest

_STANDARD_ERRORS = 8
_SPREADS = 5


@dataclass(frozen=True)
class Summary:
    """Nothing in it depends on the order of the samples."""

    samples: Counter[str]
    moments: Floats
    """The mean and the standard deviation of each tensor of a batch."""

    @classmethod
    def of(cls, batches: list[Any]) -> "Summary":
        samples = Counter(
            digest(tree.tensors(one)) for batch in batches for one in tree.pieces(batch, 1)
        )
        columns = zip(*map(tree.tensors, batches), strict=False)
        sums = np.array(
            [np.sum([_sums(tensor) for tensor in column], axis=0) for column in columns]
        )
        mean, square = (sums[:, 1:] / np.maximum(sums[:, :1], 1)).T
        return cls(samples, np.stack([mean, np.sqrt(np.maximum(square - mean**2, 0))], axis=1))

    def overlap(self, other: "Summary") -> float:
        return (self.samples & other.samples).total() / max(
            self.samples.total(), other.samples.total()
        )


def _sums(tensor: torch.Tensor) -> list[float]:
    values = tensor.detach().to_dense().real.double().nan_to_num(0, 0, 0)
    return [values.numel(), float(values.sum()), float(values.square().sum())]


def resembles(stored: Summary, first: Summary, second: Summary) -> bool:
    """Whether `stored` is about as close to a fresh draw as a second fresh draw is."""
    count, usual = first.samples.total(), first.overlap(second)
    chance = _STANDARD_ERRORS / math.sqrt(count)
    # The share of samples that two draws have in common varies by this much at most.
    if stored.overlap(first) < usual - chance * math.sqrt(usual * (1 - usual)) - 1e-9:
        return False
    if stored.moments.shape != first.moments.shape:
        return False
    allowed = chance * first.moments[:, 1:] + _SPREADS * np.abs(first.moments - second.moments)
    return bool(
        (np.abs(stored.moments - first.moments) <= allowed + 1e-9 * np.abs(first.moments)).all()
    )
