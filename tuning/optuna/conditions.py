"""Infers what a parameter depends on, from which trials have asked for it. An objective's `if` cannot be seen."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..parameters import Choice, Parameter
from ..space import Params

Conditions = dict[str, list[Any]]
_MAX_PARENT_VALUES = 64


def infer_conditions(
    parents: Mapping[str, Parameter], having: Sequence[Params], lacking: Sequence[Params]
) -> Conditions | None:
    """Conditions on few `parents` that all trials `having` a parameter meet, and none `lacking` it. Or else None."""
    if not lacking:
        return {}
    candidates = {
        parent: _enabling_values(parent, parameter, having, lacking)
        for parent, parameter in parents.items()
        if _can_be_a_parent(parameter) and all(parent in each for each in having)
    }
    candidates = {parent: values for parent, values in candidates.items() if values}
    conditions: Conditions = {}
    while lacking:
        unexplained = {
            parent: [each for each in lacking if each.get(parent) in values] for parent, values in candidates.items()
        }
        # Among equals, a parent with few values is the least likely to fit by chance.
        best = min(candidates, key=lambda parent: (len(unexplained[parent]), parents[parent].count), default=None)
        if best is None or len(unexplained[best]) == len(lacking):
            return None
        conditions[best], lacking = candidates.pop(best), unexplained[best]
    return conditions


def _can_be_a_parent(parameter: Parameter) -> bool:
    return isinstance(parameter, Choice) or (parameter.count or _MAX_PARENT_VALUES + 1) <= _MAX_PARENT_VALUES


def _enabling_values(
    parent: str, parameter: Parameter, having: Sequence[Params], lacking: Sequence[Params]
) -> list[Any]:
    """Of a number, a range. It is open on a side where no trial speaks against that, as for `layers > 2`."""
    seen, count = {each[parent] for each in having}, parameter.count or 0
    if isinstance(parameter, Choice):
        return sorted(seen)
    against = {each[parent] for each in lacking if parent in each}
    is_open_below, is_open_above = (
        all(each >= min(seen) for each in against),
        all(each <= max(seen) for each in against),
    )
    values = (parameter.from_unit((index + 0.5) / count) for index in range(count))
    return [each for each in values if (is_open_below or each >= min(seen)) and (is_open_above or each <= max(seen))]
