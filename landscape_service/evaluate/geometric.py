"""PyTorch Geometric's batches, which are joined graph by graph and never cut."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from landscape_service.core.aliases import ModelInputs
from landscape_service.objective import tree


class GeometricBatch(Protocol):
    """What is used of `torch_geometric.data.Batch`, which need not be installed."""

    def keys(self) -> Iterable[str]: ...

    def to_data_list(self) -> list[object]: ...

    def from_data_list(self, graphs: list[object], followed: list[str], /) -> "GeometricBatch": ...


def graphs_in(inputs: ModelInputs) -> GeometricBatch | None:
    """The batch of graphs in `inputs`, if the model is given that alone."""
    match inputs:
        case ((argument,), dict(keywords)) if not keywords and hasattr(argument, "to_data_list"):
            graphs: GeometricBatch = argument
            return graphs
    return None


def joined_inputs(inputs: Sequence[ModelInputs]) -> ModelInputs:
    """Several batches' inputs as one. Graphs are collated again, and tensors concatenated."""
    first = graphs_in(inputs[0]) if len(inputs) > 1 else None
    if first is None:
        return tree.joined(inputs)
    graphs = [graph for (batch,), _ in inputs for graph in batch.to_data_list()]
    # The loader's `follow_batch` left a vector "<name>_batch" for each attribute that it named.
    names = first.keys()
    followed = [name.removesuffix("_batch") for name in names if name.endswith("_batch")]
    return (first.from_data_list(graphs, followed),), {}
