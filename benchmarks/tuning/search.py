"""How well the policies search. Each race yields the rows of a table, its heading first."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

import numpy as np

from torchkiln.tuning.records import StudySpec

from ..tables import Rows
from .problems import BBOB, EDGES, HPOLIB, OTHER_BBOB, Problem, bbob, hpolib, with_nan
from .tuners import OPTUNA, SAMPLER, final_gap, run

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
    rest = [row for name, row in zip(problems, table) if not name.startswith("f1,")]
    if OPTUNA in tuners and len(rest) < len(table):  # A quadratic model solves it almost exactly.
        means = [geometric_mean(column) for column in zip(*rest)]
        yield ["the same, without the sphere", *(mean / means[tuners.index(OPTUNA)] for mean in means)]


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
    learners = [tuner for tuner in tuners if tuner in ("gp", SAMPLER, OPTUNA)]
    cases = "10, no prior", "30, no prior", "10, related", "30, unrelated"
    yield ["final gap, 6-D", *(f"{tuner}: {case}" for tuner in learners for case in cases)]
    table = []
    functions = BBOB[1:]  # The sphere is solved to the last digit, which would swamp the mean.
    for function, other in zip(functions, np.roll(functions, 3).tolist()):
        gaps = []
        for seed in range(seeds):
            problem, earlier = bbob(function, 6, seed), [bbob(function, 6, seed, shift=0.02), bbob(other, 6, seed + 50)]
            related, unrelated = ([(StudySpec(each.space), run("gp", each, TRIALS, seed + 50))] for each in earlier)
            studies = []
            for tuner in learners:
                alone = run(tuner, problem, 30, seed)
                studies += [alone[:10], alone, run(tuner, problem, 10, seed, related)]
                studies.append(run(tuner, problem, 30, seed, unrelated))
            gaps.append([final_gap(problem, study) for study in studies])
        table.append([geometric_mean(column) for column in zip(*gaps)])
        yield [f"f{function}", *table[-1]]
    yield ["geometric mean", *(geometric_mean(column) for column in zip(*table))]
