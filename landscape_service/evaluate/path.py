"""What all evaluation paths share, and the reference in the form of one."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from landscape_service.core.subspace import Subspace
from landscape_service.core.tally import Tally
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.feed import Splits
from landscape_service.evaluate.padding import labels_by_position
from landscape_service.evaluate.reference import Predictions, add_up, reference
from landscape_service.evaluate.replica import Replica
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective

CLASSES_SHOWN = 8
_EXCERPT = 128


class PathRefused(Exception):
    """A fast path cannot serve this job. The message says why."""


def why_dropped(error: Exception) -> str:
    """What stopped a path, in one line. A fault of the device is no reason, and is raised again."""
    if is_device_fault(error):
        raise error
    if isinstance(error, PathRefused):
        return str(error)
    headline = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {headline[:160]}"


class EvaluationPath(Protocol):
    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        """Totals and counts [points, columns], then if asked for an excerpt of each output."""


def summarise(
    objective: Objective, device: torch.device, predictions: Predictions, excerpts: bool
) -> list[Tensor]:
    """One point's totals and counts, then if asked for an excerpt of each output."""
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def watched() -> Predictions:
        for prediction in predictions:
            labelled = labels_by_position(objective, prediction.targets)
            for position, output in enumerate(tree.tensors(prediction.outputs)):
                if labelled and output.ndim == 3:
                    excerpt = _excerpt_where(
                        labelled[1], output[..., shown_classes(output.shape[2])]
                    )
                else:
                    excerpt = _excerpt(output)
                seen[position].append(excerpt.to(device))
            yield prediction

    tally = add_up(objective, watched() if excerpts else predictions, device)
    return [*tally, *map(torch.cat, seen.values())]


def tally_of(results: list[list[Tensor]], objective: Objective) -> Tally:
    """Brings what some calls of a path returned to the host, with one wait for the device."""
    totals, counts = ([result[part] for result in results] for part in (0, 1))
    if all(count.stride(0) == 0 for count in counts):  # They do not depend on the point.
        counts = [counts[0][:1]]
    table, points = torch.cat(totals + counts).cpu().numpy(), sum(map(len, totals))
    return Tally(table[:points], table[points:], objective.is_mean)


def _excerpt(output: Tensor) -> Tensor:
    """Some evenly spaced entries from every sample."""
    if output.numel() < _EXCERPT:
        return output.flatten().clone()
    by_sample = output.reshape(len(output), -1)
    return by_sample[:, :: by_sample.shape[1] // _EXCERPT + 1].clone().flatten()


def shown_classes(count: int) -> slice:
    """A few evenly spaced classes, by whose logits a path is verified."""
    step = max(count // CLASSES_SHOWN, 1)
    return slice(0, step * CLASSES_SHOWN, step)


def _excerpt_where(is_labelled: Tensor, logits: Tensor) -> Tensor:
    """The logits at some evenly spaced labelled positions of every sample, with no wait."""
    count = _EXCERPT // CLASSES_SHOWN
    ranks = is_labelled.cumsum(1)
    wanted = torch.arange(count, device=ranks.device) * ranks[:, -1:] // count + 1
    positions = torch.searchsorted(ranks, wanted).clamp_max(ranks.shape[1] - 1)
    chosen = logits.take_along_dim(positions[:, :, None], 1)
    return chosen.where(ranks[:, -1:, None] > 0, 0).flatten()


@dataclass(frozen=True)
class ReferencePath:
    replica: Replica
    subspace: Subspace
    splits: Splits
    observe: Callable[[Predictions], Predictions] = iter

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        (row,), replica = rows, self.replica
        source = self.splits.get(replica.objective.batchnorm_split or "")
        weights = partial(self.subspace.weights, row)
        predictions = self.observe(reference(replica, weights, self.splits, span, source))
        results = summarise(replica.objective, replica.device, predictions, excerpts)
        return [result[None] for result in results]
