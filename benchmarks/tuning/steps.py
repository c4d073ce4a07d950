"""The epochs in which each stopping rule reaches the loss that Optuna's TPE with Hyperband has after 20 whole runs."""

import argparse
import functools
import math
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from torchkiln.tuning import Choice, Discrete, Int, Study, Trial, Tunable
from torchkiln.tuning.space import Space

from .. import fashion_mnist
from ..tables import Rows, print_markdown
from .networks import EPOCHS, TASKS, train
from .tuners import import_optuna

BUDGET = 20 * EPOCHS
RULES = "freeze-thaw", "hyperband", "median", "none"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning.steps", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rules", nargs="+", default=RULES, choices=RULES)
    fashion_mnist.add_option(parser)
    options = parser.parse_args(arguments)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), initializer=threadpool_limits, initargs=(1,)) as pool:
        print_markdown(_rows(pool, options.fashion_mnist, seeds, options.rules))


def _rows(pool: ProcessPoolExecutor, data: Path, seeds: range, rules: Sequence[str]) -> Rows:
    yield ["task", "Optuna's loss", *rules]
    columns: list[list[float]] = []
    for task in TASKS:
        target = statistics.median(pool.map(functools.partial(optunas_loss, task, data), seeds))
        runs = (pool.map(functools.partial(epochs_to, target, rule, task, data), seeds) for rule in rules)
        columns.append(list(map(statistics.median, runs)))
        yield [task, target, *columns[-1]]
    yield [f"geometric mean, over {BUDGET}", "", *(statistics.geometric_mean(each) / BUDGET for each in zip(*columns))]


def optunas_loss(task: str, data: Path, seed: int) -> float:
    """Of its best completed trial. The trial that passes the budget may still end."""
    optuna, spent = import_optuna(), 0
    pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=EPOCHS)
    study = optuna.create_study(study_name=str(seed), sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)

    def objective(trial: Any) -> float:
        nonlocal spent
        params = {name: _suggest(trial, name, each) for name, each in TASKS[task].space.items()}
        for epoch, loss in enumerate(train(task, data, seed, **params), 1):
            spent += 1
            trial.report(loss, epoch)
            if not math.isfinite(loss) or (epoch < EPOCHS and trial.should_prune()):
                raise optuna.TrialPruned
        return loss

    while spent < BUDGET:
        study.optimize(objective, 1)
    return float(study.best_value)


def _suggest(trial: Any, name: str, parameter: Any) -> Any:
    if isinstance(parameter, Discrete):
        return parameter.values[trial.suggest_int(name, 0, len(parameter.values) - 1)]
    if isinstance(parameter, Choice):
        return trial.suggest_categorical(name, parameter.values)
    suggest = trial.suggest_int if isinstance(parameter, Int) else trial.suggest_float
    return suggest(name, parameter.low, parameter.high, log=parameter.log)


def epochs_to(target: float, rule: Any, task: str, data: Path, seed: int) -> float:
    """Until a completed trial ends at or below it, with every epoch that was run again. Infinite past the budget."""
    epochs = math.inf

    def check(study: Study, trial: Trial) -> None:
        nonlocal epochs
        if trial.is_complete and trial.record.value <= target:  # type: ignore[operator]
            epochs = min(epochs, sum(each.reports for each in study.trials))
            study.stop()

    tunable = Tunable(lambda **params: train(task, data, seed, **params), Space(TASKS[task].space))
    settings: dict[str, Any] = {"name": "race", "storage": "sqlite://", "seed": seed, "progress": False}
    tunable.optimize(None, steps=BUDGET, stopping=rule, callbacks=[check], **settings)
    return epochs


if __name__ == "__main__":
    main()
