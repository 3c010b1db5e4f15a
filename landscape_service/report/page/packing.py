"""Arrays as short texts, which `values.js` unpacks."""

import base64
import math
import zlib
from typing import TypedDict

import numpy as np

from landscape_service.core.grid import Floats

BYTES_PER_VALUE = 2.25
"""What four digits of pure noise take, with a little to spare."""

_DIGITS = (8, 6, 5, 4)  # Four keep a value to 0.06%.
_FRACTION_BITS = 52  # Of a float64.


class Packed(TypedDict):
    """An array of numbers, and how many significant digits of each are right."""

    digits: int
    text: str


def deflated(content: bytes, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> str:
    """Compress bytes, and write them in base64."""
    compressor = zlib.compressobj(strategy=strategy)
    return base64.b64encode(compressor.compress(content) + compressor.flush()).decode()


def packed(values: Floats, digits: int) -> Packed:
    """Round values to this many digits, and compress them.

    The first bytes of all the values come first, then their second bytes, and so on. Each is
    stored as its difference from the byte before, since neighbouring values are alike.
    """
    unit = np.uint64(1 << (_FRACTION_BITS - math.floor(digits * math.log2(10))))
    bits = np.where(np.isnan(values), np.nan, values).astype("<f8").ravel().view("<u8")
    rounded = (bits + unit // 2) // unit * unit
    shuffled = rounded.view(np.uint8).reshape(-1, 8).T.ravel()
    differences = np.diff(shuffled, prepend=np.uint8(0))
    return {"digits": digits, "text": deflated(differences.tobytes(), zlib.Z_RLE)}


def packed_within(values: Floats, most_bytes: float) -> Packed:
    """Pack values with as many digits as fit in `most_bytes`, but with four at least."""
    for digits in _DIGITS:
        found = packed(values, digits)
        if len(found["text"]) * 3 / 4 <= most_bytes:
            break
    return found
