"""Optuna's distributions as parameters. A categorical value may be any object, so the search sees its index."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from ..parameters import Choice, Float, Int, Parameter
from ..space import Params


def to_parameter(distributions: Sequence[BaseDistribution]) -> Parameter:
    """One that covers them all, of the kind of the last."""
    last = distributions[-1]
    if isinstance(last, CategoricalDistribution):
        return Choice(values=range(len(last.choices)))
    alike = [each for each in distributions if type(each) is type(last) and each.log == last.log]
    low, high = min(each.low for each in alike), max(each.high for each in alike)
    step = last.step if all((each.low, each.step) == (low, last.step) for each in alike) else None
    if isinstance(last, IntDistribution):
        return Int(low, high, last.log, None if step == 1 else step)
    return Float(low, high, last.log, step)


def encode(values: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]) -> Params:
    """Leaves out what has no distribution, or no place in it, as in a trial that was copied from another study."""
    params = {}
    for name in filter(distributions.__contains__, values):
        with contextlib.suppress(ValueError):
            number = distributions[name].to_internal_repr(values[name])
            params[name] = int(number) if isinstance(distributions[name], IntDistribution) else number
    return params


def fit_into(number: float, distribution: BaseDistribution) -> float | None:
    """The distribution's nearest value, or None if the number is out of its range."""
    if isinstance(distribution, CategoricalDistribution):
        return number if number < len(distribution.choices) else None
    if not distribution.low <= number <= distribution.high:
        return None
    parameter = to_parameter([distribution])
    return parameter.from_unit(parameter.to_unit(number) or 0) if distribution.step else number
