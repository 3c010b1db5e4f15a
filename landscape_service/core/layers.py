"""The names under which a store keeps a value for each layer, such as `train_layer_trace@fc1`."""

from urllib.parse import quote, unquote

LAYER = "layer"
"""The dimension over which a reader gets them."""


def column_for(metric: str, layer: str) -> str:
    return f"{metric}@{quote(layer, safe='')}"


def metric_and_layer(column: str) -> tuple[str, str] | None:
    """What `column_for` was given, or None if this is no layer's column."""
    metric, _, layer = column.rpartition("@")
    return (
        (metric, unquote(layer))
        if metric.endswith(("_layer_trace", "_layer_trace_error"))
        else None
    )
