"""Which of a job's splits are the tasks of a merge, and which of those choose its best point."""

from collections.abc import Iterable, Sequence


def tasks_among(splits: Iterable[str]) -> list[str]:
    return [split for split in splits if split not in ("train", "mean")]


def deciding(names: Sequence[str]) -> list[str]:
    """Those of some tasks, or of their columns, that are not held out, or else all of them."""
    return [name for name in names if not name.lower().startswith("test")] or list(names)
