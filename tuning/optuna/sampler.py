"""Chooses all of a trial's parameters together, and again whenever the objective asks for something unforeseen."""

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.samplers._base import _process_constraints_after_trial  # Nothing public stores them for `best_trial`.
from optuna.trial import FrozenTrial, TrialState

from ..policies import GPBandit
from ..records import StudySpec
from ..space import Params, Space
from .distributions import encode, fit_into, to_parameter
from .spaces import recent_distributions, remaining_space
from .trials import to_goal, to_records


@dataclass
class _Plan:
    """For a running trial."""

    imposed: dict[str, Any] = field(default_factory=dict)  # By a sampler that wraps this one.
    chosen: Params = field(default_factory=dict)
    premises: Params = field(default_factory=dict)  # The values that the choice was made for.

    def holds_for(self, params: Params) -> bool:
        expected = self.premises | self.chosen
        return all(expected.get(name, value) == value for name, value in params.items())


class KilnSampler(BaseSampler):
    """torchkiln's Gaussian-process search: `optuna.create_study(sampler=KilnSampler(seed=0))`.

    `constraints_func` takes a finished trial and returns numbers, each of which should be 0 or less. Constraints from
    `trial.set_constraint` count too. The sampler learns only from the study, so any process may join or resume it.
    """

    def __init__(
        self, seed: int | None = None, *, constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None
    ) -> None:
        if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
            raise ValueError(f"The seed is an integer, 0 or more, not {seed!r}.")
        self._seed = secrets.randbits(32) if seed is None else int(seed)
        self._constraints_func = constraints_func
        self._plans: dict[tuple[str, int], _Plan] = {}
        self._lock = threading.Lock()  # Threads choose in turn, so that each keeps away from the others' choices.

    def __getstate__(self) -> dict[str, Any]:
        return {"seed": self._seed, "constraints_func": self._constraints_func}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KilnSampler.__init__(self, **state)

    def reseed_rng(self) -> None:
        self._seed = secrets.randbits(32)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        latest = _latest_complete(study)
        return dict(latest.distributions) if latest else {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Only notes what PartialFixedSampler has taken out: `sample_independent` alone learns what the trial asks."""
        params = latest.params if (latest := _latest_complete(study)) else {}
        self._plans[study.study_name, trial.number] = _Plan({k: v for k, v in params.items() if k not in search_space})
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        plan = self._plans.setdefault((study.study_name, trial.number), _Plan())
        number = None
        if param_name in plan.chosen and plan.holds_for(encode(trial.params, trial.distributions)):
            number = fit_into(plan.chosen[param_name], param_distribution)
        if number is None:
            with self._lock:
                self._choose(plan, study, trial, param_name, param_distribution)
            number = plan.chosen[param_name]
        plan.chosen[param_name] = number
        return param_distribution.to_external_repr(number)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._plans.pop((study.study_name, trial.number), None)
        if self._constraints_func is not None:
            _process_constraints_after_trial(self._constraints_func, study, trial, state)

    def _choose(self, plan: _Plan, study: Study, trial: FrozenTrial, name: str, asked: BaseDistribution) -> None:
        others = [each for each in _all_trials(study) if each.number != trial.number]
        distributions = recent_distributions([*others, trial]) | {name: [asked]}
        latest = {key: each[-1] for key, each in distributions.items()}
        params = {each.number: encode(each.params, latest) for each in others}
        for (study_name, number), running in list(self._plans.items()):
            if study_name == study.study_name and number in params:  # It may not have asked for all of them yet.
                params[number] = {k: v for k, v in running.chosen.items() if k in latest} | params[number]

        goal = to_goal(study.directions)
        records = to_records(others, params, goal)
        constraints = {key: (None, 0.0) for each in records for key in each.metrics}
        spec = StudySpec(Space({name: to_parameter([asked])}), goal, self._seed, constraints=constraints)
        decided = encode(plan.imposed | trial.system_attrs.get("fixed_params", {}) | trial.params, latest)
        decided.pop(name, None)
        space, assumed = remaining_space(spec, records, distributions, decided)
        if assumed:
            records = [replace(each, params=assumed | each.params) for each in records]

        rng = np.random.default_rng([self._seed, trial.number, len(trial.params)])
        [point] = GPBandit().suggest(replace(spec, space=space), records, 1, rng)
        plan.premises = decided | assumed
        plan.chosen = {key: value for key, value in point.items() if key not in plan.premises}


def _all_trials(study: Study, states: Sequence[TrialState] | None = None) -> list[FrozenTrial]:
    """Under HyperbandPruner a sampler is handed a subclass, whose own method hides the other brackets."""
    return Study.get_trials(study, deepcopy=False, states=states)


def _latest_complete(study: Study) -> FrozenTrial | None:
    return next(reversed(_all_trials(study, [TrialState.COMPLETE])), None)
