"""A job's [matrix]: its dimensions, and a job for each combination of their values."""

import copy
import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.layers import LAYER
from landscape_service.job.fetching import Inputs, inputs_of
from landscape_service.job.file import (
    GLOBBED_KEYS,
    JobFile,
    assign,
    has_fields,
    is_path_key,
    matrix_entries,
    matrix_lists,
    validated,
)
from landscape_service.job.patterns import MAX_MEMBERS, PathPatterns, path_patterns
from landscape_service.job.schema import SweepJob
from landscape_service.job.submission import as_recorded
from landscape_service.store.location import Location
from landscape_service.store.matrix import (
    Label,
    Labels,
    MatrixRecord,
    described,
    member_location,
    member_name,
)
from landscape_service.store.urls import is_url

_RESERVED = ("x", "y", "evaluated", "member", "eigenvalue")  # Names that a result uses itself.


@dataclass(frozen=True)
class Dimension:
    """One dimension of a matrix: a job's key, a field of a path, or a dict of live models."""

    name: str
    key: str | None
    """The job's dotted key. A field and live models have none."""
    values: Mapping[Label, object]
    """The values, by label."""

    def only_first(self) -> "Dimension":
        """This dimension with only its first value."""
        return Dimension(self.name, self.key, dict(itertools.islice(self.values.items(), 1)))


@dataclass(frozen=True)
class Matrix:
    """A job, and the dimensions along which its members differ."""

    file: JobFile[SweepJob]
    dimensions: Sequence[Dimension]
    patterns: PathPatterns

    def _combinations(self) -> Iterator[Labels]:
        """Every combination of labels, whether or not its files exist."""
        names = [dimension.name for dimension in self.dimensions]
        for choice in itertools.product(*(dimension.values for dimension in self.dimensions)):
            yield dict(zip(names, choice, strict=True))

    @property
    def size(self) -> int:
        """The number of members."""
        others = [each for each in self.dimensions if each.name not in self.patterns.labels]
        return len(self.patterns.found) * math.prod(len(each.values) for each in others)

    def record(self, is_live: bool) -> MatrixRecord:
        """What the matrix's group stores. The job of live objects is not recorded."""
        labels = {dimension.name: list(dimension.values) for dimension in self.dimensions}
        absent = [
            member_name(c) for c in self._combinations() if self.patterns.values_at(c) is None
        ]
        job, folder = (None, None) if is_live else as_recorded(self.file)
        return MatrixRecord(labels, job, folder, absent=absent)

    def require_inputs(self) -> None:
        """Refuse a matrix with a missing input.

        Each value is tried once, with the first value of every other dimension.
        """
        for varied in self.dimensions:
            line = [each if each is varied else each.only_first() for each in self.dimensions]
            for _, file in replace(self, dimensions=line).members():
                with inputs_of(file):
                    pass

    def members(self) -> Iterator[tuple[Labels, JobFile[SweepJob]]]:
        """The labels and the validated job of each member."""
        root = Location(self.file.output())
        base = self.file.job.model_dump(exclude_unset=True)
        for labels in self._combinations():
            if (paths := self.patterns.values_at(labels)) is None:
                continue
            document = copy.deepcopy(base) | {"output": member_location(root, labels).address}
            for key, path in paths.items():
                assign(document, key, path)
            for dimension in self.dimensions:
                if dimension.key:
                    assign(document, dimension.key, dimension.values[labels[dimension.name]])
            job = validated(document, SweepJob, f"the member {described(labels)}")
            yield labels, JobFile(job, self.file.folder, self.file.name)


def matrix_of(
    file: JobFile[SweepJob],
    live: Sequence[Dimension] = (),
    labels: Mapping[str, Sequence[Label]] | None = None,
) -> Matrix:
    """A job's matrix, with its globs expanded and every member validated.

    The `live` dimensions come first. `labels` replace those that some keys' values would give.
    """
    lists = matrix_lists(file.matrix)
    by_key = {key: values[0] for key, values in lists.items() if _is_pattern(file, key, values)}
    patterns = path_patterns(by_key, Inputs(file, file.folder))
    names = _names([key for key in lists if key not in by_key], [each.name for each in live])
    for name in patterns.labels.keys() & {
        *_RESERVED,
        *names.values(),
        *(each.name for each in live),
    }:
        raise JobError(f"matrix: the name of the field {{{name}}} is taken. Choose another.")
    dimensions = list(live)
    dimensions += [
        Dimension(name, None, dict.fromkeys(each)) for name, each in patterns.labels.items()
    ]
    for key, name in names.items():
        values = _expanded(file, key, lists[key])
        key_labels = (labels or {}).get(key) or _labels(values)
        if repeated := [label for label, count in Counter(key_labels).items() if count > 1]:
            raise JobError(f"matrix.{key} has {repeated[0]!r} twice. Give each value once.")
        dimensions.append(Dimension(name, key, dict(zip(key_labels, values, strict=True))))
    matrix = Matrix(file, dimensions, patterns)
    if (size := math.prod(len(each.values) for each in dimensions)) > MAX_MEMBERS:
        raise JobError(
            f"The matrix has {size:,} members, and the limit is {MAX_MEMBERS:,}. Split it."
        )
    moves_landmarks = bool(live) or any(key.startswith(("model.", "space.")) for key in lists)
    for _, member in matrix.members():  # Making a member validates it.
        has_layers = member.job.curvature and member.job.curvature.by_layer
        if has_layers and any(each.name == LAYER for each in dimensions):
            raise JobError(
                "curvature.by_layer needs the dimension `layer`, which the matrix has too."
            )
        if moves_landmarks:
            _require_fixed_axes(member.job)
    return matrix


def _is_pattern(file: JobFile[SweepJob], key: str, values: list[Json]) -> bool:
    """Whether a key's value is a path with fields. Under `args`, one in a list is plain text."""
    with_fields = [value for value in values if has_fields(value)]
    with_fields = [
        v for v in with_fields if not (isinstance(v, str) and os.path.exists(file.locate(v)))
    ]
    is_bare = isinstance(dict(matrix_entries(file.matrix))[key], str)
    if not with_fields or not (is_path_key(key) or is_bare):
        return False
    if len(values) > 1:
        raise JobError(
            f"matrix.{key} has a path with fields, so it takes no other value. Write the paths of "
            "one member as a list inside the list."
        )
    return True


def _expanded(file: JobFile[SweepJob], key: str, values: list[Json]) -> list[Json]:
    """A key's values, with each glob replaced by its matches if the key takes globs."""
    if key not in GLOBBED_KEYS or not all(isinstance(value, str) for value in values):
        return values
    matches = [match for value in values for match in Inputs(file, file.folder).matches(value)]
    places = Counter(os.path.normpath(file.locate(match)) for match in matches)
    if repeated := [place for place, count in places.items() if count > 1]:
        raise JobError(f"matrix.{key} has {repeated[0]} twice. Give each value once.")
    inside = f"{file.folder}/"  # So that a path names one member, however it was given.
    return [m if is_url(m) else os.path.normpath(m).removeprefix(inside) for m in matches]


def _names(keys: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """A dimension's name for each key: its last part, or as many as tell it from the others."""

    def ending(key: str, count: int) -> str:
        return "_".join(key.split(".")[-count:])

    def name(key: str) -> str:
        if key == "space.seed":  # Figures make their bands over it, by this name.
            return "seed"
        for count in range(1, key.count(".") + 1):
            others = [ending(other, count) for other in keys if other != key]
            if ending(key, count) not in (*others, *taken, *_RESERVED):
                return ending(key, count)
        return ending(key, 0)

    return {key: name(key) for key in keys}


def _labels(values: Sequence[Json]) -> list[Label]:
    """Labels for values. One array holds them, so they are all numbers, booleans or text."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds == {bool}:
        return list(values)

    def text(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return value if isinstance(value, str) else json.dumps(value, default=str)

    return list(map(text, values))


def _require_fixed_axes(job: SweepJob) -> None:
    """Refuse a member that would fit the range of an axis to its own checkpoints."""
    is_open = any(None in (axis.min, axis.max) for axis in job.grid.axes)
    if is_open and job.has_distances:
        raise JobError(
            "The members of a matrix share their axes, but here each would fit them to its own "
            "checkpoints. Give min and max for each axis. `check` on one member shows its own."
        )
