"""What a store says about itself. `docs/store.md` describes the format."""

import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import cpu
from zarr.storage import MemoryStore

from landscape_service.core.better import better_of
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.store.chunks import CODECS
from landscape_service.store.location import Guard, Location

_FILTERS = threading.Lock()  # Those of warnings are shared by all threads.

FORMAT = 1
ROOT = "zarr.json"
SUBGROUP = "sweep"
MASK = "evaluated"
SPECTRUM = "eigenvalue"
"""The dimension of a density."""


@dataclass(frozen=True)
class Header:
    """The root attributes, which never change, but for `better` and the space's `measured`."""

    grid: Grid
    space: Space
    metrics: list[str]
    losses: list[str]
    """The metrics that are a split's loss."""
    fingerprints: dict[str, str]
    known_point: dict[str, Any] | None
    job: dict[str, Any] | None
    versions: dict[str, str]
    better: dict[str, str] = field(default_factory=dict)
    """Whether higher or lower is, for each metric of which that is known."""

    def attributes(self) -> dict[str, Any]:
        # As strings, since nested attributes do not survive `Dataset.to_netcdf`.
        return {"landscape_format": FORMAT, **{k: json.dumps(v) for k, v in asdict(self).items()}}

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Header":
        names = cls.__dataclass_fields__.keys() - {"better"}
        fields = {name: json.loads(attributes[name]) for name in names}
        grid = Grid(tuple(Axis(**axis) for axis in fields["grid"]["axes"]))
        fields.update(grid=grid, space=Space(**fields["space"]), better=better_of(attributes))
        return cls(**fields)


@dataclass(frozen=True)
class State:
    """The subgroup's attributes, which change over a store's life."""

    job: dict[str, Any] | None = None
    job_folder: str | None = None
    plans: dict[str, Any] = field(default_factory=dict)
    """For each kind of hardware, the evaluation path and why it was chosen."""
    estimate: dict[str, Any] | None = None
    estimate_pending: bool = False
    tf32_errors: dict[str, float] | None = None
    """For each metric, the largest relative error that was measured, if TF32 was chosen. Empty if
    it was not, and None in a store of a release that never chose it.
    """

    @property
    def is_of_an_earlier_release(self) -> bool:
        """Whether it was begun before TF32, and before curves and curvature were checked."""
        return self.tf32_errors is None

    def attributes(self) -> dict[str, Any]:
        return {key: json.dumps(value) for key, value in asdict(self).items()}

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "State":
        known = attributes.keys() & cls.__dataclass_fields__
        return cls(**{key: json.loads(attributes[key]) for key in known})


def require_known_format(location: Location, version: int) -> None:
    if version > FORMAT:
        raise JobError(
            f"{location} has store format {version}, and this release reads up to format "
            f"{FORMAT}. Upgrade landscape-service."
        )


def estimate_of(metric: str) -> str:
    return f"{metric}_estimate"


class Metadata:
    """Every `zarr.json` of a store. The root's holds a copy of the rest, and is written last."""

    def __init__(self, location: Location, root: Mapping[str, Any] | None = None) -> None:
        self._location = location
        self._documents: dict[str, Any] = {}
        if root:
            inner = root["consolidated_metadata"]["metadata"]
            self._documents = {f"{name}/{ROOT}": document for name, document in inner.items()}
            self._documents[ROOT] = root

    @classmethod
    def read(cls, location: Location) -> "Metadata | None":
        """None where there is no store of ours."""
        if (text := location.read(ROOT)) is None:
            return None
        try:
            root = json.loads(text)
            version = root.get("attributes", {}).get("landscape_format")
            if version is None:
                return None
            require_known_format(location, version)
            Header.of(root["attributes"])
            return cls(location, root)
        except JobError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise JobError(
                f"{location}/{ROOT} is damaged ({error!r}). Restore it, or choose another output."
            ) from error

    def attributes(self, node: str = "") -> dict[str, Any]:
        return dict(self._documents[f"{node}/{ROOT}".lstrip("/")].get("attributes", {}))

    def array(self, name: str) -> dict[str, Any] | None:
        return self._documents.get(f"{name}/{ROOT}")

    @property
    def nodes(self) -> list[str]:
        return [key.removesuffix(f"/{ROOT}") for key in self._documents if key != ROOT]

    @contextmanager
    def editing(self, guard: Guard) -> Iterator[zarr.Group]:
        """Change the hierarchy in memory; readers then see all of the change or none."""
        files: dict[str, Any] = {
            key: cpu.Buffer.from_bytes(
                json.dumps(
                    document | {"consolidated_metadata": None}
                    if document["node_type"] == "group"
                    else document
                ).encode()
            )
            for key, document in self._documents.items()
        }
        memory = MemoryStore(files)
        yield zarr.open_group(memory, mode="a", use_consolidated=False)
        with _FILTERS, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(memory)
        for key in sorted(files, key=ROOT.__eq__):
            document = json.loads(text := files[key].to_bytes())
            if document != self._documents.get(key):
                self._location.write(key, text, guard)
                self._documents[key] = document


def add_array(
    group: zarr.Group,
    name: str,
    dimensions: Mapping[str, tuple[int, int]],
    dtype: Any,
    **attributes: Any,
) -> None:
    """`dimensions` gives each one's length and chunk length."""
    shape, chunks = (tuple(pair[side] for pair in dimensions.values()) for side in (0, 1))
    group.create_array(
        name,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        fill_value=np.nan if np.dtype(dtype).kind == "f" else 0,
        compressors=CODECS,
        dimension_names=list(dimensions),
        attributes=attributes,
    )
