"""A matrix: one Zarr group, with an ordinary store for each combination of values."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote

from landscape_service.core.errors import JobError, listed
from landscape_service.store.location import Location
from landscape_service.store.metadata import FORMAT, ROOT, SUBGROUP, require_known_format

_MARK = "landscape_matrix"
_LONGEST_NAME = 200
_MOST_CONSOLIDATED = 1000
_INLINE: dict[str, Any] = {"kind": "inline", "must_understand": False}

Label = str | int | float | bool
Labels = Mapping[str, Label]
"""One member's, by dimension."""


@dataclass(frozen=True)
class MatrixRecord:
    """The group's attributes."""

    dimensions: dict[str, list[Label]]
    job: dict[str, Any] | None
    job_folder: str | None
    outdated: Sequence[str] = ()
    """The members whose stores may be another job's. Readers leave them out."""
    superseded: Sequence[str] = ()
    """Those of them that an interrupted `--overwrite` had yet to replace."""
    failed: Sequence[str] = ()
    """The members whose last run ended in an error."""

    def members(self) -> Iterator[Labels]:
        for labels in itertools.product(*self.dimensions.values()):
            yield dict(zip(self.dimensions, labels, strict=True))

    def current(self) -> Iterator[str]:
        """The names of the members that are not outdated."""
        return itertools.filterfalse(
            set(self.outdated).__contains__, map(member_name, self.members())
        )

    def write(self, location: Location, with_members: bool = False) -> None:
        """`with_members` adds a copy of their metadata, with which xarray need not search."""
        attributes = {_MARK: FORMAT} | {key: json.dumps(v) for key, v in asdict(self).items()}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        if with_members and math.prod(map(len, self.dimensions.values())) <= _MOST_CONSOLIDATED:
            documents = dict(self._documents(location))
            group["consolidated_metadata"] = _INLINE | {"metadata": documents}
        location.write(ROOT, json.dumps(group).encode())

    def _documents(self, location: Location) -> Iterator[tuple[str, Any]]:
        for name in self.current():
            with suppress(ValueError, KeyError):  # It has not begun, or is damaged.
                root = json.loads(location.read(f"{name}/{ROOT}") or b"")
                inner = root["consolidated_metadata"]["metadata"]
                yield name, root | {"consolidated_metadata": _INLINE | {"metadata": {}}}
                yield from ((f"{name}/{key}", document) for key, document in inner.items())


def find_matrix(address: str | os.PathLike[str]) -> MatrixRecord | None:
    location = Location(address)
    if not location.remote and os.path.isfile(location.address):
        return None
    location.require_reachable()
    try:
        attributes = json.loads(location.read(ROOT) or b"")["attributes"]
        version = attributes[_MARK]
    except (ValueError, KeyError, TypeError):
        return None
    require_known_format(location, version)
    keys = attributes.keys() & MatrixRecord.__dataclass_fields__
    return MatrixRecord(**{key: json.loads(attributes[key]) for key in keys})


def require_matrix_place(location: Location) -> None:
    if not find_matrix(location.address) and (
        names := [n for n in location.names() if n[0] != "." and not n.endswith(".partial")]
    ):
        if SUBGROUP in names:
            raise JobError(
                f"{location} holds a single sweep, which a matrix never replaces. Choose another "
                "output, or remove it."
            )
        raise JobError(
            f"{location} is not a matrix, and is not empty ({listed(names, 4)}). It is left as it "
            "is, also with --overwrite. Choose another output."
        )


def member_name(labels: Labels) -> str:
    """Any text is safe in it, and it does not depend on the order of the keys."""
    name = ",".join(f"{quote(k, '')}={quote(str(v), '')}" for k, v in sorted(labels.items()))
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def member_location(matrix: Location, labels: Labels) -> Location:
    return Location(f"{matrix.address}/{member_name(labels)}")


def described(labels: Labels) -> str:
    return ", ".join(f"{name} = {label}" for name, label in labels.items())
