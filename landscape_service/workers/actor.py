"""The Ray actor: a worker whose failures come back as data, since not all exceptions unpickle."""

import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from landscape_service.core.errors import LandscapeError, RunError
from landscape_service.core.grid import Floats, Integers
from landscape_service.sweeps.pool import Ready
from landscape_service.sweeps.worker import Worker
from landscape_service.workers.transfer import Shipment


@dataclass(frozen=True)
class Settings:
    threads: int
    wants_gpu: bool
    memory_share: float
    home: str | None = None
    """The user's real home, where the cluster was started under a private one."""


class Actor:
    def call(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except LandscapeError as error:
            return type(error)(str(error))
        except Exception:
            return RunError(f"A worker failed:\n{traceback.format_exc()}")

    def greet(self) -> None:
        """Returns once the actor has been given a place."""

    def load(self, shipment: Shipment, settings: Settings) -> str:
        if settings.home:
            os.environ["HOME"] = settings.home
        torch.set_num_threads(settings.threads)
        device = torch.device("cuda" if settings.wants_gpu and torch.cuda.is_available() else "cpu")
        self._worker = Worker(shipment.open(), device, settings.memory_share)
        return device.type

    def tune(self, number: int, points: int, plans: Mapping[str, Any]) -> Ready:
        return self._worker.tune(number, points, plans)

    def evaluate(self, cells: Integers) -> tuple[Floats, float]:
        return self._worker.evaluate(cells)
