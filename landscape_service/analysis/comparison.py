"""One model's findings over its seeds, as a row of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from landscape_service.analysis.members import SEED


def comparison_row(name: str, findings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A spread is a standard deviation. A figure that some seed lacks has neither."""
    each = list(map(_figures, findings))
    figures = {}
    for key in each[0]:
        values = np.array([found.get(key) for found in each], dtype=float)
        spread = float((values - values[0]).std(ddof=1)) if len(values) > 1 else None
        figures[key] = {"mean": float(values.mean()), "spread": spread}
    return {
        "name": name,
        "labels": {key: label for key, label in findings[0]["labels"].items() if key != SEED},
        "seeds": len(findings),
        "basis": ", ".join(dict.fromkeys(found["basis"] for found in findings)),
        "is_unfinished": any(found["remark"].startswith("Unfinished") for found in findings),
        "figures": figures,
    }


def _figures(findings: Mapping[str, Any]) -> dict[str, float | None]:
    if "values" in findings:
        return {
            name: value for name, value in findings["values"].items() if "_residual_" not in name
        }
    centre = findings["centre"] or {}
    figures = {"centre": centre.get("value"), "best": (findings["best"] or {}).get("value")}
    for axis in (name for name in "xy" if name in centre):
        figures |= {f"{key} in {axis}": centre[axis][key] for key in ("curvature", "width")}
    return figures | ({"barrier": findings["barrier"]} if "barrier" in findings else {})
