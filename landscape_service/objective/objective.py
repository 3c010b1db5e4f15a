"""What is measured at each point: a model, fixed batches and the metrics on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.aliases import ModelInputs, Outputs, Targets, UserBatch, UserFunction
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

Criterion: TypeAlias = Any
"""A loss or metric as the user gave it: a function, a module, or None for the model's own loss."""

ScoreCall = Callable[[Criterion, Outputs, Targets], Mapping[str, Tensor]]
"""Applies a criterion to outputs and targets, and returns named scalars."""

Forward = Callable[["Objective", ModelInputs], Outputs]
"""Runs an objective's model, or its measure, on a batch's inputs."""

Count = Callable[[Targets], Tensor | int]
"""How many items a mean covers, given the batch's targets."""

Reduction = Count | Literal["sum", "whole", "weight"]
"""How a metric's batches combine. Under "weight" the score itself returns the count."""


def weight_of(metric: str) -> str:
    """The key for a count that applies to one metric alone."""
    return f"weight of {metric}"


class Batch(NamedTuple):
    """A user's batch, divided into what the model takes and what the scores take."""

    inputs: ModelInputs
    """The model's (args, kwargs) or, for a measure, the whole batch."""
    targets: Targets


Divider = Callable[[UserBatch], Batch]
"""Divides a user's batch into inputs and targets."""


class LabelledForward(Protocol):
    """A forward function that can also pass the model its labels, and return the model's loss."""

    def with_labels(
        self, objective: "Objective", inputs: ModelInputs, labels: Tensor
    ) -> tuple[Outputs, Tensor]: ...


@dataclass(frozen=True)
class PairedForward:
    """The forward functions of a loss and of a measure beside it. Inputs and outputs are pairs."""

    parts: tuple[Forward, Forward]

    def __call__(self, objective: "Objective", inputs: ModelInputs) -> Outputs:
        pairs = zip(self.parts, inputs, strict=True)
        return tuple(forward(objective, its_inputs) for forward, its_inputs in pairs)


@dataclass(frozen=True)
class BatchKeys:
    """Which entries of a batch are which, as far as the user has said."""

    inputs: Sequence[Key] | None = None
    targets: Sequence[Key] | None = None


@dataclass(frozen=True)
class Metric:
    """A user's loss, metric or measure, and how its batches combine if the user has said."""

    function: UserFunction
    combine: Combine | None = None


@dataclass(frozen=True)
class Scoring:
    """The functions that score a model. With no loss and no measure, the model gives its own."""

    metrics: Mapping[str, Metric] = field(default_factory=dict)
    """Functions of outputs and targets. The loss is among them, as "loss"."""
    measure: Metric | None = None
    """A function of the model and a whole batch."""
    gradients: bool = False
    """Whether autograd stays on during evaluation."""

    @property
    def functions(self) -> list[UserFunction]:
        return [metric.function for metric in (*self.metrics.values(), self.measure) if metric]


@dataclass(frozen=True)
class Score:
    """How one of the user's functions yields named scalars for a batch, and how those combine."""

    key: str
    """The function's name in `Scoring.metrics`."""
    call: ScoreCall
    """Takes that function, the outputs and the targets."""
    reductions: Mapping[str, Reduction]
    better: Mapping[str, Better] = field(default_factory=dict)
    is_share: bool = False
    """Whether it counts hits, and so moves in steps between 0 and 1."""
    tried_on: Any = None
    """The `Samples` of a batch, if the reductions were found by trial and need verifying."""
    part: int | None = None
    """With a measure beside a loss, outputs and targets are pairs, and it takes this one."""
    is_torch_loss: bool = False
    """Whether it is known to read only outputs and targets, and to add up over samples."""

    def own(self, pair: Outputs | Targets) -> Outputs | Targets:
        """This score's part of some outputs or targets: all of them, unless they are a pair."""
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

    formats: Mapping[str, Divider]
    """How each split's batches divide."""
    forward: Forward
    scores: Sequence[Score]
    random: bool = False
    """Whether evaluation draws random numbers, which must then be the same at every point."""
    placement: Placement = Placement()
    notes: Sequence[str] = ()
    is_lightning_step: bool = False


@dataclass(frozen=True)
class Objective:
    """A model, its batches and their scoring, with what a worker has inferred about them."""

    model: nn.Module
    splits: Mapping[str, Sequence[UserBatch]]
    scoring: Scoring
    batchnorm_split: str | None = None
    """The split from which BatchNorm statistics are recomputed at each point, if they are."""
    precision: Precision = "float32"
    state: State | None = None
    keys: Mapping[str, BatchKeys] = field(default_factory=dict)
    wants_own_loss: bool = True
    """Whether the model's own loss is measured beside a measure. A store without it stays so."""
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    on_gpu: Sequence[Tensor] = ()
    """Tensors that were on a GPU before they were sent to a worker, wherever they are held."""
    tried: ModelConventions | None = None

    @property
    def inferred(self) -> ModelConventions:
        """What a worker has learnt by trying the model, which must have happened."""
        assert self.tried, "no worker has tried the model yet"
        return self.tried

    @property
    def modules(self) -> list[nn.Module]:
        """The model, and the losses that must follow it to its device."""
        losses = [loss for loss in self.scoring.functions if isinstance(loss, nn.Module)]
        return [self.model, *losses]

    @property
    def widens(self) -> bool:
        """Whether weights in half precision are evaluated in float32."""
        return self.precision != "native"

    @property
    def is_autocast(self) -> bool:
        return self.precision in HALVES

    @property
    def working_bytes(self) -> int:
        """The size of the model's tensors in the precision in which they are evaluated."""
        return weight_bytes(named_tensors(self.model).values(), self.widens)

    @property
    def half_weights(self) -> Precision | None:
        """The half precision that the model itself runs in, if it does."""
        if self.widens:
            return None
        dtypes = {parameter.dtype for parameter in self.model.parameters()}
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
        """The name of the main metric: "loss", or else the first."""
        return "loss" if "loss" in self.metrics else self.metrics[0]

    @property
    def loss_score(self) -> Score:
        return next(score for score in self.inferred.scores if self.loss in score.reductions)

    @property
    def loss_columns(self) -> list[str]:
        return [f"{split}_{self.loss}" for split in self.splits]

    @property
    def share_columns(self) -> list[int]:
        """The positions of the columns that count hits, such as accuracy."""
        by_metric = [score.is_share for score in self.inferred.scores for _ in score.reductions]
        return np.flatnonzero(by_metric * len(self.splits)).tolist()

    @property
    def is_mean(self) -> Mask:
        """Whether each column is a mean, whose total must be divided by its count."""
        by_metric = [
            reduction not in ("sum", "whole")
            for score in self.inferred.scores
            for reduction in score.reductions.values()
        ]
        return np.array(by_metric * len(self.splits))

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
        """Whether higher or lower is better, for each metric of which that is known."""
        return {name: way for score in self.inferred.scores for name, way in score.better.items()}

    def forward(self, inputs: ModelInputs, part: int | None = None) -> Outputs:
        """The outputs for some inputs. With a measure beside a loss, `part` runs just one."""
        return self._forward_of(part)(self, inputs)

    def _forward_of(self, part: int | None) -> Forward:
        forward = self.inferred.forward
        if part is None:
            return forward
        assert isinstance(forward, PairedForward)
        return forward.parts[part]

    def forward_with_own_loss(self, batch: Batch) -> tuple[Outputs, Tensor | None]:
        """The outputs, and the model's own loss if the job's loss is a stand-in for that."""
        score = self.loss_score
        if not self._stands_in(score):
            return self.forward(batch.inputs), None
        # Only a model that takes labels has a stand-in.
        forward = cast(LabelledForward, self._forward_of(score.part))
        outputs, loss = forward.with_labels(self, score.own(batch.inputs), score.own(batch.targets))
        if score.part is None:
            return outputs, loss
        measured = self.forward(batch.inputs[1], part=1)
        return (outputs, measured), loss

    def _stands_in(self, score: Score) -> bool:
        """Whether a score is the cross-entropy that the model's own loss was found to equal."""
        return score.is_torch_loss and not score.is_share and self.function(score.key) is None

    def function(self, key: str) -> Criterion:
        """The user's loss or metric of this name, or None."""
        metric = self.scoring.metrics.get(key)
        return metric.function if metric else None

    def shares(
        self, score: Score, outputs: Outputs, targets: Targets, own_loss: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor, Tensor | int]]:
        """What one batch adds to the total and the count of each of a score's metrics."""
        outputs = score.own(outputs)
        targets = score.own(targets)
        function = self.function(score.key)
        if own_loss is not None and self._stands_in(score):
            function = partial(_constant_loss, own_loss)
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

    def loss_share(self, outputs: Outputs, targets: Targets) -> tuple[Tensor, Tensor | int]:
        """What one batch adds to the total and the count of the loss."""
        shares = self.shares(self.loss_score, outputs, targets)
        return next((total, count) for name, total, count in shares if name == self.loss)


def _constant_loss(loss: Tensor, outputs: Outputs, targets: Targets) -> Tensor:
    return loss


def _weighted(mean: Tensor, count: Tensor | int) -> Tensor:
    """`mean * count`, or zero for no items: the mean over a batch of padding is NaN."""
    if isinstance(count, Tensor):
        total = mean * count
        return total.masked_fill((count == 0).to(total.device), 0)
    return mean * count if count else torch.zeros_like(mean)
