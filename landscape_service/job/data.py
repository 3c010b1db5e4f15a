"""A job's data, fixed for good: by a fingerprint if it can be drawn again, else in the store."""

import io
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.batches import read_batches
from landscape_service.objective.digests import digest
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

_READINGS_KEPT = 4  # Of each split.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loader:
    call: Callable[[], Any]
    recipe: Any = None
    """Stands in for the contents where those are random."""
    widens: bool = True
    """Whether half precision becomes float32."""

    def read_batches(self, split: str) -> list[Any]:
        return read_batches(self.call, split, widens=self.widens)


@dataclass
class Data:
    splits: dict[str, list[Any]] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    unrepeatable: list[str] = field(default_factory=list)

    def attachments(self) -> dict[str, Attachment]:
        found = {}
        for split in self.unrepeatable:
            torch.save(self.splits[split], buffer := io.BytesIO())
            found[_name(split)] = Attachment(np.frombuffer(buffer.getbuffer(), np.uint8)[None], {})
        return found


@dataclass(frozen=True)
class SplitBatches:
    batches: list[Any]
    fingerprint: str | None
    is_repeatable: bool = True


def fixed_data(
    loaders: Mapping[str, Loader],
    store: Store | None,
    has_output: bool = True,
    earlier: dict[str, SplitBatches] | None = None,
) -> Data:
    """Data for a result that is not kept need not be recognised again.

    `earlier` holds the latest draws of other jobs in the same run.
    """
    data, readings = Data(), {} if earlier is None else earlier
    for split, loader in loaders.items():
        key = digest([split, loader.recipe, loader.widens])
        reading = readings[key] = (
            readings.pop(key) if key in readings else _read_split(loader, split, has_output)
        )
        data.splits[split] = reading.batches
        if reading.fingerprint:
            data.fingerprints[f"data.{split}"] = reading.fingerprint
        if not reading.is_repeatable:
            data.unrepeatable.append(split)
            if store and store.metadata.array(f"{SUBGROUP}/{_name(split)}"):
                log.info("Using that draw. After changing the data, use --overwrite.")
                data.splits[split] = _stored(store, split, reading.batches)
    for key in list(readings)[: -_READINGS_KEPT * len(loaders)]:
        del readings[key]
    return data


def _read_split(loader: Loader, split: str, has_output: bool) -> SplitBatches:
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


def _name(split: str) -> str:
    return f"data_{split}"


def _stored(store: Store, split: str, fresh: list[Any]) -> list[Any]:
    if (saved := store.attachment(_name(split))) is None:
        raise JobError(
            f"The copy of data.{split} in {store.location} is damaged, and cannot be drawn again. "
            "Restore it, or start afresh with --overwrite."
        )
    # Only the containers that the user's own loader yields may be rebuilt.
    with torch.serialization.safe_globals(list(_kinds(fresh[0]))):
        return list(torch.load(io.BytesIO(saved.tobytes()), weights_only=True))


def _kinds(node: Any) -> set[Any]:
    inside = [] if isinstance(node, torch.Tensor) else tree.children(node).values()
    return {type(node)}.union(*map(_kinds, inside))
