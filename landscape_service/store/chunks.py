"""The chunk files of one Zarr array.

They are encoded here rather than through zarr, which neither syncs what it writes nor tells a
missing chunk from one that is all NaN.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numcodecs import Blosc
from numcodecs.checksum32 import CRC32C
from numpy.typing import NDArray
from zarr.codecs import BloscCodec, Crc32cCodec

from landscape_service.core.aliases import Json
from landscape_service.store.location import Guard, Location

StoredArray = NDArray[Any]
"""An array whose dtype the store's metadata decides."""

_CHECKSUM_BYTES = 4
_COMPRESSION: dict[str, Json] = {"cname": "lz4", "clevel": 3}
CODECS = (BloscCodec(shuffle="shuffle", **_COMPRESSION), Crc32cCodec())
_blosc = Blosc(shuffle=Blosc.SHUFFLE, **_COMPRESSION)
_checksum = CRC32C(location="end")


@dataclass(frozen=True)
class Chunks:
    """Reads and writes one array's chunks, each by its position in the array's grid of chunks."""

    location: Location
    name: str
    dtype: np.dtype[np.generic]

    def key(self, position: tuple[int, ...]) -> str:
        """The path of a chunk's file within the store."""
        return "/".join([self.name, "c", *map(str, position)])

    def _verified(self, position: tuple[int, ...]) -> NDArray[np.uint8] | None:
        """A chunk's compressed bytes, or None if it is missing or fails its checksum."""
        stored = self.location.read(self.key(position))
        if stored is None or len(stored) <= _CHECKSUM_BYTES:
            return None
        try:
            compressed: NDArray[np.uint8] = _checksum.decode(stored)
        except RuntimeError:
            return None
        return compressed

    def is_sound(self, position: tuple[int, ...]) -> bool:
        """Whether a chunk exists and passes its checksum."""
        return self._verified(position) is not None

    def read(self, position: tuple[int, ...], size: int | None = None) -> StoredArray | None:
        """A chunk's values, flat, or None if it is missing or damaged.

        Given their number as `size`, it returns a writable array.
        """
        if (compressed := self._verified(position)) is None:
            return None
        if size is None:
            return np.frombuffer(_blosc.decode(compressed), self.dtype)
        values = np.empty(size, self.dtype)
        _blosc.decode(compressed, out=values)
        return values

    def write(self, position: tuple[int, ...], values: StoredArray, guard: Guard) -> None:
        compressed = _blosc.encode(np.ascontiguousarray(values, self.dtype))
        stored = memoryview(_checksum.encode(compressed))
        self.location.write(self.key(position), stored, guard)
