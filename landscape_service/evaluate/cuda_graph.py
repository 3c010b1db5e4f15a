"""Replays all the kernels of one call of another path with a single launch."""

import torch
from torch import Tensor

from landscape_service.evaluate.path import EvaluationPath


class CudaGraphPath:
    def __init__(self, path: EvaluationPath, rows: Tensor) -> None:
        """`rows` has as many points as a call takes."""
        self._path, self._rows = path, rows
        self.seconds_on_weights = 0.0
        self._captured: dict[bool, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(
        self, rows: Tensor, span: range | None = None, excerpts: bool = False
    ) -> list[Tensor]:
        if span is not None:  # No range is asked for often enough to repay a graph of its own.
            return self._path(rows, span, excerpts)
        if excerpts not in self._captured:
            self._captured[excerpts] = self._capture(excerpts)
        graph, results = self._captured[excerpts]
        self._rows[: len(rows)] = rows
        graph.replay()
        return [result[: len(rows)].clone() for result in results]

    def _capture(self, excerpts: bool) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        side, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                self._path(self._rows, None, excerpts)  # Libraries set themselves up in this one.
                # A wait for the GPU would fail the capture, and leave the stream in a bad state.
                torch.cuda.set_sync_debug_mode("error")
                self._path(self._rows, None, excerpts)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, self._path(self._rows, None, excerpts)
