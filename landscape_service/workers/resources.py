"""How many workers of what size a cluster has room for now."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ray


@dataclass(frozen=True)
class WorkerShape:
    """What one worker is given."""

    cpus: float
    gpus: float
    memory: int = 0
    """An estimate, which bounds the number of CPU workers but is not reserved."""

    def __str__(self) -> str:
        return f"{self.gpus:g} GPU and {self.cpus:g} CPU" if self.gpus else f"{self.cpus:g} CPU"

    def fitting(self, node: Mapping[str, float]) -> int:
        """How many such workers a node with these resources has room for."""
        needs = {"CPU": self.cpus, "GPU": self.gpus}
        count = min(math.floor(node.get(k, 0) / need + 1e-6) for k, need in needs.items() if need)
        if self.memory and not self.gpus and "memory" in node:
            return min(count, max(1, int(node["memory"] // self.memory)))
        return count


def present_nodes() -> list[Mapping[str, float]]:
    """The resources of each living node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def largest(resource: str) -> float:
    """The most of a resource on any one node."""
    return max(node.get(resource, 0) for node in present_nodes())


def room(shape: WorkerShape) -> int:
    """How many such workers the cluster has room for."""
    return sum(map(shape.fitting, present_nodes()))
