"""The job file's keys. `docs/job.md` is generated from these descriptions."""

import math
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError, suggest
from landscape_service.core.execution import Execution
from landscape_service.core.grid import Axis, Grid, require_size
from landscape_service.job.fields import Address, Call, Entries, Name, Seed, Strings, Table
from landscape_service.job.space_tables import RandomSpace, SpaceTable


def _one_at_most(gpus: float) -> float:
    if gpus > 1:
        raise ValueError(
            "a worker uses one GPU, so the others would stand idle. Give 1, or a fraction"
        )
    return gpus


class ModelTable(Call):
    """The call returns a `torch.nn.Module`. It runs under a fixed seed."""

    checkpoint: Address | None = None
    """Weights to load: a file, a folder, a URL, or an id on the Hugging Face Hub."""
    checkpoint_key: str | None = None
    """Which of several sets of weights in a file, such as `"ema"` or `"state_dict.model"`."""
    vary: Strings | None = None
    """Only parameters that match one of these patterns move, such as `["layer3.*"]`. The files of
    a space or an ensemble may then hold those alone.
    """
    state: Literal["reset", "carry"] | None = None
    """For a model that keeps state: reset it before each batch, or carry it through a split."""


class DataTable(Call):
    """One table for each split. The call returns an iterable of batches."""

    inputs: Entries | None = None
    """Which entries of a batch go to the model, by position or key. Only where that is unclear."""
    targets: Entries | None = None
    """Which entries go to the loss."""


class LossTable(Call):
    """`(outputs, targets) -> scalar`. A class is built with `args`; a function is passed them."""

    combine: Literal["mean", "sum", "whole"] | None = None
    """How batches combine. It is found by trial where the value is a sum or a mean. Under `[loss]`
    it may stand without `call`, for the model's own loss.
    """


def _or_own_loss(table: Json) -> Json:
    """Gives a `[loss]` that has only `combine` the call for the model's own loss."""
    is_own = isinstance(table, dict) and table.keys() == {"combine"}
    return table | {"call": "landscape_service.objective.scores:own_loss"} if is_own else table


class MeasureTable(LossTable):
    """Beside `[loss]`, or in its place: `(model, batch) ->` a scalar, or a dict of scalars."""

    gradients: bool = False
    """Allow autograd inside the call."""


class AxisTable(Table):
    min: float | None = None
    """Without limits, an axis covers the space's checkpoints. In a `random` or `hessian` space it
    gets a range around zero that shows the basin and its walls.
    """
    max: float | None = None
    """Like `min`."""
    points: Annotated[int, Field(ge=1)]
    """Evenly spaced, with both ends."""


class GridTable(Table):
    x: AxisTable | None = None
    """Alone, it gives a line. Only a job with `[curvature]` may have no grid."""
    y: AxisTable | None = None
    """The second axis of a plane, with the same keys."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Measure only where the loss cannot be interpolated to this relative error."""

    @property
    def axes(self) -> list[AxisTable]:
        return [axis for axis in (self.x, self.y) if axis]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if not self.x and (self.y or self.tolerance):
            raise ValueError("'grid.x' is missing. Add it")
        require_size(math.prod(axis.points for axis in self.axes))
        known = [
            Axis(0, 1, 1)
            if axis.min is None or axis.max is None
            else Axis(axis.min, axis.max, axis.points)
            for axis in self.axes
        ]
        Grid(tuple(known))
        return self


class CurvatureTable(Table):
    """Adds metrics of the loss's derivatives to each point, over the parameters that may move."""

    of: Literal["hessian", "gauss-newton"] = "hessian"
    """Which matrix. For cross-entropy, the Gauss-Newton matrix is the Fisher matrix."""
    preconditioner: Literal["adam"] | None = None
    """Scale the matrix on both sides by (sqrt(v) + eps)^(-1/2), with Adam's second moment v."""
    optimizer: Address | None = None
    """The file or the Trainer's folder with Adam's state, if `model.checkpoint` lacks it."""
    eigenvalues: Annotated[int, Field(ge=0, le=200)] | None = None
    """How many of the largest. One, if nothing else is asked for."""
    smallest: bool = False
    """The most negative eigenvalue."""
    trace: bool = False
    """With its standard error."""
    by_layer: bool = False
    """Also the trace of each module that owns parameters. It needs `trace`."""
    sharpness: Annotated[float, Field(gt=0)] | None = None
    """The worst rise of the loss within this radius."""
    density: bool = False
    """Of all the eigenvalues. Only without a grid."""
    split: str | None = None
    """Whose loss. By default `train`, or else the first split."""
    seed: Seed = 0
    """For the random vectors."""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.by_layer and not self.trace:
            raise ValueError("by_layer divides the trace. Add trace = true")
        if self.optimizer and not self.preconditioner:
            raise ValueError('optimizer is only for a preconditioner. Add preconditioner = "adam"')
        return self

    @property
    def largest(self) -> int:
        """How many of the largest eigenvalues are wanted."""
        is_empty = not (self.smallest or self.trace or self.sharpness or self.density)
        return int(is_empty) if self.eigenvalues is None else self.eigenvalues


class NumericsTable(Table):
    precision: Literal["float32", "tf32", "bfloat16", "float16", "native"] | None = None
    """Of the forward pass. By default float32, or on a GPU [TF32](gpus.md#tf32) where that proves
    exact enough. `native` runs the model in the dtypes that it was loaded in. Weights are always
    formed in float32 or float64.
    """
    batchnorm: Literal["stored", "interpolate", "recompute"] | None = None
    """By default `recompute` for a space that is made of checkpoints, and otherwise `stored`."""
    batchnorm_split: str = "train"
    """The split from which statistics are recomputed."""


class ExecutionTable(Table):
    """Never part of a job's identity."""

    workers: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """By default one for each GPU, or else as many as cores and memory allow."""
    gpus_per_worker: Annotated[float, Field(ge=0), AfterValidator(_one_at_most)] | None = None
    """1 where there are GPUs. A fraction shares one; 0 runs on CPUs."""
    cpus_per_worker: Annotated[float, Field(gt=0)] | None = None
    """Also the worker's number of threads. By default 1."""
    retries: Annotated[int, Field(ge=0)] = 2
    """How often a point that kills its worker is tried again."""
    node_timeout: Annotated[float, Field(gt=0)] = 900
    """Seconds to wait while a cluster has no node that could hold a worker."""

    def plain(self) -> Execution:
        return Execution(**self.model_dump())


class Job(Table):
    """What every kind of job has."""

    output: Address | None = None
    """A path or an `s3://` URL. By default `runs/JOB.zarr`, or `runs/JOB` for `train`.

    With one, `ensemble` keeps its report there, as `ensemble.json`.
    """
    model: ModelTable
    data: Annotated[dict[Name, DataTable], Field(min_length=1)]
    loss: Annotated[LossTable | None, BeforeValidator(_or_own_loss)] = None
    measure: MeasureTable | None = None
    metrics: dict[Name, LossTable] = {}
    numerics: NumericsTable = NumericsTable()
    execution: ExecutionTable = ExecutionTable()

    @property
    def input_files(self) -> list[str]:
        return [self.model.checkpoint] if self.model.checkpoint else []

    @property
    def calls(self) -> dict[str, Call]:
        """Every table that names a call, by its key."""
        tables: dict[str, Call | None] = {
            "model": self.model,
            "loss": self.loss,
            "measure": self.measure,
        }
        tables |= {f"data.{name}": table for name, table in self.data.items()}
        tables |= {f"metrics.{name}": table for name, table in self.metrics.items()}
        return {key: table for key, table in tables.items() if table}

    @property
    def batchnorm(self) -> str:
        return self.numerics.batchnorm or "stored"

    @property
    def precision(self) -> Literal["float32", "tf32", "bfloat16", "float16", "native"]:
        """The precision of the reference."""
        return self.numerics.precision or "float32"

    @property
    def widens(self) -> bool:
        """Whether half precision is evaluated in float32."""
        return self.numerics.precision != "native"

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        if "loss" in self.metrics or "weight" in self.metrics:
            raise ValueError("a metric cannot be named 'loss' or 'weight'. Rename it")
        return self


def _random_by_default(table: Json) -> Json:
    return {"kind": "random"} | table if isinstance(table, dict) else table


class SweepJob(Job):
    space: Annotated[
        SpaceTable, Field(discriminator="kind"), BeforeValidator(_random_by_default)
    ] = RandomSpace()
    grid: GridTable = GridTable()
    curvature: CurvatureTable | None = None
    better: dict[Name, Literal["higher", "lower"]] = {}
    """Which way each metric improves, as in `top1 = "higher"`. It is known for losses, for the
    built-in accuracy and for torchmetrics. Never part of a job's identity.
    """

    @model_validator(mode="after")
    def _axes_match(self) -> Self:
        space, axes = self.space, len(self.grid.axes)
        if not (axes or self.curvature):
            raise ValueError("'grid' is missing. Add it, or [curvature] for the model alone")
        if not axes and space != RandomSpace():
            raise ValueError("without a grid there is no space to move in. Remove [space]")
        if self.curvature:
            self.curved_split(self.curvature.split, "curvature")
            if axes and self.curvature.density:
                raise ValueError("curvature.density is for one point. Remove it, or the grid")
        space.require_fit(axes, self.model.vary)
        if not self.has_landmarks:
            for name, axis in zip("xy", self.grid.axes, strict=False):
                is_found = space.finds_ranges and axis.min is None and axis.max is None
                if None in (axis.min, axis.max) and not is_found:
                    raise ValueError(
                        f"grid.{name} needs min and max in a space of kind '{space.kind}'"
                    )
            if self.numerics.batchnorm == "interpolate" and not space.may_move_statistics:
                raise ValueError(
                    'numerics.batchnorm = "interpolate" needs a space made of checkpoints, or '
                    "directions of your own"
                )
        return self

    @property
    def input_files(self) -> list[str]:
        space = self.space.model_dump()
        single = [space.get("path"), self.curvature.optimizer if self.curvature else None]
        return [*super().input_files, *filter(None, single), *space.get("paths", [])]

    def curved_split(self, given: str | None, table: str) -> str:
        """The split whose Hessian is taken: the `given` one, else `train`, else the first."""
        split = given or ("train" if "train" in self.data else next(iter(self.data)))
        if split not in self.data:
            raise JobError(
                f"{table}.split: there is no split '{split}'. {suggest(split, self.data)}"
            )
        return split

    @property
    def has_landmarks(self) -> bool:
        return self.space.has_landmarks

    @property
    def has_distances(self) -> bool:
        """Whether the landmarks' coordinates depend on the weights."""
        return self.space.has_distances(len(self.grid.axes))

    @property
    def batchnorm(self) -> str:
        return self.numerics.batchnorm or ("recompute" if self.has_landmarks else "stored")
