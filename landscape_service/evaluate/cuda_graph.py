"""Replays all the kernels and copies of one call of another path with a single launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from landscape_service.evaluate.in_place import InPlaceWeights
from landscape_service.evaluate.path import EvaluationPath, PathResults


class CudaGraphPath:
    """A path that captures another in a CUDA graph at its first call, and then replays that."""

    def __init__(
        self,
        path: EvaluationPath,
        weights: InPlaceWeights,
        probes: Tensor,
        require_same: Callable[[PathResults, PathResults], None],
    ) -> None:
        """`probes` are the rows of two calls: one to verify the graph at, and one to capture."""
        self._path = path
        self._weights = weights
        self._require_same = require_same
        self._verified_at = probes[0]
        self._graph: torch.cuda.CUDAGraph | None = None
        # The graph always reads its points from these rows, and writes into these results.
        self._rows = probes[1].clone()
        self._results: PathResults = []

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> PathResults:
        if span is not None:  # No range is asked for often enough to repay a graph of its own.
            return self._path(rows, span, excerpts)
        if self._graph is None:
            self._graph = self._verified_graph()
        self._replay(self._graph, rows)
        if excerpts:
            return [result[: len(rows)].clone() for result in self._results]
        return list(self._totals_and_counts[:, : len(rows)].clone())

    def _replay(self, graph: torch.cuda.CUDAGraph, rows: Tensor) -> None:
        self._weights.reclaim()
        self._rows[: len(rows)] = rows
        graph.replay()

    def _verified_graph(self) -> torch.cuda.CUDAGraph:
        """Captures the path, and raises unless a replay at another point agrees with it.

        The graph always makes excerpts, so that the one that is verified makes the values.
        """
        expected = self._path(self._verified_at, None, True)
        self._rehearse()
        graph = torch.cuda.CUDAGraph()
        # After a failed capture, torch would leave its own stream current.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            self._results = self._path(self._rows, None, True)
            self._totals_and_counts = torch.stack(self._results[:2])
        self._replay(graph, self._verified_at)
        self._require_same(self._results, expected)
        return graph

    def _rehearse(self) -> None:
        """Raises if the path waits for the GPU, which would leave a capture in a bad state."""
        side = torch.cuda.Stream()
        debug_mode = torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(side):  # As torch advises, for libraries to set themselves up.
                self._path(self._rows, None, True)
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
            torch.cuda.current_stream().wait_stream(side)
