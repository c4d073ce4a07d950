"""What the tuner itself costs: a suggestion late in a long study, and a trial's record in SQLite."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.tuning import Study, Tunable
from torchkiln.tuning.policies import make_policy
from torchkiln.tuning.records import StudySpec

from ..tables import Rows
from ..timing import ROUNDS, paired_speedup
from .networks import EPOCHS
from .problems import Problem, bbob
from .tuners import OPTUNA, SAMPLER, add_to_optuna, evaluate, import_optuna, optuna_study, optuna_suggest

STEPS, _DECISIONS = 10_000, {"going on": False, "a new trial": True}
COUNTS = 100, 1_000, 10_000
BLOCK = 5  # Trials in one turn of the SQLite race.


def race_speed(tuners: Sequence[str], seeds: int) -> Rows:
    """The contestants take `seeds` turns at one whole trial, after one that warms up. Storage is in memory."""
    problem, tuners = bbob(8, 10, 0), [tuner for tuner in tuners if tuner != SAMPLER]
    yield ["CPU seconds a suggestion, 10-D", *tuners]
    for count in COUNTS:
        runners = [tuner for tuner in tuners if tuner != OPTUNA or count <= 1_000]  # Its cost is cubic.
        steps = {tuner: _after_random_trials(tuner, problem, count) for tuner in runners}
        times = _take_turns(steps, seeds, time.process_time)
        medians = {tuner: statistics.median(seconds) for tuner, seconds in times.items()}
        yield [f"after {count:,} trials", *(medians.get(tuner, "not run") for tuner in tuners)]


def race_sqlite(tuners: Sequence[str], seeds: int) -> Rows:
    """Both sides draw at random, so that what is timed is the storage, with its default settings."""
    problem, optuna = bbob(8, 10, 0), import_optuna()
    with tempfile.TemporaryDirectory(dir=".") as folder:  # On a real disk, which /tmp need not be.
        ours = Study("race", problem.space, storage=f"sqlite:///{folder}/kiln.db", policy="random")
        theirs = optuna.create_study(storage=f"sqlite:///{folder}/optuna.db", sampler=optuna.samplers.RandomSampler(0))
        steps = {
            "kiln": lambda: [_our_trial(ours, problem) for _ in range(BLOCK)],
            "optuna": lambda: [_optuna_trial(theirs, problem) for _ in range(BLOCK)],
        }
        times = _take_turns(steps, ROUNDS, time.perf_counter)
    yield ["10 parameters", "kiln", "optuna", "kiln over optuna"]
    each = [statistics.median(seconds) / BLOCK * 1e3 for seconds in times.values()]
    yield ["ms a trial", *each, paired_speedup(times["kiln"], times["optuna"])]


def race_growth(tuners: Sequence[str], seeds: int) -> Rows:
    """Of our own costs. A decision is all that happens between two reports, in a study in memory."""
    yield ["ms", "median", "longest"]
    problem = bbob(8, 10, 0)
    steps = {f"{count:,}": _after_random_trials("random", problem, count) for count in COUNTS}
    for count, seconds in _take_turns(steps, ROUNDS, time.perf_counter).items():
        yield [f"a random trial after {count}", statistics.median(seconds) * 1e3, max(seconds) * 1e3]
    for rule in "freeze-thaw", "hyperband", "median":
        for title, seconds in _decisions(problem, rule).items():
            yield [f"{rule}, after {STEPS:,} steps: {title}", statistics.median(seconds) * 1e3, max(seconds) * 1e3]


def _decisions(problem: Problem, rule: str) -> dict[str, list[float]]:
    """The study so far has a quarter of whole curves, and the rest are cut at Hyperband's rungs."""

    def curve(**params: float) -> Iterator[float]:
        return (problem.loss(params) * (1 + 3 / epoch) for epoch in range(1, EPOCHS + 1))

    study = Study("race", problem.space, storage="sqlite://", seed=0, policy="random")
    for length in itertools.cycle((EPOCHS, 1, 3, 9)):
        if study.mirror.steps >= STEPS:
            break
        trial = study.suggest()
        for value in itertools.islice(curve(**trial.params), length):
            trial.report(value)
        trial.complete() if length == EPOCHS else trial.prune()
    moments: list[tuple[float, bool]] = []

    def timed(**params: float) -> Iterator[float]:
        for epoch, value in enumerate(curve(**params)):
            moments.append((time.perf_counter(), epoch == 0))
            yield value

    settings: dict[str, Any] = {"name": "race", "storage": study.store, "seed": 0, "progress": False}
    Tunable(timed, problem.space).optimize(None, steps=STEPS + 150, stopping=rule, **settings)
    gaps = [(end - start, is_new) for (start, _), (end, is_new) in itertools.pairwise(moments)]
    return {title: [gap for gap, is_new in gaps if is_new == wanted] for title, wanted in _DECISIONS.items()}


def _take_turns(
    steps: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float]
) -> dict[str, list[float]]:
    """One call a turn, since each call lengthens the study."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            started = clock()
            step()
            times[name].append(clock() - started)
    return {name: seconds[1:] for name, seconds in times.items()}


def _after_random_trials(tuner: str, problem: Problem, count: int) -> Callable[[], object]:
    drawn = make_policy("random").suggest(StudySpec(problem.space), [], count, np.random.default_rng(0))
    if tuner == OPTUNA:
        theirs = optuna_study(0)
        add_to_optuna(theirs, problem.space, [evaluate(problem, params, number) for number, params in enumerate(drawn)])
        return lambda: _optuna_trial(theirs, problem)
    ours = Study("race", problem.space, storage="sqlite://", seed=0, policy=tuner)
    for params in drawn:
        ours.enqueue(params)
        _our_trial(ours, problem)
    return lambda: _our_trial(ours, problem)


def _our_trial(study: Study, problem: Problem) -> float:
    trial = study.suggest()
    trial.complete(loss := problem.loss(trial.params))
    return loss


def _optuna_trial(study: Any, problem: Problem) -> float:
    trial, params = optuna_suggest(study, problem.space)
    study.tell(trial, loss := problem.loss(params))
    return loss
