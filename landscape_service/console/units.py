"""Sizes and durations as people read them."""


def size(byte_count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{max(byte_count / 1e3, 0.1 * (byte_count > 0)):.1f} kB"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    for unit, fraction in (("s", 1), ("ms", 1e-3)):
        if seconds >= fraction:
            return f"{seconds / fraction:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} microseconds"
