"""A job is recorded in its store, so it may hold no secret."""

import os
import re
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

_SECRET_NAME = re.compile(
    r".*(token|secret(_?access)?(_?key)?|pass(wd|word|phrase)|credentials?|authorization|cookie"
    r"|(api|access|private|account|wandb|license)_?key)|(.*_)?(pwd|auth)"
)
# The tokens of tokenizers and prompts are no secret.
_SPECIAL_TOKEN = re.compile(
    r"(.*_)?(bos|eos|pad|unk|sep|cls|mask|start|end|stop|blank|delimiter)_token"
    r"|(class|instance|special|placeholder|initializer|image|max|num)_token"
)
_MARKUP = re.compile(r"<.*>|\[.*\]")
# A well-known kind of token, a bearer header, or user:password@host.
_SECRET_VALUE = re.compile(
    r"\b(hf_|ghp_|sk-|sig=)[\w%-]{20,}|\bBearer \S|^[\w.-]+:[^\s/@]+@[\w.-]+[:/]"
)
# A name and its value inside a text, as in an override, a connection string or JSON.
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(?:\s*=\s*|["']\s*:\s*["'])([^\s;&,"']+)""")
_NAMED_VALUE = re.compile(
    r"(?i:password|secret|api.?key|access.?token)\W{1,4}(is\W+)?\S*\d|\bA[KS]IA[A-Z0-9]{16}"
)
_PATH = re.compile(r"""[^\s'"(=]*[/\\](?P<name>[^\s'"),:;/\\]*)(?![^\s'"),:;])""")
_SHORTEST_SECRET = 6
_LONGEST_MESSAGE = 500

_Checked = TypeVar("_Checked")


def require_no_secrets(value: _Checked, key: str = "") -> _Checked:
    """Return plain data as it is, or raise ValueError if any text in it looks like a secret."""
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


def _has_secret_name(key: str, text: str) -> bool:
    """Whether `key` is the name of a secret, and `text` could be its value."""
    name = re.sub(r"[.-]", "_", key.lower())
    is_harmless = _SPECIAL_TOKEN.fullmatch(name) or _MARKUP.fullmatch(text)
    return bool(text and _SECRET_NAME.fullmatch(name) and not is_harmless)


def _is_secret(key: str, text: str) -> bool:
    """Whether a text looks like a secret: by its key, by its form, or by a URL inside it."""
    assignments = [(key, text), *_ASSIGNMENT.findall(text)]
    if any(_has_secret_name(name, value) for name, value in assignments):
        return True
    if _SECRET_VALUE.search(text):
        return True
    urls = map(urlsplit, re.findall(r"[a-z][a-z0-9+]+://[^\s\[\]]+", text))
    return any(url.password or url.query for url in urls)


def shareable(message: str) -> str:
    """A message that may be stored: short, and without folders, the user's name or secrets."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and (_has_secret_name(name, value) or "KEY" in name):
            message = message.replace(value, "...")
    message = message[: 4 * _LONGEST_MESSAGE]
    if _is_secret("", message) or _NAMED_VALUE.search(message):
        return "Its message may hold a secret, so only the run's log has it."
    message = _PATH.sub(_file_name, message)
    for user in {Path.home().name, os.environ.get("USER", "")} - {"", "root"}:
        message = re.sub(rf"\b{re.escape(user)}\b", "...", message)
    return textwrap.shorten(message, _LONGEST_MESSAGE, placeholder="...")


def _file_name(path: re.Match[str]) -> str:
    """The last part of a path if it is plainly a file's name. A folder's may be a user's."""
    return path["name"] if re.search(r"\.\w{1,12}\.?$", path["name"]) else "..."
