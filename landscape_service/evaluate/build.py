"""From a plan to a path."""

import torch
from torch import Tensor

from landscape_service.evaluate.feed import Stream
from landscape_service.evaluate.path import EagerPath, Path, Refusal
from landscape_service.evaluate.plan import Plan
from landscape_service.evaluate.replica import Replica
from landscape_service.evaluate.tracer.traced import TracedPath
from landscape_service.objective.objective import Objective


def build(replica: Replica, objective: Objective, plan: Plan, budget: float) -> Path:
    if not plan.traced:
        return EagerPath(replica, objective, plan)
    if any(isinstance(batches, Stream) for batches in objective.splits.values()):
        raise Refusal("the data does not fit in memory")
    path = TracedPath(replica, objective, plan, budget)
    if plan.cuda_graph:
        if replica.recomputed:
            raise Refusal("recomputing BatchNorm statistics needs the host")
        return CudaGraphPath(path, replica.origin_row.repeat(plan.points, 1))
    return path


class CudaGraphPath:
    """Replays all the kernels of one call of another path with a single launch."""

    def __init__(self, path: Path, rows: Tensor) -> None:
        self._path, self._rows = path, rows
        self._captured: dict[bool, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, rows: Tensor, sketch: bool = False) -> list[Tensor]:
        if sketch not in self._captured:
            self._captured[sketch] = self._capture(sketch)
        graph, results = self._captured[sketch]
        self._rows[: len(rows)] = rows
        graph.replay()
        return [result[: len(rows)].clone() for result in results]

    def _capture(self, sketch: bool) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        # Libraries set themselves up in their first call, which must not be captured.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._path(self._rows, sketch)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, self._path(self._rows, sketch)
