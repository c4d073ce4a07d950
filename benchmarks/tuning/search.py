"""How well and how fast the policies search. Each race yields the rows of a table, its heading first."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import geometric_mean

import numpy as np

from torchkiln.tuning.policies import make_policy
from torchkiln.tuning.records import StudySpec

from .problems import BBOB, EDGES, HPOLIB, OTHER_BBOB, Problem, bbob, hpolib, with_nan
from .tuners import OPTUNA, add_to_optuna, evaluate, final_gap, optuna_study, optuna_suggest, run

Rows = Iterator[list[str | float]]
TRIALS = 60


def _gaps(problems: Mapping[str, Callable[[int], Problem]], tuners: Sequence[str], seeds: int) -> Rows:
    yield ["final gap", *tuners]
    table = []
    for name, make in problems.items():
        table.append([
            geometric_mean(final_gap(make(seed), run(tuner, make(seed), TRIALS, seed)) for seed in range(seeds))
            for tuner in tuners
        ])  # fmt: skip
        yield [name, *table[-1]]
    means = [geometric_mean(column) for column in zip(*table)]
    yield ["geometric mean", *means]
    for base in (tuner for tuner in ("random", OPTUNA) if tuner in tuners):
        yield [f"over {base}", *(mean / means[tuners.index(base)] for mean in means)]


def race_bbob(tuners: Sequence[str], seeds: int) -> Rows:
    problems = {f"f{f}, {size}-D": functools.partial(bbob, f, size) for size in (4, 10) for f in BBOB}
    return _gaps(problems, tuners, seeds)


def race_other_bbob(tuners: Sequence[str], seeds: int) -> Rows:
    return _gaps({f"f{f}, 6-D": functools.partial(bbob, f, 6) for f in OTHER_BBOB}, tuners, seeds)


def race_hpolib(tuners: Sequence[str], seeds: int) -> Rows:
    return _gaps({task: functools.partial(hpolib, task) for task in HPOLIB}, tuners, seeds)


def race_nan(tuners: Sequence[str], seeds: int) -> Rows:
    yield [f"4-D, {TRIALS} trials", *(f"{tuner}: {what}" for tuner in tuners for what in ("infeasible", "gap"))]
    for edge in EDGES:
        row: list[str | float] = [edge]
        for tuner in tuners:
            problems = [with_nan(edge, 4, seed) for seed in range(seeds)]
            studies = [run(tuner, problem, TRIALS, seed) for seed, problem in enumerate(problems)]
            row.append(statistics.mean(sum(not trial.has_result for trial in study) for study in studies))
            row.append(geometric_mean(map(final_gap, problems, studies)))
        yield row


def race_transfer(tuners: Sequence[str], seeds: int) -> Rows:
    """The related prior is the same function, shifted; the unrelated one is another function and instance."""
    yield ["final gap, 6-D", "10, no prior", "30, no prior", "10, related", "30, unrelated"]
    table = []
    functions = BBOB[1:]  # The sphere is solved to the last digit, which would swamp the mean.
    for function, other in zip(functions, np.roll(functions, 3).tolist()):
        gaps = []
        for seed in range(seeds):
            problem, earlier = bbob(function, 6, seed), [bbob(function, 6, seed, shift=0.02), bbob(other, 6, seed + 50)]
            related, unrelated = ([(StudySpec(each.space), run("gp", each, TRIALS, seed + 50))] for each in earlier)
            alone = run("gp", problem, 30, seed)
            studies = [
                alone[:10],
                alone,
                run("gp", problem, 10, seed, related),
                run("gp", problem, 30, seed, unrelated),
            ]
            gaps.append([final_gap(problem, study) for study in studies])
        table.append([geometric_mean(column) for column in zip(*gaps)])
        yield [f"f{function}", *table[-1]]
    yield ["geometric mean", *(geometric_mean(column) for column in zip(*table))]


def race_speed(tuners: Sequence[str], seeds: int) -> Rows:
    """The median of `seeds` suggestions, each with one result more, after one that warms up."""
    yield ["CPU seconds a suggestion, 10-D", *tuners]
    for count in (100, 1_000, 10_000):
        row: list[str | float] = [f"after {count:,} trials"]
        for tuner in tuners:
            too_slow = tuner == OPTUNA and count > 1_000  # Its cost is cubic.
            row.append("not run" if too_slow else statistics.median(_suggestion_times(tuner, count, seeds + 1)[1:]))
        yield row


def _suggestion_times(tuner: str, count: int, repeats: int) -> list[float]:
    problem = bbob(8, 10, 0)
    times: list[float] = []
    spec, rng = StudySpec(problem.space), np.random.default_rng(0)
    records = [
        evaluate(problem, params, number)
        for number, params in enumerate(make_policy("random").suggest(spec, [], count + repeats, rng))
    ]
    study = optuna_study(0) if tuner == OPTUNA else None
    for known in range(count, count + repeats):
        if study:
            add_to_optuna(study, problem.space, records[known - 1 if times else 0 : known])
        start = time.process_time()
        if study:
            trial, _ = optuna_suggest(study, problem.space)
        else:
            make_policy(tuner).suggest(spec, records[:known], 1, rng)
        times.append(time.process_time() - start)
        if study:
            study.tell(trial, float("nan"))
    return times
