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


def as_attachment(checkpoints: Sequence[Mapping[str, Mapping[int, Integers]]]) -> Attachment:
    """Pack each checkpoint's orders, which are given by tensor and dimension, into one row."""
    layout = []
    orders = []
    for number, tensors in enumerate(checkpoints):
        for name, dimensions in tensors.items():
            for dim, order in dimensions.items():
                entry = {"checkpoint": number, "name": name, "dim": dim, "length": len(order)}
                layout.append(entry)
                orders.append(order)
    return Attachment(np.concatenate(orders)[None], {"layout": json.dumps(layout)})


def open_permutations(path: str | os.PathLike[str]) -> list[dict[str, dict[int, Integers]]]:
    """For each checkpoint after the first of an aligned space, `order` by tensor and dimension.

    The aligned tensor is `tensor.index_select(dimension, order)`, for each of its dimensions.
    """
    return read(Store.open(path))


def read(store: Store) -> list[dict[str, dict[int, Integers]]]:
    """The orders that `as_attachment` packed into a store."""
    if (array := store.attachment(NAME)) is None:
        raise JobError(f"{store.location} was not aligned, or its permutations are damaged.")
    checkpoints: dict[int, dict[str, dict[int, Integers]]] = {}
    start = 0
    for entry in json.loads(store.metadata.attributes(f"{SUBGROUP}/{NAME}")["layout"]):
        stop = start + entry["length"]
        tensors = checkpoints.setdefault(entry["checkpoint"], {})
        dimensions = tensors.setdefault(entry["name"], {})
        dimensions[entry["dim"]] = array[0, start:stop]
        start = stop
    return list(checkpoints.values())
