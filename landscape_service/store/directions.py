"""The origin and directions as one array: a row for each, with the tensors side by side."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

NAME = "directions"


def as_attachment(stacks: Mapping[str, NDArray[Any]], logarithmic: Collection[str]) -> Attachment:
    parts = [stack.reshape(len(stack), -1).view(stack.real.dtype) for stack in stacks.values()]
    array = np.concatenate(parts, axis=1)
    layout = [
        {"name": n, "shape": s.shape[1:], "dtype": s.dtype.name, "logarithmic": n in logarithmic}
        for n, s in stacks.items()
    ]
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
        stop = start + math.prod(entry["shape"]) * (2 if dtype.kind == "c" else 1)
        reals = array[:, start:stop].astype(np.finfo(dtype).dtype, order="C")
        stacks[entry["name"]], start = reals.view(dtype).reshape(-1, *entry["shape"]), stop
    return stacks
