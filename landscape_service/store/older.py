"""Finds the store or the members that `--reuse` names."""

import os

from landscape_service.core.errors import JobError
from landscape_service.store.location import Location
from landscape_service.store.matrix import find_matrix
from landscape_service.store.store import Store, stores_of


def older_stores(address: str | os.PathLike[str] | None, output: Location) -> list[Store]:
    """The store at an address, or those of a matrix's members. Raises if they hold the output."""
    if address is None:
        return []
    location = Location(address)
    inner, outer = sorted((f"{location}/", f"{output}/"), key=len, reverse=True)
    if inner.startswith(outer):
        raise JobError(
            f"{location} is, holds or lies in this job's output. A store that is reused is only "
            "read, so give the job another output."
        )
    if not (matrix := find_matrix(address)):
        return [Store.open(address)]
    if stores := [store for _, store in stores_of(matrix, location) if store]:
        return stores
    raise JobError(f"No member of {location} has been started, so there is nothing to reuse.")
