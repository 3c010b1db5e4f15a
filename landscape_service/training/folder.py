"""The folder that a training job writes: its progress, and its results."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from landscape_service.alignment.matching import Orders
from landscape_service.core.errors import JobError, listed
from landscape_service.job.identity import Identity
from landscape_service.objective import tree
from landscape_service.store.lease import Lease
from landscape_service.store.location import Guard, Location

FORMAT = 1
_PROGRESS, _PERMUTATIONS, _LEASE = "progress.bin", "permutations.pt", "training-lease"


class TrainingFolder:
    def __init__(
        self, location: Location, identity: Identity, guard: Guard, overwrite: bool
    ) -> None:
        self.location, self._identity, self._guard = location, identity, guard
        self._withheld: dict[str, memoryview] | None = {} if overwrite else None
        """What is to replace an earlier job's files, until an epoch has shown that it can."""

    def write(self, name: str, contents: Any) -> None:
        torch.save(contents, buffer := io.BytesIO())
        if self._withheld is None:
            self.location.write(name, buffer.getbuffer(), self._guard)
        else:
            self._withheld[name] = buffer.getbuffer()

    def save_progress(self, progress: Mapping[str, Any]) -> None:
        self.write(_PROGRESS, {"format": FORMAT, "fingerprints": self._identity.parts, **progress})
        if self._withheld is not None and progress["epoch"]:
            files, self._withheld = self._withheld, None
            for name in sorted(filter(is_result, self.location.names()), key=_PROGRESS.__ne__):
                self.location.remove(name)
            for name in sorted(files, key=_PROGRESS.__eq__):
                self.location.write(name, files[name], self._guard)

    def kept_permutations(self, orders: Orders) -> Orders:
        """A resume goes on with those that it began with, which other hardware might not find."""
        if self.progress() and (saved := self.location.read(_PERMUTATIONS)):
            found = torch.load(io.BytesIO(saved), weights_only=True)
            return dict(tree.mapped(torch.Tensor.numpy, found))
        self.write(_PERMUTATIONS, tree.mapped(torch.tensor, orders, np.ndarray))
        return orders

    def progress(self) -> dict[str, Any] | None:
        if self._withheld is not None or (saved := self.location.read(_PROGRESS)) is None:
            return None
        try:
            found: dict[str, Any] = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
            theirs, version = found["fingerprints"], found["format"]
        except Exception as error:
            raise JobError(
                f"{self.location}/{_PROGRESS} is damaged. Start afresh with --overwrite."
            ) from error
        if version > FORMAT:
            raise JobError(
                f"{self.location} was written by a later release. Upgrade landscape-service."
            )
        self._identity.require_same(theirs, self.location)
        return found


def is_result(name: str) -> bool:
    """Whether a training job writes a file of this name."""
    return re.fullmatch(rf"{_PROGRESS}|{_PERMUTATIONS}|curve\.pt|member_\d+\.pt", name) is not None


def require_training_folder(location: Location) -> None:
    location.require_reachable()
    names = [name for name in location.names() if not name.startswith(".")]
    if names and not {_PROGRESS, _LEASE} & set(names):
        raise JobError(
            f"{location} is not empty ({listed(names, 4)}), and no training job wrote it. It is "
            "left as it is, also with --overwrite. Choose another output."
        )


@contextmanager
def training_folder(
    location: Location, identity: Identity, overwrite: bool
) -> Iterator[TrainingFolder]:
    require_training_folder(location)
    lease = Lease(location, _LEASE)
    try:
        location.remove_partial_files()
        yield TrainingFolder(location, identity, lease.check, overwrite)
    finally:
        lease.release()
