"""`save_plot`: a picture in the format that its file's ending names."""

import os
from typing import Any

from landscape_service.analysis.members import Results
from landscape_service.report.figures import figure_of, save
from landscape_service.report.files import PICTURE_ENDINGS, require_ending
from landscape_service.report.film import write_film
from landscape_service.report.options import PlotOptions
from landscape_service.report.page.writing import write_page


def save_plot(datasets: Results, path: str | os.PathLike[str], **options: Any) -> None:
    """Write what `plot` draws as .png, .pdf or .svg, as an interactive .html page, or as a .gif."""
    ending = require_ending(path, PICTURE_ENDINGS)
    plot_options = PlotOptions(**options)
    members = plot_options.members(datasets)
    if ending == ".html":
        write_page(members, path, plot_options)
    elif ending == ".gif":
        write_film(members, path, plot_options)
    else:
        save(figure_of(members, plot_options), path)
