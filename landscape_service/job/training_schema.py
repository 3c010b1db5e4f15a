"""The keys of the jobs for `train` and `ensemble`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from landscape_service.core.errors import suggest
from landscape_service.job.fields import Address, Addresses, Seed, Table
from landscape_service.job.schema import Job, LossTable

Rate = Annotated[float, Field(gt=0)]


class _Training(Table):
    epochs: Annotated[int, Field(ge=1)]
    """Passes over the split `train`."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Of SGD."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """On a curve it applies to the point, not to the bends."""
    seed: Seed = 0
    """For shuffling, augmentation, dropout and t."""


class CurveTable(_Training):
    """Trains a curve between two checkpoints."""

    kind: Literal["bezier", "polychain"]
    endpoints: Annotated[Addresses, Field(min_length=2, max_length=2)]
    """The two checkpoints, which stay fixed."""
    align: bool = False
    """First permute the units of the second to match the first."""
    bends: Annotated[int, Field(ge=1, le=64)] = 1
    """They start evenly spaced on the segment."""
    lr: Rate
    """It falls to a hundredth over the second half of training."""


class FgeTable(_Training):
    """Collects a fast geometric ensemble, starting from `model.checkpoint`."""

    kind: Literal["fge"]
    lr1: Rate
    """The rate at the start and end of a cycle."""
    lr2: Rate
    """The rate in the middle of a cycle, where a checkpoint is collected."""
    cycle_epochs: Annotated[int, Field(ge=1)] = 2
    """The method calls for 2 to 4."""

    @model_validator(mode="after")
    def _reaches_a_low_point(self) -> Self:
        if self.lr2 >= self.lr1:
            raise ValueError("lr2 is the low point of the cycle, so it must be below lr1")
        if 2 * self.epochs < self.cycle_epochs:
            raise ValueError("epochs must cover half a cycle at least, or nothing is collected")
        return self


class TrainJob(Job):
    train: Annotated[CurveTable | FgeTable, Field(discriminator="kind")]

    @property
    def input_files(self) -> list[str]:
        ends = self.train.endpoints if isinstance(self.train, CurveTable) else []
        return [*super().input_files, *ends]

    @property
    def batchnorm(self) -> str:
        return self.numerics.batchnorm or ("stored" if self.train.kind == "fge" else "recompute")

    @property
    def is_evaluated(self) -> bool:
        """Whether the job has keys that matter only for measuring what was trained."""
        numerics_keys = self.numerics.model_fields_set - {"precision"}
        return len(self.data) > 1 or bool(self.metrics) or bool(numerics_keys)

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if (self.execution.workers or 1) > 1:
            raise ValueError("training runs on one worker. Remove execution.workers")
        if "train" not in self.data:
            raise ValueError("training needs the split 'train'. Add [data.train]")
        if self.train.kind == "fge" and not self.model.checkpoint:
            raise ValueError("fge starts from a trained model. Set model.checkpoint")
        if self.precision != "float32":
            raise ValueError(
                "training runs in the model's own precision. Remove numerics.precision"
            )
        return self


class EnsembleTable(Table):
    paths: Addresses | None = None
    """Checkpoints or globs, in the order in which they join."""
    curve: Address | None = None
    """In place of `paths`: what `train` wrote."""
    points: Annotated[int, Field(ge=2, le=1001)] = 11
    """How many evenly spaced points of the curve."""
    split: str | None = None
    """Where to evaluate. By default the first split other than `train`."""

    @model_validator(mode="after")
    def _has_members(self) -> Self:
        if bool(self.paths) == bool(self.curve):
            raise ValueError("give either paths or curve")
        if self.paths and "points" in self.model_fields_set:
            raise ValueError("points are those of a curve. Remove it, or give curve")
        return self


class EnsembleJob(Job):
    loss: LossTable | None = LossTable(call="torch.nn:CrossEntropyLoss")
    ensemble: EnsembleTable

    @property
    def input_files(self) -> list[str]:
        return [*super().input_files, *(self.ensemble.paths or [self.ensemble.curve or ""])]

    @property
    def batchnorm(self) -> str:
        return self.numerics.batchnorm or "recompute"

    @property
    def split(self) -> str:
        """The split on which the ensemble is evaluated."""
        others = (name for name in self.data if name != "train")
        return self.ensemble.split or next(others, "train")

    @model_validator(mode="after")
    def _classifies(self) -> Self:
        if self.split not in self.data:
            advice = suggest(self.split, self.data)
            raise ValueError(f"ensemble.split: there is no split '{self.split}'. {advice}")
        if self.metrics:
            raise ValueError("an ensemble reports its error and NLL alone. Remove [metrics]")
        if not self.widens:
            raise ValueError('only a sweep takes numerics.precision = "native"')
        if self.measure:
            raise ValueError("an ensemble needs the model's predictions. Remove [measure]")
        return self
