"""Which job an output belongs to: a digest of each part, so that a refusal can say what differs.

Outputs of earlier releases hold these digests, so what goes into one may never change.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from landscape_service.core.aliases import Json, Tree
from landscape_service.core.errors import AnotherJob
from landscape_service.core.tensors import batchnorm_layers, named_tensors
from landscape_service.job.code import file_digest, reach_digests
from landscape_service.job.data import Data
from landscape_service.job.fields import Table
from landscape_service.job.file import Kind
from landscape_service.job.loading import LoadedJob, described
from landscape_service.job.schema import Job, SweepJob
from landscape_service.job.training_schema import TrainJob
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Objective
from landscape_service.objective.user_code import sources_from

RUN_AFRESH = "Undo the change, or run the job afresh, with another output or with --overwrite."


MODEL = "model"
SCORES = "measure (loss and metrics)"
AXES = "axes (grid)"
REACH = "reach of "
"""Before the key of a call. That part is the digest of the code that the call can reach."""
_LATER_DEFAULTS = ("align", False), ("of", "hessian"), ("preconditioner", None), ("by_layer", False)
_FILE = re.compile(r"code \((.*)\)")


@dataclass(frozen=True)
class Identity:
    """The digest of each part of a job."""

    parts: dict[str, str]
    folder: Path | None
    """Where the job's code is. Live objects have none."""

    def require_same(self, stored: Mapping[str, str], output: object) -> None:
        """Raises if an output's `stored` digests are those of another job, and names the parts."""
        calls = [part.removeprefix(REACH) for part in self.parts if part.startswith(REACH)]
        if differing := [*self.changed_parts(stored), *self.changed_code(stored, calls)]:
            is_reusable = not self.obstacles_to_reuse(stored)
            raise another_job(output, f"these differ: {', '.join(differing)}", is_reusable)

    def obstacles_to_reuse(self, stored: Mapping[str, str]) -> list[str]:
        """The differences for which a new store can take nothing from one with these digests."""
        changed = self.changed_parts(stored)
        splits = [part for part in changed if part.startswith("data.")]
        obstacles = [part for part in changed if part not in (AXES, SCORES, "curvature", *splits)]
        if splits and all(part in splits for part in self.parts if part.startswith("data.")):
            obstacles.append(f"every split ({', '.join(splits)})")
        scores = (
            []
            if SCORES in changed
            else [key for key in ("loss", "measure") if REACH + key in self.parts]
        )
        return obstacles + self.changed_code(stored, [MODEL, *scores])

    def changed_parts(self, stored: Mapping[str, str]) -> list[str]:
        """The parts that differ from the `stored` ones, other than the code."""
        ignored = () if self.folder else (MODEL, SCORES)
        return [
            part
            for part in {**stored, **self.parts}
            if not (part in ignored or part.startswith(REACH) or _FILE.fullmatch(part))
            and stored.get(part) != self.parts.get(part)
        ]

    def changed_code(self, stored: Mapping[str, str], calls: Sequence[str]) -> list[str]:
        """The source files that have changed, unless none of these calls reaches a change."""
        reaches = [REACH + key for key in calls]
        is_unreached = all(
            part in stored and stored[part] == self.parts.get(part) for part in reaches
        )
        if not self.folder or (reaches and is_unreached):
            return []
        # A file that is new to the job is imported by one that has changed.
        files = filter(None, map(_FILE.fullmatch, stored))
        return [file[0] for file in files if stored[file[0]] != file_digest(self.folder / file[1])]


def settings_of(table: Table, *excluded: str) -> dict[str, Json]:
    """A table's keys for a digest. One that a later release added counts only if it is set."""
    keys = table.model_dump(exclude=set(excluded)).items()
    return {key: value for key, value in keys if (key, value) not in _LATER_DEFAULTS}


def another_job(output: object, difference: str, is_reusable: bool = False) -> AnotherJob:
    """The error for an output that belongs to another job, with how it differs."""
    return AnotherJob(
        f"{output} belongs to a different job; {difference}. {RUN_AFRESH}", is_reusable
    )


def weights_digest(loaded: LoadedJob[SweepJob]) -> str:
    """A digest of the model's tensors."""
    weights = {
        n: t.to(loaded.dtypes.get(n, t.dtype)) for n, t in named_tensors(loaded.model).items()
    }
    return digest(weights, widened=not loaded.is_live)


def sweep_identity(
    loaded: LoadedJob[SweepJob],
    objective: Objective,
    data: Data,
    space: str,
    preconditioner: Tensor | None,
) -> Identity:
    """The identity of a sweep. `space` is the fingerprint of its directions."""
    job = loaded.job
    batchnorm = (
        [job.batchnorm, objective.batchnorm_split] if batchnorm_layers(loaded.model) else None
    )
    parts = {
        "weights": weights_digest(loaded),
        **data.fingerprints,
        "directions (space)": space,
        AXES: digest([axis.model_dump() for axis in job.grid.axes]),
        "numerics": digest([job.precision, batchnorm]),
    }
    if job.curvature:
        keys = settings_of(job.curvature, "optimizer")
        scale = [] if preconditioner is None else [preconditioner]
        parts["curvature"] = digest([keys, list(loaded.origin()), *scale])
    return _with_code(loaded, data, parts)


def training_identity(
    loaded: LoadedJob[TrainJob], data: Data, ends: Tree, moving: list[str]
) -> Identity:
    """The identity of a training job."""
    parts = {
        "data.train": data.fingerprints["data.train"],
        "weights": digest([named_tensors(loaded.model), ends]),
        "train": digest([settings_of(loaded.job.train, "endpoints"), moving]),
    }
    return _with_code(loaded, data, parts)


def scores_digest(job: Job) -> str:
    """A digest of the tables of a job's loss, measure and metrics."""
    return digest(described({"loss": job.loss, "measure": job.measure, "metrics": job.metrics}))


def _with_code(loaded: LoadedJob[Kind], data: Data, parts: dict[str, str]) -> Identity:
    """Completes an identity with the job's calls and source files, if it has any."""
    if loaded.is_live:
        return Identity(parts, None)
    job, folder = loaded.job, loaded.file.folder
    files = (file for file in sources_from(folder).values() if file.is_file())
    calls = {
        MODEL: digest([job.model.call, described(job.model.args)]),
        SCORES: scores_digest(job),
        **{f"code ({file.relative_to(folder)})": file_digest(file) for file in files},
        **{REACH + key: found for key, found in reach_digests(loaded, data).items()},
    }
    return Identity(calls | parts, folder)
