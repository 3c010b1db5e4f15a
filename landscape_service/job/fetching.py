"""A job's input files, as local paths."""

import glob
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from landscape_service.core.errors import JobError, require_exists
from landscape_service.job.file import JobFile
from landscape_service.objective.user_code import require_module
from landscape_service.store.urls import filesystem, is_url


class Inputs:
    def __init__(self, file: JobFile[Any], downloads: Path) -> None:
        self._file, self._downloads = file, downloads
        self._fetched: dict[str, Path] = {}

    def path(self, given: str) -> Path:
        """A URL is downloaded, once."""
        address = self._file.locate(given)
        if not is_url(address):
            return Path(address)
        if address not in self._fetched:
            folder, _, name = address.rstrip("/").rpartition("/")
            target = self._downloads / str(len(self._fetched)) / name
            _download(address, target)
            if name.endswith(".index.json"):
                for shard in set(json.loads(target.read_bytes())["weight_map"].values()):
                    _download(f"{folder}/{shard}", target.with_name(shard))
            self._fetched[address] = target
        return self._fetched[address]

    def paths(self, given: Sequence[str]) -> list[Path]:
        """In the order given, with each glob's matches in natural order."""
        return [self.path(match) for entry in given for match in self._matches(entry)]

    def require_present(self) -> None:
        """All that can be found missing without running anything, or downloading it."""
        job = self._file.job
        for key, table in job.calls.items():
            require_module(table.call, f"{key}.call", self._file.folder)
        for match in (match for entry in job.input_files for match in self._matches(entry)):
            if not is_url(match):
                require_exists(Path(self._file.locate(match)))
            elif match.startswith("s3://"):
                with _explained(match):
                    filesystem(match).info(match)

    def _matches(self, entry: str) -> list[str]:
        if not glob.has_magic(entry) or Path(self._file.locate(entry)).exists():
            return [entry]
        if is_url(entry):
            with _explained(entry):
                files = filesystem(entry)
                found = [files.unstrip_protocol(match) for match in files.glob(entry)]
        else:
            found = glob.glob(str(Path(entry).expanduser()), root_dir=self._file.folder)
        if not found:
            raise JobError(f"No file matches {self._file.locate(entry)}. Check the pattern.")
        return sorted(found, key=natural_order)


def natural_order(name: str) -> list[Any]:
    """Puts epoch 2 before epoch 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except FileNotFoundError as error:
        raise JobError(f"{url} does not exist. Check the bucket and the path.") from error
    except Exception as error:
        raise JobError(
            f"Cannot download {url}: {error}. Check the address and credentials."
        ) from error


def _download(url: str, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    with _explained(url):
        files = filesystem(url)
        if url.startswith("s3://") and files.isdir(url):
            files.get(url.rstrip("/") + "/", str(target), recursive=True)
        else:
            files.get_file(url, str(target))


@contextmanager
def inputs_of(file: JobFile[Any]) -> Iterator[Inputs]:
    with tempfile.TemporaryDirectory(prefix="landscape-inputs-") as downloads:
        inputs = Inputs(file, Path(downloads))
        inputs.require_present()
        yield inputs
