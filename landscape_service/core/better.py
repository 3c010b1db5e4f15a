"""Whether a higher or a lower value of a metric is better."""

import json
from collections.abc import Mapping

from landscape_service.core.aliases import Json

_BY_ENDING = {"loss": "lower", "accuracy": "higher"}


def better_of(attributes: Mapping[str, Json]) -> dict[str, str]:
    """Read from a store's attributes whether "higher" or "lower" is better for each metric.

    The first release stored no such attribute, and went by the ending of a metric's name.
    """
    if "better" in attributes:
        return dict(json.loads(attributes["better"]))
    endings = {name: name.rpartition("_")[2] for name in json.loads(attributes["metrics"])}
    return {name: _BY_ENDING[ending] for name, ending in endings.items() if ending in _BY_ENDING}
