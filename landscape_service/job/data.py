"""A job's data, fixed for good: by a fingerprint if it can be drawn again, else in the store."""

import io
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from landscape_service.core.errors import JobError
from landscape_service.objective import tree
from landscape_service.objective.batches import draw
from landscape_service.objective.digests import digest
from landscape_service.store.metadata import SUBGROUP
from landscape_service.store.store import Store
from landscape_service.store.writable import Attachment

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loader:
    call: Callable[[], Any]
    recipe: Any = None
    """Stands in for the contents where those are random."""
    widens: bool = True
    """Whether half precision becomes float32."""

    def draw(self, split: str) -> list[Any]:
        return draw(self.call, split, widens=self.widens)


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


def fixed_data(loaders: Mapping[str, Loader], store: Store | None, is_kept: bool = True) -> Data:
    """Data for a result that is not kept need not be recognised again."""
    data = Data()
    for split, loader in loaders.items():
        batches = data.splits[split] = loader.draw(split)
        if not is_kept:
            continue
        fingerprint = digest(batches)
        try:
            again = loader.draw(split)
        except JobError:  # A spent iterator. If it was random too, a resume is refused.
            again = batches
        if again is not batches and digest(again) != fingerprint:
            fingerprint = digest(["random", loader.recipe])
            data.unrepeatable.append(split)
            log.info(
                "data.%s differs between seeded draws, so one draw is kept in the store.", split
            )
            if store and store.metadata.array(f"{SUBGROUP}/{_name(split)}"):
                log.info("Using that draw. After changing the data, use --overwrite.")
                batches = _stored(store, split, batches)
        data.splits[split], data.fingerprints[f"data.{split}"] = batches, fingerprint
    return data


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
