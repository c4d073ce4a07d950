"""Lays the plots out in one figure."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.figure import Figure

from . import panels
from .view import View

_COLUMNS = 3
_INCHES = 4.2, 3.1  # Of one plot.
_MAX_SLICES, _MAX_CONTOURED = 9, 3  # Parameters, unless the user names them.

# For each kind: its title, what draws one plot, and the further arguments of each of its plots.
_KINDS: dict[str, tuple[str, Callable[..., str | None], Callable[[View], Any]]] = {
    "history": ("History", panels.history, lambda view: [()]),
    "curves": ("Learning curves", panels.curves, lambda view: [()]),
    "importances": ("Importances", panels.importances, lambda view: [()]),
    "pareto": ("Pareto front", panels.pareto, lambda view: zip(n for n in view.spec.objectives if n != view.objective)),
    "slices": ("Slice", panels.slice_, lambda view: zip(view.chosen(_MAX_SLICES))),
    "contours": ("Contours", panels.contour, lambda view: itertools.combinations(view.chosen(_MAX_CONTOURED), 2)),
}


class StudyFigure(Figure):
    """It is not registered with pyplot, which would keep it alive and show it in a notebook a second time."""

    def _repr_png_(self) -> bytes:
        """A notebook knows how to show a plain figure only once pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()

    def show(self, warn: bool = True) -> None:
        """In a window, or in the middle of a notebook's cell."""
        from matplotlib import pyplot

        pyplot.figure(FigureClass=lambda **_: self)
        pyplot.show()


def compose(views: Sequence[View], kinds: Sequence[str]) -> StudyFigure:
    plots = [(view, kind, names) for view in views for kind in kinds for names in _KINDS[kind][2](view)]
    order = [view.objective for view in views]
    # Two objectives have one front, whichever is on the upright axis.
    plots = [
        (v, kind, names) for v, kind, names in plots if kind != "pareto" or names[0] not in order[: views.index(v)]
    ]
    columns = min(len(plots), _COLUMNS)
    rows = math.ceil(len(plots) / columns)
    zoom = 1.5 if len(plots) == 1 else 1
    figure = StudyFigure(figsize=(zoom * _INCHES[0] * columns, zoom * _INCHES[1] * rows), layout="constrained")
    entries: dict[str, Any] = {}
    for index, (view, kind, names) in enumerate(plots, start=1):
        title, draw, _ = _KINDS[kind]
        axes = figure.add_subplot(rows, columns, index, label=kind)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        if why := draw(axes, view, *names):
            axes.text(0.5, 0.5, textwrap.fill(why, 36), ha="center", va="center", color="grey")
            axes.set(xticks=[], yticks=[])
        for handle, label in zip(*axes.get_legend_handles_labels()):
            entries.setdefault(label, handle)
    if entries:
        most = 4 if columns == 1 else 7
        figure.legend(
            entries.values(), entries, loc="outside upper center", ncols=most, frameon=False, fontsize="small"
        )
    return figure
