"""What a store says about itself. `docs/store.md` describes the format."""

import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import numpy as np
import zarr
from numpy.typing import DTypeLike
from zarr.core.buffer import Buffer, cpu
from zarr.storage import MemoryStore

from landscape_service.core.aliases import Json
from landscape_service.core.better import better_of
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.store.chunks import CODECS
from landscape_service.store.location import Guard, Location

_FILTERS = threading.Lock()  # Warning filters are shared by all threads.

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
    known_point: dict[str, Json] | None
    job: dict[str, Json] | None
    versions: dict[str, str]
    better: dict[str, str] = field(default_factory=dict)
    """Whether "higher" or "lower" is better, for each metric where that is known."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each repository on the Hub that the model comes from."""

    def attributes(self) -> dict[str, Json]:
        """The header as Zarr attributes."""
        # As strings, since nested attributes do not survive `Dataset.to_netcdf`.
        encoded = {key: json.dumps(value) for key, value in asdict(self).items()}
        if not self.revisions:
            del encoded["revisions"]
        return {"landscape_format": FORMAT, **encoded}

    @classmethod
    def of(cls, attributes: Mapping[str, Json]) -> "Header":
        """Read a header from the root's attributes."""
        names = cls.__dataclass_fields__.keys() - {
            "better",
            "revisions",
        }  # Later releases added these.
        fields = {name: json.loads(attributes[name]) for name in names}
        fields["revisions"] = json.loads(attributes.get("revisions", "{}"))
        grid = Grid(tuple(Axis(**axis) for axis in fields["grid"]["axes"]))
        fields.update(grid=grid, space=Space(**fields["space"]), better=better_of(attributes))
        return cls(**fields)


@dataclass(frozen=True)
class State:
    """The subgroup's attributes, which change over a store's life."""

    job: dict[str, Json] | None = None
    job_folder: str | None = None
    plans: dict[str, Json] = field(default_factory=dict)
    """For each kind of hardware, the evaluation path and why it was chosen."""
    estimate: dict[str, Json] | None = None
    estimate_pending: bool = False
    tf32_errors: dict[str, float] | None = None
    """For each metric, the largest relative error that was measured, if TF32 was chosen. Empty if
    it was not, and None in a store of a release that never chose it.
    """
    reused: list[dict[str, Json]] = field(default_factory=list)
    """Each `store` that it took values from, with how many `points` and which `columns`."""

    @property
    def is_of_an_earlier_release(self) -> bool:
        """Whether the store was begun before TF32, and before curves and curvature were checked."""
        return self.tf32_errors is None

    def attributes(self) -> dict[str, Json]:
        """The state as Zarr attributes, each a string of JSON."""
        return {key: json.dumps(value) for key, value in asdict(self).items()}

    @classmethod
    def of(cls, attributes: Mapping[str, Json]) -> "State":
        """Read a state from the subgroup's attributes, and ignore those that are unknown."""
        known = attributes.keys() & cls.__dataclass_fields__
        return cls(**{key: json.loads(attributes[key]) for key in known})


def require_known_format(location: Location, version: int) -> None:
    """Refuse a store whose format is newer than this release reads."""
    if version > FORMAT:
        raise JobError(
            f"{location} has store format {version}, and this release reads up to format "
            f"{FORMAT}. Upgrade landscape-service."
        )


def estimate_of(metric: str) -> str:
    """The name of the array that holds a metric's estimate."""
    return f"{metric}_estimate"


class Metadata:
    """Every `zarr.json` of a store. The root's holds a copy of the rest, and is written last."""

    def __init__(self, location: Location, root: Mapping[str, Json] | None = None) -> None:
        self._location = location
        self._documents: dict[str, Json] = {}
        if root:
            inner = root["consolidated_metadata"]["metadata"]
            self._documents = {f"{name}/{ROOT}": document for name, document in inner.items()}
            self._documents[ROOT] = root

    @classmethod
    def read(cls, location: Location) -> "Metadata | None":
        """Read a store's metadata, or return None where there is no store of ours."""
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

    def attributes(self, node: str = "") -> dict[str, Json]:
        """A copy of the attributes of an array or a group, by default of the root."""
        return dict(self._documents[f"{node}/{ROOT}".lstrip("/")].get("attributes", {}))

    def array(self, name: str) -> dict[str, Json] | None:
        """An array's `zarr.json`, or None if there is no such array."""
        return self._documents.get(f"{name}/{ROOT}")

    @property
    def nodes(self) -> list[str]:
        """The path of every array and group below the root."""
        return [key.removesuffix(f"/{ROOT}") for key in self._documents if key != ROOT]

    @contextmanager
    def editing(self, guard: Guard) -> Iterator[zarr.Group]:
        """Change the hierarchy in memory; readers then see all of the change or none."""
        files = {key: _unconsolidated(document) for key, document in self._documents.items()}
        memory = MemoryStore(files)
        yield zarr.open_group(memory, mode="a", use_consolidated=False)
        with _FILTERS, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(memory)
        root_last = sorted(files, key=lambda key: key == ROOT)
        for key in root_last:
            text = files[key].to_bytes()
            document = json.loads(text)
            if document != self._documents.get(key):
                self._location.write(key, text, guard)
                self._documents[key] = document


def _unconsolidated(document: dict[str, Json]) -> Buffer:
    """A `zarr.json` as a file in memory, without a group's copy of its members' metadata."""
    if document["node_type"] == "group":
        document = document | {"consolidated_metadata": None}
    return cpu.Buffer.from_bytes(json.dumps(document).encode())


def add_array(
    group: zarr.Group,
    name: str,
    dimensions: Mapping[str, tuple[int, int]],
    dtype: DTypeLike,
    **attributes: Json,
) -> None:
    """Declare an array in a group. `dimensions` gives each one's length and chunk length."""
    group.create_array(
        name,
        shape=tuple(length for length, _ in dimensions.values()),
        chunks=tuple(chunk_length for _, chunk_length in dimensions.values()),
        dtype=dtype,
        fill_value=np.nan if np.dtype(dtype).kind == "f" else 0,
        compressors=CODECS,
        dimension_names=list(dimensions),
        attributes=attributes,
    )
