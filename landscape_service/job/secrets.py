"""A job is recorded in its store, so it may hold no secret."""

import re
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from landscape_service.store.urls import is_url

_NAME = re.compile(
    r".*(token|secret(_?access)?(_?key)?|pass(wd|word|phrase)|credentials?|authorization|cookie"
    r"|(api|access|private|account|wandb|license)_?key)|(.*_)?(pwd|auth)"
)
# Those of tokenizers and prompts are no secret.
_SPECIAL_TOKEN = re.compile(
    r"(.*_)?(bos|eos|pad|unk|sep|cls|mask|start|end|stop|blank|delimiter)_token"
    r"|(class|instance|special|placeholder|initializer|image|max|num)_token"
)
_MARKUP = re.compile(r"<.*>|\[.*\]")
_VALUE = re.compile(r"\b(hf_|ghp_|sk-|sig=)[\w%-]{20,}|\bBearer \S|^[\w.-]+:[^\s/@]+@[\w.-]+[:/]")
# As in an override, a connection string or JSON.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(?:\s*=\s*|["']\s*:\s*["'])([^\s;&,"']+)""")


def require_no_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        for name, inner in value.items():
            require_no_secrets(inner, name)
    elif isinstance(value, list):
        for before, inner in pairwise(["", *value]):
            is_option = isinstance(before, str) and re.fullmatch(r"--[\w.-]+", before)
            require_no_secrets(inner, before if is_option else key)
    elif isinstance(value, str) and _is_secret(key, value):
        raise ValueError(
            f"'{key}' looks like a secret, and the job is recorded in the store. Let your code "
            "read it from an environment variable"
        )
    return value


def _is_named_so(key: str, text: str) -> bool:
    name = re.sub(r"[.-]", "_", key.lower())
    is_harmless = _SPECIAL_TOKEN.fullmatch(name) or _MARKUP.fullmatch(text)
    return bool(text and _NAME.fullmatch(name) and not is_harmless)


def _is_secret(key: str, text: str) -> bool:
    if any(_is_named_so(*pair) for pair in [(key, text), *_ASSIGNMENT.findall(text)]):
        return True
    urls = (
        urlsplit(word) for word in re.findall(r"[a-z][a-z0-9+]+://[^\s\[\]]+", text) if is_url(word)
    )
    return bool(_VALUE.search(text)) or any(url.password or url.query for url in urls)
