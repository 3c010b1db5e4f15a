"""Whatever xarray object a user has, as single landscapes that say where their values came from."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import xarray as xr

from landscape_service.analysis.attributes import DERIVED, name_of, with_attributes
from landscape_service.core.aliases import Label
from landscape_service.core.better import better_of
from landscape_service.core.errors import JobError, listed, suggest
from landscape_service.core.layers import LAYER
from landscape_service.core.provenance import OUTDATED, is_as_stored, is_outdated, with_context
from landscape_service.core.space import Space

SEED = "seed"
"""The dimension that figures and tables summarise."""
_RUNS_ALONG_Y = "runs_along_y"  # The attribute that marks a column of a plane.
_NOT_MEASURED = "Derived values, not measurements"
_CHECKPOINT_ENDING = re.compile(r"\.(pt|pth|th|bin|ckpt|safetensors)$")

Result = xr.Dataset | xr.DataArray
Results = Result | Sequence[Result] | Mapping[str, Result]


@dataclass(frozen=True)
class Member:
    """One landscape, with its label along each dimension of the matrix that it came from."""

    labels: dict[str, Label]
    dataset: xr.Dataset
    """It has the attributes of a store, and no dimension but the grid's."""

    def without(self, dimension: str) -> "Member":
        """The same landscape, with no label along this dimension."""
        labels = {name: label for name, label in self.labels.items() if name != dimension}
        return replace(self, labels=labels)


def members_of(
    results: Results, select: Mapping[str, Label] | None = None, mean: Sequence[str] | str = ()
) -> list[Member]:
    """Split results into single landscapes, once `select` and `mean` have removed dimensions.

    Several results are told apart by a further dimension, `result`.
    """
    select = select or {}
    mean = [mean] if isinstance(mean, str) else list(mean)
    if isinstance(results, xr.Dataset | xr.DataArray):
        return list(_split(results, select, mean, {}))
    if not isinstance(results, Mapping):
        names = _numbered_if_repeated([name_of(result) for result in results])
        results = dict(zip(names, results, strict=True))
    if not results:
        raise JobError("There is no result to show.")
    return [
        member
        for name, result in results.items()
        for member in _split(result, select, mean, {"result": name})
    ]


def _numbered_if_repeated(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} {n}" for n, name in enumerate(names, 1)]


def _split(
    result: Result, select: Mapping[str, Label], mean: Sequence[str], outer_labels: dict[str, Label]
) -> Iterator[Member]:
    """The members of one result. The labels of each begin with `outer_labels`."""
    dataset = _as_dataset(result)
    derived_names = {
        str(name) for name, array in dataset.data_vars.items() if mean or not is_as_stored(array)
    }
    for name, wanted in select.items():
        dataset = dataset.isel({name: _position(dataset, name, wanted)})
    remark = _NOT_MEASURED
    if mean:
        dataset, remark = _mean(dataset, mean)
    derived = dict.fromkeys(derived_names, remark)
    for labels, part in _parts(dataset):
        landscape = _landscape(part, derived, keeps_direction=bool(mean))
        landscape.encoding = result.encoding
        yield Member(outer_labels | labels, landscape)


def layer_trace_of(dataset: xr.Dataset) -> str | None:
    """The name of the variable that has a trace for each layer, if there is one."""
    names = (str(name) for name, array in dataset.data_vars.items() if LAYER in array.dims)
    return next((name for name in names if name.endswith("_layer_trace")), None)


def _own_dimensions(dataset: xr.Dataset) -> list[str]:
    """The dimensions that each landscape has. Any other is a matrix's, which may be `layer` too."""
    names = ["x", "y", "eigenvalue", *([LAYER] if layer_trace_of(dataset) else [])]
    return [name for name in names if name in dataset.dims]


def _as_dataset(result: Result) -> xr.Dataset:
    """A result as a Dataset, with its `evaluated` mask, if it has one, as a coordinate."""
    if not isinstance(result, xr.Dataset | xr.DataArray):
        raise JobError(
            f"A {type(result).__name__} is not a landscape. Open one with open_landscape()."
        )
    dataset = result if isinstance(result, xr.Dataset) else with_context(result)
    if "evaluated" not in dataset:
        return dataset
    if dataset["evaluated"].dtype == bool:
        return dataset.set_coords("evaluated")
    return dataset.drop_vars("evaluated")  # A mean of results averaged it too, which means nothing.


def _mean(dataset: xr.Dataset, dimensions: Sequence[str]) -> tuple[xr.Dataset, str]:
    """The mean over the members that have begun and are not outdated, and a remark on it."""
    counts = [f"{len(_labels(dataset, name))} values of {name}" for name in dimensions]
    remark = f"The mean over {' and '.join(counts)}"
    if "member" not in dataset.coords:
        return dataset.mean(dimensions, skipna=False).assign_attrs(dataset.attrs), remark
    numeric = dataset.drop_vars(
        [n for n, array in dataset.items() if array.dtype.kind not in "biuf"]
    )
    has_values = numeric.notnull().any(_own_dimensions(dataset))
    takes_part = has_values.to_dataarray().any("variable").reset_coords(drop=True)
    if OUTDATED in dataset.coords:
        takes_part &= ~dataset[OUTDATED].reset_coords(drop=True).astype(bool)
    if left_out := int((~takes_part).sum()):
        remark += f", without {left_out} missing or outdated member(s)"
    if "evaluated" in dataset.coords and not (dataset["evaluated"] | ~takes_part).all():
        remark += ", wherever they all have a value"
    count = takes_part.sum(dimensions)
    total = numeric.where(takes_part, 0).sum(dimensions, skipna=False, keep_attrs=True)
    return (total / count.where(count > 0)).assign_attrs(dataset.attrs), remark


def _parts(dataset: xr.Dataset) -> Iterator[tuple[dict[str, Label], xr.Dataset]]:
    """Each combination of a matrix's labels, with its part of the dataset and its attributes."""
    dimensions = [str(name) for name in dataset.dims if name not in _own_dimensions(dataset)]
    dimensions.sort(key=[*dataset.coords, *dimensions].index)  # In the order of the coordinates.
    member_attributes = json.loads(dataset.attrs.get("members", "{}"))
    labels = {name: _labels(dataset, name) for name in dimensions}
    for indices in np.ndindex(*map(len, labels.values())):
        place = dict(zip(dimensions, indices, strict=True))
        part = dataset.isel(place)
        if "member" in part.coords:
            part = part.assign_attrs(member_attributes.get(part["member"].item(), {}))
        yield {name: labels[name][index] for name, index in place.items()}, part


def _labels(dataset: xr.Dataset, dimension: str) -> list[Label]:
    """The labels along a dimension that the user may have misspelt."""
    if dimension not in dataset.dims:
        advice = suggest(dimension, map(str, dataset.dims))
        raise JobError(f"There is no dimension '{dimension}'. {advice}")
    return list(dataset[dimension].values.tolist())


def _position(dataset: xr.Dataset, dimension: str, wanted: Label) -> int:
    """The index of a label along a dimension. The label may be given as text, or shortened."""
    labels = _labels(dataset, dimension)
    texts = [str(label) for label in labels]
    json_texts = [json.dumps(label) for label in labels]
    for spellings in (labels, texts, json_texts, shortened(labels)):
        if wanted in spellings:
            return spellings.index(wanted)
    if f"{wanted}.0" in texts:
        return texts.index(f"{wanted}.0")
    raise JobError(f"{dimension} has no value {wanted!r}. It has: {listed(texts, 12)}.")


def _landscape(part: xr.Dataset, derived: dict[str, str], keeps_direction: bool) -> xr.Dataset:
    """One member's data, in the form that analysis and plots expect.

    Its axes ascend, a line runs along x, and its attributes describe the variables that it has.
    `derived` has a remark for each variable that is not as it was stored. Such a variable loses
    which way is better, unless `keeps_direction`.
    """
    axes = [name for name in ("x", "y") if name in part.dims]
    attributes = dict(part.attrs)
    space = _space(part, axes)
    numeric = [str(name) for name, array in part.data_vars.items() if array.dtype.kind in "biuf"]
    part = _variables_on_grid(part, numeric, axes)
    if "evaluated" not in part.coords:
        nowhere = np.zeros([part.sizes[name] for name in axes], dtype=bool)
        part = part.assign_coords(evaluated=(axes, nowhere))
        derived = dict.fromkeys(numeric, _NOT_MEASURED) | derived
    part, derived = _pair_estimates(part, derived)
    metrics = _metric_names(part, json.loads(attributes.get("metrics", "[]")))
    better = better_of({"metrics": json.dumps(metrics)} | attributes)
    if not keeps_direction:
        better = {name: way for name, way in better.items() if name not in derived}
    runs_along_y = axes == ["y"]
    described = {
        "metrics": metrics,
        "losses": [name for name in json.loads(attributes.get("losses", "[]")) if name in metrics],
        "space": asdict(space),
        "better": better,
        DERIVED: derived,
        _RUNS_ALONG_Y: runs_along_y,
    }
    if runs_along_y:
        part = part.drop_vars("x", errors="ignore").rename(y="x")
    return with_attributes(_ascending(part), described)


def _variables_on_grid(part: xr.Dataset, names: list[str], axes: list[str]) -> xr.Dataset:
    """Those of the named variables that have a value at each point. Raises if there is none."""
    if not set(axes) <= set(part.coords):
        raise JobError("A landscape needs coordinates for x, and for y if it has that dimension.")
    if not all(part.sizes[name] for name in axes):
        raise JobError("This selection holds no point.")
    part = part[[name for name in names if set(axes) <= set(part[name].dims)]]
    if not part.data_vars:
        raise JobError("This is not a landscape: no variable has numbers at each x and y.")
    return part


def _pair_estimates(part: xr.Dataset, derived: dict[str, str]) -> tuple[xr.Dataset, dict[str, str]]:
    """Give each lone estimate its metric, and drop those that no longer estimate theirs.

    It returns the dataset, and `derived` with the remarks for the metrics that were added.
    """
    estimates = [str(name) for name in part.data_vars if str(name).endswith("_estimate")]
    for estimate in estimates:
        metric = estimate.removesuffix("_estimate")
        if metric not in part:
            part[metric] = part[estimate].where(part["evaluated"])
            if estimate in derived:
                derived = derived | {metric: derived[estimate]}
            continue
        only_one_changed = (metric in derived) != (estimate in derived)
        if only_one_changed or ("member" in part.coords and part[estimate].isnull().all()):
            part = part.drop_vars(estimate)
    return part, derived


def _metric_names(part: xr.Dataset, stored_order: list[str]) -> list[str]:
    """The variables that are metrics: first the stored ones in their order, and then the rest."""
    names = [
        str(name)
        for name, array in part.data_vars.items()
        if not str(name).endswith("_estimate") and {"x", "y"}.issuperset(array.dims)
    ]
    return sorted(names, key=[*stored_order, *names].index)


def _ascending(part: xr.Dataset) -> xr.Dataset:
    """The dataset, sorted along each axis that does not ascend already."""
    axes = [name for name in ("x", "y") if name in part.dims]
    return part.sortby([name for name in axes if not part.indexes[name].is_monotonic_increasing])


def axis_renames(dataset: xr.Dataset) -> dict[str, str]:
    """The renaming that gives a column of a plane its y back. Every line is handled as along x."""
    return {"x": "y"} if json.loads(dataset.attrs[_RUNS_ALONG_Y]) else {}


def _space(part: xr.Dataset, axes: list[str]) -> Space:
    """The space of a member: the stored one, a slice of that, or an unknown one."""
    labels = [str(part[name].attrs.get("long_name", name)) for name in axes]
    if "space" not in part.attrs:
        is_isometric = all(part[name].attrs.get("isometric") for name in axes)
        return Space("unknown", labels, [0.0] * len(axes), isometric=is_isometric)
    stored = Space(**json.loads(part.attrs["space"]))
    if len(axes) == len(stored.labels):
        labels = [
            stored_label if label == name else label
            for name, label, stored_label in zip(axes, labels, stored.labels, strict=True)
        ]
        return replace(stored, labels=labels)
    centre = dict(zip("xy", stored.centre, strict=False))
    is_through_centre = all(
        name in part.coords and np.isclose(part[name], at, rtol=0, atol=1e-9)
        for name, at in centre.items()
        if name not in axes
    )
    if not is_through_centre:
        return Space("slice", labels, [np.nan] * len(axes))
    return Space("slice", labels, [centre.get(name, 0.0) for name in axes])


def shortened(labels: Sequence[Label]) -> list[str]:
    """Labels as text. Paths lose their ending and the parts that they share, if still distinct."""
    texts = list(map(str, labels))
    if not all(isinstance(label, str) for label in labels) or len(set(texts)) < 2:
        return texts
    paths = [_CHECKPOINT_ENDING.sub("", text).split("/") for text in texts]
    for end in (0, -1):
        while min(map(len, paths)) > 1 and len({path[end] for path in paths}) == 1:
            for path in paths:
                del path[end]
    short = list(map("/".join, paths))
    return short if len(set(short)) == len(set(texts)) else texts


def grouped(members: Sequence[Member], *over: str) -> dict[str, list[Member]]:
    """Group the members that differ only along the dimensions `over`, under a name to show."""
    dimensions = dict.fromkeys(name for member in members for name in member.labels)
    texts = {name: label_texts(members, name) for name in dimensions if name not in over}
    groups: dict[str, list[Member]] = {}
    for member in members:
        parts = [texts[name][label] for name, label in member.labels.items() if name not in over]
        groups.setdefault(", ".join(parts), []).append(member)
    # A seed that has not begun would hide those that have, and an outdated one would falsify them.
    return {
        name: list(filter(_is_current, group)) or list(filter(_has_begun, group)) or group
        for name, group in groups.items()
    }


def labels_along(members: Sequence[Member], dimension: str) -> list[Label]:
    """The members' different labels along a dimension, in order. None stands for having none."""
    return list(dict.fromkeys(member.labels.get(dimension) for member in members))


def label_counts(members: Sequence[Member]) -> dict[str, int]:
    """How many different labels the members have along each dimension of the first."""
    return {name: len(labels_along(members, name)) for name in members[0].labels}


def label_texts(members: Sequence[Member], dimension: str) -> dict[Label, str]:
    """How each label along a dimension is shown, such as "adam" or "lr = 0.1"."""
    having = [member for member in members if dimension in member.labels]
    labels = list(dict.fromkeys(member.labels[dimension] for member in having))
    prefix = "" if all(isinstance(label, str) for label in labels) else f"{dimension} = "
    return {label: prefix + text for label, text in zip(labels, shortened(labels), strict=True)}


def _is_current(member: Member) -> bool:
    return _has_begun(member) and not is_outdated(member.dataset)


def _has_begun(member: Member) -> bool:
    """Whether a member has any value yet. One that is not of a stored matrix counts as begun."""
    dataset = member.dataset
    if "member" not in dataset.coords:
        return True
    return any(array.notnull().any() for array in dataset.values())
