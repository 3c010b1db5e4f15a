"""How many workers of what size a cluster has room for."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

import ray
from ray._private.state import state

from landscape_service.core.errors import JobError

GRACE_SECONDS = 10.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shape:
    """What one worker is given."""

    cpus: float
    gpus: float
    memory: int = 0
    """An estimate, which bounds the number of CPU workers but is not reserved."""

    def __str__(self) -> str:
        return f"{self.gpus:g} GPU and {self.cpus:g} CPU" if self.gpus else f"{self.cpus:g} CPU"

    def fitting(self, node: Mapping[str, float]) -> int:
        needs = {"CPU": self.cpus, "GPU": self.gpus}
        count = min(math.floor(node.get(k, 0) / need + 1e-6) for k, need in needs.items() if need)
        if self.memory and not self.gpus and "memory" in node:
            return min(count, max(1, int(node["memory"] // self.memory)))
        return count


def present_nodes() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def possible_nodes() -> list[tuple[Mapping[str, float], int]]:
    """The kinds of node that an autoscaler may add, each with its greatest count."""
    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [
        (dict(group.resources), group.max_count if group.max_count >= 0 else 1 << 20)
        for group in groups
        # Without an autoscaler, Ray lists each node that it has seen as a group of its own.
        if group.max_count and not group.name.startswith("node_")
    ]


def has_gpus() -> bool:
    return any(n.get("GPU") for n in [*present_nodes(), *(node for node, _ in possible_nodes())])


def room(shape: Shape) -> int:
    return sum(map(shape.fitting, present_nodes()))


def most_room(shape: Shape) -> int:
    return sum(shape.fitting(node) * count for node, count in possible_nodes())


def require_room(shape: Shape, grace: float) -> None:
    """Nodes that are just joining get `grace` seconds."""
    deadline = time.monotonic() + grace
    if grace and not (room(shape) or most_room(shape)):
        log.info("Waiting up to %.0f s for a node with %s.", grace, shape)
    while not (room(shape) or most_room(shape)):
        if time.monotonic() >= deadline:
            largest = {k: max(node.get(k, 0) for node in present_nodes()) for k in ("GPU", "CPU")}
            raise JobError(
                f"Each worker needs {shape}, but no node has more than {largest['GPU']:g} GPU and "
                f"{largest['CPU']:g} CPU, and no autoscaler offers one. Lower "
                "execution.gpus_per_worker or cpus_per_worker, or add such a node."
            )
        time.sleep(0.25)
