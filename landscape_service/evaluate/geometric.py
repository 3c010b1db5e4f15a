"""PyTorch Geometric's batches, which are joined graph by graph and never cut."""

from collections.abc import Sequence
from typing import Any

from landscape_service.objective import tree


def graphs_in(inputs: Any) -> Any:
    """Such a batch, if the model is given that alone. Otherwise None."""
    match inputs:
        case ((given,), dict(keywords)) if not keywords and hasattr(given, "to_data_list"):
            return given
    return None


def joined_inputs(inputs: Sequence[Any]) -> Any:
    if len(inputs) == 1 or (first := graphs_in(inputs[0])) is None:
        return tree.joined(inputs)
    graphs = [graph for each in inputs for graph in graphs_in(each).to_data_list()]
    names = list(first.keys())
    followed = [name.removesuffix("_batch") for name in names if name.endswith("_batch")]
    return (first.from_data_list(graphs, followed),), {}
