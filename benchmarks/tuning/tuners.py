"""The contestants, behind one function that runs a study."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln.tuning.parameters import Choice, Discrete, Float
from torchkiln.tuning.policies import Prior, make_policy
from torchkiln.tuning.records import State, StudySpec, TrialRecord
from torchkiln.tuning.space import Params, Space

from .problems import Problem

OPTUNA = "optuna-gp"
SAMPLER = "kiln-sampler"  # Our search inside an Optuna study.


def run(tuner: str, problem: Problem, trials: int, seed: int, priors: Sequence[Prior] = ()) -> list[TrialRecord]:
    """`tuner` is OPTUNA, SAMPLER or a policy's name. A sampler takes no priors, so it starts from their best trials."""
    records: list[TrialRecord] = []
    if tuner in (OPTUNA, SAMPLER):
        study = optuna_study(seed, tuner)
        for spec, earlier in priors:
            study.enqueue_trial(spec.pareto(earlier)[0].params)
        while len(records) < trials:
            trial, params = optuna_suggest(study, problem.space)
            records.append(evaluate(problem, params, len(records)))
            study.tell(trial, records[-1].value if records[-1].has_result else math.nan)
        return records
    policy, spec, rng = make_policy(tuner, priors), StudySpec(problem.space, seed=seed), np.random.default_rng(seed)
    while len(records) < trials:
        records.append(evaluate(problem, policy.suggest(spec, records, 1, rng)[0], len(records)))
    return records


def final_gap(problem: Problem, records: Sequence[TrialRecord]) -> float:
    """Of the trial that a user would pick."""
    best = StudySpec(problem.space).pareto(records)
    return problem.gap(best[0].params) if best else math.inf


def evaluate(problem: Problem, params: Params, number: int) -> TrialRecord:
    if math.isnan(loss := problem.loss(params)):
        return TrialRecord(number, State.INFEASIBLE, params)
    return TrialRecord(number, State.COMPLETED, params, loss)


def import_optuna() -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", module="optuna")
    warnings.filterwarnings("ignore", message="The value nan")
    return optuna


def optuna_study(seed: int, tuner: str = OPTUNA) -> Any:
    from torchkiln.tuning.optuna import KilnSampler

    optuna = import_optuna()
    return optuna.create_study(sampler=(KilnSampler if tuner == SAMPLER else optuna.samplers.GPSampler)(seed=seed))


def optuna_suggest(study: Any, space: Space) -> tuple[Any, Params]:
    trial, params = study.ask(), {}
    for name, parameter in space.items():
        if isinstance(parameter, Discrete):  # By its index, so that Optuna knows the order too.
            params[name] = parameter.values[trial.suggest_int(name, 0, parameter.count - 1)]
        elif isinstance(parameter, Choice):
            params[name] = trial.suggest_categorical(name, parameter.values)
        elif isinstance(parameter, Float):
            params[name] = trial.suggest_float(name, parameter.low, parameter.high, log=parameter.log)
    return trial, params


def add_to_optuna(study: Any, space: Space, records: Sequence[TrialRecord]) -> None:
    """Finished trials of a space of Floats."""
    optuna = import_optuna()
    ranges = {
        name: optuna.distributions.FloatDistribution(each.low, each.high, each.log)
        for name, each in space.items()
        if isinstance(each, Float)
    }
    study.add_trials(
        optuna.create_trial(params=each.params, distributions=ranges, value=each.value) for each in records
    )
