"""What a picture of lines shows: a curve for each model, with a band over its seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from landscape_service.analysis.attributes import losses_of, metrics_of, space_of
from landscape_service.analysis.members import SEED, Member
from landscape_service.analysis.surface import Surface
from landscape_service.core.aliases import Json
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats, Mask
from landscape_service.core.space import Space, describe_curvature, shared_by
from landscape_service.report.options import PlotOptions
from landscape_service.report.style import FEW_POINTS

_MOST_POINTS = 4097
_MOST_COLOURS = 60
_CYCLE_COLOURS = 10  # In matplotlib's default cycle.
_ERRORS = ("_density_error", "_trace_error")  # The endings of standard errors.
_STYLES = ("-", "--", "-.", ":")


@dataclass(frozen=True)
class LossCurve:
    """One metric of one model."""

    label: str
    seeds: list[Surface]
    colour: str
    style: str
    on_right: bool
    """Whether it is an accuracy, drawn against a second axis on the right."""

    @property
    def x(self) -> Floats:
        """Every x at which some seed has a point."""
        return np.unique(np.concatenate([seed.axes[0] for seed in self.seeds]))

    def _aligned(self, rows: Sequence[NDArray[np.generic]], blank: float) -> Floats:
        """A row for each seed over all of `x`. An unfinished seed may have fewer points."""
        x = self.x
        aligned = np.full((len(self.seeds), len(x)), blank, dtype=float)
        for target, row, seed in zip(aligned, rows, self.seeds, strict=True):
            target[np.searchsorted(x, seed.axes[0])] = row
        return aligned

    @property
    def space(self) -> Space:
        return space_of(self.seeds[0].source.dataset)

    @property
    def _lacking(self) -> Mask:
        """For each seed, where it has no value."""
        return self._aligned([seed.missing for seed in self.seeds], True).astype(bool)

    @property
    def missing(self) -> Mask:
        """Where there is no mean. Along a matrix, that takes one member, and else every seed."""
        lacking = self._lacking
        return np.asarray(lacking.all(0) if self.space.kind == "members" else lacking.any(0))

    @property
    def measured(self) -> Mask:
        """Where every seed's value is a measurement."""
        return np.asarray(self._aligned([seed.measured for seed in self.seeds], False).all(0))

    @property
    def _values(self) -> np.ma.MaskedArray:
        """A row for each seed, masked where it takes no part, and NaN where it is not finite."""
        rows = self._aligned([seed.values for seed in self.seeds], np.nan)
        return np.ma.array(
            np.where(np.isfinite(rows), rows, np.nan), mask=self._lacking | self.missing
        )

    @property
    def mean(self) -> Floats:
        values = self._values
        with np.errstate(invalid="ignore"):
            return np.asarray(values.filled(0).sum(0) / values.count(0))

    @property
    def errors(self) -> Floats | None:
        """The standard error of each value, if this is one estimate that states it."""
        (seed, *others), name = self.seeds, f"{self.seeds[0].metric}_error"
        if others or not name.endswith(_ERRORS) or name not in seed.source.dataset:
            return None
        return np.asarray(seed.source.dataset[name].sel(x=seed.axes[0]).values)

    @property
    def band(self) -> tuple[Floats, Floats] | None:
        """The edges of the seeds' range, or else of a standard error to each side, if any."""
        if (errors := self.errors) is not None:
            return self.mean - errors, self.mean + errors
        if len(self.seeds) == 1:
            return None
        values = self._values
        return values.min(0).filled(np.nan), values.max(0).filled(np.nan)

    @property
    def shows_points(self) -> bool:
        """Whether a plain line would pass for more points than there are."""
        is_discrete = self.space.kind in ("members", "ranks")
        return is_discrete or len(self.x) <= FEW_POINTS or bool(self.missing.any())

    @property
    def landmarks(self) -> list[dict[str, Json]]:
        """The landmarks that all its seeds have."""
        spaces = [space_of(seed.source.dataset) for seed in self.seeds]
        return shared_by(spaces).landmarks


def _colours(count: int) -> list[str]:
    """A colour for each model: matplotlib's cycle if it has enough, and else steps of viridis."""
    if count <= _CYCLE_COLOURS:
        return [to_hex(f"C{number}") for number in range(count)]
    steps = matplotlib.colormaps["viridis"](np.linspace(0, 0.95, count))
    return [to_hex(colour) for colour in steps]


def curves_of(
    groups: Mapping[str, Sequence[Member]], options: PlotOptions, most_points: int = _MOST_POINTS
) -> list[LossCurve]:
    """The curves to draw for each model, whose seeds are a group.

    By default they are its losses. A single model shows its accuracies too, on the right.
    """
    if len(groups) > _MOST_COLOURS:
        raise JobError(f"{len(groups):,} lines cannot be told apart. Use `select` or `mean`.")
    is_alone = len(groups) == 1
    curves = []
    for (model, members), colour in zip(groups.items(), _colours(len(groups)), strict=True):
        left, right = _metrics_to_draw(members[0], options.metric, with_accuracies=is_alone)
        is_one_of_a_matrix = not is_alone and "result" not in members[0].labels
        model_name_suffices = len(left) == 1 and (is_one_of_a_matrix or bool(options.labels))
        for metrics, on_right in ((left, False), (right, True)):
            for index, metric in enumerate(metrics):
                if model_name_suffices and not on_right:
                    label = model
                else:
                    label = f"{model}: {metric}" if model else metric
                curve = LossCurve(
                    label=label,
                    seeds=[options.surface(member, metric, most_points) for member in members],
                    colour=to_hex("C1") if on_right else colour,
                    style=_STYLES[index % len(_STYLES)],
                    on_right=on_right,
                )
                curves.append(curve)
    return curves


def _metrics_to_draw(
    member: Member, chosen: str | None, with_accuracies: bool
) -> tuple[list[str], list[str]]:
    """The metrics for the left axis, and those for the right."""
    if chosen:
        return [chosen], []
    metrics = metrics_of(member.dataset)
    left = losses_of(member.dataset) or metrics[:1]
    if not with_accuracies:
        return left, []
    return left, [name for name in metrics if name.endswith("_accuracy") and name not in left]


def left_surfaces(curves: Sequence[LossCurve]) -> list[Surface]:
    """Every seed of the curves that are drawn against the left axis."""
    return [seed for curve in curves if not curve.on_right for seed in curve.seeds]


def x_label(curves: Sequence[LossCurve]) -> str:
    """The label of the axis along which all these curves run."""
    labels = {space_of(seed.source.dataset).labels[0] for curve in curves for seed in curve.seeds}
    return labels.pop() if len(labels) == 1 else "position along each path"


def remark_on(curves: Sequence[LossCurve], options: PlotOptions) -> str:
    """What a reader must know about the curves. What holds for all of them is said once."""
    lines = [*_remarks_on_bands(curves, options), *_remarks_on_reports(curves)]
    remarks = {curve.label: _first_remark(curve) for curve in curves if not curve.on_right}
    distinct = set(remarks.values())
    if len(distinct) == 1:
        lines += [remark for remark in distinct if remark]
    else:
        lines += [f"{label}: {remark}" for label, remark in remarks.items() if remark]
    return "\n".join(lines)


def _remarks_on_bands(curves: Sequence[LossCurve], options: PlotOptions) -> Iterator[str]:
    """What the bands show."""
    counts = sorted({len(curve.seeds) for curve in curves})
    count = " or ".join(map(str, counts))
    if named := [name for name in options.averaged if name != SEED]:
        over = " and ".join(named)
        yield f"The mean over {over} and any seeds (up to {counts[-1]} a point), and their range"
    elif counts != [1]:
        yield f"The mean of {count} seeds, and their range"
    errors = [curve.errors for curve in curves if curve.errors is not None]
    if errors:
        is_exact = not any(np.nan_to_num(each).any() for each in errors)
        yield (
            "Drawn from exact values, with no sampling error"
            if is_exact
            else "With ± one standard error"
        )


def _remarks_on_reports(curves: Sequence[LossCurve]) -> Iterator[str]:
    """Which matrix it is, how densities were smoothed, and the trace of a single report."""
    facts = [space_of(seed.source.dataset).facts for curve in curves for seed in curve.seeds]
    matrices = {curve.label: describe_curvature(curve.space.facts) for curve in curves}
    if len(set(matrices.values())) == 1:
        yield from filter(None, set(matrices.values()))
    else:
        yield from (f"{label}: {matrix}" for label, matrix in matrices.items() if matrix)
    if widths := sorted(each["bandwidth"] for each in facts if "bandwidth" in each):
        extremes = dict.fromkeys([f"{widths[0]:.2g}", f"{widths[-1]:.2g}"])
        yield f"Smoothed by a Gaussian of bandwidth {' to '.join(extremes)}"
    report = facts[0].get("report", {}) if len(facts) == 1 else {}
    for name, trace in report.items():
        error = report.get(f"{name}_error")
        if name.endswith("_trace") and error is not None:
            yield f"The trace is {trace:.4g}" + (f" ± {error:.2g}" if error else "")


def _first_remark(curve: LossCurve) -> str:
    return next((seed.remark for seed in curve.seeds if seed.remark), "")
