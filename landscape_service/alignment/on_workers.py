"""Lets a worker align a checkpoint, since that runs the model."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

from landscape_service.alignment.alignment import Alignment, align
from landscape_service.core.space import describe_alignment
from landscape_service.workers.client import Client
from landscape_service.workers.worker import Worker

log = logging.getLogger(__name__)


def align_to_model(
    client: Client, state: Mapping[str, Tensor], moving: Sequence[str], name: str
) -> Alignment:
    """Finds the permutation of a checkpoint's units that best matches the model's own weights."""
    alignment = client.call(_align, state, moving)
    log.info("%s", describe_alignment(alignment.facts(name)))
    return alignment


def _align(worker: Worker, state: Mapping[str, Tensor], moving: Sequence[str]) -> Alignment:
    return align(worker.replica, state, moving)
