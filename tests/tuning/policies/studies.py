"""Runs a policy with no storage."""

import math

import numpy as np

from torchkiln.tuning import Float, State, StudySpec, TrialRecord
from torchkiln.tuning.policies import make_policy
from torchkiln.tuning.space import Space


def cube(size, goal="minimize"):
    return StudySpec(Space({f"x{index}": Float(0, 1) for index in range(size)}), goal)


def vector(params):
    return np.array(list(params.values()))


def record(number, params, value):
    if isinstance(value, float) and math.isnan(value):
        return TrialRecord(number, State.INFEASIBLE, params)
    return TrialRecord(number, State.COMPLETED, params, value)


def run(policy, spec, objective, count, seed=0, priors=(), batch=1):
    policy, rng, trials = make_policy(policy, priors), np.random.default_rng(seed), []
    while len(trials) < count:
        for params in policy.suggest(spec, trials, batch, rng):
            trials.append(record(len(trials), params, objective(params)))
    return trials


def best(trials):
    return min(trial.value for trial in trials if trial.has_result)
