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

from landscape_service.store.location import Guard, Location

_COMPRESSION: dict[str, Any] = {"cname": "lz4", "clevel": 3}
CODECS = (BloscCodec(shuffle="shuffle", **_COMPRESSION), Crc32cCodec())
_blosc, _checksum = Blosc(shuffle=Blosc.SHUFFLE, **_COMPRESSION), CRC32C(location="end")


@dataclass(frozen=True)
class Chunks:
    location: Location
    name: str
    dtype: np.dtype[Any]

    def key(self, position: tuple[int, ...]) -> str:
        return "/".join([self.name, "c", *map(str, position)])

    def _verified(self, position: tuple[int, ...]) -> Any:
        stored = self.location.read(self.key(position))
        try:
            return _checksum.decode(stored) if stored and len(stored) > 4 else None
        except RuntimeError:
            return None

    def is_sound(self, position: tuple[int, ...]) -> bool:
        return self._verified(position) is not None

    def read(self, position: tuple[int, ...], size: int | None = None) -> NDArray[Any] | None:
        """The chunk, flat; None if it is missing or damaged."""
        if (compressed := self._verified(position)) is None:
            return None
        if size is None:
            return np.frombuffer(_blosc.decode(compressed), self.dtype)
        values = np.empty(size, self.dtype)
        _blosc.decode(compressed, out=values)
        return values

    def write(self, position: tuple[int, ...], values: NDArray[Any], guard: Guard) -> None:
        compressed = _blosc.encode(np.ascontiguousarray(values, self.dtype))
        self.location.write(self.key(position), _checksum.encode(compressed), guard)
