"""Which job an output belongs to: a digest of each part, so that a refusal can say what differs.

Outputs of earlier releases hold these digests, so what goes into one may never change.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from landscape_service.core.aliases import Json, Tree
from landscape_service.core.errors import AnotherJob
from landscape_service.core.tensors import batchnorm_layers, named_tensors
from landscape_service.job.data import Data
from landscape_service.job.fields import Table
from landscape_service.job.file import Kind
from landscape_service.job.loading import LoadedJob, described
from landscape_service.job.schema import SweepJob
from landscape_service.job.training_schema import TrainJob
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Objective
from landscape_service.objective.user_code import sources_from

RUN_AFRESH = "Undo the change, or run the job afresh, with another output or with --overwrite."


@dataclass(frozen=True)
class Identity:
    """The digest of each part of a job."""

    parts: dict[str, str]
    folder: Path | None
    """Where the job's code is. Live objects have none."""

    def require_same(self, stored: Mapping[str, str], output: object) -> None:
        """Raises if an output's `stored` digests are those of another job, and names the parts."""
        if differing := [part for part in {**stored, **self.parts} if self._differs(part, stored)]:
            raise another_job(output, f"these differ: {', '.join(differing)}")

    def _differs(self, part: str, stored: Mapping[str, str]) -> bool:
        if file := re.fullmatch(r"code \((.*)\)", part):
            # A file that is new to the job is imported by one that has changed.
            return bool(
                self.folder and part in stored and stored[part] != _code(self.folder / file[1])
            )
        if part in ("model", "measure (loss and metrics)") and not self.folder:
            return False
        return stored.get(part) != self.parts.get(part)


def settings_of(table: Table, *excluded: str) -> dict[str, Json]:
    """A table's keys for a digest. `align` counts only if set, since it once did not exist."""
    return {k: v for k, v in table.model_dump(exclude=set(excluded)).items() if k != "align" or v}


def another_job(output: object, difference: str) -> AnotherJob:
    """The error for an output that belongs to another job, with how it differs."""
    return AnotherJob(f"{output} belongs to a different job; {difference}. {RUN_AFRESH}")


def weights_digest(loaded: LoadedJob[SweepJob]) -> str:
    """A digest of the model's tensors."""
    weights = {
        n: t.to(loaded.dtypes.get(n, t.dtype)) for n, t in named_tensors(loaded.model).items()
    }
    return digest(weights, widened=not loaded.is_live)


def sweep_identity(
    loaded: LoadedJob[SweepJob], objective: Objective, data: Data, space: str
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
        "axes (grid)": digest([axis.model_dump() for axis in job.grid.axes]),
        "numerics": digest([job.precision, batchnorm]),
    }
    if job.curvature:
        parts["curvature"] = digest([job.curvature.model_dump(), list(loaded.origin())])
    return _with_code(loaded, parts)


def training_identity(
    loaded: LoadedJob[TrainJob], data: Data, ends: Tree, moving: list[str]
) -> Identity:
    """The identity of a training job."""
    parts = {
        "data.train": data.fingerprints["data.train"],
        "weights": digest([named_tensors(loaded.model), ends]),
        "train": digest([settings_of(loaded.job.train, "endpoints"), moving]),
    }
    return _with_code(loaded, parts)


def _with_code(loaded: LoadedJob[Kind], parts: dict[str, str]) -> Identity:
    """Completes an identity with the job's calls and source files, if it has any."""
    if loaded.is_live:
        return Identity(parts, None)
    job, folder = loaded.job, loaded.file.folder
    measure = {"loss": job.loss, "measure": job.measure, "metrics": job.metrics}
    files = (file for file in sources_from(folder).values() if file.is_file())
    calls = {
        "model": digest([job.model.call, described(job.model.args)]),
        "measure (loss and metrics)": digest(described(measure)),
        **{f"code ({file.relative_to(folder)})": _code(file) for file in files},
    }
    return Identity(calls | parts, folder)


def _code(file: Path) -> str:
    """A digest of a source file's syntax tree, which comments and layout do not change."""
    try:
        return digest(ast.unparse(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError):
        return ""
