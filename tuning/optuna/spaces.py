"""The space in which the rest of a define-by-run trial is searched."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from ..parameters import Choice, Parameter
from ..records import State, StudySpec, TrialRecord
from ..space import MAX_PARAMETERS, Params, Space
from .conditions import Conditions, infer_conditions
from .distributions import to_parameter

_LATEST = 10  # A range may depend on other parameters, so the search covers those of this many trials.


@dataclass(frozen=True)
class Pinned(Parameter):
    """A number that is already decided. Other trials keep their distance from it, so the model sees which are near."""

    scale: Parameter
    value: float

    def problem(self) -> None:
        return None

    @property
    def count(self) -> int:
        return 1

    def from_unit(self, position: float) -> float:
        return self.value

    def to_unit(self, value: Any) -> float | None:
        other, own = self.scale.to_unit(value), self.scale.to_unit(self.value)
        return None if other is None or own is None else other - own + 0.5

    def admit(self, value: Any) -> float:
        return self.value


def recent_distributions(trials: Sequence[FrozenTrial]) -> dict[str, list[BaseDistribution]]:
    """By name, in the order in which the names were first asked for."""
    found: dict[str, deque[BaseDistribution]] = defaultdict(lambda: deque(maxlen=_LATEST))
    for trial in trials:
        for name, distribution in trial.distributions.items():
            found[name].append(distribution)
    return {name: list(each) for name, each in found.items()}


def remaining_space(
    spec: StudySpec,
    records: Sequence[TrialRecord],
    distributions: Mapping[str, Sequence[BaseDistribution]],
    decided: Params,
) -> tuple[Space, Params]:
    """`spec` has the parameter that is being asked for. Also returns the values that are only assumed.

    Where no conditions explain which trials have a parameter, as under `if x > 0.5`, it stays at its best value until
    it is asked for. Left free, it would seem to be unexplored in every branch that does not have it.
    """
    ranges = {name: spec.space.get(name) or to_parameter(each) for name, each in distributions.items()}
    parameters: dict[str, Parameter] = {}
    pinned, assumed = dict(decided), {}
    earlier: dict[str, Parameter] = {}
    for name, parameter in ranges.items():
        conditions = {} if name in spec.space or name in decided else _conditions_of(name, earlier, records)
        earlier[name] = parameter
        if conditions is None:
            if (best := _best_value(name, spec, records)) is None:
                continue
            pinned[name] = assumed[name] = best
        if name not in spec.space and len(parameters) >= MAX_PARAMETERS - 1:
            continue
        if name in pinned:
            parameters[name] = Choice(pinned[name]) if type(parameter) is Choice else Pinned(parameter, pinned[name])
        elif conditions is not None and all(
            parent in parameters and pinned.get(parent, values[0]) in values for parent, values in conditions.items()
        ):
            left = {parent: tuple(values) for parent, values in conditions.items() if parent not in pinned}
            parameters[name] = replace(parameter, conditions=left)
    return Space(parameters), assumed


def _conditions_of(name: str, parents: Mapping[str, Parameter], records: Sequence[TrialRecord]) -> Conditions | None:
    having = [each for each in records if name in each.params]
    if not having:
        return None
    # A trial that has failed or is running may not have come as far as to ask.
    lacking = [each for each in records if name not in each.params and each.state in (State.COMPLETED, State.STOPPED)]
    params = [each.params for each in having]
    if (conditions := infer_conditions(parents, params, [each.params for each in lacking])) is not None:
        return conditions
    # It may have been added to the objective in the middle of the study.
    return infer_conditions(parents, params, [each.params for each in lacking if each.number > having[0].number])


def _best_value(name: str, spec: StudySpec, records: Sequence[TrialRecord]) -> float | None:
    scored = (each for each in records if name in each.params and each.has_result)
    best = min(scored, key=lambda each: (not each.is_complete, spec.losses(each.value)), default=None)
    return best.params[name] if best else None
