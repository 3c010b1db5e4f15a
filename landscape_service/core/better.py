"""Whether a higher or a lower value of a metric is better."""

import json
from collections.abc import Mapping
from typing import Any

_BY_ENDING = {"loss": "lower", "accuracy": "higher"}


def better_of(attributes: Mapping[str, Any]) -> dict[str, str]:
    """From a store's attributes. The first release kept none, and went by these two names."""
    if "better" in attributes:
        return dict(json.loads(attributes["better"]))
    endings = {name: name.rpartition("_")[2] for name in json.loads(attributes["metrics"])}
    return {name: _BY_ENDING[ending] for name, ending in endings.items() if ending in _BY_ENDING}
