"""Ensembles that average their members' predicted probabilities, one member in memory at a time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from landscape_service.core.errors import JobError, blame
from landscape_service.core.subspace import widened
from landscape_service.evaluate.feed import Stream
from landscape_service.evaluate.plain import holding
from landscape_service.evaluate.replica import private_copy
from landscape_service.objective.objective import Objective
from landscape_service.objective.scores import Classes

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class Member:
    name: str
    state: State
    recompute: bool
    """Whether its BatchNorm statistics must be recomputed."""


def evaluate_ensemble(
    objective: Objective, split: str, members: Iterable[Member], recompute_average: bool
) -> dict[str, Any]:
    """`objective.batchnorm_split` is where statistics come from, for those that need them."""
    rows: list[dict[str, Any]] = []
    choices: list[Tensor] = []
    weights: dict[str, Tensor] = {}
    first = total = torch.empty(0)
    for count, member in enumerate(members, start=1):
        log_p, labels = _log_probabilities(objective, split, member)
        first, total = (log_p, log_p) if count == 1 else (first, torch.logaddexp(total, log_p))
        rows.append(
            {
                "name": member.name,
                **_scores(log_p, labels),
                "so_far": _scores(total - math.log(count), labels),
                "with_first": _scores(torch.logaddexp(first, log_p) - math.log(2), labels),
            }
        )
        choices.append(log_p.argmax(1))
        for name, tensor in member.state.items():
            if isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex()):
                mean = weights.setdefault(name, widened(tensor).clone())
                mean.copy_(torch.where(mean == tensor, mean, mean + (tensor - mean) / count))
    disagreement = [[float((a != b).double().mean()) for b in choices] for a in choices]
    pairs = len(rows) * (len(rows) - 1)
    average = Member("the averaged weights", weights, recompute_average)
    return {
        "split": split,
        "members": rows,
        "ensemble": rows[-1]["so_far"],
        "averaged_weights": _scores(*_log_probabilities(objective, split, average)),
        "disagreement": disagreement,
        "mean_disagreement": sum(map(sum, disagreement)) / pairs,
    }


def _scores(log_p: Tensor, labels: Tensor) -> dict[str, float]:
    return {
        "error": float((log_p.argmax(1) != labels).double().mean()),
        "nll": float(-log_p.gather(1, labels[:, None]).mean()),
    }


def _log_probabilities(objective: Objective, split: str, member: Member) -> tuple[Tensor, Tensor]:
    """One row for each label that counts, and those labels."""
    classes = objective.scores[0].call
    if not isinstance(classes, Classes):
        raise JobError("An ensemble needs class indices, with cross-entropy or NLL as its [loss].")
    source = objective.batchnorm_split if member.recompute else None
    parts = []
    with (
        holding(replace(objective, batchnorm_split=source), member.state) as replica,
        blame(f"Evaluating {member.name}"),
    ):
        if source:
            replica.recompute_statistics(Stream(objective.splits[source], replica.device), False)
        for number, (inputs, targets) in enumerate(Stream(objective.splits[split], replica.device)):
            logits, labels = classes.aligned(replica.forward(private_copy(inputs), number), targets)
            counted = labels != classes.criterion.ignore_index
            parts.append(
                (
                    logits.movedim(1, -1)[counted].double().log_softmax(1).cpu(),
                    labels[counted].cpu(),
                )
            )
    log_p, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    if log_p.isnan().any():
        raise JobError(f"{member.name} predicts NaN, which would spoil the ensemble. Leave it out.")
    return log_p, labels
