"""Pictures of lines: a colour for each model, and a band over its seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

from landscape_service.analysis.members import Member
from landscape_service.analysis.surface import Surface, common_name, losses_of, metrics_of, space_of
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.report.options import PlotOptions
from landscape_service.report.style import NOT_FINITE_COLOUR, Range

_MOST_POINTS = 4097
_MOST_COLOURS = 60
_CYCLE_COLOURS = 10  # In matplotlib's default cycle.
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

    @property
    def values(self) -> Floats:
        """A row of values for each seed, with NaN for all that is not finite.

        An unfinished seed may be coarser than the others, and has NaN between its points.
        """
        x = self.x
        rows = np.full((len(self.seeds), len(x)), np.nan)
        for row, seed in zip(rows, self.seeds, strict=True):
            row[np.searchsorted(x, seed.axes[0])] = seed.values
        return np.where(np.isfinite(rows), rows, np.nan)

    @property
    def has_holes(self) -> bool:
        """Whether some seed lacks some point."""
        return any(seed.missing.any() or len(seed.values) < len(self.x) for seed in self.seeds)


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


def remark_on(curves: Sequence[LossCurve]) -> str:
    """What a reader must know about the curves. What holds for all of them is said once."""
    lines = []
    seed_counts = sorted({len(curve.seeds) for curve in curves})
    if seed_counts != [1]:
        lines.append(f"The mean of {' or '.join(map(str, seed_counts))} seeds, and their range")
    remarks = {curve.label: _first_remark(curve) for curve in curves if not curve.on_right}
    distinct = set(remarks.values())
    if len(distinct) == 1:
        lines += [remark for remark in distinct if remark]
    else:
        lines += [f"{label}: {remark}" for label, remark in remarks.items() if remark]
    return "\n".join(lines)


def _first_remark(curve: LossCurve) -> str:
    return next((seed.remark for seed in curve.seeds if seed.remark), "")


def draw_lines(
    axes: Axes, curves: Sequence[LossCurve], options: PlotOptions, value_range: Range | None
) -> dict[str, Artist]:
    """Draw the curves with their y axes, guides and landmarks, and return the legend's entries."""
    left = left_surfaces(curves)
    right_axes = axes.twinx() if any(curve.on_right for curve in curves) else None
    entries: dict[str, Artist] = {}
    for curve in curves:
        target = right_axes if right_axes and curve.on_right else axes
        entries[curve.label] = _draw_curve(target, curve)
        if options.show_measured:
            _draw_measured_points(target, curve)
    if any(line.not_finite.any() for line in left):
        entries["NaN or infinite"] = _mark_not_finite(axes, left)
    _scale_y_axis(axes, value_range or options.range(left), options)
    axes.set_ylabel(options.ylabel or options.quantity(common_name(left)), parse_math=False)
    _draw_guides(axes, options.guides)
    space = space_of(left[0].source.dataset)
    if ticks := space.facts.get("ticks"):
        axes.set_xticks(range(len(ticks)), ticks, parse_math=False, rotation=30, ha="right")
    axes.grid(alpha=0.25)
    if right_axes:
        right_axes.set_ylabel(options.quantity("accuracy"))
    if options.marks:
        for landmark in space.landmarks:
            axes.axvline(landmark["x"], color="grey", linewidth=0.6, linestyle=":")
    return entries


def _scale_y_axis(axes: Axes, value_range: Range, options: PlotOptions) -> None:
    """Set the scale and the limits, with a margin where the user gave no limit."""
    low, high = value_range.around(0.04)
    axes.set_ylim(
        low if options.vmin is None else options.vmin,
        high if options.vmax is None else options.vmax,
    )
    if value_range.log:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))


def _draw_guides(axes: Axes, guides: Sequence[float]) -> None:
    """Draw a level line at each value, and widen the limits to show them."""
    for value in guides:
        axes.axhline(value, color="grey", linewidth=0.8, linestyle="--")
    low, high = axes.get_ylim()
    for value in guides:
        low = min(low, 0.95 * value)
        high = max(high, 1.05 * value)
    axes.set_ylim(low, high)


def _draw_curve(axes: Axes, curve: LossCurve) -> Line2D:
    """Draw the mean over the seeds and a band for their range, and return the mean's line."""
    x, values = curve.x, curve.values
    (line,) = axes.plot(x, values.mean(0), color=curve.colour, linestyle=curve.style)
    joins_members = space_of(curve.seeds[0].source.dataset).kind == "members"
    if curve.has_holes or len(x) < 3 or joins_members:
        line.set(marker=".", markersize=4)
    if len(values) > 1:
        axes.fill_between(
            x, values.min(0), values.max(0), color=curve.colour, alpha=0.2, linewidth=0
        )
    return line


def _draw_measured_points(axes: Axes, curve: LossCurve) -> None:
    for seed in curve.seeds:
        if seed.source.basis == "derived":
            continue
        dataset = seed.source.dataset
        x = dataset["x"].values[dataset["evaluated"].values.nonzero()]
        values = np.interp(x, seed.axes[0], seed.values)
        axes.plot(x, values, "k.", markersize=2, rasterized=True)


def _mark_not_finite(axes: Axes, lines: Sequence[Surface]) -> Line2D:
    """Put a cross at the top edge wherever a value is NaN or infinite."""
    x = np.concatenate([line.axes[0][line.not_finite] for line in lines])
    near_top = np.full(len(x), 0.98)
    (crosses,) = axes.plot(
        x, near_top, "x", color=NOT_FINITE_COLOUR, transform=axes.get_xaxis_transform()
    )
    return crosses
