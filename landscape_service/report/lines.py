"""Pictures of lines: a colour for each model, and a band over its seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.colors import to_hex

from landscape_service.analysis.members import Member
from landscape_service.analysis.surface import Surface, common_name, losses_of, metrics_of, space_of
from landscape_service.core.errors import JobError
from landscape_service.core.grid import Floats
from landscape_service.report.options import PlotOptions
from landscape_service.report.style import Range

_MOST_POINTS = 4097
_MOST_COLOURS = 60
_STYLES = ("-", "--", "-.", ":")


@dataclass(frozen=True)
class LossCurve:
    """One metric of one model."""

    label: str
    seeds: list[Surface]
    colour: str
    style: str
    on_right: bool

    @property
    def x(self) -> Floats:
        return np.unique(np.concatenate([seed.axes[0] for seed in self.seeds]))

    @property
    def values(self) -> Floats:
        """[seeds, points], with NaN for all that is not finite. Unfinished seeds may be coarser."""
        rows = np.full((len(self.seeds), len(x := self.x)), np.nan)
        for row, seed in zip(rows, self.seeds, strict=True):
            row[np.searchsorted(x, seed.axes[0])] = seed.values
        return np.where(np.isfinite(rows), rows, np.nan)

    @property
    def has_holes(self) -> bool:
        return any(seed.missing.any() or len(seed.values) < len(self.x) for seed in self.seeds)


def colours(count: int) -> list[str]:
    if count <= 10:
        return [to_hex(f"C{number}") for number in range(count)]
    return [
        to_hex(colour) for colour in matplotlib.colormaps["viridis"](np.linspace(0, 0.95, count))
    ]


def curves_of(
    groups: Mapping[str, Sequence[Member]], look: PlotOptions, most: int = _MOST_POINTS
) -> list[LossCurve]:
    """A single model shows its accuracies too, on the right."""
    if len(groups) > _MOST_COLOURS:
        raise JobError(f"{len(groups):,} lines cannot be told apart. Use `select` or `mean`.")
    curves = []
    for (group, members), colour in zip(groups.items(), colours(len(groups)), strict=True):
        dataset = members[0].dataset
        left = [look.metric] if look.metric else losses_of(dataset) or metrics_of(dataset)[:1]
        right = [
            name for name in metrics_of(dataset) if name.endswith("_accuracy") and name not in left
        ]
        for on_right, names in enumerate((left, [] if look.metric or len(groups) > 1 else right)):
            for index, name in enumerate(names):
                is_plain = len(left) == 1 and len(groups) > 1 and "result" not in members[0].labels
                label = (
                    group
                    if is_plain or (look.labels and len(left) == 1 and not on_right)
                    else f"{group}: {name}"
                    if group
                    else name
                )
                seeds = [look.surface(member, name, most) for member in members]
                curves.append(
                    LossCurve(
                        label,
                        seeds,
                        to_hex("C1") if on_right else colour,
                        _STYLES[index % 4],
                        bool(on_right),
                    )
                )
    return curves


def remark_on(curves: Sequence[LossCurve]) -> str:
    counts = sorted({len(curve.seeds) for curve in curves})
    remarks = [f"The mean of {' or '.join(map(str, counts))} seeds, and their range"] * (
        counts != [1]
    )
    own = {
        c.label: next((s.remark for s in c.seeds if s.remark), "") for c in curves if not c.on_right
    }
    is_common = len(set(own.values())) == 1
    remarks += dict.fromkeys(
        text if is_common else f"{label}: {text}" for label, text in own.items() if text
    )
    return "\n".join(remarks)


def draw_lines(
    axes: Any, curves: Sequence[LossCurve], look: PlotOptions, shown: Range | None
) -> tuple[dict[str, Any], str]:
    """Returns the legend's entries, and what a reader must know."""
    left = [seed for curve in curves if not curve.on_right for seed in curve.seeds]
    right = axes.twinx() if any(curve.on_right for curve in curves) else None
    entries = {c.label: _draw(right if c.on_right else axes, c, look.show_measured) for c in curves}
    if any((~np.isfinite(line.values) & ~line.missing).any() for line in left):
        entries["NaN or infinite"] = _mark_gaps(axes, left)
    shown = shown or look.range(left)
    limits = zip(shown.around(0.04), (look.vmin, look.vmax), strict=True)
    axes.set_ylim(*(auto if given is None else given for auto, given in limits))
    if shown.log:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.set_ylabel(look.ylabel or look.quantity(common_name(left)), parse_math=False)
    for value in look.guides:
        axes.axhline(value, color="grey", linewidth=0.8, linestyle="--")
    low, high = axes.get_ylim()
    axes.set_ylim(
        min([low, *(0.95 * v for v in look.guides)]), max([high, *(1.05 * v for v in look.guides)])
    )
    if ticks := space_of(left[0].source.dataset).facts.get("ticks"):
        axes.set_xticks(range(len(ticks)), ticks, parse_math=False, rotation=30, ha="right")
    axes.grid(alpha=0.25)
    if right:
        right.set_ylabel(look.quantity("accuracy"))
    for landmark in space_of(left[0].source.dataset).landmarks if look.marks else ():
        axes.axvline(landmark["x"], color="grey", linewidth=0.6, linestyle=":")
    return entries, remark_on(curves)


def _draw(axes: Any, curve: LossCurve, show_measured: bool) -> Any:
    x, values = curve.x, curve.values
    dots = (
        {"marker": ".", "markersize": 4}
        if curve.has_holes
        or len(x) < 3
        or space_of(curve.seeds[0].source.dataset).kind == "members"
        else {}
    )
    line = axes.plot(x, values.mean(0), color=curve.colour, linestyle=curve.style, **dots)[0]
    if len(values) > 1:
        axes.fill_between(
            x, values.min(0), values.max(0), color=curve.colour, alpha=0.2, linewidth=0
        )
    for seed in curve.seeds if show_measured else ():
        if seed.source.basis != "derived":
            at = np.flatnonzero(seed.source.dataset["evaluated"].values)
            where = seed.source.dataset["x"].values[at]
            axes.plot(
                where,
                np.interp(where, seed.axes[0], seed.values),
                "k.",
                markersize=2,
                rasterized=True,
            )
    return line


def _mark_gaps(axes: Any, lines: Sequence[Surface]) -> Any:
    x = np.concatenate([line.axes[0][~np.isfinite(line.values) & ~line.missing] for line in lines])
    return axes.plot(
        x, np.full(len(x), 0.98), "x", color="#d6336c", transform=axes.get_xaxis_transform()
    )[0]
