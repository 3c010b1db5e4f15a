"""The Ray actor: a worker whose failures come back as data, since not all exceptions unpickle."""

import gc
import logging
import os
import traceback
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import ray
import torch

from landscape_service.core.errors import LandscapeError, RunError, user_traceback
from landscape_service.evaluate.device import is_device_fault
from landscape_service.workers.pool import Request
from landscape_service.workers.transfer import Parcel, SentObjective, unpack
from landscape_service.workers.worker import Worker, usable_gpu


@dataclass(frozen=True)
class ActorSettings:
    """How an actor is to use its node."""

    threads: int
    wants_gpu: bool
    memory_share: float
    home: str | None = None
    """The user's real home, where the cluster was started under a private one."""


@dataclass(frozen=True)
class Failure:
    """An exception in an actor, as data."""

    error: LandscapeError
    is_device_fault: bool


class Actor:
    """One worker's process. The driver calls `greet`, `load` and then `run`, through `call`."""

    _worker: Worker

    def __init__(self) -> None:
        gc.freeze()  # Later searches for garbage then skip all that was imported.
        self._log = BufferingHandler(capacity=1000)
        logging.getLogger("landscape_service").addHandler(self._log)

    def call(self, method: str, *args: object) -> object:
        """Runs one of the other methods, and returns its result or a `Failure`."""
        try:
            return getattr(self, method)(*args)
        except LandscapeError as error:
            return Failure(type(error)(str(error)), is_device_fault(error))
        except (Exception, SystemExit) as error:
            is_fault = is_device_fault(error)
            story = user_traceback(error) if is_fault else traceback.format_exc()
            return Failure(RunError(f"A worker failed:\n{story}"), is_fault)

    def greet(self) -> tuple[str, int]:
        """Returns its node and its process, which shows that it has been given a place."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def load(self, sent: SentObjective, settings: ActorSettings) -> None:
        """Puts a job's model on this actor's device."""
        if hasattr(self, "_worker"):  # It has served another member of a matrix.
            self._worker.close()
            del self._worker
            gc.collect()
        if settings.home:
            os.environ["HOME"] = settings.home
        if not settings.wants_gpu:  # Ray lets it see them all, and the user's code would take one.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(settings.threads)
        objective = sent.open()
        device = usable_gpu() if settings.wants_gpu else torch.device("cpu")
        self._worker = Worker(objective, device, settings.memory_share)

    def run(self, function: Parcel, *args: object) -> tuple[object, float, list[str]]:
        """Runs a request. Returns its result, its seconds, and warnings for the driver's log."""
        result, seconds = self._worker.run(Request(unpack(function), args))
        warnings = [record.getMessage() for record in self._log.buffer]
        self._log.flush()
        return result, seconds, warnings
