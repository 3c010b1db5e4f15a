"""Ensembles that average their members' predicted probabilities, one member in memory at a time."""

import logging
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.tensors import widened
from landscape_service.evaluate.reference import reference
from landscape_service.job.loading import LoadedJob
from landscape_service.job.training_schema import EnsembleJob
from landscape_service.objective.scores import ClassLoss
from landscape_service.spaces.curve import builder_of_file
from landscape_service.spaces.through_checkpoints import short_names
from landscape_service.training.speedups import takes_channels_last
from landscape_service.workers.client import Client
from landscape_service.workers.launch import Launcher
from landscape_service.workers.pool import Request, request
from landscape_service.workers.worker import Worker

State = Mapping[str, Tensor]

log = logging.getLogger(__name__)


def evaluate_ensemble(loaded: LoadedJob[EnsembleJob], launcher: Launcher) -> dict[str, Json]:
    """Evaluates each member, the ensemble so far, and the averaged weights. Returns the report."""
    job, loaders = loaded.job, loaded.given.loaders
    names, weights_of = _members(loaded)
    wanted = [name for name in loaders if name in (job.split, job.numerics.batchnorm_split)]
    wanted.sort(key=lambda name: name != job.split)
    objective = loaded.objective({name: loaders[name].read_batches(name) for name in wanted})
    # Checkpoints have statistics of their own.
    recompute = bool(job.ensemble.curve or job.numerics.batchnorm)
    mean: dict[str, Tensor] = {}

    def member(index: int) -> Request[tuple[Tensor, Tensor]]:
        log.info("Evaluating %s.", names[index])
        return request(_log_probabilities, job.split, names[index], state(index), recompute)

    rows: list[dict[str, Json]] = []
    choices: list[Tensor] = []
    first = total = torch.empty(0)
    with launcher.client(objective, len(names)) as client:
        state = weights_of(client)
        for index, (log_p, labels) in enumerate(client.map(member, len(names))):
            if index == 0:
                first = total = log_p
            else:
                total = torch.logaddexp(total, log_p)
            rows.append(
                {
                    "name": names[index],
                    **_scores(log_p, labels),
                    "so_far": _scores(total - math.log(index + 1), labels),
                    "with_first": _scores(torch.logaddexp(first, log_p) - math.log(2), labels),
                }
            )
            choices.append(log_p.argmax(1))
            _add_to_mean(mean, state(index), index + 1)
        averaged = client.call(_log_probabilities, job.split, "the averaged weights", mean, True)
    disagreement = [[float((a != b).double().mean()) for b in choices] for a in choices]
    return {
        "kind": "curve" if job.ensemble.curve else "checkpoints",
        "split": job.split,
        "members": rows,
        "ensemble": rows[-1]["so_far"],
        "averaged_weights": _scores(*averaged),
        "disagreement": disagreement,
        "mean_disagreement": sum(map(sum, disagreement)) / (len(rows) * (len(rows) - 1)),
    }


def _members(
    loaded: LoadedJob[EnsembleJob],
) -> tuple[list[str], Callable[[Client], Callable[[int], State]]]:
    """Returns the members' names, and a function from a client to a getter of their weights."""
    table = loaded.job.ensemble
    if table.curve:  # The very points that a sweep along it has.
        builder = builder_of_file(loaded, table.curve, None, axes=1)
        places = np.linspace(0, 1, table.points)

        def along_the_curve(client: Client) -> Callable[[int], State]:
            subspace = builder.build(client)
            rows = subspace.rows(places[:, None])
            return lambda index: {n: subspace.weight(n, rows[index]) for n in subspace.stacks}

        return [f"t = {t:.4g}" for t in places], along_the_curve
    paths = loaded.inputs.paths(table.paths or [])
    if len(paths) < 2:
        raise JobError("ensemble.paths gives one checkpoint, and an ensemble needs at least two.")
    return short_names(paths), lambda _: lambda index: loaded.read_state(paths[index])


def _add_to_mean(means: dict[str, Tensor], state: State, count: int) -> None:
    """Updates the running mean of the weights with the `count`-th member."""
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            mean = means.setdefault(name, widened(tensor).clone())
            if tensor.is_floating_point() or tensor.is_complex():
                mean.copy_(torch.where(mean == tensor, mean, mean + (tensor - mean) / count))


def _scores(log_p: Tensor, labels: Tensor) -> dict[str, float]:
    """The error rate and the NLL of these log-probabilities."""
    return {
        "error": float((log_p.argmax(1) != labels).double().mean()),
        "nll": float(-log_p.gather(1, labels[:, None]).mean()),
    }


def _log_probabilities(
    worker: Worker, split: str, name: str, state: State, recompute: bool
) -> tuple[Tensor, Tensor]:
    """Returns a member's log-probabilities for each label that counts, and those labels."""
    replica, parts = worker.replica, []
    if not isinstance(classes := replica.objective.loss_score.call, ClassLoss):
        raise JobError("An ensemble needs class indices, with cross-entropy or NLL as its [loss].")
    source = replica.splits.get(replica.objective.batchnorm_split or "") if recompute else None
    batches = {split: replica.splits[split]}
    channels_last = takes_channels_last(replica, batches[split][0])
    with as_job_error(f"Evaluating {name}"):
        for _, outputs, targets, _ in reference(
            replica, lambda: replica.known(state), batches, None, source, channels_last
        ):
            logits, labels = classes.aligned(outputs, targets)
            counted = labels != classes.ignore_index
            parts.append(
                (
                    logits.movedim(1, -1)[counted].double().log_softmax(1).cpu(),
                    labels[counted].cpu(),
                )
            )
    log_p, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    if log_p.isnan().any():
        raise JobError(f"{name} predicts NaN, which would spoil the ensemble. Leave it out.")
    return log_p, labels
