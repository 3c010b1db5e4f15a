"""Calls the user's code that a job names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from landscape_service.core.errors import JobError, blame
from landscape_service.core.subspace import batchnorm_layers, widened
from landscape_service.job.fetching import Inputs, inputs_of
from landscape_service.job.file import JobFile
from landscape_service.job.schema import Call, Job, LossTable, NumericsTable
from landscape_service.objective.inference import Metric, Scoring
from landscape_service.objective.objective import Objective
from landscape_service.objective.snapshot import seeded
from landscape_service.objective.user_code import inside, resolve
from landscape_service.spaces.state_dicts import load_checkpoint

_TENSOR_ARGUMENTS = ("weight", "pos_weight")


@contextmanager
def opened(file: JobFile[Any]) -> Iterator[Inputs]:
    """Inside, the job's calls can be made and its files read."""
    default_dtype = torch.get_default_dtype()
    try:
        with inside(file.folder), inputs_of(file) as inputs:
            yield inputs
    finally:
        torch.set_default_dtype(default_dtype)  # The user's module may have changed it.


def _named(table: Call, key: str) -> Any:
    with seeded():
        return resolve(table.call, f"{key}.call")


def load_model(job: Job, inputs: Inputs) -> nn.Module:
    table = job.model
    factory = _named(table, "model")
    with seeded(), blame(f"model.call: {table.call}"):
        model = factory(**table.args)
    if not isinstance(model, nn.Module):
        raise JobError(
            f"model.call: {table.call} returned a {type(model).__name__}. Return a torch.nn.Module."
        )
    model = uncompiled(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if not nn.parameter.is_lazy(tensor):
            tensor.data = widened(tensor.data)
    if table.checkpoint:
        load_checkpoint(model, inputs.path(table.checkpoint), table.checkpoint_key)
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
        raise JobError(
            f"model.call: {table.call} returned parameters without values (lazy, or on the meta "
            "device). Run the model once inside the call, or give a checkpoint."
        )
    return model


def uncompiled(model: nn.Module) -> nn.Module:
    """Inside `torch.compile`, a forward pass cannot be traced or sent to a worker."""
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def data_calls(job: Job) -> dict[str, Callable[[], Any]]:
    return {
        name: partial(_named(table, f"data.{name}"), **table.args)
        for name, table in job.data.items()
    }


def load_scoring(job: Job, model: nn.Module) -> Scoring:
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

    def metric(table: LossTable, key: str) -> Metric:
        target, args = _named(table, key), dict(table.args)
        if getattr(target, "__module__", "").startswith("torch.nn"):
            args |= {k: torch.tensor(args[k], dtype=dtype) for k in _TENSOR_ARGUMENTS if k in args}
        if isinstance(target, type):
            with seeded(), blame(f"{key}.call: {table.call}"):
                return Metric(target(**args), table.combine)
        return Metric(partial(target, **args) if args else target, table.combine)

    return Scoring(
        metric(job.loss, "loss") if job.loss else None,
        metric(job.measure, "measure") if job.measure else None,
        {name: metric(table, f"metrics.{name}") for name, table in job.metrics.items()},
        bool(job.measure and job.measure.gradients),
    )


def with_numerics(objective: Objective, numerics: NumericsTable, batchnorm: str) -> Objective:
    split = None
    if batchnorm == "recompute" and batchnorm_layers(objective.model):
        split = numerics.batchnorm_split
        if split not in objective.splits:
            raise JobError(
                f"BatchNorm statistics are recomputed at each point from the split '{split}', and "
                f"the job has none. Add [data.{split}], name another in numerics.batchnorm_split, "
                'or set numerics.batchnorm = "interpolate" or "stored".'
            )
    if numerics.precision != "float32" and any(
        p.dtype == torch.float64 for p in objective.model.parameters()
    ):
        raise JobError(
            f'A float64 model stays float64. Remove numerics.precision = "{numerics.precision}".'
        )
    return replace(objective, batchnorm_split=split, precision=numerics.precision)
