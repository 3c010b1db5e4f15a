"""A sweep as plain objects, before any worker has started."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from landscape_service.console.progress import announced
from landscape_service.core.errors import JobError, suggest
from landscape_service.core.grid import Grid
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import named_tensors, wide
from landscape_service.evaluate.feed import batch_count
from landscape_service.evaluate.tf32 import Arithmetic
from landscape_service.job.data import Data, SplitBatches, fixed_data, stored_draw
from landscape_service.job.identity import Identity, another_job, sweep_identity
from landscape_service.job.loading import LoadedJob
from landscape_service.job.origins import hub_revisions, versions_of
from landscape_service.job.schema import SweepJob
from landscape_service.objective.memory import require_holdable, weight_bytes
from landscape_service.objective.objective import Objective
from landscape_service.objective.subsets import subsets_of
from landscape_service.spaces.builder import SpaceContext, SubspaceBuilder
from landscape_service.spaces.kinds import builder_for, grid_over
from landscape_service.spaces.random import are_directions_large
from landscape_service.spaces.transport import packed
from landscape_service.store import directions
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from landscape_service.sweeps.coordinator import PlanRecords
from landscape_service.sweeps.curvature import SweepCurvature
from landscape_service.sweeps.ranges import open_axes, with_ranges_found
from landscape_service.sweeps.refine.refinement import least_passes
from landscape_service.sweeps.reuse.overlap import Overlap, obstacles, overlap_with, refusal
from landscape_service.sweeps.task import SweepTask
from landscape_service.workers.client import Client
from landscape_service.workers.launch import Launcher

_PIECES_OF_A_BATCH = 8
_POINTS_TO_TELL = 1 << 14

log = logging.getLogger(__name__)


@dataclass
class Precedents:
    """What the earlier members of a matrix have found, and later ones start from."""

    plans: PlanRecords = field(default_factory=dict)
    grid: Grid | None = None
    """Set where the ranges of its axes are found by trial."""


@dataclass(frozen=True)
class Sweep:
    """A job as plain objects. The subspace may be costly, so a resume reads it from the store."""

    loaded: LoadedJob[SweepJob]
    objective: Objective
    data: Data
    builder: SubspaceBuilder
    identity: Identity
    tensors: dict[str, torch.Tensor]
    """The model's, as they are before an inline worker takes it over."""
    directions_on_workers: bool
    curvature: SweepCurvature | None
    versions: dict[str, str]
    revisions: dict[str, str]
    has_output: bool
    overlap: Overlap | None = None
    """With the store that it reuses."""

    @classmethod
    def of(
        cls,
        loaded: LoadedJob[SweepJob],
        store: Store | None,
        has_output: bool = True,
        readings: dict[str, SplitBatches] | None = None,
        older: Store | None = None,
    ) -> "Sweep":
        """Step 1: reads a loaded job's checkpoints and batches, and takes its identity.

        `store` is the one to resume, which may hold batches that cannot be read again. Without
        one, the directions are held as in an `older` store that is to be reused.
        """
        job = loaded.job
        if not (job.model.checkpoint or job.has_landmarks or loaded.is_live):
            log.info("The weights are those that %s returns.", job.model.call)
        if job.widens and any(wide(p.dtype) != p.dtype for p in loaded.model.parameters()):
            log.info(
                "The model is in half precision, and is evaluated in float32. To run it as it is, "
                'set numerics.precision = "native".'
            )
        require_holdable(named_tensors(loaded.model).values())
        followed = store or older
        directions_on_workers = are_directions_on_workers(loaded, followed, has_output)
        with announced("Reading the checkpoints and the data"):
            output = Location(loaded.file.output()) if has_output else None
            builder = builder_for(SpaceContext(loaded, followed, directions_on_workers, output))
            data = fixed_data(loaded.given.loaders, store, has_output or bool(older), readings)
            curvature = SweepCurvature(loaded) if job.curvature else None
        objective = loaded.objective(data.splits)
        if store and not any(name.endswith("_loss") for name in store.header.losses):
            objective = replace(objective, wants_own_loss=False)
        with announced("Taking fingerprints of the weights and the data"):
            scale = curvature.request.scale if curvature else None
            identity = sweep_identity(loaded, objective, data, builder.fingerprint, scale)
        return cls(
            loaded,
            objective,
            data,
            builder,
            identity,
            {name: tensor.detach() for name, tensor in named_tensors(loaded.model).items()},
            directions_on_workers,
            curvature,
            versions_of(loaded),
            hub_revisions(loaded),
            has_output,
        )

    @classmethod
    def reusing(
        cls,
        loaded: LoadedJob[SweepJob],
        store: Store | None,
        candidates: Sequence[Store],
        has_output: bool = True,
        readings: dict[str, SplitBatches] | None = None,
    ) -> "Sweep":
        """Like `of`, with the first of the older `candidates` that can be reused, if there are any.

        Raises `NotReusable` if none can. The one with the output's own name is the likeliest.
        """
        if not candidates:
            return cls.of(loaded, store, has_output, readings)
        name = loaded.file.output().rpartition("/")[2]
        likeliest, *others = sorted(
            candidates, key=lambda c: not c.location.address.endswith(f"/{name}")
        )
        sweep = cls.of(loaded, store, has_output, readings, likeliest)
        weights = sweep.identity.parts["weights"]
        alike = [each for each in others if each.header.fingerprints["weights"] == weights]
        for older in (likeliest, *alike):
            if not obstacles(loaded, sweep.identity, older):
                if older is not likeliest:
                    sweep = cls.of(loaded, store, has_output, readings, older)
                return sweep._with_overlap(older, is_resumed=store is not None)
        raise refusal(likeliest, obstacles(loaded, sweep.identity, likeliest))

    def _with_overlap(self, older: Store, is_resumed: bool) -> "Sweep":
        """Adds what it shares with an older store, whose draws of random splits it takes over."""
        random = self.data.unrepeatable
        overlap = overlap_with(
            older, self.loaded, self.identity, self.objective, self.builder, random
        )
        taken = [] if is_resumed else [split for split in random if split in overlap.splits]
        draws = {split: stored_draw(older, split, self.data.splits[split]) for split in taken}
        data = replace(self.data, splits=self.data.splits | draws)
        objective = self.loaded.objective(data.splits) if draws else self.objective
        return replace(self, overlap=overlap, data=data, objective=objective)

    @property
    def tolerance(self) -> float | None:
        return self.loaded.job.grid.tolerance

    def client(self, launcher: Launcher) -> Client:
        """A client with no more workers than this sweep could keep busy."""
        points = math.prod(axis.points for axis in self.loaded.job.grid.axes)
        parts = points * batch_count(self.objective.splits)
        is_curved = self.curvature or self.loaded.job.space.kind == "hessian"
        return launcher.client(self.objective, parts * (_PIECES_OF_A_BATCH if is_curved else 1))

    def columns(self, objective: Objective) -> list[str]:
        """The names of the values that each point stores: its metrics, and then its curvature."""
        return objective.columns + (self.curvature.request.columns if self.curvature else [])

    def task(
        self,
        subspace: Subspace,
        client: Client,
        resumed: Store | None = None,
        precedents: Precedents | None = None,
    ) -> SweepTask:
        """What the workers are sent. A `resumed` store decides the grid and the arithmetic."""
        sent = packed(subspace, self.tensors)
        grid = self._grid(sent, client, resumed, precedents or Precedents())
        arithmetic = self._arithmetic_on_resume(resumed) if resumed else self._arithmetic(grid)
        return SweepTask(sent, grid, arithmetic)

    def _grid(
        self, subspace: Subspace, client: Client, resumed: Store | None, precedents: Precedents
    ) -> Grid:
        """The job's grid. Ranges that are found by trial are shared by the members of a matrix."""
        job = self.loaded.job
        grid = resumed.grid if resumed else grid_over(job.grid, subspace.space)
        axes = open_axes(job.grid) if job.space.finds_ranges else []
        if not axes:
            return grid
        if not resumed:
            grid = (
                precedents.grid
                or self._with_older_ranges(grid, axes)
                or with_ranges_found(grid, axes, subspace, client)
            )
        precedents.grid = precedents.grid or grid  # Another member may have been quicker.
        if resumed and grid != precedents.grid:
            raise another_job(
                resumed.location, "its axes have other ranges than the other members'"
            )
        return precedents.grid

    def _with_older_ranges(self, grid: Grid, open_axes: Sequence[int]) -> Grid | None:
        """The grid with the reused store's ranges, if a trial could have found those."""
        if not (self.overlap and self.overlap.has_directions):
            return None
        axes = list(grid.axes)
        for number in open_axes:
            older = self.overlap.store.grid.axes[number]
            if not older.max or older.min != -older.max:
                return None
            axes[number] = replace(older, points=axes[number].points)
        return Grid(tuple(axes))

    def _arithmetic(self, grid: Grid) -> Arithmetic:
        """The arithmetic of a new store. It allows TF32 unless the job fixes its precision."""
        if self.overlap and self._keeps_kernels(self.overlap.store):
            return Arithmetic(is_fixed=True)
        if self.loaded.job.numerics.precision or self.curvature:
            return Arithmetic()
        return Arithmetic(tuple(axis.step for axis in grid.axes))

    def _arithmetic_on_resume(self, store: Store) -> Arithmetic:
        """The arithmetic that a store began with, and must go on with."""
        errors = store.state.tf32_errors
        if errors and self.loaded.job.numerics.precision:
            raise another_job(store.location, "it holds values that were computed with TF32")
        if errors:
            return self._arithmetic(store.grid)
        return Arithmetic(is_fixed=self._keeps_kernels(store))

    def _keeps_kernels(self, store: Store) -> bool:
        """Whether an earlier release ran this model in half precision, with no fast kernels."""
        return store.state.is_of_an_earlier_release and self.objective.half_weights is not None

    def better(self, objective: Objective) -> dict[str, str]:
        """Which way is better, for each column of which that is known."""
        given, request = self.loaded.job.better, self.curvature and self.curvature.request
        curved = dict(zip(request.metrics, request.columns, strict=True)) if request else {}
        for name in given.keys() - {*objective.metrics, *curved}:
            raise JobError(
                f"better.{name}: there is no such metric. {suggest(name, objective.metrics)}"
            )
        ways = (objective.better | given).items()
        return {curved.get(n, f"{split}_{n}"): way for split in objective.splits for n, way in ways}

    def points_to_plan_for(self, grid: Grid, evaluated: int, objective: Objective) -> int:
        """The number of points that planning may count on.

        On a large grid it is enough to find out whether measuring is cheaper than interpolating.
        """
        if self.tolerance and (subsets := subsets_of(objective, "samples")):
            return self.points_left(grid, evaluated, subsets.costs)
        probable = min(grid.size // 32, _POINTS_TO_TELL, grid.size - evaluated)
        return max(self.points_left(grid, evaluated), probable)

    def points_left(self, grid: Grid, evaluated: int, costs: Sequence[float] = (1,)) -> int:
        """The missing points, or with a tolerance the fewest passes that refining may take."""
        missing = grid.size - evaluated
        return min(missing, math.ceil(least_passes(grid, costs))) if self.tolerance else missing


def direction_bytes(loaded: LoadedJob[SweepJob]) -> int:
    """About how many bytes the directions take in float32."""
    return weight_bytes(loaded.origin().values()) * len(loaded.job.grid.axes)


def are_directions_on_workers(
    loaded: LoadedJob[SweepJob], store: Store | None, has_output: bool
) -> bool:
    """Whether workers make the directions, so that the store keeps only their digest.

    That is for large random ones, unless live objects leave no job to make them again from.
    """
    if store:
        return directions.DIGEST in store.header.space.facts
    is_random = loaded.job.space.kind == "random" and bool(loaded.job.grid.axes)
    return is_random and are_directions_large(loaded) and not (loaded.is_live and has_output)
