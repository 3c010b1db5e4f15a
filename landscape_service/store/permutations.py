"""How each aligned checkpoint was permuted: one row of indices, with the tensors side by side."""

import json
import os
from collections.abc import Mapping, Sequence

import numpy as np

from landscape_service.core.errors import JobError
from landscape_service.core.grid import Integers
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

NAME = "permutations"


def as_attachment(each: Sequence[Mapping[str, Mapping[int, Integers]]]) -> Attachment:
    flat = [
        (n, k, dim, order)
        for n, orders in enumerate(each)
        for k, dims in orders.items()
        for dim, order in dims.items()
    ]
    layout = [{"checkpoint": n, "name": k, "dim": dim, "length": len(o)} for n, k, dim, o in flat]
    return Attachment(
        np.concatenate([entry[-1] for entry in flat])[None], {"layout": json.dumps(layout)}
    )


def open_permutations(path: str | os.PathLike[str]) -> list[dict[str, dict[int, Integers]]]:
    """For each checkpoint after the first of an aligned space, `order` by tensor and dimension.

    The aligned tensor is `tensor.index_select(dimension, order)`, for each of its dimensions.
    """
    return read(Store.open(path))


def read(store: Store) -> list[dict[str, dict[int, Integers]]]:
    if (array := store.attachment(NAME)) is None:
        raise JobError(f"{store.location} was not aligned, or its permutations are damaged.")
    found: dict[int, dict[str, dict[int, Integers]]] = {}
    start = 0
    for entry in json.loads(store.metadata.attributes(f"{SUBGROUP}/{NAME}")["layout"]):
        order = array[0, start : (start := start + entry["length"])]
        found.setdefault(entry["checkpoint"], {}).setdefault(entry["name"], {})[entry["dim"]] = (
            order
        )
    return list(found.values())
