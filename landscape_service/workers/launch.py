"""Chooses where workers run: in this process, on an embedded Ray, or on a cluster that exists.

Torch and Ray are imported late, so that an embedded cluster starts while they load.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution
from landscape_service.workers.embedded import EmbeddedCluster
from landscape_service.workers.shared_actors import SharedActors

if TYPE_CHECKING:
    from landscape_service.objective.objective import Objective
    from landscape_service.workers.client import Client
    from landscape_service.workers.pool import Pool
    from landscape_service.workers.resources import WorkerShape


@dataclass(frozen=True)
class Launcher:
    """Makes clients whose workers run in one place. Get one from `launcher`."""

    execution: Execution
    inline: bool
    address: str | None
    embedded: EmbeddedCluster | None
    folder: Path | None
    held: ExitStack
    shared_actors: SharedActors = field(default_factory=SharedActors)

    def client(self, objective: "Objective", most_workers: int) -> "Client":
        """A client for this objective. Its workers start when it first needs them."""
        from landscape_service.workers.client import Client

        def start(objective: "Objective") -> "Pool":
            from landscape_service.workers.inline import InlinePool

            if self.inline:
                return InlinePool(objective, self.execution)
            return self._ray_pool(objective)

        is_fixed = self.inline or self.embedded or self.execution.workers == 1
        may_grow = not is_fixed and self.shared_actors.running == 1
        return Client(objective, start, self.execution.retries, most_workers, may_grow)

    def _ray_pool(self, objective: "Objective") -> "Pool":
        """Connects to the cluster, sizes the workers, and sends them the objective."""
        from landscape_service.objective.user_code import CodeBundle
        from landscape_service.workers import resources, sizing
        from landscape_service.workers.actor import ActorSettings
        from landscape_service.workers.connection import connected
        from landscape_service.workers.ray_pool import RayPool
        from landscape_service.workers.transfer import SentObjective

        workers, home = self.execution.workers, None
        # Before connecting: a second node on this machine then unpacks a submitted folder afresh.
        code = CodeBundle.of(self.folder, map(type, objective.model.modules()))
        if self.embedded:
            # The first job's workers already take memory when the next is sized.
            self.shared_actors.local = self.shared_actors.local or sizing.local_workers(
                self.execution, objective
            )
            workers, cpus, gpus = self.shared_actors.local
            if not _is_connected():
                environment = {**self.embedded.environment, "RAY_ADDRESS": None}
                self.held.enter_context(connected(self.embedded.address(), environment))
            shape, share, home = resources.WorkerShape(cpus, gpus), 1 / workers, str(Path.home())
        else:
            if not _is_connected():
                self.held.enter_context(connected(self.address or "auto", {}))
            shape = self._shape_on_cluster(sizing.process_bytes(objective))
            share = 1 / max(1, *map(shape.fitting, resources.present_nodes()))
        settings = ActorSettings(math.ceil(shape.cpus), shape.gpus > 0, shape.gpus or share, home)
        sent = SentObjective.of(objective, code, self.shared_actors)
        return RayPool(
            sent, shape, settings, workers, self.execution.node_timeout, self.shared_actors
        )

    def _shape_on_cluster(self, memory: int) -> "WorkerShape":
        """Decides the CPUs and GPUs of a worker on a cluster that exists."""
        from landscape_service.workers.resources import WorkerShape, largest

        gpus = self.execution.gpus_per_worker
        if gpus is None:  # A cluster with nothing to compute on can only mean nodes to come.
            gpus = float(bool(largest("GPU")) or not largest("CPU"))
            if not gpus and self.address:
                raise JobError(
                    "The cluster has no GPU in sight. Set execution.gpus_per_worker: 1 to wait for "
                    "GPU nodes, or 0 to run on its CPUs."
                )
        return WorkerShape(self.execution.cpus_per_worker or 1, gpus, memory)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _require_unix() -> None:
    try:
        import_module("fcntl")
    except ImportError:
        raise JobError(
            "On Windows you can read, plot and submit, but a model runs only on Linux or macOS."
        ) from None


@contextmanager
def launcher(
    execution: Execution, address: str | None, inline: bool, folder: Path | None
) -> Iterator[Launcher]:
    """Opens a place for workers: `address`, else this process's cluster, else an embedded one."""
    _require_unix()
    if inline and address:
        raise JobError("--inline uses no cluster, so it cannot go with --address.")
    with ExitStack() as held:
        embedded = None
        if not (inline or address or _is_connected()):
            embedded = EmbeddedCluster(execution.logical_cpus())
            held.callback(embedded.stop)
        workers = Launcher(execution, inline, address, embedded, folder, held)
        try:
            yield workers
        finally:
            workers.shared_actors.spare.clear()  # Ray ends an actor that nothing refers to.
