"""The origin and directions as one array: a row for each, with the tensors side by side."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from landscape_service.core.aliases import Json
from landscape_service.core.scratch import LARGE_BYTES, scratch_array
from landscape_service.store.chunks import StoredArray
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

NAME = "directions"
DIGEST = "noise_sha256"
"""The fact that a space has in place of stored directions."""


def entry(name: str, like: StoredArray, logarithmic: bool) -> dict[str, Json]:
    """Describe one tensor for the layout, which lists the tensors of a row in order."""
    return {"name": name, "shape": like.shape, "dtype": like.dtype.name, "logarithmic": logarithmic}


def _length(entry: Mapping[str, Json]) -> int:
    """How many real numbers of a row a tensor takes. A complex one takes two for each value."""
    return math.prod(entry["shape"]) * (2 if np.dtype(entry["dtype"]).kind == "c" else 1)


def as_attachment(
    layout: Sequence[Mapping[str, Json]],
    rows: int,
    pieces: Callable[[str, int], Iterable[StoredArray]],
) -> Attachment:
    """Pack the origin and the directions. `pieces` gives one tensor's part of one row, in order."""
    dtype = np.result_type(*(np.finfo(entry["dtype"]).dtype for entry in layout))
    array = scratch_array((rows, sum(map(_length, layout))), dtype)
    for row in range(rows):
        start = 0
        for entry in layout:
            for piece in pieces(entry["name"], row):
                reals = piece.ravel().view(piece.real.dtype)
                array[row, start : start + len(reals)] = reals
                start += len(reals)
    digest = hashlib.sha256(array.data).hexdigest()
    return Attachment(array, {"layout": json.dumps(layout), "sha256": digest})


def layout_of(store: Store) -> list[dict[str, Json]]:
    """The `entry` of each tensor in a store's directions."""
    return list(json.loads(store.metadata.attributes(f"{SUBGROUP}/{NAME}")["layout"]))


def digest_of(store: Store) -> str:
    """The digest of a store's directions, whether it holds them or only that."""
    if DIGEST in store.header.space.facts:
        return str(store.header.space.facts[DIGEST])
    return str(store.metadata.attributes(f"{SUBGROUP}/{NAME}")["sha256"])


def read_stacks(store: Store) -> dict[str, StoredArray] | None:
    """Each tensor's origin and directions, stacked, or None if they are absent or damaged."""
    if (array := store.attachment(NAME)) is None:
        return None
    stacks = {}
    start = 0
    for entry in layout_of(store):
        dtype = np.dtype(entry["dtype"])
        stop = start + _length(entry)
        reals = array[:, start:stop]
        reals = reals.astype(np.finfo(dtype).dtype, copy=array.nbytes <= LARGE_BYTES)
        stacks[entry["name"]] = reals.view(dtype).reshape(-1, *entry["shape"])
        start = stop
    return stacks
