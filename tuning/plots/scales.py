"""Where values lie on an axis, and how the axis is labelled."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..parameters import Choice, Float, Int, Parameter, key_of

Side = Literal["x", "y"]
Item = TypeVar("Item")
_MAX_LABELS = 12
_RESOLUTION = 20
MAX_DRAWN = 1e100  # The largest float is a common penalty, and an axis that reaches it overflows.


def drawn(value: float) -> float:
    return min(max(float(value), -MAX_DRAWN), MAX_DRAWN)


def plain(text: str, most: int = 32) -> str:
    """Matplotlib would read the text between two dollar signs as a formula."""
    return (text if len(text) <= most else f"{text[: most - 1]}…").replace("$", r"\$")


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """An even sample, with both ends."""
    return [items[round(index)] for index in np.linspace(0, len(items) - 1, min(most, len(items)))]


def is_log(values: Sequence[float]) -> bool:
    return len(values) > 0 and min(values) > 0 and max(values) > 100 * min(values)


def label_values(axes: Axes, side: Side, name: str, values: Sequence[float]) -> None:
    axes.set(**{f"{side}label": plain(name), f"{side}scale": "log" if is_log(values) else "linear"})


def label_counts(axes: Axes, side: Side, name: str) -> None:
    axes.set(**{f"{side}label": plain(name)})
    getattr(axes, f"{side}axis").set_major_locator(
        MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )


class RangeScale:
    def __init__(self, name: str, parameter: Float, seen: Sequence[Any]) -> None:
        self._name, self._parameter = name, parameter
        self._is_log = parameter.log and all(value > 0 for value in seen)  # An earlier range may have held 0.

    def place(self, value: Any) -> float:
        return drawn(value)

    def grid(self) -> list[tuple[float, Any]]:
        """Places that cover the axis, each with its value."""
        values = map(self._parameter.from_unit, np.linspace(0, 1, _RESOLUTION).tolist())
        return [(self.place(value), value) for value in dict.fromkeys(values)]

    def label(self, axes: Axes, side: Side) -> None:
        axes.set(**{f"{side}label": plain(self._name), f"{side}scale": "log" if self._is_log else "linear"})
        if isinstance(self._parameter, Int) and not self._is_log:
            label_counts(axes, side, self._name)


class ChoiceScale:
    def __init__(self, name: str, parameter: Parameter, seen: Sequence[Any]) -> None:
        self._name = name
        self._listed = parameter.values if isinstance(parameter, Choice) else (parameter.from_unit(0),)
        values = list({key_of(value): value for value in (*self._listed, *seen)}.values())
        self._values = values if type(parameter) is Choice else sorted(values)
        self._places = {key_of(value): index for index, value in enumerate(self._values)}

    def place(self, value: Any) -> float:
        return self._places[key_of(value)]

    def grid(self) -> list[tuple[float, Any]]:
        """Each value has a band of its own, since there is nothing between two choices."""
        values = spread(self._listed, 2 * _RESOLUTION)
        return [(self.place(value) + edge, value) for value in values for edge in (-0.499, 0.499)]

    def label(self, axes: Axes, side: Side) -> None:
        shown = spread(self._values, _MAX_LABELS)
        others = {repr(value) for value in shown if not isinstance(value, str)}  # 'None' needs its quotes beside None.
        labels = [plain(each if isinstance(each, str) and each not in others else repr(each), 14) for each in shown]
        slant = {"rotation": 35, "ha": "right"} if side == "x" and sum(map(len, labels)) > 30 else {}
        getattr(axes, f"{side}axis").set_ticks(list(map(self.place, shown)), labels, **slant)
        axes.set(**{f"{side}label": plain(self._name), f"{side}lim": (-0.5, len(self._values) - 0.5)})


def scale_of(name: str, parameter: Parameter, seen: Sequence[Any]) -> RangeScale | ChoiceScale:
    """`seen` are the trials' values, which may come from an earlier space."""
    if isinstance(parameter, Float) and parameter.count != 1:
        return RangeScale(name, parameter, seen)
    return ChoiceScale(name, parameter, seen)
