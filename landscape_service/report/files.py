"""Output files, which appear whole or not at all."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from landscape_service.core.errors import JobError, RunError

PICTURE_ENDINGS = (".png", ".pdf", ".svg", ".html", ".gif")


def require_ending(path: str | os.PathLike[str], valid: Collection[str]) -> str:
    """The file's ending, in lower case. Raises if it is not valid, or if `path` is a folder."""
    ending = Path(path).suffix.lower()
    if ending not in valid:
        raise JobError(
            f"{path}: the file's ending chooses its format. Use one of {', '.join(valid)}."
        )
    if Path(path).is_dir():
        raise JobError(f"{path} is a folder. Name a file.")
    return ending


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A place to write, whose file takes the place of `path` if nothing goes wrong."""
    target = Path(path).expanduser().resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
            draft = Path(folder, f"draft{target.suffix.lower()}")
            yield draft
            draft.replace(target)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from error
