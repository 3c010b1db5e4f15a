"""Sizes and durations as people read them."""


def size(byte_count: float) -> str:
    """A number of bytes as text, such as `1.5 GB`. Only zero is shown as less than 0.1 kB."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    least = 0.1 if byte_count > 0 else 0.0
    return f"{max(byte_count / 1e3, least):.1f} kB"


def duration(seconds: float) -> str:
    """A number of seconds as text, such as `2.5 min` or `40 ms`."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    for unit, fraction in (("s", 1), ("ms", 1e-3)):
        if seconds >= fraction:
            return f"{seconds / fraction:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} microseconds"


def per_second(rate: float, unit: str = "points") -> str:
    return f"{rate:,.0f} {unit}/s" if rate >= 100 else f"{rate:.3g} {unit}/s"
