"""Findings as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from landscape_service.core.space import BY_DIFFERENCES, describe_alignment

if TYPE_CHECKING:
    from landscape_service.store.store import Status

_MOST_MINIMA = 20


def table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def describe_estimate(estimate: Mapping[str, Any]) -> str:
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
    """Each number beside its check."""
    checks = {}
    for name in values:
        if "_residual_" in name:
            checks[name] = "_eigenvalue_".join(name.rsplit("_residual_", 1)), "residual"
        elif name.endswith("_trace_error"):
            checks[name] = name.removesuffix("_error"), "standard error"
    notes = {
        of: f"{kind} {values[n]:.2g}" for n, (of, kind) in checks.items() if values[n] is not None
    }
    notes |= {
        name: f"{note}: did not converge"
        for name, note in notes.items()
        if values.get(name, 0) is None
    }
    notes |= {name: "a lower bound" for name in values if name.endswith("_sharpness")}
    rows = [
        (name, value, notes.get(name, "")) for name, value in values.items() if name not in checks
    ]
    return table(["metric", "value", ""], rows)


def describe_eigenvalues(values: Sequence[float]) -> str:
    return "Hessian eigenvalues: " + ", ".join(
        f"{v:.6g} along {n}" for n, v in zip("xy", values, strict=False)
    )


def describe_outcome(status: "Status") -> list[str]:
    """What a store has to say beyond its progress."""
    return [
        *map(describe_eigenvalues, filter(None, [status.facts.get("eigenvalues")])),
        *([BY_DIFFERENCES] if status.facts.get("by_differences") else []),
        *map(describe_alignment, status.facts.get("alignment", ())),
        *([describe_point(status.values)] if status.values else []),
        *([describe_estimate(status.estimate)] if status.estimate else []),
    ]


def describe_matrix(status: Mapping[str, Any]) -> str:
    members = status["members"]
    rows = [
        [*member["labels"].values(), member["state"], member.get("evaluated"), member.get("passes")]
        for member in members
    ]
    complete = sum(member["state"] == "complete" for member in members)
    heading = f"{status['state']}: {complete:,} of {len(members):,} members are complete"
    return f"{heading}\n{table([*members[0]['labels'], 'state', 'points', 'passes'], rows)}"


def describe_ensemble(found: Mapping[str, Any]) -> str:
    def scores(entry: Mapping[str, Any]) -> list[str]:
        return [f"{entry['error']:.2%}", f"{entry['nll']:.4f}"]

    header = ["member", "error", "NLL", "so far: error", "NLL", "with the first: error", "NLL"]
    members = [
        [m["name"], *scores(m), *scores(m["so_far"]), *scores(m["with_first"])]
        for m in found["members"]
    ]
    totals = [
        ["ensemble", *scores(found["ensemble"])],
        ["averaged weights", *scores(found["averaged_weights"])],
    ]
    return (
        "On "
        f"data.{found['split']}:\n{table(header, members)}\n\n"
        f"{table(['', 'error', 'NLL'], totals)}\n\n"
        f"Two members disagree on {found['mean_disagreement']:.2%} of the labels, on average."
    )


def describe_findings(findings: Mapping[str, Any]) -> str:
    if "values" in findings:
        return "\n".join(filter(None, [findings["remark"], describe_point(findings["values"])]))
    return _comparison(findings) if "rows" in findings else "\n\n".join(_sections(findings))


def _comparison(findings: Mapping[str, Any]) -> str:
    def cell(figure: Mapping[str, Any] | None) -> str:
        if figure is None or figure["mean"] is None:
            return "-"
        spread = "" if figure["spread"] is None else f" ± {figure['spread']:.2g}"
        return f"{figure['mean']:.5g}{spread}"

    keys = list(dict.fromkeys(key for row in findings["rows"] for key in row["figures"]))
    rows = [
        [
            row["name"],
            row["seeds"],
            *(cell(row["figures"].get(key)) for key in keys),
            row["basis"] + ", unfinished" * row["is_unfinished"],
        ]
        for row in findings["rows"]
    ]
    has_seeds = any(row["seeds"] > 1 for row in findings["rows"])
    subject = "Each metric" if "values" in findings["members"][0] else findings["metric"]
    heading = subject + ": the mean ± the standard deviation over seeds" * has_seeds
    return f"{heading}\n{table(['', 'seeds', *keys, 'values'], rows)}"


def _sections(findings: Mapping[str, Any]) -> Iterator[str]:
    gaps = f"{findings['not_finite']:.2%} of the values are not finite, and are left out"
    opening = [f"{findings['metric']}, from {findings['basis']} values", findings["remark"]]
    yield ". ".join(filter(None, [*opening, gaps if findings["not_finite"] else ""])) + "."
    if not findings["better"]:
        yield (
            "Whether higher or lower is better is not known, so there is no best point and no "
            "barrier. Say which under [better] in the job, and run it again."
        )
    yield _optima(
        findings.get("maxima", findings["minima"]),
        "maxima" in findings,
        findings["basis"] == "derived",
    )
    if findings["better"] != "higher":
        yield _convexity(findings["convex"], findings["chords"])
    if landmarks := findings["landmarks"]:
        yield "At the landmarks:\n" + table(list(landmarks[0]), (m.values() for m in landmarks))
    if best := findings["best"]:
        where = ", ".join(f"{name} = {_cell(best[name])}" for name in "xy" if name in best)
        yield f"The best value is {_cell(best['value'])}, at {where}."
    if eigenvalues := findings.get("eigenvalues"):
        yield describe_eigenvalues(eigenvalues)
    if full := findings.get("curvature"):
        yield (
            "In the full space, which no chord of a slice can test, the loss curves down by over "
            f"{full['threshold']:.0%} of its largest eigenvalue at {full['share_not_convex']:.1%} "
            f"of {full['points']:,} measured points. Below that it counts as convex. "
            f"The largest |smallest / largest| is {full['largest_ratio']:.3g}."
        )
    if centre := findings["centre"]:
        rows = [
            (name, line["at"], line["curvature"] and f"{line['curvature']:.3g}", line["width"])
            for name in "xy"
            if (line := centre.get(name))
        ]
        value = "not known" if centre["value"] is None else _cell(centre["value"])
        heading = f"At the centre the value is {value}. Through the nearest point of the grid:\n"
        yield heading + table(["axis", "at", "curvature", f"width within {centre['rise']:g}"], rows)
    if paths := findings.get("path"):
        names = [name.replace("_", " ") for name in next(iter(paths.values()))]
        statistics = [(metric, *figures.values()) for metric, figures in paths.items()]
        yield "Along the path (the barrier is beyond the worse end):\n" + table(
            ["metric", *names], statistics
        )


def _optima(minima: Sequence[Mapping[str, Any]], are_maxima: bool, is_derived: bool) -> str:
    one, several, beyond = (
        ("maximum", "maxima", "above the pass to a higher")
        if are_maxima
        else ("minimum", "minima", "below the pass to a lower")
    )
    if not minima:
        return f"No {one}: no value is finite."
    keys = [key for key in ("x", "y", "value", "depth") if key in minima[0]]

    def notes(minimum: Mapping[str, Any]) -> str:
        facts = {
            "global" if minimum["global"] else "local": True,
            "on the border": minimum["on_border"],
            "estimated": not (minimum["measured"] or is_derived),
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)

    rows = [[*(minimum[key] for key in keys), notes(minimum)] for minimum in minima[:_MOST_MINIMA]]
    count = f"1 {one}" if len(minima) == 1 else f"{len(minima):,} {several}"
    shown = f", the first {_MOST_MINIMA}" if len(minima) > _MOST_MINIMA else ""
    return f"{count}{shown} (depth is {beyond} one):\n" + table([*keys, ""], rows)


def _convexity(convex: bool | None, chords: Mapping[str, Any]) -> str:
    if convex is None:
        return "There are too few finite points to test convexity."
    if convex:
        return (
            f"This slice is convex: all {chords['tested']:,} chords tested lie on or above it. "
            "That does not prove the loss convex, since other slices may not be."
        )
    worst = chords["worst"]
    start, end = (", ".join(map(_cell, worst[key])) for key in ("from", "to"))
    return (
        f"Not convex: {chords['failed']:,} of {chords['tested']:,} chords "
        f"({chords['share_failed']:.2%}) "
        f"pass below the surface. The worst, from ({start}) to ({end}), does so by "
        f"{worst['excess']:.6g}."
    )
