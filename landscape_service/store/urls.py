"""Addresses that may be remote."""

import re
from urllib.parse import urlsplit

import fsspec

from landscape_service.core.errors import JobError

_S3_OPTIONS = {
    "use_listings_cache": False,  # A cached listing would miss other writers.
    "skip_instance_cache": True,
    "config_kwargs": {
        "connect_timeout": 5,
        "retries": {"max_attempts": 3},  # s3fs retries no 500.
        # Many other S3 services reject botocore's checksums. Every chunk has one of its own.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    },
}


def is_url(address: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", address) is not None


def require_no_secret(address: str) -> str:
    """Return the address, unless it may carry credentials: addresses are logged and stored."""
    if not is_url(address):
        return address
    parts = urlsplit(address)
    if "@" in parts.netloc or parts.query:
        raise JobError(
            "A URL may not hold a password or a query, since it is logged and stored. Give "
            "credentials through the environment, such as AWS_ACCESS_KEY_ID."
        )
    return address


def filesystem(address: str) -> fsspec.AbstractFileSystem:
    """The file system that serves a URL or a local path."""
    protocol = urlsplit(require_no_secret(address)).scheme if is_url(address) else "file"
    options = _S3_OPTIONS if protocol == "s3" else {}
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise JobError(f"Cannot open {address}: {error}. S3 needs the `s3` extra.") from error
