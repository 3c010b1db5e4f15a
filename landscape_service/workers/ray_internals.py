"""Every private name of Ray that this package uses.

Another version may lack one. What needs it is then left out, with a line in the log.
"""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

log = logging.getLogger(__name__)


def _private(name: str, purpose: str) -> Any:
    """The object of this dotted name, or None if this version of Ray lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        log.warning("Ray %s has no %s, so %s is left out.", ray.__version__, name, purpose)
        return None


_SECOND_CLUSTER = "joining a second cluster from one process"
_constants = _private("ray._private.ray_constants", "changing Ray's settings after its import")
_initialize_config = _private("ray._raylet:Config.initialize", _SECOND_CLUSTER)
_token_loader = _private("ray._raylet:AuthenticationTokenLoader.instance", _SECOND_CLUSTER)


def start_head(folder: str, **options: Any) -> None:
    """Starts a cluster of one node, with its temporary files in `folder`."""
    ray.init(address="local", _temp_dir=folder, **options)


def read_environment_again() -> None:
    """Makes Ray read its settings and its token again, as a second cluster needs."""
    if _initialize_config:
        _initialize_config("")
    if _token_loader:
        _token_loader().reset_cache()


@contextmanager
def import_time_settings(loopback_only: bool) -> Iterator[None]:
    """Overrides two settings that Ray reads as it is imported.

    One keeps it on loopback, and one keeps `uv run` from uploading the working directory.
    """
    settings = vars(_constants) if _constants else {}
    names = ["RAY_ENABLE_UV_RUN_RUNTIME_ENV", *(["ENABLE_RAY_CLUSTER"] if loopback_only else [])]
    before = {name: settings[name] for name in names if name in settings}
    settings.update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        settings.update(before)
