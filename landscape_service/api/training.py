"""`train` and `ensemble`, from their job files."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from landscape_service.console.signals import interruptible
from landscape_service.core.errors import JobError, blame, suggest
from landscape_service.core.subspace import named_tensors
from landscape_service.evaluate.numerics import numerics
from landscape_service.job.fetching import Inputs
from landscape_service.job.file import read_job
from landscape_service.job.loading import (
    data_calls,
    load_model,
    load_scoring,
    opened,
    with_numerics,
)
from landscape_service.job.spaces import short_names
from landscape_service.job.sweeps import common_fingerprints, described
from landscape_service.job.training_schema import CurveTable, EnsembleJob, TrainJob
from landscape_service.objective.batches import draw
from landscape_service.objective.digests import digest
from landscape_service.objective.inference import Metric, Scoring, bind
from landscape_service.objective.objective import Objective
from landscape_service.objective.snapshot import best_device, borrowed, seeded
from landscape_service.spaces import curve_file as curves
from landscape_service.spaces.selection import select
from landscape_service.spaces.state_dicts import read_state
from landscape_service.store.location import Location
from landscape_service.sweeps.data import Source, fixed_data
from landscape_service.training import loop
from landscape_service.training.curve import CurveTraining, require_distinct_ends
from landscape_service.training.ensemble import Member, evaluate_ensemble
from landscape_service.training.fge import FastGeometricEnsembling
from landscape_service.training.folder import require_training_folder, training_folder

Place = str | os.PathLike[str]

log = logging.getLogger(__name__)


def train(job: Place, *, settings: Mapping[str, Any] | None = None, overwrite: bool = False) -> str:
    """Train a curve or collect a fast geometric ensemble, or go on doing so. Returns the output."""
    file = read_job(job, TrainJob, settings)
    table, location, device = file.job.train, Location(file.output("")), best_device()
    require_training_folder(location)
    with interruptible(), opened(file) as inputs:
        model, ends = _starting_model(file.job, inputs)
        moving = _trained_names(file.job, model)
        if ends:
            require_distinct_ends(model, ends, moving)
        call = data_calls(file.job)["train"]
        with seeded(), blame("Reading data.train"):
            loop.require_repeatable(call(), table.epochs)
        data = fixed_data({"train": Source(call, described(file.job.data["train"]))}, None)
        batches = data.splits.pop("train")
        objective, divide = bind(model, {"train": batches[:1]}, load_scoring(file.job, model))
        epochs = loop.Epochs(call, divide, table.epochs, len(batches), table.seed)
        del batches
        fingerprints = common_fingerprints(file.job, file.folder) | data.fingerprints
        fingerprints["weights"] = digest([named_tensors(model), ends])
        fingerprints["train"] = digest([table.model_dump(exclude={"endpoints"}), moving])
        with (
            training_folder(location, fingerprints, overwrite) as folder,
            numerics(objective),
            borrowed(device, model, *objective.criteria),
        ):
            method = _method(file.job, objective, ends, moving, epochs)
            # A curve decays its point, in the loss; SGD would decay the bends.
            decay = 0.0 if ends else table.weight_decay
            optimizer = torch.optim.SGD(
                method.tensors.values(), 0.0, table.momentum, weight_decay=decay
            )
            loop.train(method, model, epochs, optimizer, folder, device)
            if isinstance(method, CurveTraining):
                folder.write(curves.FILE, method.result().contents())
    return location.address


def _starting_model(job: TrainJob, inputs: Inputs) -> tuple[nn.Module, list[dict[str, Any]]]:
    model = load_model(job, inputs)
    if not isinstance(job.train, CurveTable):
        return model, []
    required = None if job.model.vary is None else select(model, job.model.vary)
    given = [
        read_state(inputs.path(p), model, job.model.checkpoint_key, required)
        for p in job.train.endpoints
    ]
    ends = [
        {name: t.detach().clone() for name, t in model.named_parameters() if name not in end} | end
        for end in given
    ]
    model.load_state_dict(ends[0], strict=False)
    return model, ends


def _trained_names(job: TrainJob, model: nn.Module) -> list[str]:
    """FGE goes on with the user's own training, so by default it leaves frozen weights alone."""
    names = list(select(model, job.model.vary))
    if job.train.kind == "fge" and job.model.vary is None:
        return [name for name in names if model.get_parameter(name).requires_grad] or names
    return names


def _method(
    job: TrainJob,
    objective: Objective,
    ends: list[dict[str, Any]],
    moving: list[str],
    epochs: loop.Epochs,
) -> loop.Method:
    table = job.train
    if isinstance(table, CurveTable):
        steps = epochs.count * epochs.steps
        return CurveTraining(
            objective, table.kind, ends, moving, table.bends, table.lr, table.weight_decay, steps
        )
    return FastGeometricEnsembling(
        objective, moving, table.lr1, table.lr2, table.cycle_epochs * epochs.steps
    )


def ensemble(job: Place, *, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Evaluate an ensemble of checkpoints, or of points on a curve."""
    file = read_job(job, EnsembleJob, settings)
    spec = file.job
    split = spec.ensemble.split or next((name for name in spec.data if name != "train"), "train")
    if split not in spec.data:
        raise JobError(f"ensemble.split: there is no split '{split}'. {suggest(split, spec.data)}")
    with opened(file) as inputs:
        model = load_model(spec, inputs)
        calls = data_calls(spec)
        wanted = dict.fromkeys(
            name for name in (split, spec.numerics.batchnorm_split) if name in calls
        )
        scoring = Scoring(load_scoring(spec, model).loss or Metric(nn.CrossEntropyLoss()))
        objective = bind(model, {name: draw(calls[name], name) for name in wanted}, scoring)[0]
        policy = spec.numerics.batchnorm or "recompute"
        objective = with_numerics(objective, spec.numerics, policy)
        found = evaluate_ensemble(
            objective, split, _members(spec, model, inputs), policy == "recompute"
        )
    return {"kind": "curve" if spec.ensemble.curve else "checkpoints", **found}


def _members(job: EnsembleJob, model: nn.Module, inputs: Inputs) -> Iterator[Member]:
    table, policy = job.ensemble, job.numerics.batchnorm
    if table.curve:
        curve = curves.read_curve(inputs.path(table.curve), model)
        for t in np.linspace(0, 1, table.points).tolist():
            yield Member(f"t = {t:.4g}", curve.at(t), policy in (None, "recompute"))
        return
    paths = inputs.paths(table.paths or [])
    if len(paths) < 2:
        raise JobError("ensemble.paths gives one checkpoint, and an ensemble needs at least two.")
    required = None if job.model.vary is None else select(model, job.model.vary)
    for name, path in zip(short_names(paths), paths, strict=True):
        log.info("Evaluating %s.", name)
        yield Member(
            name, read_state(path, model, job.model.checkpoint_key, required), policy == "recompute"
        )
