"""The folder that a training job writes: its progress, and its results."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from landscape_service.alignment.matching import Orders
from landscape_service.core.aliases import Tree
from landscape_service.core.errors import JobError, listed
from landscape_service.job.identity import Identity
from landscape_service.objective import tree
from landscape_service.store.lease import Lease
from landscape_service.store.location import Guard, Location

FORMAT = 1
_PROGRESS = "progress.bin"
_PERMUTATIONS = "permutations.pt"
_LEASE = "training-lease"


class TrainingFolder:
    """Reads and writes the files of one training job.

    With `overwrite`, an earlier job's files stay until the new job has finished an epoch.
    """

    def __init__(
        self, location: Location, identity: Identity, guard: Guard, overwrite: bool
    ) -> None:
        self.location = location
        self._identity = identity
        self._guard = guard
        self._withheld: dict[str, memoryview] | None = {} if overwrite else None
        """The files that wait to replace an earlier job's. With None, files are written at once."""

    def write(self, name: str, contents: object) -> None:
        """Saves `contents` in torch's format, or withholds it while an earlier job's files stay."""
        buffer = io.BytesIO()
        torch.save(contents, buffer)
        if self._withheld is None:
            self.location.write(name, buffer.getbuffer(), self._guard)
        else:
            self._withheld[name] = buffer.getbuffer()

    def save_progress(self, progress: Mapping[str, object]) -> None:
        """Saves what a resume needs. After an epoch, this also writes the withheld files."""
        self.write(_PROGRESS, {"format": FORMAT, "fingerprints": self._identity.parts, **progress})
        if self._withheld is not None and progress["epoch"]:
            files = self._withheld
            self._withheld = None
            self._replace_results(files)

    def _replace_results(self, files: Mapping[str, memoryview]) -> None:
        """Removes an earlier job's files, and writes these.

        The progress is removed first and written last, so it never stands beside the wrong files.
        """
        earlier = [name for name in self.location.names() if is_result(name)]
        for name in sorted(earlier, key=lambda name: name != _PROGRESS):
            self.location.remove(name)
        for name in sorted(files, key=lambda name: name == _PROGRESS):
            self.location.write(name, files[name], self._guard)

    def kept_permutations(self, orders: Orders) -> Orders:
        """Returns the permutations that the job began with. A new job saves and returns `orders`.

        A resume must go on with the same ones, which other hardware might not find.
        """
        if self.progress() and (saved := self.location.read(_PERMUTATIONS)):
            as_tensors = torch.load(io.BytesIO(saved), weights_only=True)
            return dict(tree.mapped(torch.Tensor.numpy, as_tensors))
        self.write(_PERMUTATIONS, tree.mapped(torch.tensor, orders, np.ndarray))
        return orders

    def progress(self) -> dict[str, Tree] | None:
        """The saved progress to resume from, if any. Raises if it is damaged or another job's."""
        if self._withheld is not None:
            return None
        saved = self.location.read(_PROGRESS)
        if saved is None:
            return None
        try:
            progress: dict[str, Tree] = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
            fingerprints = progress["fingerprints"]
            version = progress["format"]
        except Exception as error:
            raise JobError(
                f"{self.location}/{_PROGRESS} is damaged. Start afresh with --overwrite."
            ) from error
        if version > FORMAT:
            raise JobError(
                f"{self.location} was written by a later release. Upgrade landscape-service."
            )
        self._identity.require_same(fingerprints, self.location)
        return progress


def is_result(name: str) -> bool:
    """Whether a training job writes a file of this name."""
    return re.fullmatch(rf"{_PROGRESS}|{_PERMUTATIONS}|curve\.pt|member_\d+\.pt", name) is not None


def require_training_folder(location: Location) -> None:
    """Raises unless the location is empty, or a training job wrote it."""
    location.require_reachable()
    names = [name for name in location.names() if not name.startswith(".")]
    is_from_training = _PROGRESS in names or _LEASE in names
    if names and not is_from_training:
        raise JobError(
            f"{location} is not empty ({listed(names, 4)}), and no training job wrote it. It is "
            "left as it is, also with --overwrite. Choose another output."
        )


@contextmanager
def training_folder(
    location: Location, identity: Identity, overwrite: bool
) -> Iterator[TrainingFolder]:
    """Opens a training job's folder, and holds its lease meanwhile."""
    require_training_folder(location)
    lease = Lease(location, _LEASE)
    try:
        location.remove_partial_files()
        yield TrainingFolder(location, identity, lease.check, overwrite)
    finally:
        lease.release()
