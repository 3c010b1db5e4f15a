"""What is measured at each point: a model, fixed batches and the metrics on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from landscape_service.objective import tree

Precision = Literal["float32", "tf32", "bfloat16", "float16"]

Count = Callable[[Any], Tensor | int]
"""How many items a mean covers, given the batch's targets."""

Rule = Count | Literal["sum", "whole", "weight"]
"""How a metric's batches combine. Under "weight" the score itself returns the count."""


class Batch(NamedTuple):
    inputs: Any
    targets: Any


@dataclass(frozen=True)
class Score:
    """A function from a batch's outputs and targets to named scalars, with a rule for each."""

    call: Callable[[Any, Any], Mapping[str, Tensor]]
    rules: Mapping[str, Rule]
    is_share: bool = False
    """Whether it counts hits, and so moves in steps between 0 and 1."""

    @property
    def needs_whole_split(self) -> bool:
        return "whole" in self.rules.values()

    def shares(
        self, outputs: Any, targets: Any
    ) -> Iterator[tuple[str, Tensor, Tensor | int | None]]:
        """What one batch adds to each metric's total, and to its count if it is a mean."""
        scalars = self.call(outputs, targets)
        for name, rule in self.rules.items():
            if rule in ("sum", "whole"):
                yield name, scalars[name].double(), None
            else:
                count = rule(targets) if callable(rule) else scalars["weight"].double()
                yield name, _weighted(scalars[name].double(), count), count


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    forward: Callable[[nn.Module, Any], Any]
    scores: Sequence[Score]
    splits: Mapping[str, Sequence[Batch]]
    criteria: Sequence[nn.Module] = ()
    """Modules that the scores use, which must follow the model to its device."""
    gradients: bool = False
    random: bool = False
    """Whether evaluation draws random numbers, which must then be the same at every point."""
    batchnorm_split: str | None = None
    """The split from which BatchNorm statistics are recomputed at each point, if they are."""
    precision: Precision = "float32"
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    @property
    def metrics(self) -> list[str]:
        return [name for score in self.scores for name in score.rules]

    @property
    def columns(self) -> list[str]:
        """The names of the values that each point yields, in order."""
        return [f"{split}_{metric}" for split in self.splits for metric in self.metrics]

    @property
    def loss(self) -> str:
        return "loss" if "loss" in self.metrics else self.metrics[0]

    @property
    def loss_columns(self) -> list[str]:
        return [f"{split}_{self.loss}" for split in self.splits]

    @property
    def share_columns(self) -> list[int]:
        shares = [score.is_share for score in self.scores for _ in score.rules] * len(self.splits)
        return [index for index, is_share in enumerate(shares) if is_share]

    def first_batches(self) -> "Objective":
        return replace(self, splits={name: [split[0]] for name, split in self.splits.items()})

    def first_samples(self, count: int) -> "Objective":
        return replace(self, splits={k: _head(split, count) for k, split in self.splits.items()})

    def loss_share(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor | int | None]:
        """What one batch adds to the loss, and its count if the loss is a mean."""
        score = next(score for score in self.scores if self.loss in score.rules)
        return next(row[1:] for row in score.shares(outputs, targets) if row[0] == self.loss)

    def tally(self, results: Iterable[tuple[Any, Any]]) -> list[Tensor]:
        """Each metric over a whole split, in float64, from its batches' outputs and targets."""
        totals: dict[str, Tensor] = {}
        counts: dict[str, Tensor | int] = {}
        kept = []
        on_whole = [score for score in self.scores if score.needs_whole_split]
        per_batch = [score for score in self.scores if not score.needs_whole_split]
        for outputs, targets in results:
            if on_whole:
                kept.append((outputs, targets))
            for score in per_batch:
                for name, share, count in score.shares(outputs, targets):
                    totals[name] = totals[name] + share if name in totals else share
                    if count is not None:
                        counts[name] = counts[name] + count if name in counts else count
        for score in on_whole:
            totals |= {name: value for name, value, _ in score.shares(*tree.joined(kept))}
        return [totals[n] / counts[n] if n in counts else totals[n] for n in self.metrics]


def _weighted(mean: Tensor, count: Tensor | int) -> Tensor:
    # The mean over a batch of padding is NaN, and must add nothing.
    if isinstance(count, Tensor):
        return torch.where(count == 0, 0, mean * count)
    return mean * count if count else torch.zeros_like(mean)


def start_of(batch: Batch, count: int) -> Batch:
    """Its first samples, for a trial. Targets may be flattened, with several rows for a sample."""
    total = tree.rows(batch)

    def cut(targets: Tensor) -> Tensor:
        divides = targets.ndim and total and len(targets) % total == 0
        return targets[: len(targets) // total * count] if divides else targets

    return Batch(tree.sliced(batch.inputs, 0, count), tree.mapped(cut, batch.targets))


def _head(batches: Iterable[Batch], count: int) -> list[Batch]:
    """Whole batches up to `count` samples, or the start of the first if that is longer."""
    taken: list[Batch] = []
    for batch in batches:
        if tree.rows(batch) > count:
            return taken or [start_of(batch, count)]
        taken.append(batch)
        count -= tree.rows(batch)
    return taken
