"""The origin and directions as one array: a row for each, with the tensors side by side."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from landscape_service.core.scratch import LARGE_BYTES, scratch_array
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

NAME = "directions"
DIGEST = "noise_sha256"
"""The fact that a space has in place of stored directions."""


def entry(name: str, like: NDArray[Any], logarithmic: bool) -> dict[str, Any]:
    return {"name": name, "shape": like.shape, "dtype": like.dtype.name, "logarithmic": logarithmic}


def _length(entry: Mapping[str, Any]) -> int:
    return math.prod(entry["shape"]) * (2 if np.dtype(entry["dtype"]).kind == "c" else 1)


def as_attachment(
    layout: Sequence[Mapping[str, Any]],
    rows: int,
    pieces: Callable[[str, int], Iterable[NDArray[Any]]],
) -> Attachment:
    """`pieces` gives one tensor's part of one row, in order."""
    dtype = np.result_type(*(np.finfo(entry["dtype"]).dtype for entry in layout))
    array = scratch_array((rows, sum(map(_length, layout))), dtype)
    for row in range(rows):
        start = 0
        for piece in (piece for entry in layout for piece in pieces(entry["name"], row)):
            reals = piece.ravel().view(piece.real.dtype)
            array[row, start : (start := start + len(reals))] = reals
    digest = hashlib.sha256(array.data).hexdigest()
    return Attachment(array, {"layout": json.dumps(layout), "sha256": digest})


def layout_of(store: Store) -> list[dict[str, Any]]:
    return list(json.loads(store.metadata.attributes(f"{SUBGROUP}/{NAME}")["layout"]))


def read_stacks(store: Store) -> dict[str, NDArray[Any]] | None:
    """None if they are damaged."""
    if (array := store.attachment(NAME)) is None:
        return None
    stacks, start = {}, 0
    for entry in layout_of(store):
        dtype = np.dtype(entry["dtype"])
        reals = array[:, start : (start := start + _length(entry))]
        reals = reals.astype(np.finfo(dtype).dtype, copy=array.nbytes <= LARGE_BYTES)
        stacks[entry["name"]] = reals.view(dtype).reshape(-1, *entry["shape"])
    return stacks
