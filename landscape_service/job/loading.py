"""The one loader: from a job file, or from live objects, to plain objects. It runs no model."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Generic

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.state_dicts import load_checkpoint, load_state, read_state
from landscape_service.console.progress import announced
from landscape_service.core.aliases import Json, StateValue, Tree, UserBatch, UserFunction
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.tensors import batchnorm_layers, named_tensors, wide, widened
from landscape_service.job.data import Loader
from landscape_service.job.fetching import Inputs
from landscape_service.job.fields import Call, Table
from landscape_service.job.file import JobFile, Kind
from landscape_service.job.schema import Job, LossTable, SweepJob
from landscape_service.objective import module_globals
from landscape_service.objective.lightning import loader_of
from landscape_service.objective.objective import BatchKeys, Combine, Metric, Objective, Scoring
from landscape_service.objective.samples import joined
from landscape_service.objective.scores import as_torch_loss
from landscape_service.objective.seeding import seeded
from landscape_service.objective.snapshot import Snapshot, memory_of, move, working_copy
from landscape_service.objective.user_code import inside, modules_from, resolve
from landscape_service.objective.vary import select
from landscape_service.torch_internals import uncompiled

_TENSOR_ARGUMENTS = ("weight", "pos_weight")


@dataclass(frozen=True)
class UserObjects:
    """What a job's calls return, or what `sweep()` was given in their place."""

    model: nn.Module
    loaders: Mapping[str, Loader]
    scoring: Scoring
    directions: Sequence[Tree] | None = None


@dataclass(frozen=True)
class LoadedJob(Generic[Kind]):
    """A job with its model, loaders and scores as objects. Get one from `load`."""

    file: JobFile[Kind]
    inputs: Inputs
    given: UserObjects
    is_live: bool
    resources: ExitStack
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """Those of a live model that has been widened."""

    @property
    def job(self) -> Kind:
        return self.file.job

    @property
    def model(self) -> nn.Module:
        return self.given.model

    def origin(self) -> dict[str, Tensor]:
        """The parameters that move."""
        return select(self.model, self.job.model.vary)

    def read_state(self, path: Path, also_required: Sequence[str] = ()) -> dict[str, StateValue]:
        """Reads a checkpoint by the model's names. With `vary`, it may hold only what moves."""
        table = self.job.model
        required = None if table.vary is None else {*self.origin(), *also_required}
        return read_state(path, self.model, table.checkpoint_key, required, table.vary or ())

    def load_state(self, state: Mapping[str, StateValue]) -> None:
        """Loads a state dict into the model. A live model gets its own weights back at the end."""
        if self.is_live:
            self.dtypes.update(
                {n: t.dtype for n, t in named_tensors(self.model).items()} | self.dtypes
            )
            device = next(self.model.parameters()).device
            self.resources.enter_context(working_copy([self.model], device, self.job.widens))
        load_state(self.model, state, self.job.widens)

    def objective(
        self, splits: Mapping[str, Sequence[UserBatch]], batchnorm: str | None = None
    ) -> Objective:
        """Combines the model, the scores and these batches. `batchnorm` overrides the policy."""
        model, scoring, numerics = self.model, self.given.scoring, self.job.numerics
        source = None
        if (batchnorm or self.job.batchnorm) == "recompute" and batchnorm_layers(model):
            source = numerics.batchnorm_split
            if any(
                isinstance(layer, torch.jit.ScriptModule)
                for layer in batchnorm_layers(model).values()
            ):
                raise JobError(
                    "BatchNorm statistics cannot be recomputed inside TorchScript. Set "
                    'numerics.batchnorm = "interpolate" or "stored".'
                )
            if source not in splits:
                raise JobError(
                    f"BatchNorm statistics are recomputed at each point from the split '{source}', "
                    f"and the job has none. Add [data.{source}], name another in "
                    'numerics.batchnorm_split, or set numerics.batchnorm = "interpolate" or '
                    '"stored".'
                )
        if self.job.precision not in ("float32", "native") and torch.float64 in {
            p.dtype for p in model.parameters()
        }:
            raise JobError(
                "A float64 model stays float64. "
                f'Remove numerics.precision = "{numerics.precision}".'
            )
        if scoring.measure and scoring.measure.combine == "whole":
            with as_job_error('Joining the batches for combine = "whole"'):
                splits = {name: [joined(split)] for name, split in splits.items()}
        keys = {name: BatchKeys(t.inputs, t.targets) for name, t in self.job.data.items()}
        return Objective(
            model, splits, scoring, source, self.job.precision, self.job.model.state, keys
        )


@contextmanager
def workspace(folder: Path | None) -> Iterator[None]:
    """Enters the job's folder, if it has one, and guards torch's settings from its code."""
    dtype = torch.get_default_dtype()
    try:
        # Autograd cannot use a tensor that was made in a caller's inference mode.
        with inside(folder) if folder else nullcontext(), torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def load(
    file: JobFile[Kind], inputs: Inputs, live: UserObjects | None = None, needs_values: bool = True
) -> Iterator[LoadedJob[Kind]]:
    """Calls the job's functions, or takes `live` objects instead, and loads the checkpoint."""
    with ExitStack() as resources:
        with announced("Loading the model"):
            given = live or _called(file.job, inputs)
        if needs_values and is_on_meta(given.model):
            raise JobError(
                "The model is on the meta device, so its parameters are without values. Only "
                "`check` takes that, to forecast memory."
            )
        loaders = {
            name: replace(each, widens=file.job.widens) for name, each in given.loaders.items()
        }
        given = replace(given, loaders=loaders)
        loaded, table = LoadedJob(file, inputs, given, live is not None, resources), file.job.model
        if live and table.checkpoint:
            loaded.load_state(
                read_state(inputs.path(table.checkpoint), live.model, table.checkpoint_key)
            )
        if any(map(nn.parameter.is_lazy, given.model.parameters())):
            raise JobError(
                "The model has lazy parameters, without values. Run it once before you hand it "
                "over, or give a checkpoint."
            )
        yield loaded


def is_on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def metric_of(function: UserFunction, combine: Combine | None) -> Metric:
    """Wraps a function as a metric. Torch's functional losses become its modules."""
    return Metric(function if combine else as_torch_loss(function) or function, combine)


def _called(job: Job, inputs: Inputs) -> UserObjects:
    """Calls the functions that a job names."""
    model = _model(job, inputs)
    dtype = wide(
        next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    )

    def metric(table: LossTable, key: str) -> Metric:
        target, args = _named(table, key), dict(table.args)
        if getattr(target, "__module__", "").startswith("torch.nn"):
            args |= {k: torch.tensor(args[k], dtype=dtype) for k in _TENSOR_ARGUMENTS if k in args}
        with seeded(), as_job_error(f"{key}.call: {table.call}"):
            if isinstance(target, type):
                return metric_of(target(**args), table.combine)
            return metric_of(partial(target, **args) if args else target, table.combine)

    metrics = {"loss": metric(job.loss, "loss")} if job.loss else {}
    metrics |= {name: metric(table, f"metrics.{name}") for name, table in job.metrics.items()}
    measure = metric(job.measure, "measure") if job.measure else None
    loaders = {
        name: Loader(
            partial(_batches, _named(table, f"data.{name}"), table.args, name),
            described({"call": table.call, "args": table.args}),
        )
        for name, table in job.data.items()
    }
    return UserObjects(
        model, loaders, Scoring(metrics, measure, bool(job.measure and job.measure.gradients))
    )


def _batches(call: UserFunction, args: Mapping[str, Json], split: str) -> Tree:
    """Calls a split's function, and returns its loader."""
    return loader_of(call(**args), split)


def _named(table: Call, key: str) -> UserFunction:
    """Imports what a table's `call` names."""
    with seeded():
        found: UserFunction = resolve(table.call, f"{key}.call")
    module_globals.remember(modules_from(Path.cwd()))
    return found


def _model(job: Job, inputs: Inputs) -> nn.Module:
    """Builds the job's model on the host, with its checkpoint loaded."""
    table = job.model
    factory = _named(table, "model")
    with seeded(), as_job_error(f"model.call: {table.call}"):
        model = factory(**table.args)
    if not isinstance(model, nn.Module):
        raise JobError(
            f"model.call: {table.call} returned a {type(model).__name__}. Return a torch.nn.Module."
        )
    model = uncompiled(model)
    if is_on_meta(model):
        return model
    _bring_to_host(model)
    if not isinstance(job, SweepJob):  # A sweep leaves that to its workers.
        for tensor in (*model.parameters(), *model.buffers()):
            if not nn.parameter.is_lazy(tensor):
                tensor.data = widened(tensor.data)
    if table.checkpoint:
        load_checkpoint(model, inputs.path(table.checkpoint), table.checkpoint_key, job.widens)
    return model


def _bring_to_host(model: nn.Module) -> None:
    """Frees the GPU that the user's call put the model on, since a worker will need it."""
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        # With a `device_map`, these send each layer's inputs to the GPU that it was given.
        import_module("accelerate.hooks").remove_hook_from_module(model, recurse=True)
    if on_gpu := [t for t in (*model.parameters(), *model.buffers()) if t.is_cuda]:
        memories = set(map(memory_of, on_gpu))
        views = [t for t in Snapshot([model]).tensors if memory_of(t) in memories]
        move(views, torch.device("cpu"), widens=False)
        torch.cuda.empty_cache()


def described(value: Json) -> Json:
    """Returns settings with each file's contents in place of its location."""
    if isinstance(value, Table):
        return described(value.model_dump())
    if isinstance(value, dict):
        return {key: described(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(described, value))
    if isinstance(value, str) and os.path.isfile(value):
        with open(value, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(value, str) and os.path.isabs(value) and os.path.isdir(value):
        return os.path.basename(value.rstrip("/"))
    return value if isinstance(value, int | float | None) else str(value)
