"""The copy of a job's folder that is uploaded."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from landscape_service.console.units import size
from landscape_service.core.errors import JobError, listed

MAX_UPLOAD_BYTES = 100 * 1024**2
_MOST_FILES = 20_000
_ZIP_ENTRY_BYTES = 300


def is_left_out(path: Path) -> bool:
    """Whether a path stays behind: a hidden file, an environment or a store."""
    if path.name.startswith(".") or path.name == "__pycache__":
        return True
    return any(
        (path / marker).exists() for marker in ("pyvenv.cfg", "conda-meta", "sweep/zarr.json")
    )


def files_to_upload(folder: Path) -> list[Path]:
    """Lists a job folder's files, and raises if they are too much.

    Ray's own list would drop what .gitignore names, which is usually the checkpoints.
    """
    sizes: dict[Path, int] = {}
    total = 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_left_out(Path(parent, name))]
        for path in (Path(parent, name) for name in names):
            if path.is_file() and not is_left_out(path):
                sizes[path] = path.stat().st_size
                total += sizes[path] + _ZIP_ENTRY_BYTES
        if total > MAX_UPLOAD_BYTES or len(sizes) > _MOST_FILES:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
            raise JobError(
                f"{folder} holds at least {size(total)} in {len(sizes):,} files, and the upload "
                f"limit is 100 MiB and {_MOST_FILES:,} files. The largest: "
                f"{listed(f'{p.relative_to(folder)} ({size(sizes[p])})' for p in largest)}. Move "
                "large inputs to S3 or a shared path, and name them there."
            )
    return list(sizes)


@contextmanager
def staged(folder: Path, files: list[Path]) -> Iterator[Path]:
    """Copies these files of `folder` into a temporary folder, and yields that."""
    with tempfile.TemporaryDirectory(prefix="landscape-upload-") as copy:
        for file in files:
            target = copy / file.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        yield Path(copy)
