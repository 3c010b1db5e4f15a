"""Arrays as short texts, which `values.js` unpacks."""

import base64
import math
import zlib
from typing import TypedDict

import numpy as np

from landscape_service.core.grid import Floats

BYTES_PER_VALUE = 2.25
"""What four digits of pure noise take, with a little to spare."""

_USUAL_DIGITS, _MOST_DIGITS = 8, 15
_FEWER_DIGITS = (6, 5, 4)  # Four keep a value to 0.06%.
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
    for digits in (_digits_to_tell_apart(values), *_FEWER_DIGITS):
        found = packed(values, digits)
        if len(found["text"]) * 3 / 4 <= most_bytes:
            break
    return found


def _digits_to_tell_apart(values: Floats) -> int:
    """The usual digits, or more if the values differ only in their last ones."""
    finite = values[np.isfinite(values)]
    spread = np.ptp(finite / 2) if finite.size else 0  # The whole difference could overflow.
    shared = math.log10(np.abs(finite).max() / spread) if spread else 0
    return min(max(_USUAL_DIGITS, math.ceil(shared) + 3), _MOST_DIGITS)
