"""A job is recorded in its store, so it may hold no secret."""

import re
from typing import Any
from urllib.parse import urlsplit

from landscape_service.store.urls import is_url

_NAME = re.compile(
    r"(.*[_-])?token|.*(secret(_access)?(_key)?|pass(wor)?d|passphrase|credentials?|authorization"
    r"|(api|access|private|account)[_-]?key)",
    re.IGNORECASE,
)
# A tokenizer's special tokens are no secret.
_SPECIAL_TOKEN = re.compile(
    r"(bos|eos|pad|unk|sep|cls|mask|start|end|stop|blank|.*delimiter)_token"
)
_MARKUP = re.compile(r"<.*>|\[.*\]")
_VALUE = re.compile(r"\b(hf_|ghp_|sk-)[\w-]{20,}|\bBearer \S|\b(password|pwd)=\S", re.IGNORECASE)


def require_no_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        for name, inner in value.items():
            require_no_secrets(inner, name)
    elif isinstance(value, list):
        for inner in value:
            require_no_secrets(inner, key)
    elif isinstance(value, str) and _is_secret(key, value):
        raise ValueError(
            f"'{key}' looks like a secret, and the job is recorded in the store. Let your code "
            "read it from an environment variable"
        )
    return value


def _is_secret(key: str, text: str) -> bool:
    if _NAME.fullmatch(key) and not (_SPECIAL_TOKEN.fullmatch(key) or _MARKUP.fullmatch(text)):
        return bool(text)
    urls = (
        urlsplit(word) for word in re.findall(r"[a-z][a-z0-9+]+://[^\s\[\]]+", text) if is_url(word)
    )
    return bool(_VALUE.search(text)) or any(url.password or url.query for url in urls)
