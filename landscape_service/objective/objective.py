"""What is measured at each point: a model, fixed batches and the metrics on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.errors import JobError, listed
from landscape_service.core.grid import Mask
from landscape_service.core.tensors import named_tensors
from landscape_service.objective.memory import weight_bytes

Precision = Literal["float32", "tf32", "bfloat16", "float16", "native"]
HALVES: dict[Precision, torch.dtype] = {"bfloat16": torch.bfloat16, "float16": torch.float16}
Combine = Literal["mean", "sum", "whole"]
State = Literal["reset", "carry"]
Better = Literal["higher", "lower"]
Key = int | str

Count = Callable[[Any], Tensor | int]
"""How many items a mean covers, given the batch's targets."""

Reduction = Count | Literal["sum", "whole", "weight"]
"""How a metric's batches combine. Under "weight" the score itself returns the count."""


def weight_of(metric: str) -> str:
    """The key for a count that applies to one metric alone."""
    return f"weight of {metric}"


class Batch(NamedTuple):
    inputs: Any
    targets: Any


@dataclass(frozen=True)
class BatchKeys:
    """Which entries of a batch are which, as far as the user has said."""

    inputs: Sequence[Key] | None = None
    targets: Sequence[Key] | None = None


@dataclass(frozen=True)
class Metric:
    function: Callable[[Any, Any], Any]
    combine: Combine | None = None


@dataclass(frozen=True)
class Scoring:
    """With neither a loss nor a measure, the model must compute its own loss."""

    metrics: Mapping[str, Metric] = field(default_factory=dict)
    """Functions of outputs and targets. The loss is among them, as "loss"."""
    measure: Metric | None = None
    gradients: bool = False

    @property
    def functions(self) -> list[Any]:
        return [metric.function for metric in (*self.metrics.values(), self.measure) if metric]


@dataclass(frozen=True)
class Score:
    """How one of the user's functions yields named scalars for a batch, and how those combine."""

    key: str
    """The function's name in `Scoring.metrics`."""
    call: Callable[[Any, Any, Any], Mapping[str, Tensor]]
    """From that function, the outputs and the targets."""
    reductions: Mapping[str, Reduction]
    better: Mapping[str, Better] = field(default_factory=dict)
    is_share: bool = False
    """Whether it counts hits, and so moves in steps between 0 and 1."""
    tried_on: Any = None
    """How to count a batch's samples, if the reductions were found by trial and need verifying."""
    part: int | None = None
    """With a measure beside a loss, outputs and targets are pairs, and it takes this one."""
    is_torch_loss: bool = False
    """Whether it is known to read only outputs and targets, and to add up over samples."""

    def own(self, pair: Any) -> Any:
        return pair if self.part is None else pair[self.part]

    @property
    def needs_whole_split(self) -> bool:
        return "whole" in self.reductions.values()


@dataclass(frozen=True)
class Placement:
    """Where a job on a GPU departs from moving its modules and its whole batch, and no more."""

    on_host: frozenset[int] = frozenset()
    """Which of a batch's tensors must stay behind, such as the lengths of sequences."""
    moved: frozenset[str] = frozenset()
    """Whose other tensors must go too: the "model"'s, or those of the "scores"."""


@dataclass(frozen=True)
class ModelConventions:
    """What a worker learns by trying the model. It holds none of the user's objects."""

    formats: Mapping[str, Callable[[Any], Batch]]
    """How each split's batches divide."""
    forward: Callable[["Objective", Any], Any]
    scores: Sequence[Score]
    random: bool = False
    """Whether evaluation draws random numbers, which must then be the same at every point."""
    placement: Placement = Placement()
    notes: Sequence[str] = ()
    is_lightning_step: bool = False


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    splits: Mapping[str, Sequence[Any]]
    scoring: Scoring
    batchnorm_split: str | None = None
    """The split from which BatchNorm statistics are recomputed at each point, if they are."""
    precision: Precision = "float32"
    state: State | None = None
    keys: Mapping[str, BatchKeys] = field(default_factory=dict)
    wants_own_loss: bool = True
    """Beside a measure. A store that was made without it goes on without it."""
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    on_gpu: Sequence[Tensor] = ()
    """Tensors that were on a GPU before they were sent to a worker, wherever they are held."""
    tried: ModelConventions | None = None

    @property
    def inferred(self) -> ModelConventions:
        assert self.tried, "no worker has tried the model yet"
        return self.tried

    @property
    def modules(self) -> list[nn.Module]:
        """The model, and the losses that must follow it to its device."""
        return [self.model, *(f for f in self.scoring.functions if isinstance(f, nn.Module))]

    @property
    def widens(self) -> bool:
        """Whether weights in half precision are evaluated in float32."""
        return self.precision != "native"

    @property
    def is_autocast(self) -> bool:
        return self.precision in HALVES

    @property
    def working_bytes(self) -> int:
        return weight_bytes(named_tensors(self.model).values(), self.widens)

    @property
    def half_weights(self) -> Precision | None:
        """The half precision that the model itself runs in, if it does."""
        dtypes = set() if self.widens else {p.dtype for p in self.model.parameters()}
        return next((name for name, half in HALVES.items() if half in dtypes), None)

    @property
    def metrics(self) -> list[str]:
        return [name for score in self.inferred.scores for name in score.reductions]

    @property
    def columns(self) -> list[str]:
        """The names of the values that each point yields, in order."""
        return [f"{split}_{metric}" for split in self.splits for metric in self.metrics]

    @property
    def loss(self) -> str:
        return "loss" if "loss" in self.metrics else self.metrics[0]

    @property
    def loss_score(self) -> Score:
        return next(score for score in self.inferred.scores if self.loss in score.reductions)

    @property
    def loss_columns(self) -> list[str]:
        return [f"{split}_{self.loss}" for split in self.splits]

    @property
    def share_columns(self) -> list[int]:
        shares = [score.is_share for score in self.inferred.scores for _ in score.reductions]
        return np.flatnonzero(shares * len(self.splits)).tolist()

    @property
    def is_mean(self) -> Mask:
        """For each column."""
        reductions = (r for score in self.inferred.scores for r in score.reductions.values())
        return np.array([r not in ("sum", "whole") for r in reductions] * len(self.splits))

    @property
    def is_loss_a_mean(self) -> bool:
        return bool(self.is_mean[self.metrics.index(self.loss)])

    @property
    def is_divisible(self) -> bool:
        """Whether a point's batches can be evaluated apart, and their tallies added."""
        needs_whole = any(score.needs_whole_split for score in self.inferred.scores)
        return not (needs_whole or self.batchnorm_split or self.state == "carry")

    @property
    def has_only_torch_losses(self) -> bool:
        return all(score.is_torch_loss for score in self.inferred.scores)

    @property
    def better(self) -> dict[str, Better]:
        """For each metric that is known to have a better direction."""
        return {name: way for score in self.inferred.scores for name, way in score.better.items()}

    def forward(self, inputs: Any, part: int | None = None) -> Any:
        forward: Any = self.inferred.forward
        return (forward if part is None else forward.parts[part])(self, inputs)

    def forward_with_own_loss(self, batch: Batch) -> tuple[Any, Tensor | None]:
        """The outputs, and the model's own loss if the job's loss is a stand-in for that."""
        score = self.loss_score
        if not self._stands_in(score):
            return self.forward(batch.inputs), None
        forward: Any = self.inferred.forward
        if score.part is None:
            found: tuple[Any, Tensor] = forward.with_labels(self, *batch)
            return found
        outputs, loss = forward.parts[0].with_labels(self, *map(score.own, batch))
        return (outputs, self.forward(batch.inputs[1], part=1)), loss

    def _stands_in(self, score: Score) -> bool:
        """Whether it is the cross-entropy that the model's own loss was found to equal."""
        return score.is_torch_loss and not score.is_share and self.function(score.key) is None

    def function(self, key: str) -> Any:
        metric = self.scoring.metrics.get(key)
        return metric.function if metric else None

    def shares(
        self, score: Score, outputs: Any, targets: Any, own_loss: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor, Tensor | int]]:
        """What one batch adds to the total and the count of each of a score's metrics."""
        outputs, targets = score.own(outputs), score.own(targets)
        function = self.function(score.key)
        if own_loss is not None and self._stands_in(score):
            function = partial(_given, own_loss)
        scalars = score.call(function, outputs, targets)
        if absent := score.reductions.keys() - scalars.keys():
            raise JobError(
                f"{listed(absent)} is given for some batches, but not for all. Leave the others "
                'out of the data, or let a [measure] return "weight": 0 for them.'
            )
        for name, reduction in score.reductions.items():
            if reduction in ("sum", "whole"):
                yield name, scalars[name].double(), 1
            else:
                key = "weight" if "weight" in scalars else weight_of(name)
                count = reduction(targets) if callable(reduction) else scalars[key].double()
                yield name, _weighted(scalars[name].double(), count), count

    def loss_share(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor | int]:
        shares = self.shares(self.loss_score, outputs, targets)
        return next((total, count) for name, total, count in shares if name == self.loss)


def _given(loss: Tensor, outputs: Any, targets: Any) -> Tensor:
    return loss


def _weighted(mean: Tensor, count: Tensor | int) -> Tensor:
    # The mean over a batch of padding is NaN, and must add nothing.
    if isinstance(count, Tensor):
        total = mean * count
        return total.masked_fill((count == 0).to(total.device), 0)
    return mean * count if count else torch.zeros_like(mean)
