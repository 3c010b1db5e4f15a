"""Reads back what a matplotlib figure shows."""

from matplotlib.text import Text


def texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def colour_bar(figure):
    return next(c.colorbar for axes in figure.axes for c in axes.collections if c.colorbar)
