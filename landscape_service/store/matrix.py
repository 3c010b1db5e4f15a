"""A matrix: one Zarr group, with an ordinary store for each combination of values."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from urllib.parse import quote

from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError, listed
from landscape_service.store.location import Location
from landscape_service.store.metadata import FORMAT, ROOT, SUBGROUP, require_known_format

_MARK = "landscape_matrix"
_LONGEST_NAME = 200  # A member's name is a folder's, whose length file systems limit.
_HASH_DIGITS = 16
_MOST_CONSOLIDATED = 1000  # With more members, the group keeps no copy of their metadata.
_INLINE: dict[str, Json] = {"kind": "inline", "must_understand": False}

Label = str | int | float | bool
Labels = Mapping[str, Label]
"""One member's label along each dimension."""


@dataclass(frozen=True)
class MatrixRecord:
    """The attributes of a matrix's group."""

    dimensions: dict[str, list[Label]]
    job: dict[str, Json] | None
    job_folder: str | None
    outdated: Sequence[str] = ()
    """The members whose stores may be another job's. Readers mark them."""
    superseded: Sequence[str] = ()
    """The outdated members that an interrupted `--overwrite` had yet to replace."""
    failed: Sequence[str] = ()
    """The members whose last run ended in an error."""
    errors: Mapping[str, str] = field(default_factory=dict)
    """Why each of those failed."""
    absent: Sequence[str] = ()
    """The combinations of a path's fields that have no file, and so are no members."""

    def members(self) -> Iterator[Labels]:
        """The labels of every member, with the last dimension changing fastest."""
        for labels in itertools.product(*self.dimensions.values()):
            yield dict(zip(self.dimensions, labels, strict=True))

    def current(self) -> Iterator[str]:
        """The names of the members that are neither outdated nor absent."""
        left_out = {*self.outdated, *self.absent}
        names = map(member_name, self.members())
        return (name for name in names if name not in left_out)

    def write(self, location: Location, with_members: bool = False) -> None:
        """Write the group's `zarr.json`.

        `with_members` adds a copy of the members' metadata, with which xarray need not search.
        """
        attributes = {_MARK: FORMAT} | {key: json.dumps(v) for key, v in asdict(self).items()}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        size = math.prod(map(len, self.dimensions.values()))
        if with_members and size <= _MOST_CONSOLIDATED:
            documents = dict(self._documents(location))
            group["consolidated_metadata"] = _INLINE | {"metadata": documents}
        location.write(ROOT, json.dumps(group).encode())

    def _documents(self, location: Location) -> Iterator[tuple[str, Json]]:
        """The path and the `zarr.json` of each current member, and of the nodes inside it."""
        for name in self.current():
            with suppress(ValueError, KeyError):  # It has not begun, or is damaged.
                root = json.loads(location.read(f"{name}/{ROOT}") or b"")
                inner = root["consolidated_metadata"]["metadata"]
                yield name, root | {"consolidated_metadata": _INLINE | {"metadata": {}}}
                yield from ((f"{name}/{key}", document) for key, document in inner.items())


def find_matrix(address: str | os.PathLike[str]) -> MatrixRecord | None:
    """The record of the matrix at an address, or None if there is no matrix."""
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
    """Refuse a place that holds anything but a matrix."""
    if find_matrix(location.address):
        return
    visible = [name for name in location.names() if not name.startswith(".")]
    names = [name for name in visible if not name.endswith(".partial")]
    if SUBGROUP in names:
        raise JobError(
            f"{location} holds a single sweep, which a matrix never replaces. Choose another "
            "output, or remove it."
        )
    if names:
        raise JobError(
            f"{location} is not a matrix, and is not empty ({listed(names, 4)}). It is left as it "
            "is, also with --overwrite. Choose another output."
        )


def member_name(labels: Labels) -> str:
    """The name of a member's folder. It escapes any text, and ignores the order of the keys."""
    pairs = sorted(labels.items())
    name = ",".join(f"{quote(key, safe='')}={quote(str(label), safe='')}" for key, label in pairs)
    if len(name) <= _LONGEST_NAME:
        return name
    ending = "-" + hashlib.sha256(name.encode()).hexdigest()[:_HASH_DIGITS]
    return name[: _LONGEST_NAME - len(ending)] + ending


def member_location(matrix: Location, labels: Labels) -> Location:
    return Location(f"{matrix.address}/{member_name(labels)}")


def described(labels: Labels) -> str:
    """A member's labels for a message, such as `seed = 0, step = 100`."""
    return ", ".join(f"{name} = {label}" for name, label in labels.items())
