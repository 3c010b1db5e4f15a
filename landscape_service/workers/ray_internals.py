"""Every private name of Ray that this package uses.

`pyproject.toml` bounds Ray to the versions on which these are tested.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]


def start_head(folder: str, **options: Any) -> None:
    ray.init(address="local", _temp_dir=folder, **options)


def read_environment_again() -> None:
    """Ray reads its settings and its token once, and would miss those of a second cluster."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def import_time_settings(loopback_only: bool) -> Iterator[None]:
    """Also keeps `uv run` from making Ray upload the working directory."""
    before = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.ENABLE_RAY_CLUSTER &= not loopback_only
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before
