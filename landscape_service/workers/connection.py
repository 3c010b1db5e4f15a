"""Connects this process to a cluster, and leaves no trace of it afterwards."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray

from landscape_service.core.errors import JobError
from landscape_service.workers.ray_internals import import_time_settings, read_environment_again

TOKEN_ADVICE = "Set RAY_AUTH_TOKEN to the cluster's token."


def require_listening(address: str, default_port: int) -> None:
    """Raises unless something listens at the address. Ray would retry for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or default_port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise JobError(
            f"Cannot reach a Ray cluster at {address} ({error}). Check the address, and that the "
            "cluster and any tunnel to it are up."
        ) from error


@contextmanager
def ray_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set or unset variables, also those that Ray has read already."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        read_environment_again()

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        with import_time_settings(variables.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"):
            yield
    finally:
        apply(before)


@contextmanager
def connected(address: str, environment: Mapping[str, str | None]) -> Iterator[None]:
    """Joins the cluster at `address`, with these environment variables set meanwhile."""
    if address.startswith(("http://", "https://", "ray://")):
        raise JobError(
            f"{address} is not a cluster's own address, such as 10.0.0.1:6379 or auto. To run "
            "through the Jobs API, use `landscape submit --address http://HOST:8265`."
        )
    if address != "auto":
        require_listening(address, 6379)
    with ray_environment(environment):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            advice = (
                TOKEN_ADVICE
                if "auth" in repr(error).lower()
                else "Run on one of its nodes, or use `submit`."
            )
            raise JobError(
                f"Cannot join the Ray cluster at {address}: {error}\n{advice}"
            ) from error
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without saving.
        try:
            yield
        finally:
            ray.shutdown()
