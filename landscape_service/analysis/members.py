"""Whatever xarray object a user has, as single landscapes that say where their values came from."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from landscape_service.analysis.surface import DERIVED, name_of
from landscape_service.core.better import better_of
from landscape_service.core.errors import JobError, listed, suggest
from landscape_service.core.provenance import is_as_stored, with_context
from landscape_service.core.space import Space

SEED = "seed"
"""The dimension that figures and tables summarise."""
_RUNS_ALONG_Y = "runs_along_y"
_OWN_DIMENSIONS = ("x", "y", "eigenvalue")

Result = xr.Dataset | xr.DataArray
Results = Result | Sequence[Result] | Mapping[str, Result]


@dataclass(frozen=True)
class Member:
    labels: dict[str, Any]
    dataset: xr.Dataset
    """It has the attributes of a store, and no dimension but the grid's."""


def members_of(
    results: Results, select: Mapping[str, Any] | None = None, mean: Sequence[str] | str = ()
) -> list[Member]:
    """Several results get a dimension `result`. `select` and `mean` remove dimensions first."""
    mean = [mean] if isinstance(mean, str) else list(mean)
    if isinstance(results, xr.Dataset | xr.DataArray):
        return list(_split(results, select or {}, mean, {}))
    if not isinstance(results, Mapping):
        results = dict(zip(_distinct(list(map(name_of, results))), results, strict=True))
    if not results:
        raise JobError("There is no result to show.")
    each = (_split(result, select or {}, mean, {"result": k}) for k, result in results.items())
    return list(itertools.chain.from_iterable(each))


def _distinct(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} {n}" for n, name in enumerate(names, 1)]


def _split(
    result: Result, select: Mapping[str, Any], mean: Sequence[str], outer: dict[str, Any]
) -> Iterator[Member]:
    if not isinstance(result, xr.Dataset | xr.DataArray):
        raise JobError(
            f"A {type(result).__name__} is not a landscape. Open one with open_landscape()."
        )
    dataset = result if isinstance(result, xr.Dataset) else with_context(result)
    if "evaluated" in dataset:  # A mean of results has averaged it too, which means nothing.
        is_mask = dataset["evaluated"].dtype == bool
        dataset = dataset.set_coords("evaluated") if is_mask else dataset.drop_vars("evaluated")
    derived = {
        str(name) for name, array in dataset.data_vars.items() if mean or not is_as_stored(array)
    }
    for name, wanted in select.items():
        dataset = dataset.isel({name: _position(dataset, name, wanted)})
    remark = "Derived values, not measurements"
    if mean:
        counts = [f"{len(_labels(dataset, name))} values of {name}" for name in mean]
        remark, attributes = f"The mean over {' and '.join(counts)}", dataset.attrs
        if "evaluated" in dataset.coords and not dataset["evaluated"].all():
            remark += ", wherever they all have a value"
        dataset = dataset.mean(mean, skipna=False).assign_attrs(attributes)
    dimensions = [str(name) for name in dataset.dims if name not in _OWN_DIMENSIONS]
    dimensions.sort(key=[*dataset.coords, *dimensions].index)
    own = json.loads(dataset.attrs.get("members", "{}"))
    labels = [_labels(dataset, name) for name in dimensions]
    for place in np.ndindex(*map(len, labels)):
        part = dataset.isel(dict(zip(dimensions, place, strict=True)))
        part = part.assign_attrs(
            own.get(part["member"].item(), {}) if "member" in part.coords else {}
        )
        part = _landscape(part, dict.fromkeys(derived, remark), keeps_direction=bool(mean))
        part.encoding = result.encoding
        yield Member(
            outer | {n: each[i] for n, each, i in zip(dimensions, labels, place, strict=True)}, part
        )


def _labels(dataset: xr.Dataset, name: str) -> list[Any]:
    if name not in dataset.dims:
        raise JobError(f"There is no dimension '{name}'. {suggest(name, map(str, dataset.dims))}")
    return list(dataset[name].values.tolist())


def _position(dataset: xr.Dataset, name: str, wanted: Any) -> int:
    """By its label, or by the text of that."""
    labels = _labels(dataset, name)
    for texts in (labels, list(map(str, labels)), list(map(json.dumps, labels)), shortened(labels)):
        if wanted in texts:
            return texts.index(wanted)
    if numbers := [n for n, label in enumerate(labels) if f"{wanted}.0" == str(label)]:
        return numbers[0]
    raise JobError(f"{name} has no value {wanted!r}. It has: {listed(map(str, labels), 12)}.")


def _landscape(part: xr.Dataset, derived: dict[str, str], keeps_direction: bool) -> xr.Dataset:
    axes = [name for name in ("x", "y") if name in part.dims]
    attributes, space = dict(part.attrs), _space(part, axes)
    if not set(axes) <= set(part.coords):
        raise JobError("A landscape needs coordinates for x, and for y if it has that dimension.")
    if not all(part.sizes[name] for name in axes):
        raise JobError("This selection holds no point.")
    numeric = [str(n) for n, array in part.data_vars.items() if array.dtype.kind in "biuf"]
    part = part[[name for name in numeric if set(axes) <= set(part[name].dims)]]
    if not part.data_vars:
        raise JobError("This is not a landscape: no variable has numbers at each x and y.")
    if "evaluated" not in part.coords:
        blank = np.zeros([part.sizes[name] for name in axes], dtype=bool)
        part, derived = (
            part.assign_coords(evaluated=(axes, blank)),
            dict.fromkeys(numeric, "Derived values, not measurements") | derived,
        )
    for name in [str(name) for name in part.data_vars if str(name).endswith("_estimate")]:
        if (base := name.removesuffix("_estimate")) not in part:
            part[base] = part[name].where(part["evaluated"])
            derived = derived | ({base: derived[name]} if name in derived else {})
        elif (base in derived) != (name in derived) or (
            "member" in part.coords and part[name].isnull().all()
        ):
            part = part.drop_vars(name)  # It is no longer that metric's estimate.
    stored = json.loads(attributes.get("metrics", "[]"))
    names = [
        str(n)
        for n, a in part.data_vars.items()
        if not str(n).endswith("_estimate") and "eigenvalue" not in a.dims
    ]
    names.sort(key=[*stored, *names].index)
    better = better_of({"metrics": json.dumps(names)} | attributes)
    described = {
        "metrics": names,
        "losses": [n for n in json.loads(attributes.get("losses", "[]")) if n in names],
        "space": asdict(space),
        "better": {k: way for k, way in better.items() if keeps_direction or k not in derived},
        DERIVED: derived,
        _RUNS_ALONG_Y: axes == ["y"],
    }
    part = part.drop_vars("x", errors="ignore").rename(y="x") if axes == ["y"] else part
    part = part.sortby(
        [n for n in ("x", "y") if n in part.dims and not part.indexes[n].is_monotonic_increasing]
    )
    return part.assign_attrs({key: json.dumps(value) for key, value in described.items()})


def own_names(dataset: xr.Dataset) -> dict[str, str]:
    """Every line is handled as one along x. This renames a column of a plane back."""
    return {"x": "y"} if json.loads(dataset.attrs[_RUNS_ALONG_Y]) else {}


def _space(part: xr.Dataset, axes: list[str]) -> Space:
    labels = [str(part[name].attrs.get("long_name", name)) for name in axes]
    if "space" not in part.attrs:
        is_isometric = all(part[name].attrs.get("isometric") for name in axes)
        return Space("unknown", labels, [0.0] * len(axes), isometric=is_isometric)
    space = Space(**json.loads(part.attrs["space"]))
    if len(axes) == len(space.labels):
        return replace(
            space,
            labels=[a if a != n else b for a, n, b in zip(labels, axes, space.labels, strict=True)],
        )
    centre = dict(zip("xy", space.centre, strict=False))
    is_through = all(
        name in part.coords and np.isclose(part[name], at, 0, 1e-9)
        for name, at in centre.items()
        if name not in axes
    )
    return Space("slice", labels, [centre.get(n, 0.0) if is_through else np.nan for n in axes])


def shortened(labels: Sequence[Any]) -> list[str]:
    """Paths without the folder and the ending that they all share."""
    texts = list(map(str, labels))
    if not all(isinstance(label, str) for label in labels) or len(set(texts)) < 2:
        return texts
    paths = [re.sub(r"\.(pt|pth|th|bin|ckpt|safetensors)$", "", text).split("/") for text in texts]
    for end in (0, -1):
        while min(map(len, paths)) > 1 and len({path[end] for path in paths}) == 1:
            for path in paths:
                del path[end]
    short = list(map("/".join, paths))
    return short if len(set(short)) == len(set(texts)) else texts


def grouped(members: Sequence[Member], over: str | None = None) -> dict[str, list[Member]]:
    """By a name for each combination of labels, with the dimension `over` left out."""
    names: dict[str, dict[Any, str]] = {}
    for dimension in dict.fromkeys(d for member in members for d in member.labels if d != over):
        labels = list(dict.fromkeys(m.labels[dimension] for m in members if dimension in m.labels))
        prefix = "" if all(isinstance(label, str) for label in labels) else f"{dimension} = "
        names[dimension] = {k: prefix + v for k, v in zip(labels, shortened(labels), strict=True)}
    groups: dict[str, list[Member]] = {}
    for member in members:
        name = ", ".join(names[d][label] for d, label in member.labels.items() if d != over)
        groups.setdefault(name, []).append(member)
    # A seed that has not begun would hide those that have.
    return {name: list(filter(_has_begun, group)) or group for name, group in groups.items()}


def _has_begun(member: Member) -> bool:
    dataset = member.dataset
    return "member" not in dataset.coords or any(a.notnull().any() for a in dataset.values())
