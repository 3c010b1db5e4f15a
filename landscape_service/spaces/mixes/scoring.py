"""Has the workers measure one mix: its metrics, or its loss and the slope in each coefficient."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from landscape_service.core.errors import as_job_error
from landscape_service.core.grid import Floats
from landscape_service.core.tally import Tally
from landscape_service.curvature.local import DataPiece, HessianLayout, LocalDerivatives
from landscape_service.curvature.soundness import require_supported
from landscape_service.evaluate.device import is_device_fault
from landscape_service.evaluate.feed import ByteBudget, parts
from landscape_service.evaluate.numerics import tf32
from landscape_service.evaluate.reference import add_up, reference
from landscape_service.evaluate.replica import Replica, Weights
from landscape_service.spaces.mixes.task_vectors import TaskVectors
from landscape_service.workers.client import Client
from landscape_service.workers.pool import request
from landscape_service.workers.scheduler import Computation
from landscape_service.workers.tiling import Speed
from landscape_service.workers.worker import Worker

_USUAL_MIXES = 50  # That a search measures. It tells an autoscaler what is to come.

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Mixer:
    """What a worker keeps during a search: the task vectors, on its device as far as they fit."""

    vectors: TaskVectors
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def on(self, worker: Worker) -> "_Mixer":
        """This worker's own."""
        held = worker.find_state(_Mixer)
        if held and held.key == self.key:
            return held
        device, room = worker.replica.device, ByteBudget(worker.replica.budget())

        def place(values: Tensor) -> Tensor:
            return values.to(device) if room.take(values.nbytes) else values

        worker.set_state(held := _Mixer(self.vectors.placed(place), self.key))
        return held

    def weights(self, replica: Replica, coefficients: Sequence[float]) -> Weights:
        return [
            (name, self.vectors.mixed(name, replica.original(name), coefficients, replica.device))
            for name in self.vectors.names
        ]


class MixScorer:
    """Measures mixes on some splits, whose batches the workers share."""

    def __init__(self, client: Client, vectors: TaskVectors) -> None:
        self._client = client
        mixer = _Mixer(vectors)
        self._tally = client.bound(_tally, mixer)
        self._gradient = client.bound(_loss_and_slopes, mixer)
        self._speeds: dict[tuple[object, ...], dict[int, Speed]] = {}

    def _once(
        self, work: Callable[..., Result], coefficients: Sequence[float], splits: Sequence[str]
    ) -> Result:
        objective = self._client.objective
        batches = sum(len(objective.splits[split]) for split in splits)
        computation = Computation(
            lambda tile: request(work, coefficients, splits, tile.batches),
            batches=batches if objective.is_divisible else 1,
            points_to_follow=_USUAL_MIXES,
            speeds=self._speeds.setdefault((id(work), *splits), {}),
        )
        return self._client.once(computation)

    def values(self, coefficients: Sequence[float], splits: Sequence[str]) -> dict[str, float]:
        """Each column of these splits."""
        objective = self._client.objective
        values = self._once(self._tally, coefficients, splits).values[0].tolist()
        wanted = {f"{split}_{metric}" for split in splits for metric in objective.metrics}
        return {
            name: value
            for name, value in zip(objective.columns, values, strict=True)
            if name in wanted
        }

    def loss_and_gradient(
        self, coefficients: Sequence[float], splits: Sequence[str]
    ) -> list[float]:
        """The splits' mean loss, then its slope in each coefficient. NaN if autograd fails."""
        sums = self._once(self._gradient, coefficients, splits)
        counts = sums[:, :1] if self._client.objective.is_loss_a_mean else 1
        with np.errstate(all="ignore"):
            return list((sums[:, 1:] / counts).mean(0).tolist())


def _tally(
    worker: Worker,
    mixer: _Mixer,
    coefficients: Sequence[float],
    names: Sequence[str],
    span: range | None,
) -> Tally:
    """Measures a mix by the reference, on a range of these splits' batches."""
    replica, own = worker.replica, mixer.on(worker)
    objective, splits = replica.objective, {name: replica.splits[name] for name in names}
    statistics_from = replica.splits.get(objective.batchnorm_split or "")
    with as_job_error("Evaluating a mix of the fine-tunes"):
        predictions = reference(
            replica, lambda: own.weights(replica, coefficients), splits, span, statistics_from
        )
        totals, counts = (
            row.cpu().numpy()[None] for row in add_up(objective, predictions, replica.device)
        )
    return Tally(totals, counts, objective.is_mean)


def _loss_and_slopes(
    worker: Worker,
    mixer: _Mixer,
    coefficients: Sequence[float],
    names: Sequence[str],
    span: range | None,
) -> Floats:
    """For each split, what a range of batches adds to its count, to its loss and to each slope."""
    replica, own = worker.replica, mixer.on(worker)
    sums = np.zeros((len(names), 2 + len(coefficients)))
    try:
        require_supported(replica.objective)
        shares = parts({name: replica.splits[name] for name in names}, span)
        for row, (split, numbers) in zip(sums, shares, strict=True):
            if numbers:
                row[:] = _on_batches(replica, own, coefficients, split, numbers)
    except Exception as error:  # The search then goes by values, which report the user's faults.
        if is_device_fault(error):
            raise
        sums[:] = np.nan
    finally:
        replica.model.zero_grad()
    return sums


def _on_batches(
    replica: Replica, mixer: _Mixer, coefficients: Sequence[float], split: str, numbers: range
) -> Floats:
    """What some batches of one split add to its count, to its loss and to each slope."""
    needs_whole = replica.objective.loss_score.needs_whole_split
    pieces = [DataPiece(numbers)] if needs_whole else [DataPiece(range(n, n + 1)) for n in numbers]
    parameters = dict(replica.model.named_parameters())
    names = [name for name in mixer.vectors.names if name in parameters]
    layout = HessianLayout(names, split, pieces)
    local = LocalDerivatives(replica, layout, lambda: mixer.weights(replica, coefficients))
    local.load()
    replica.model.zero_grad()
    sums = torch.zeros(2 + len(coefficients), dtype=torch.float64, device=replica.device)
    with torch.enable_grad(), tf32(False):
        for piece in pieces:
            share, count = local.loss_of(piece)
            if count > 0:
                share.backward()
                sums[0] += count
                sums[1] += share.detach()
    for name, tensor in local.tensors.items():
        if tensor.grad is not None:
            sums[2:] += mixer.vectors.slopes(name, replica.original(name), tensor.grad.to_dense())
    return sums.cpu().numpy()
