"""Runs a sweep's workers on Ray: embedded, or on a cluster that exists."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution
from landscape_service.objective.user_code import CodeBundle
from landscape_service.sweeps.budget import local_workers, process_bytes
from landscape_service.sweeps.worker import Task
from landscape_service.workers import resources
from landscape_service.workers.actor import Settings
from landscape_service.workers.connection import connected
from landscape_service.workers.embedded import EmbeddedCluster
from landscape_service.workers.ray_pool import RayPool
from landscape_service.workers.transfer import Shipment


class RayExecutor:
    """Uses `address`; else this process's own connection, if it has one; else `embedded`."""

    def __init__(
        self,
        execution: Execution,
        address: str | None,
        embedded: EmbeddedCluster | None,
        folder: Path | None,
        resources_held: ExitStack,
    ) -> None:
        self._execution, self._address, self._embedded = execution, address, embedded
        self._folder, self._held = folder, resources_held
        self._prepared: tuple[Task, Shipment] | None = None

    def prepare(self, task: Task) -> None:
        if self._prepared and self._prepared[0] is task:
            return
        execution, code = self._execution, CodeBundle.of(self._folder)
        if self._address or (ray.is_initialized() and not self._embedded):
            if not ray.is_initialized():
                self._held.enter_context(connected(self._address or "auto", {}))
            self._workers, self._shape = execution.workers, self._shape_on_cluster(task)
            resources.require_room(self._shape, resources.GRACE_SECONDS)
            share = 1 / max(1, *map(self._shape.fitting, resources.present_nodes()))
            home = None
        else:
            self._workers, cpus, gpus = local_workers(execution, task.objective, task.subspace)
            self._shape, share, home = (
                resources.Shape(cpus, gpus),
                1 / self._workers,
                str(Path.home()),
            )
            self._join_embedded()
        gpus = self._shape.gpus
        self._settings = Settings(
            math.ceil(self._shape.cpus), gpus > 0, min(gpus, 1) or share, home
        )
        self._prepared = task, Shipment.of(task, code)

    def _join_embedded(self) -> None:
        if self._embedded is None:
            self._embedded = EmbeddedCluster(self._execution.logical_cpus())
            self._held.callback(self._embedded.stop)
        if not ray.is_initialized():
            environment = {**self._embedded.environment, "RAY_ADDRESS": None}
            self._held.enter_context(connected(self._embedded.address(), environment))

    def _shape_on_cluster(self, task: Task) -> resources.Shape:
        gpus = self._execution.gpus_per_worker
        if gpus is None:
            gpus = float(resources.has_gpus())
            if not gpus and self._address:
                raise JobError(
                    "The cluster has no GPU in sight. Set execution.gpus_per_worker: 1 to wait for "
                    "GPU nodes, or 0 to run on its CPUs."
                )
        memory = process_bytes(task.objective, task.subspace)
        return resources.Shape(self._execution.cpus_per_worker or 1, gpus, memory)

    @contextmanager
    def pool(self, task: Task, points: int, plans: Mapping[str, Any]) -> Iterator[RayPool]:
        self.prepare(task)
        assert self._prepared
        pool = RayPool(self._prepared[1], self._shape, self._settings, self._workers, points, plans)
        try:
            yield pool
        finally:
            pool.close()
