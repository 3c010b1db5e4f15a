"""Findings as text.

The text of `analyze` is one paragraph for each function in `_SECTIONS`, at the end of this file.
To show a new finding of `analysis/findings.py`, write such a function and list it there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from landscape_service.core.aliases import Json
from landscape_service.core.errors import listed
from landscape_service.core.space import BY_DIFFERENCES, describe_alignment, describe_curvature

if TYPE_CHECKING:
    from landscape_service.store.store import Status

_MOST_MINIMA = 20

Findings = Mapping[str, Json]
"""What `analyze` returns."""


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """An indented table with left-aligned columns."""
    cells = [list(header)]
    cells += [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(f"  {line}" for line in lines)


def _cell(value: object) -> str:
    """A value as text: a float to six digits, and None as a dash."""
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def describe_estimate(estimate: Mapping[str, Json]) -> str:
    """What a refined sweep's estimate cost, and the errors that its audit found."""
    if not estimate["audit"]:
        return "Every point is measured, so the estimate is exact."
    rows = [(metric, errors["max"], errors["p99"]) for metric, errors in estimate["audit"].items()]
    cost = f" in {estimate['passes']:,.0f} passes over the data" if "passes" in estimate else ""
    return (
        f"Estimated{cost}, with {estimate['share_measured']:.2%} of the points measured, at "
        f"tolerance {estimate['tolerance']:g}. "
        f"Error at {estimate['audit_points']} audited points:\n"
    ) + table(["metric", "largest", "99th percentile"], rows)


def describe_point(values: Mapping[str, float | None]) -> str:
    """A table of the metrics at one point."""
    return table(["metric", "value", ""], point_rows(values))


def point_rows(values: Mapping[str, float | None]) -> list[tuple[str, float | None, str]]:
    """Each metric's name, value and note. A residual or an error is a note beside its metric."""
    notes = {}
    checks = set()
    for name, value in values.items():
        if "_residual_" in name:
            checked = "_eigenvalue_".join(name.rsplit("_residual_", 1))
            kind = "residual"
        elif name.endswith("_trace_error") or "_trace_error@" in name:
            checked = name.replace("_trace_error", "_trace", 1)
            kind = "standard error"
        else:
            continue
        checks.add(name)
        if value is not None:
            notes[checked] = f"{kind} {value:.2g}"
            if checked in values and values[checked] is None:
                notes[checked] += ": did not converge"
    notes |= {name: "a lower bound" for name in values if name.endswith("_sharpness")}
    return [
        (name, value, notes.get(name, "")) for name, value in values.items() if name not in checks
    ]


def describe_eigenvalues(values: Sequence[float]) -> str:
    """The eigenvalue along each axis of a `hessian` space."""
    parts = [f"{value:.6g} along {axis}" for axis, value in zip("xy", values, strict=False)]
    return "Hessian eigenvalues: " + ", ".join(parts)


def describe_search(search: Mapping[str, Json]) -> str:
    """The best mix's coefficients, and how it does on each split beside the baselines."""
    mixes = search["mixes"]
    scores = table(
        ["", *mixes[0]["values"]], [[mix["name"], *mix["values"].values()] for mix in mixes]
    )
    return (
        f"The best mix by {search['metric']}, found by {search['method']} "
        f"in {search['passes']} passes:\n"
        f"{table(['fine-tune', 'coefficient'], search['coefficients'].items())}\n\n{scores}"
    )


def describe_outcome(status: "Status") -> list[str]:
    """What a store has to say beyond its progress."""
    paragraphs = [
        f"Reused: {each['points']:,} points of {each['store']}"
        + (
            ""
            if set(each["columns"]) == set(status.metrics)
            else f", for {listed(each['columns'], 4)}"
        )
        for each in status.reused
    ]
    if eigenvalues := status.facts.get("eigenvalues"):
        paragraphs.append(describe_eigenvalues(eigenvalues))
    if matrix := describe_curvature(status.facts):
        paragraphs.append(f"{matrix}.")
    if search := status.facts.get("search"):
        paragraphs.append(describe_search(search))
    if status.facts.get("by_differences"):
        paragraphs.append(BY_DIFFERENCES)
    paragraphs += map(describe_alignment, status.facts.get("alignment", ()))
    if status.values:
        paragraphs.append(describe_point(status.values))
    if status.estimate:
        paragraphs.append(describe_estimate(status.estimate))
    return paragraphs


def describe_ensemble(found: Mapping[str, Json]) -> str:
    """The scores that `ensemble` returns: each member's, and those of all together."""

    def scores(entry: Mapping[str, float]) -> list[str]:
        return [f"{entry['error']:.2%}", f"{entry['nll']:.4f}"]

    header = ["member", "error", "NLL", "so far: error", "NLL", "with the first: error", "NLL"]
    members = [
        [member["name"], *scores(member), *scores(member["so_far"]), *scores(member["with_first"])]
        for member in found["members"]
    ]
    totals = [
        ["ensemble", *scores(found["ensemble"])],
        ["averaged weights", *scores(found["averaged_weights"])],
    ]
    return (
        f"On data.{found['split']}:\n{table(header, members)}\n\n"
        f"{table(['', 'error', 'NLL'], totals)}\n\n"
        f"Two members disagree on {found['mean_disagreement']:.2%} of the labels, on average."
    )


def describe_findings(findings: Findings) -> str:
    """The text of `analyze`: for a result with no grid, for a matrix, or for a line or a plane."""
    if "values" in findings:
        rows = [[name, *each.values()] for name, each in findings.get("layers", {}).items()]
        layers = "\n" + table(["layer", "trace", "standard error"], rows) if rows else ""
        return "\n".join(
            filter(None, [findings["remark"], describe_point(findings["values"]), layers])
        )
    if "rows" in findings:
        return _comparison(findings)
    paragraphs = [section(findings) for section in _SECTIONS]
    return "\n\n".join(filter(None, paragraphs))


def _comparison(findings: Findings) -> str:
    """The table of a matrix, with a row for each model and a column for each figure."""
    models = findings["rows"]
    keys = list(dict.fromkeys(key for model in models for key in model["figures"]))
    rows = []
    for model in models:
        figures = [_mean_and_spread(model["figures"].get(key)) for key in keys]
        basis = model["basis"]
        if model["is_unfinished"]:
            basis += ", unfinished"
        if model["is_outdated"]:
            basis += ", outdated"
        rows.append([model["name"], model["seeds"], *figures, basis])
    heading = "Each metric" if "values" in findings["members"][0] else findings["metric"]
    if any(model["seeds"] > 1 for model in models):
        heading += ": the mean ± the standard deviation over seeds"
    return f"{heading}\n{table(['', 'seeds', *keys, 'values'], rows)}"


def _mean_and_spread(figure: Mapping[str, float | None] | None) -> str:
    if figure is None or figure["mean"] is None:
        return "-"
    spread = "" if figure["spread"] is None else f" ± {figure['spread']:.2g}"
    return f"{figure['mean']:.5g}{spread}"


def _opening_section(findings: Findings) -> str:
    """Which metric this is, and what a reader must know about its values."""
    sentences = [f"{findings['metric']}, from {findings['basis']} values"]
    if findings["remark"]:
        sentences.append(findings["remark"])
    if share := findings["not_finite"]:
        sentences.append(f"{share:.2%} of the values are not finite, and are left out")
    return ". ".join(sentences) + "."


def _unknown_direction_section(findings: Findings) -> str:
    """What is missing when it is not known which way the metric improves."""
    if findings["better"]:
        return ""
    return (
        "Whether higher or lower is better is not known, so there is no best point and no "
        "barrier. Say which under [better] in the job, and run it again."
    )


def _optima_section(findings: Findings) -> str:
    """A table of the best minima, or of the maxima where higher is better."""
    if "maxima" in findings:
        singular, plural, depth_is = "maximum", "maxima", "above the pass to a higher"
    else:
        singular, plural, depth_is = "minimum", "minima", "below the pass to a lower"
    optima = findings[plural]
    if not optima:
        return f"No {singular}: no value is finite."
    keys = [key for key in ("x", "y", "value", "depth") if key in optima[0]]
    rows = [
        [*(optimum[key] for key in keys), _notes_on(optimum, findings["basis"])]
        for optimum in optima[:_MOST_MINIMA]
    ]
    count = f"1 {singular}" if len(optima) == 1 else f"{len(optima):,} {plural}"
    if len(optima) > _MOST_MINIMA:
        count += f", the first {_MOST_MINIMA}"
    return f"{count} (depth is {depth_is} one):\n" + table([*keys, ""], rows)


def _notes_on(optimum: Mapping[str, Json], basis: str) -> str:
    """The last column of an optimum's row, such as "local, on the border"."""
    notes = ["global" if optimum["global"] else "local"]
    if optimum["on_border"]:
        notes.append("on the border")
    if not optimum["measured"] and basis != "derived":
        notes.append("estimated")
    return ", ".join(notes)


def _chords_section(findings: Findings) -> str:
    """Whether the slice is convex. A score is not tested."""
    if findings["better"] == "higher":
        return ""
    if findings["convex"] is None:
        return "There are too few finite points to test convexity."
    chords = findings["chords"]
    if findings["convex"]:
        return (
            f"This slice is convex: all {chords['tested']:,} chords tested lie on or above it. "
            "That does not prove the loss convex, since other slices may not be."
        )
    worst = chords["worst"]
    start = ", ".join(map(_cell, worst["from"]))
    end = ", ".join(map(_cell, worst["to"]))
    return (
        f"Not convex: {chords['failed']:,} of {chords['tested']:,} chords "
        f"({chords['share_failed']:.2%}) "
        f"pass below the surface. The worst, from ({start}) to ({end}), does so by "
        f"{worst['excess']:.6g}."
    )


def _landmarks_section(findings: Findings) -> str:
    """A table of the value at each checkpoint."""
    landmarks = findings["landmarks"]
    if not landmarks:
        return ""
    rows = [landmark.values() for landmark in landmarks]
    return "At the landmarks:\n" + table(list(landmarks[0]), rows)


def _best_section(findings: Findings) -> str:
    """The best value, and where it lies."""
    best = findings["best"]
    if not best:
        return ""
    where = ", ".join(f"{axis} = {_cell(best[axis])}" for axis in "xy" if axis in best)
    return f"The best value is {_cell(best['value'])}, at {where}."


def _search_section(findings: Findings) -> str:
    """What the search of a merge found, and the coefficients of any better point of the grid."""
    if not (search := findings.get("search")):
        return ""
    at_best = search["coefficients_at_best"]
    if not at_best or all(
        abs(at_best[n] - value) < 1e-6 for n, value in search["coefficients"].items()
    ):
        return describe_search(search)
    coefficients = ", ".join(f"{name} {value:.4g}" for name, value in at_best.items())
    return (
        f"{describe_search(search)}\n\nThe grid's best point has the coefficients: {coefficients}."
    )


def _eigenvalues_section(findings: Findings) -> str:
    eigenvalues = findings.get("eigenvalues")
    return describe_eigenvalues(eigenvalues) if eigenvalues else ""


def _full_convexity_section(findings: Findings) -> str:
    """What a map of the Hessian's eigenvalues says of convexity."""
    full = findings.get("curvature")
    if not full:
        return ""
    return (
        "In the full space, which no chord of a slice can test, the loss curves down by over "
        f"{full['threshold']:.0%} of its largest eigenvalue at {full['share_not_convex']:.1%} "
        f"of {full['points']:,} measured points. Below that it counts as convex. "
        f"The largest |smallest / largest| is {full['largest_ratio']:.3g}."
    )


def _centre_section(findings: Findings) -> str:
    """The value at the model's own weights, and a table of the basin along each axis."""
    centre = findings["centre"]
    if not centre:
        return ""
    rows = []
    for axis in "xy":
        if basin := centre.get(axis):
            curvature = None if basin["curvature"] is None else f"{basin['curvature']:.3g}"
            rows.append((axis, basin["at"], curvature, basin["width"]))
    value = "not known" if centre["value"] is None else _cell(centre["value"])
    heading = f"At the centre the value is {value}. Through the nearest point of the grid:\n"
    return heading + table(["axis", "at", "curvature", f"width within {centre['rise']:g}"], rows)


def _path_section(findings: Findings) -> str:
    """A table of each metric's statistics along a line."""
    paths = findings.get("path")
    if not paths:
        return ""
    first = next(iter(paths.values()))
    header = ["metric", *(name.replace("_", " ") for name in first)]
    rows = [(metric, *statistics.values()) for metric, statistics in paths.items()]
    return "Along the path (the barrier is beyond the worse end):\n" + table(header, rows)


_SECTIONS: tuple[Callable[[Findings], str], ...] = (
    _opening_section,
    _unknown_direction_section,
    _optima_section,
    _chords_section,
    _landmarks_section,
    _best_section,
    _search_section,
    _eigenvalues_section,
    _full_convexity_section,
    _centre_section,
    _path_section,
)
"""The paragraphs for a line or a plane, in order. Each returns "" if it has nothing to say."""
