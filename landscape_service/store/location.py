"""A folder or an S3 prefix, with the few operations that a store needs."""

import contextlib
import glob
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from landscape_service.core.errors import JobError, LandscapeError, RunError
from landscape_service.store.urls import filesystem, is_url

Guard = Callable[[], None]
"""Raises if the writer has lost its lease."""


class Location:
    """The place of a store. Its files are named by keys, which are paths relative to it."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        text = os.fspath(address)
        self.remote = is_url(text)
        if self.remote and not text.startswith("s3://"):
            raise JobError(f"{text}: a store is a path or an s3:// URL.")
        if self.remote and glob.has_magic(text):  # s3fs would take it for a pattern.
            raise JobError(f"{text}: the name of a store on S3 cannot hold *, ? or [.")
        self.address = text.rstrip("/") if self.remote else str(Path(text).expanduser().resolve())
        self.files = filesystem(self.address)

    def __str__(self) -> str:
        return self.address

    def _path(self, key: str) -> str:
        return f"{self.address}/{key}".rstrip("/")

    @contextlib.contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        """Turn a failure of the disk or the network into a RunError. `doing` is its verb."""
        try:
            yield
        except (FileNotFoundError, FileExistsError, LandscapeError):
            raise
        except Exception as error:
            raise RunError(
                f"Could not {doing} {self}: {error}. What was stored before is safe; check the "
                "disk, or the endpoint and credentials, and run the job again."
            ) from error

    def require_reachable(self) -> None:
        """Refuse a place that cannot hold a store, before any work is done."""
        if not self.remote:
            if not (nearest := self._nearest()).is_dir():
                raise JobError(
                    f"{nearest} is a file, so {self} cannot be a store. Choose another path."
                )
            return
        bucket = self.address.removeprefix("s3://").partition("/")[0]
        try:
            self.files.call_s3(
                "list_objects_v2",
                Bucket=bucket,
                Prefix=self.files.split_path(self.address)[1],
                MaxKeys=1,
            )
        except FileNotFoundError as error:
            raise JobError(
                f"The bucket '{bucket}' does not exist. Create it, or check the name."
            ) from error
        except Exception as error:
            raise JobError(
                f"Cannot reach {self}: {error}. Check the AWS credentials and AWS_ENDPOINT_URL."
            ) from error

    def require_writable(self) -> None:
        """Refuse a place that cannot be written to.

        It tries a write, since permissions do not tell of a read-only mount or a bucket's policy.
        """
        try:
            if self.remote:
                trial = self._path(f".{uuid.uuid4().hex}")
                self.files.pipe_file(trial, b"")
                self.files.rm_file(trial)
            else:
                tempfile.TemporaryFile(dir=self._nearest()).close()
        except OSError as error:
            raise JobError(
                f"Cannot write to {self}: {error.strerror or error}. Choose another output."
            ) from error

    def _nearest(self) -> Path:
        """The local path if it exists, else its nearest ancestor that does."""
        path = Path(self.address)
        return next(candidate for candidate in (path, *path.parents) if candidate.exists())

    def read(self, key: str) -> bytes | None:
        """A file's contents, or None if it is absent."""
        with self._explained("read"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self.files.cat_file(self._path(key)))
        return None

    def names(self, key: str = "") -> list[str]:
        """The sorted names in a folder. One that is absent has none."""
        with self._explained("list"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            paths = self.files.ls(self._path(key), detail=False)
            return sorted(name for path in paths if (name := path.rpartition("/")[2]))
        return []

    def modified(self, key: str) -> float | None:
        """When a file was last written, in seconds since the epoch, or None if it is absent."""
        with self._explained("read"), contextlib.suppress(FileNotFoundError):
            return float(self.files.modified(self._path(key)).timestamp())
        return None

    def write(self, key: str, data: bytes | memoryview, guard: Guard = lambda: None) -> None:
        """Replace a file, atomically and durably. `guard` may raise at the last moment."""
        with self._explained("write to"):
            if self.remote:
                guard()
                self.files.pipe_file(self._path(key), bytes(data))
            else:
                _commit(Path(self._path(key)), data, guard)

    def create(self, key: str, data: bytes) -> None:
        """Write a new file, or raise FileExistsError: of several callers exactly one succeeds."""
        with self._explained("write to"):
            if self.remote:
                self.files.pipe_file(self._path(key), data, mode="create")
            else:
                _make_folder(Path(self._path(key)).parent)
                with open(self._path(key), "xb") as file:
                    file.write(data)

    def remove(self, key: str) -> None:
        """Remove a file or a whole folder, if it exists."""
        with self._explained("write to"), contextlib.suppress(FileNotFoundError):
            self.files.rm(self._path(key), recursive=True)

    def remove_partial_files(self) -> None:
        """Remove the half-written files of a killed writer. An upload to S3 leaves none."""
        if not self.remote:
            for leftover in Path(self.address).rglob(f"*.{'[0-9a-f]' * 32}.partial"):
                leftover.unlink(missing_ok=True)


def _commit(path: Path, data: bytes | memoryview, guard: Guard) -> None:
    """Write a local file under a temporary name, sync it, and rename it if `guard` allows."""
    _make_folder(path.parent)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        guard()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    """Create a folder and its ancestors, durably."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
