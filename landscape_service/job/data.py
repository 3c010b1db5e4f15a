"""A job's data, fixed for good: by a fingerprint if it can be drawn again, else in the store."""

import io
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from landscape_service.core.aliases import Json, Tree, UserBatch, UserFunction
from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.batches import read_batches
from landscape_service.objective.digests import digest
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

_READINGS_KEPT = 4  # For each split, so that later members of a matrix need not read it again.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loader:
    """The call that returns one split's batches."""

    call: UserFunction
    recipe: Json = None
    """How the job makes the data. It stands in for the contents where those are random."""
    widens: bool = True
    """Whether half precision becomes float32."""

    def read_batches(self, split: str) -> list[UserBatch]:
        return read_batches(self.call, split, widens=self.widens)


@dataclass
class Data:
    """The batches of each split, with their fingerprints."""

    splits: dict[str, list[UserBatch]] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    unrepeatable: list[str] = field(default_factory=list)
    """The splits that differ between seeded readings, and so are kept in the store."""

    def attachments(self) -> dict[str, Attachment]:
        """The batches of each unrepeatable split, as bytes for the store to keep."""
        attachments = {}
        for split in self.unrepeatable:
            buffer = io.BytesIO()
            torch.save(self.splits[split], buffer)
            one_row = np.frombuffer(buffer.getbuffer(), np.uint8)[None]
            attachments[_attachment_name(split)] = Attachment(one_row, {})
        return attachments


@dataclass(frozen=True)
class SplitBatches:
    """One reading of a split. It has no fingerprint if the result is not kept."""

    batches: list[UserBatch]
    fingerprint: str | None
    is_repeatable: bool = True


def fixed_data(
    loaders: Mapping[str, Loader],
    store: Store | None,
    has_output: bool = True,
    earlier: dict[str, SplitBatches] | None = None,
) -> Data:
    """Read every split, and take one that cannot be repeated from the store if it is there.

    Without `has_output` the data need not be recognised again, and gets no fingerprints. `earlier`
    holds the latest readings of other jobs in the same run, and is updated.
    """
    data = Data()
    readings = {} if earlier is None else earlier
    for split, loader in loaders.items():
        key = digest([split, loader.recipe, loader.widens])
        reading = readings.pop(key, None) or _read_split(loader, split, has_output)
        readings[key] = reading  # The most recently used come last.
        data.splits[split] = reading.batches
        if reading.fingerprint:
            data.fingerprints[f"data.{split}"] = reading.fingerprint
        if not reading.is_repeatable:
            data.unrepeatable.append(split)
            is_kept = (
                store and store.header.fingerprints.get(f"data.{split}") == reading.fingerprint
            )
            if store and is_kept:
                log.info("Using that draw. After changing the data, use --overwrite.")
                data.splits[split] = stored_draw(store, split, reading.batches)
    for key in list(readings)[: -_READINGS_KEPT * len(loaders)]:
        del readings[key]
    return data


def _read_split(loader: Loader, split: str, has_output: bool) -> SplitBatches:
    """Read a split, and for a result that is kept read it again, to see whether it repeats."""
    batches = loader.read_batches(split)
    if not has_output:
        return SplitBatches(batches, None)
    fingerprint = digest(batches)
    with suppress(JobError):  # A spent iterator. If it was random too, a resume is refused.
        if digest(loader.read_batches(split)) != fingerprint:
            log.info(
                "data.%s differs between seeded draws, so one draw is kept in the store.", split
            )
            return SplitBatches(batches, digest(["random", loader.recipe]), is_repeatable=False)
    return SplitBatches(batches, fingerprint)


def _attachment_name(split: str) -> str:
    return f"data_{split}"


def stored_draw(store: Store, split: str, fresh: list[UserBatch]) -> list[UserBatch]:
    """A split's batches as the store keeps them. `fresh` shows which types they may hold."""
    if (saved := store.attachment(_attachment_name(split))) is None:
        raise JobError(
            f"The copy of data.{split} in {store.location} is damaged, and cannot be drawn again. "
            "Restore it, or start afresh with --overwrite."
        )
    # Only the containers that the user's own loader yields may be rebuilt.
    with torch.serialization.safe_globals(list(types_in(fresh[0]))):
        return list(torch.load(io.BytesIO(saved.tobytes()), weights_only=True))


def types_in(node: Tree) -> set[type]:
    """The types of a batch and of everything inside it."""
    inside = [] if isinstance(node, torch.Tensor) else tree.children(node).values()
    return {type(node)}.union(*map(types_in, inside))
