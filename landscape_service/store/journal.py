"""What a search has measured before its store exists, so that a kill loses none of it."""

import json
from contextlib import suppress
from dataclasses import dataclass

from landscape_service.core.aliases import Json
from landscape_service.store.location import Location
from landscape_service.store.metadata import SUBGROUP

NAME = "search"


@dataclass(frozen=True)
class Journal:
    """A list of entries in the place of a store that is to come. Creating the store erases it."""

    location: Location | None
    """None for a result that is not kept."""
    key: str
    """Names the search."""

    @property
    def _file(self) -> str:
        return f"{SUBGROUP}/{NAME}/{self.key}"

    def read(self) -> list[Json]:
        """The entries, or none if the file is absent or damaged."""
        with suppress(ValueError):
            return list(json.loads((self.location and self.location.read(self._file)) or b"[]"))
        return []

    def write(self, entries: list[Json]) -> None:
        if self.location:
            self.location.write(self._file, json.dumps(entries).encode())
