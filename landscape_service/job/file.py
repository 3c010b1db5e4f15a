"""Reads a job file, applies the command line's changes, and explains what is wrong with it."""

import json
import os
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError, suggest
from landscape_service.job.fields import FIELD
from landscape_service.job.schema import Job, SweepJob
from landscape_service.job.training_schema import EnsembleJob, TrainJob
from landscape_service.store.urls import is_url

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MAX_BYTES = 1_000_000
PATH_KEYS = (
    "output",
    "model.checkpoint",
    "space.path",
    "space.paths",
    "curvature.optimizer",
    "train.endpoints",
    "ensemble.paths",
    "ensemble.curve",
)
GLOBBED_KEYS = ("model.checkpoint", "space.path")
"""The keys of a matrix whose values may be globs."""
_SHARED_BY_MEMBERS = ("grid", "output", "execution")
# The table that marks each kind of job, with that kind's command and schema.
_COMMANDS = {"grid": "run", "train": "train", "ensemble": "ensemble"}
_KINDS: dict[str, type[Job]] = {"grid": SweepJob, "train": TrainJob, "ensemble": EnsembleJob}

_MOST_FAULTS_SHOWN = 10

Kind = TypeVar("Kind", bound=Job)


@dataclass(frozen=True)
class JobFile(Generic[Kind]):
    """A validated job, with its name and the folder that its paths are relative to."""

    job: Kind
    folder: Path
    name: str
    matrix: Mapping[str, Json] = field(default_factory=dict)
    """The `[matrix]` table as it was written. `job` has the first value of each of its lists."""

    def locate(self, path: str) -> str:
        """A path or a URL from the job, as an address that does not depend on the job's folder."""
        return path if is_url(path) else str(self.folder / os.path.expanduser(path))

    def output(self, ending: str = ".zarr") -> str:
        """The address of the job's output, by default in `runs/` with this ending."""
        return self.locate(self.job.output or f"runs/{self.name}{ending}")

    def as_json(self) -> dict[str, Json]:
        """The keys that the job sets, as a store records them."""
        document = self.job.model_dump(exclude_unset=True)
        if self.matrix:
            document["matrix"] = self.matrix
        return dict(json.loads(json.dumps(document, default=str)))


def read_job(
    path: str | os.PathLike[str], kind: type[Kind], changes: Mapping[str, Json] | None = None
) -> JobFile[Kind]:
    """Read a job file, apply `changes` by dotted key, and validate it as this kind of job."""
    path = Path(path).expanduser()
    document = with_changes(read_document(path), changes or {})
    return job_file(document, kind, str(path), path.absolute().parent.resolve(), path.stem)


def job_file(
    document: dict[str, Json], kind: type[Kind], source: str, folder: Path, name: str
) -> JobFile[Kind]:
    """Validate a document, which is changed in place. `source` names it in messages."""
    matrix = document.pop("matrix", {}) if kind is SweepJob else {}
    model = document.get("model")
    checkpoint = str(model.get("checkpoint")) if isinstance(model, dict) else ""
    is_pattern = kind is SweepJob and has_fields(checkpoint) and not (folder / checkpoint).exists()
    if is_pattern and "model.checkpoint" not in matrix_lists(matrix):  # It implies a matrix.
        matrix = {"model.checkpoint": checkpoint} | matrix
    for key, values in matrix_lists(matrix).items():
        assign(document, key, values[0])
    return JobFile(validated(document, kind, source), folder, name, matrix)


def matrix_entries(table: object, prefix: str = "") -> Iterator[tuple[str, Json]]:
    """The entries of a `[matrix]` by dotted key, however the table nests them."""
    if not isinstance(table, Mapping):
        raise JobError("matrix is a table of lists, such as space.seed = [0, 1].")
    for part, values in table.items():
        if isinstance(values, Mapping):
            yield from matrix_entries(values, f"{prefix}{part}.")
        else:
            yield f"{prefix}{part}", values


def matrix_lists(table: object) -> dict[str, list[Json]]:
    """The values of each key of a `[matrix]`. A glob, or a path with fields, is a list of one."""
    lists: dict[str, list[Json]] = {}
    for key, values in matrix_entries(table):
        if key.partition(".")[0] in _SHARED_BY_MEMBERS:
            raise JobError(
                f"matrix.{key}: a matrix's members share {', '.join(_SHARED_BY_MEMBERS)}."
            )
        if isinstance(values, list) and values:
            lists[key] = values
        elif isinstance(values, str) and (key in GLOBBED_KEYS or has_fields(values)):
            lists[key] = [values]
        else:
            raise JobError(f"matrix.{key} needs a list of one or more values, not {values!r:.60}.")
    return lists


def has_fields(value: object) -> bool:
    """Whether this is a text with a field such as `{step}`, or a list that holds one."""
    texts = value if isinstance(value, list) else [value]
    return any(isinstance(text, str) and FIELD.search(text) for text in texts)


def read_any_job(path: str, changes: Mapping[str, Json]) -> tuple[str, JobFile[Job]]:
    """Read a job of whichever kind it is. Returns the command that runs it, and the job."""
    document = with_changes(read_document(Path(path).expanduser()), changes)
    table = next((table for table in _COMMANDS if table in document), "grid")
    return _COMMANDS[table], read_job(path, _KINDS[table], changes)


def read_document(path: Path) -> dict[str, Json]:
    """Parse a job file's TOML, and explain any failure."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise JobError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a job file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise JobError(
            f"Cannot read the job file {path}: {error.strerror}. Check the path."
        ) from error
    except UnicodeDecodeError as error:
        raise JobError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise JobError(
            f"{path} is not valid TOML: {error}. Check that line for curly quotes, "
            "non-breaking spaces, backslashes in a path, or text from around a pasted example."
        ) from error


def is_path_key(key: str) -> bool:
    """Whether a dotted key, in the job or in its matrix, holds paths."""
    return key.removeprefix("matrix.") in PATH_KEYS


def with_changes(document: dict[str, Json], changes: Mapping[str, Json]) -> dict[str, Json]:
    """Apply changes by dotted key to a document in place, and return it.

    Paths among `changes` are relative to the working directory. None removes a key.
    """
    for key, value in changes.items():
        if key in matrix_lists(document.get("matrix", {})):
            raise JobError(
                f"{key} is a key of the matrix. Set matrix.{key} to a list in its place."
            )
        if key.startswith("matrix.") and isinstance(document.get("matrix"), dict):
            document["matrix"].pop(key.removeprefix("matrix."), None)  # If it was written quoted.
        assign(document, key, _absolute(value) if is_path_key(key) else value)
    return document


def parse_settings(settings: Sequence[str]) -> dict[str, Json]:
    """Parse each KEY=VALUE. VALUE is TOML, or else plain text, or nothing to remove the key."""
    changes = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (key and equals):
            raise JobError(f"--set {setting}: write KEY=VALUE, such as grid.x.points=101.")
        try:
            changes[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            changes[key] = text or None
    return changes


def _absolute(value: object) -> object:
    """Make a path, or each of a list, absolute. URLs and other values stay as they are."""
    if isinstance(value, list):
        return list(map(_absolute, value))
    if isinstance(value, str | os.PathLike) and (text := os.fspath(value)):
        return text if is_url(text) else os.path.abspath(os.path.expanduser(text))
    return value


def assign(document: dict[str, Json], key: str, value: object) -> None:
    """Set a dotted key, and create the tables that lead to it. None removes the key."""
    *tables, last = key.split(".")
    for table in tables:
        document = document.setdefault(table, {})
        if not isinstance(document, dict):
            raise JobError(f"Cannot set {key}: '{table}' is not a table.")
    if value is None:
        document.pop(last, None)
    else:
        document[last] = value


def validated(document: Mapping[str, Json], kind: type[Kind], source: str) -> Kind:
    """Check a document against this kind's schema, and raise a JobError that lists its faults."""
    marks = [table for table in _COMMANDS if table in document]
    if marks and not any(table in kind.model_fields for table in marks):
        table = marks[0]
        raise JobError(
            f"{source} has [{table}], so it is a job for `landscape {_COMMANDS[table]}`."
        )
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        # A misspelt key is also reported as a missing one, so the misspelling goes first.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        lines = [f"{source}: {_explain(fault, kind)}" for fault in faults[:_MOST_FAULTS_SHOWN]]
        raise JobError("\n".join(lines)) from None


def _explain(fault: "ErrorDetails", kind: type[Job]) -> str:
    """One of pydantic's faults as a sentence about the job's keys."""
    keys, table = _place(fault["loc"], kind)
    key = ".".join(keys)
    if fault["type"] == "extra_forbidden":
        advice = suggest(keys[-1], table.model_fields)
        if table is not kind and keys[-1] in kind.model_fields:
            advice = "It belongs at the top of the file, before the first table."
        return f"unknown key '{key}'. {advice}"
    if fault["type"] == "missing":
        return f"'{key}' is missing. Add it."
    if fault["type"] == "union_tag_invalid":
        valid = fault["ctx"]["expected_tags"].replace("'", "").split(", ")
        tag = fault["ctx"]["tag"]
        return f"{key}.kind cannot be '{tag}'. {suggest(tag, valid)}"
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
        if not message.endswith((".", "?")):
            message += "."
        return message if not key or message.startswith(key) else f"{key}: {message}"
    if fault["type"] in ("too_long", "too_short"):
        sizes = fault["ctx"]
        limit = (
            f"at most {sizes['max_length']}"
            if "max_length" in sizes
            else f"at least {sizes['min_length']}"
        )
        return f"{key} has {sizes['actual_length']} entries, and takes {limit}."
    wanted = "Input should be a table" if fault["type"] == "model_type" else fault["msg"]
    return f"{key}: {wanted}, but it is {fault['input']!r:.60}."


def _place(steps: Sequence[str | int], kind: type[Job]) -> tuple[list[str], type[BaseModel]]:
    """The keys as the user wrote them, and the table that the last one stands in."""
    keys: list[str] = []
    table: type[BaseModel] = kind
    candidates: list[type[BaseModel]] = [kind]
    for step in map(str, steps):
        if len(candidates) > 1:  # Pydantic names the member of a union that it tried.
            candidates = [member for member in candidates if step in _kinds_of(member)]
            continue
        keys.append(step)
        if candidates:
            table = candidates[0]
            if step in table.model_fields:
                candidates = list(tables_in(table.model_fields[step].annotation))
    return keys, table


def _kinds_of(table: type[BaseModel]) -> tuple[str, ...]:
    """The values that a table's `kind` may have."""
    return typing.get_args(table.model_fields["kind"].annotation)


def tables_in(annotation: object) -> Iterator[type[BaseModel]]:
    """Every table's class that a type annotation mentions, as in a union or a dict."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from tables_in(inner)
