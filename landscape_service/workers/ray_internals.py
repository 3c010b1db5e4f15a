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
    """Starts a cluster of one node, with its temporary files in `folder`."""
    ray.init(address="local", _temp_dir=folder, **options)


def read_environment_again() -> None:
    """Makes Ray read its settings and its token again, as a second cluster needs."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def import_time_settings(loopback_only: bool) -> Iterator[None]:
    """Overrides two settings that Ray reads as it is imported.

    One keeps it on loopback, and one keeps `uv run` from uploading the working directory.
    """
    before = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    if loopback_only:
        ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before
