"""Which job an output belongs to: a digest of each part, so that a refusal can say what differs.

Outputs of earlier releases hold these digests, so what goes into one may never change.
"""

import ast
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from landscape_service.core.errors import AnotherJob
from landscape_service.core.tensors import batchnorm_layers, named_tensors
from landscape_service.job.data import Data
from landscape_service.job.schema import SweepJob, Table
from landscape_service.job.training_schema import TrainJob
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Objective
from landscape_service.objective.user_code import sources_from

if TYPE_CHECKING:
    from landscape_service.job.loading import LoadedJob

RUN_AFRESH = "Undo the change, or run the job afresh, with another output or with --overwrite."


@dataclass(frozen=True)
class Identity:
    parts: dict[str, str]
    folder: Path | None
    """Where the job's code is. Live objects have none."""

    def require_same(self, stored: Mapping[str, str], output: object) -> None:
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


def settings_of(table: Table, *excluded: str) -> dict[str, Any]:
    """`align` counts only where it is set, since earlier releases had no such key."""
    return {k: v for k, v in table.model_dump(exclude=set(excluded)).items() if k != "align" or v}


def another_job(output: object, difference: str) -> AnotherJob:
    return AnotherJob(f"{output} belongs to a different job; {difference}. {RUN_AFRESH}")


def weights_digest(loaded: "LoadedJob[SweepJob]") -> str:
    weights = {
        n: t.to(loaded.dtypes.get(n, t.dtype)) for n, t in named_tensors(loaded.model).items()
    }
    return digest(weights, widened=not loaded.is_live)


def sweep_identity(
    loaded: "LoadedJob[SweepJob]", objective: Objective, data: Data, space: str
) -> Identity:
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
    loaded: "LoadedJob[TrainJob]", data: Data, ends: Any, moving: list[str]
) -> Identity:
    parts = {
        "data.train": data.fingerprints["data.train"],
        "weights": digest([named_tensors(loaded.model), ends]),
        "train": digest([settings_of(loaded.job.train, "endpoints"), moving]),
    }
    return _with_code(loaded, parts)


def _with_code(loaded: "LoadedJob[Any]", parts: dict[str, str]) -> Identity:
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
    """Of its syntax tree, which comments and layout do not change."""
    try:
        return digest(ast.unparse(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError):
        return ""


def described(value: Any) -> Any:
    """Settings with each file's contents in place of its location."""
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
