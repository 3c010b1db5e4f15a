"""A job's input files, as local paths."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path

from landscape_service.console.progress import announced
from landscape_service.core.errors import JobError, LandscapeError, require_exists, scratch_space
from landscape_service.job.file import JobFile, Kind
from landscape_service.objective.user_code import require_module
from landscape_service.store.urls import filesystem, is_url

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")
# A repository may hold its weights several times over. The first of these that it has is fetched.
_HUB_WEIGHTS = (
    ["model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors"],
    ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model-*-of-*.bin", "adapter_model.bin"],
    ["diffusion_pytorch_model.bin"],
)
# A name with one of these endings is a file's, and never a Hub id.
_FILE_ENDINGS = (
    ".pt",
    ".pth",
    ".th",
    ".bin",
    ".ckpt",
    ".safetensors",
    ".json",
    ".zip",
    ".h5",
    ".tar",
)


def texts_in(value: object) -> list[str]:
    """Every string in plain data, however deeply it is nested."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for inner in value for text in texts_in(inner)]
    return []


class Inputs:
    """Finds the files that a job names, and fetches the remote ones into `downloads`."""

    def __init__(self, file: JobFile[Kind], downloads: Path) -> None:
        self._file = file
        self._downloads = downloads
        self._fetched: dict[str, Path] = {}
        self.revisions: dict[str, str] = {}
        """The commit of each repository that has been fetched from the Hub."""

    def path(self, given: str) -> Path:
        """The local path of one input. A URL or a Hub id is downloaded, once."""
        address = self._file.locate(given)
        if self.is_hub_id(given):
            return self._from_hub(given)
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

    def is_hub_id(self, given: str) -> bool:
        """Whether this is an id such as "google/vit-base-patch16-224", with no folder `google`.

        A branch, a tag or a commit may follow an `@`.
        """
        owner = Path(self._file.locate(given.partition("/")[0]))
        is_file = Path(given).suffix in _FILE_ENDINGS or given.startswith("runs/")
        return bool(
            _HUB_ID.fullmatch(given)
            and not (is_file or owner.exists())
            and find_spec("huggingface_hub")
        )

    def _from_hub(self, name: str) -> Path:
        """Download a repository's weights into the Hub's cache, and return a link to them."""
        link = self._downloads / name
        if not link.exists():
            try:
                with announced(f"Downloading {name}"):
                    folder = _hub_snapshot(name)
            except Exception as error:
                raise JobError(
                    f"{self._file.locate(name)} does not exist, and '{name}' is not to be had from "
                    f"the Hugging Face Hub ({type(error).__name__}). Check the path or the id."
                ) from error
            self.revisions[name.partition("@")[0]] = folder.name
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(folder)  # So that it goes by its name, and not by its revision.
        return link

    def require_kept(self, is_erased: Callable[[Path], bool]) -> None:
        """Refuse a job that would erase one of the files that it reads."""
        job = self._file.job
        given = [match for entry in job.input_files for match in self.matches(entry)]
        given += [text for table in job.calls.values() for text in texts_in(table.args)]
        for path in (Path(self._file.locate(each)) for each in given if not is_url(each)):
            if os.path.exists(path) and is_erased(path.resolve()):
                raise JobError(
                    f"{path} is an input of this job, and the output would replace it. Choose "
                    "another output, or move the file."
                )

    def paths(self, given: Sequence[str]) -> list[Path]:
        """The local paths of inputs, in order, with each glob's matches in natural order."""
        return [self.path(match) for entry in given for match in self.matches(entry)]

    def require_present(self) -> None:
        """Refuse a job with a missing module or file, without running its code.

        Hub ids are fetched. A URL on S3 is only looked up, and other URLs are not checked.
        """
        job = self._file.job
        for key, table in job.calls.items():
            require_module(table.call, f"{key}.call", self._file.folder)
        for match in (match for entry in job.input_files for match in self.matches(entry)):
            if self.is_hub_id(match):
                self._from_hub(match)
            elif not is_url(match):
                require_exists(Path(self._file.locate(match)))
            elif match.startswith("s3://"):
                with _explained(match):
                    filesystem(match).info(match)

    def matches(self, entry: str) -> list[str]:
        """The matches of a glob in natural order, or the entry itself if it is no glob."""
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


def _hub_snapshot(name: str) -> Path:
    """Download a repository's JSON files and one form of its weights, and return their folder."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    for patterns in _HUB_WEIGHTS:
        wanted = ["*.json", *patterns]
        folder = Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=wanted)
        )
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def natural_order(name: str) -> list[str | Decimal]:
    """A sort key that puts epoch 2 before epoch 10, 1.25 before 1.5, and 1e-4 before 1e-3."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d{1,3})?)", name)
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """Turn a failure to reach a URL into a JobError."""
    try:
        with scratch_space():
            yield
    except LandscapeError:
        raise
    except FileNotFoundError as error:
        raise JobError(f"{url} does not exist. Check the bucket and the path.") from error
    except Exception as error:
        raise JobError(
            f"Cannot download {url}: {error}. Check the address and credentials."
        ) from error


def _download(url: str, target: Path) -> None:
    """Copy a remote file, or a folder on S3, to `target`."""
    target.parent.mkdir(exist_ok=True)
    with _explained(url), announced(f"Downloading {target.name}"):
        files = filesystem(url)
        if url.startswith("s3://") and files.isdir(url):
            files.get(url.rstrip("/") + "/", str(target), recursive=True)
        else:
            files.get_file(url, str(target))


@contextmanager
def inputs_of(file: JobFile[Kind]) -> Iterator[Inputs]:
    """Check that a job's inputs exist, and yield them. Downloads are removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="landscape-inputs-") as downloads:
        inputs = Inputs(file, Path(downloads))
        inputs.require_present()
        yield inputs
