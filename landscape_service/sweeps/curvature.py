"""Curvature in a sweep: a report on one point that the workers share, or a map of many."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from landscape_service.checkpoints.optimizer_state import adam_scales
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.grid import Floats, Integers
from landscape_service.core.tally import Tally
from landscape_service.core.tensors import as_vector, vector_like
from landscape_service.curvature.eigen import vectors_held
from landscape_service.curvature.local import HessianLayout, HessianOperator
from landscape_service.curvature.on_workers import checked_layout, on_replica, with_derivatives
from landscape_service.curvature.report import CurvatureReport, CurvatureRequest, report
from landscape_service.evaluate.numerics import tf32
from landscape_service.job.loading import LoadedJob, is_on_meta
from landscape_service.job.schema import SweepJob
from landscape_service.objective.memory import require_memory
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.sweeps.on_worker import evaluate
from landscape_service.sweeps.task import SweepState
from landscape_service.workers.client import Client
from landscape_service.workers.pool import request
from landscape_service.workers.scheduler import Computation
from landscape_service.workers.tiling import Speed
from landscape_service.workers.worker import Worker

_PASSES_FOR_A_PRODUCT = 8
_HOST = torch.device("cpu")

log = logging.getLogger(__name__)


class SweepCurvature:
    """The driver's side of a job's `[curvature]` table."""

    def __init__(self, loaded: LoadedJob[SweepJob]) -> None:
        job, origin = loaded.job, loaded.origin()
        table = job.curvature
        assert table
        self._like = vector_like(origin.values(), _HOST)
        if (count := table.largest) > len(self._like):
            raise JobError(
                f"curvature.eigenvalues is {count}, but only {len(self._like)} weights may move."
            )
        split = job.curved_split(table.split, "curvature")
        asked = table.smallest, table.trace, table.sharpness, table.density
        layers = _layer_sizes(origin) if table.by_layer else {}
        is_scaled = table.preconditioner and not is_on_meta(loaded.model)
        scale = _adam_scale(loaded, list(origin)) if is_scaled else None
        self.request = CurvatureRequest(
            split, list(origin), count, *asked, table.seed, layers, scale
        )
        self._table = table

    @property
    def weights(self) -> int:
        return len(self._like)

    @property
    def vector_bytes(self) -> int:
        return _vector_bytes(self.request, self._like)

    @property
    def usual_passes(self) -> int:
        """About how many passes over the data one point's curvature takes."""
        wanted = self.request
        parts = [
            (wanted.ranks, 20 + 2 * wanted.eigenvalues),
            (wanted.smallest, 60),
            (wanted.trace, 50),
            (wanted.density, 512),
            (wanted.sharpness, 10),
        ]
        products = sum(count for is_wanted, count in parts if is_wanted)
        return _PASSES_FOR_A_PRODUCT * (products + 1)

    def prepare(self, client: Client) -> None:
        """Finds how to take the Hessian. Raises if the loss has no curvature to measure."""
        if clash := set(self.request.columns) & set(client.objective.columns):
            raise JobError(f"[curvature] and a metric would both be '{clash.pop()}'. Rename that.")
        self._layout = checked_layout(
            client, self.request.names, self.request.split, self._table.of == "gauss-newton"
        )

    @property
    def by_differences(self) -> bool:
        """Whether `prepare` found autograd's second derivative absent or wrong."""
        return self._layout.by_differences

    @property
    def facts(self) -> dict[str, Json]:
        """What a store must say of it, where it is not the plain Hessian by autograd."""
        facts = {
            "curvature_of": self._table.of != "hessian" and self._table.of,
            "preconditioner": self._table.preconditioner,
            "by_differences": self.by_differences,
        }
        return {key: fact for key, fact in facts.items() if fact}

    def of_the_model(self, coordinator: SweepCoordinator, store: WritableStore) -> None:
        """Measures and stores the curvature at the model's own weights, for a job with no grid."""
        log.info("Measuring the curvature of data.%s's loss.", self.request.split)
        function = partial(_without_vectors, self.request)
        found = with_derivatives(coordinator.client, self._layout, self._like, function)
        if density := found.density:
            name = f"{self.request.split}_density"
            arrays = {name: density.values, f"{name}_error": density.errors}
            store.put_spectrum(density.eigenvalues, arrays, density.bandwidth)
        cell, tally = coordinator.verification_point
        store.put(0, [(np.array([cell]), values := np.hstack([tally.values, [found.values]]))])
        warn_of_unconverged(self.unconverged(values))

    def unconverged(self, values: Floats) -> int:
        """How many of these points have a residual, but no eigenvalue to go with it."""
        count, own = len(self.request.ranks), values[:, -len(self.request.columns) :]
        return int((np.isnan(own[:, :count]) & np.isfinite(own[:, count : 2 * count])).any(1).sum())

    def computation(self, coordinator: SweepCoordinator) -> Computation[Tally]:
        """The computation of a curvature map, whose points each stay on one worker."""
        bound = coordinator.client.bound(_evaluate_with_curvature, (self._layout, self.request))
        computation = coordinator.computation(
            lambda tile: request(bound, tile.cells),
            lambda speed: Speed(speed.seconds_per_point * self.usual_passes),
        )
        computation.batches = 1
        return computation


def _layer_sizes(origin: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """How many moving weights each module owns. A tied one counts for its first owner."""
    sizes: Counter[str] = Counter()
    for name, tensor in origin.items():
        sizes[name.rpartition(".")[0]] += as_vector(tensor).numel()
    return dict(sizes)


def _adam_scale(loaded: LoadedJob[SweepJob], names: list[str]) -> torch.Tensor:
    """Adam's preconditioner for these parameters, as one vector."""
    job = loaded.job
    assert job.curvature
    pretrained = job.model.args.get("pretrained_model_name_or_path")
    folder = pretrained if isinstance(pretrained, str) and os.path.isdir(pretrained) else None
    if not (given := job.curvature.optimizer or job.model.checkpoint or folder):
        raise JobError(
            "The preconditioner needs Adam's state. Name its file, or give the optimiser itself, "
            "as curvature.optimizer."
        )
    scales = adam_scales(loaded.inputs.path(given), loaded.model, names)
    return torch.cat([scale.flatten() for scale in scales.values()])


def warn_of_unconverged(points: int) -> None:
    if points:
        log.warning(
            "At %s point(s) an eigenvalue did not converge. It is NaN, beside its residual.",
            f"{points:,}",
        )


def _vector_bytes(wanted: CurvatureRequest, like: torch.Tensor) -> int:
    """The memory that the search for eigenvalues holds."""
    return vectors_held(len(wanted.ranks)) * like.nbytes if wanted.ranks else 0


def _report(
    loss: HessianOperator, wanted: CurvatureRequest, hint: torch.Tensor | None = None
) -> CurvatureReport:
    """Computes the curvature at one point, starting from the eigenvectors in `hint`."""
    needed = _vector_bytes(wanted, loss.like)
    require_memory(needed, loss.like.device, "Finding eigenvalues", "Move fewer with model.vary.")
    with as_job_error("Differentiating the loss twice"), tf32(False):
        return report(loss, wanted, hint)


def _without_vectors(wanted: CurvatureRequest, loss: HessianOperator) -> CurvatureReport:
    return replace(_report(loss, wanted), vectors=None)


def _evaluate_with_curvature(
    worker: Worker, asked: tuple[HessianLayout, CurvatureRequest], cells: Integers
) -> Tally:
    """Measures some cells: their metrics, followed by their curvature."""
    layout, wanted = asked
    state = worker.state(SweepState)
    subspace = state.evaluator.subspace
    values = evaluate(worker, cells, None).values
    rows = []
    for row in subspace.rows(state.task.grid.coordinates(cells)):
        hessian = on_replica(worker.replica, layout, partial(subspace.weights, row))
        curvature = _report(hessian, wanted, state.eigenvectors)
        state.eigenvectors = curvature.vectors
        rows.append(curvature.values)
    totals = np.hstack([values, rows])
    return Tally(totals, np.ones((1, totals.shape[1])), np.zeros(totals.shape[1], dtype=bool))
