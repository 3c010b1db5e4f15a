"""The kinds of value that a job file's keys take, and the base of its tables."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from landscape_service.core.aliases import Json
from landscape_service.job.secrets import require_no_secrets
from landscape_service.store.urls import require_no_secret

FIELD = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
"""A field in a path, such as `{step}`, which becomes a dimension of a matrix."""


def _valid_call(call: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*:\w+(\.\w+)*", call) or ".py:" in call:
        raise ValueError(
            f"'{call}' is not module:name, such as \"nets:ResNet\" for ResNet in nets.py"
        )
    return call


def _valid_path(path: str) -> str:
    if not path.strip() or not path.isprintable() or "\\" in path:
        raise ValueError(f"{path!r} is empty or holds a backslash. Write paths with /")
    return require_no_secret(path.strip())


def _valid_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]*", name):
        raise ValueError(f"'{name}' cannot name an array. Use letters, digits and _ . @ -")
    return name


def _valid_entries(keys: list[Json]) -> list[Json]:
    if not keys or any(type(key) not in (int, str) for key in keys):
        raise ValueError('give a position such as 0, a key such as "image", or a list of them')
    return keys


def _as_list(value: Json) -> Json:
    """Lets a single value stand for a list of one."""
    return [value] if isinstance(value, str | int) else value


Address = Annotated[str, AfterValidator(_valid_path)]
Addresses = Annotated[list[Address], BeforeValidator(_as_list)]
Strings = Annotated[list[str], BeforeValidator(_as_list)]
Entries = Annotated[list[Json], BeforeValidator(_as_list), AfterValidator(_valid_entries)]
Name = Annotated[str, AfterValidator(_valid_name)]
Seed = Annotated[int, Field(ge=0)]


class Table(BaseModel):
    """A table of a job file, which takes no unknown key and converts no value."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Call(Table):
    call: Annotated[str, AfterValidator(_valid_call)]
    """`module:name`. The job's folder is on the import path."""
    args: Annotated[dict[str, Json], AfterValidator(require_no_secrets)] = {}
    """Keyword arguments for the call."""
