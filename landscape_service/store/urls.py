"""Addresses that may be remote."""

import re
from typing import Any
from urllib.parse import urlsplit

import fsspec

from landscape_service.core.errors import JobError

_S3_OPTIONS = {
    "use_listings_cache": False,  # A cached listing would miss other writers.
    "skip_instance_cache": True,
    "config_kwargs": {"connect_timeout": 5, "retries": {"max_attempts": 3}},  # s3fs retries no 500.
}


def is_url(address: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", address) is not None


def require_no_secret(address: str) -> str:
    """Addresses are logged and recorded in the store, so they may not carry credentials."""
    if is_url(address) and ("@" in (parts := urlsplit(address)).netloc or parts.query):
        raise JobError(
            "A URL may not hold a password or a query, since it is logged and stored. Give "
            "credentials through the environment, such as AWS_ACCESS_KEY_ID."
        )
    return address


def filesystem(address: str) -> Any:
    protocol = urlsplit(require_no_secret(address)).scheme if is_url(address) else "file"
    try:
        return fsspec.filesystem(protocol, **(_S3_OPTIONS if protocol == "s3" else {}))
    except (ImportError, ValueError) as error:
        raise JobError(f"Cannot open {address}: {error}. S3 needs the `s3` extra.") from error
