"""What a user can choose about a picture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import matplotlib
import numpy as np

from landscape_service.analysis.attributes import space_of
from landscape_service.analysis.members import SEED, Member, Results, grouped, members_of
from landscape_service.analysis.points import as_lines
from landscape_service.analysis.surface import Surface, above_centre, source_of, surface_of
from landscape_service.core.aliases import Label
from landscape_service.core.errors import JobError, suggest
from landscape_service.report.style import Range, Scale, choose_range

Kind = Literal["contour", "heatmap", "surface"]
Guide = float | tuple[float, str]
"""A value at which to draw a level line, alone or with its label."""

_MOST_LEVELS = 500
_MOST_INCHES = 50
_LEAST_DENSITY = 1e-8  # Of its peak: where the axis of a spectral density ends.


@dataclass(frozen=True)
class PlotOptions:
    """The options of `plot` and `save_plot`.

    - `metric`: by default the loss. `relative` subtracts its value at the centre.
    - `select`: a label for each of some dimensions. `mean`: dimensions to average. `along`: the
      dimension that a film runs through, or the x axis of results that have no grid.
    - `kind`, `levels`, `cmap`, `columns`: for planes.
    - `scale`, `vmin`, `vmax`: of the values.
    - `title`, `xlabel`, `ylabel`, `labels`: texts. There is one label for each panel or colour.
    - `size`: the figure's width and height in inches.
    - `guides`: values at which to draw a level line, or a dict of them by their labels.
    - `marks`: checkpoints, paths and minima. `show_measured` dots the measured points, and
      `measured_only` leaves the others blank instead of using an estimate or a coarser level.
    """

    kind: Kind = "contour"
    metric: str | None = None
    relative: bool = False
    select: Mapping[str, Label] = field(default_factory=dict)
    mean: Sequence[str] | str = ()
    along: str | None = None
    scale: Scale = "auto"
    vmin: float | None = None
    vmax: float | None = None
    levels: int = 20
    cmap: str = "viridis"
    columns: int | None = None
    title: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    labels: Sequence[str] = ()
    size: tuple[float, float] | None = None
    guides: Sequence[Guide] | Mapping[str, float] = ()
    marks: bool = True
    show_measured: bool = False
    measured_only: bool = False

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise JobError(f"There is no kind '{self.kind}'. {suggest(self.kind, get_args(Kind))}")
        if self.cmap not in matplotlib.colormaps:
            raise JobError(
                f"There is no colour map '{self.cmap}'. {suggest(self.cmap, matplotlib.colormaps)}"
            )
        levels_fit = 2 <= self.levels <= _MOST_LEVELS
        size_fits = all(1 <= side <= _MOST_INCHES for side in self.size or ())
        columns_fit = self.columns is None or self.columns > 0
        if not (levels_fit and size_fits and columns_fit):
            raise JobError(
                f"levels runs from 2 to {_MOST_LEVELS}, size from 1 to {_MOST_INCHES} inches, and "
                "columns from 1."
            )
        if not all(math.isfinite(value) for value, _ in self.labelled_guides()):
            raise JobError("A guide must be a finite number.")

    def labelled_guides(self) -> list[tuple[float, str]]:
        """Each guide's value and its label, which may be empty."""
        if isinstance(self.guides, Mapping):
            return [(float(value), label) for label, value in self.guides.items()]
        return [guide if isinstance(guide, tuple) else (float(guide), "") for guide in self.guides]

    @property
    def averaged(self) -> list[str]:
        """The dimensions over which a line is a mean, with a band."""
        named = [self.mean] if isinstance(self.mean, str) else self.mean
        return list(dict.fromkeys([*named, SEED]))

    def members(self, results: Results) -> list[Member]:
        """The landscapes to draw. Results with no grid become lines.

        Planes are averaged here, and lines as they are drawn, so that a band covers them all.
        """
        means = members_of(results, self.select, self.mean)
        have_grid = {"x" in member.dataset.dims for member in means}
        if len(have_grid) > 1:
            raise JobError(
                "A result with no grid, such as a report of curvature, cannot share a picture "
                "with a plane or a line. Plot it by itself."
            )
        if not self.mean or any("y" in member.dataset.dims for member in means):
            members = means
        else:
            members = members_of(results, self.select)
        if have_grid.pop():
            return members
        return as_lines(members, self.metric, self.along, self.averaged)

    def line_groups(self, members: Sequence[Member]) -> dict[str, list[Member]]:
        """The members that each line is the mean of, by its label."""
        return self.groups(members, *self.averaged)

    def groups(self, members: Sequence[Member], *over: str) -> dict[str, list[Member]]:
        """The members of each panel or colour, by its label. They differ only along `over`."""
        groups = grouped(members, *over)
        if self.labels and len(set(self.labels)) != len(groups):
            raise JobError(f"Give {len(groups)} different labels, for: {'; '.join(groups)}.")
        return dict(zip(self.labels or groups, groups.values(), strict=True))

    def surface(self, member: Member, metric: str | None, most_side: int) -> Surface:
        """The values to draw for one member, at up to `most_side` points an axis."""
        surface = surface_of(source_of(member.dataset, metric, self.measured_only), most_side)
        return above_centre(surface) if self.relative else surface

    def range(self, surfaces: Sequence[Surface]) -> Range:
        """The one range and scale on which all these surfaces are drawn."""
        first = surfaces[0]
        if first.metric.endswith("_density") and self.scale != "linear":
            # It spans many decades, and its few largest eigenvalues are what matters.
            peak = max(surface.finite.max(initial=0) for surface in surfaces)
            low = self.vmin or peak * _LEAST_DENSITY
            return Range(low, self.vmax or peak, log=True, clipped=(False, False))
        if space_of(first.source.dataset).kind == "layers" and self.scale != "log":
            return self._range_of_bars(surfaces)
        is_score = first.source.better == "higher" or "accuracy" in first.metric
        scale = "linear" if is_score and self.scale == "auto" else self.scale
        return choose_range([surface.finite for surface in surfaces], scale, self.vmin, self.vmax)

    def _range_of_bars(self, surfaces: Sequence[Surface]) -> Range:
        """The range that holds zero and every bar, with its error."""
        ends = [np.zeros(1)]
        for surface in surfaces:
            error = np.asarray(surface.source.dataset.get(f"{surface.metric}_error", 0))
            ends += [surface.values - error, surface.values + error]
        extremes = [np.nanmin(np.concatenate(ends)), np.nanmax(np.concatenate(ends))]
        return choose_range([np.array(extremes)], "linear", self.vmin, self.vmax)

    def quantity(self, name: str) -> str:
        """The label of the axis or the colour bar that shows the metric `name`."""
        return f"{name} above the centre's" if self.relative else name
