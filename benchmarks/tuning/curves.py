"""The stopping rules, replayed on the learning curves of real runs on Fashion-MNIST."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchkiln.tuning.parameters import Choice, Discrete, Float, Int
from torchkiln.tuning.policies import make_policy
from torchkiln.tuning.records import State, StudySpec, TrialRecord
from torchkiln.tuning.space import Params, Space
from torchkiln.tuning.stopping import StoppingRule, make_stopping

from .. import fashion_mnist
from ..tables import Rows
from .tuners import OPTUNA, import_optuna

RUNS, EPOCHS, TRIALS = 80, 20, 50
TRAINING, VALIDATION = 3_000, 2_000  # Images, halved in width and height, so that a run takes about a second.
SPEC = StudySpec(
    Space(
        {
            "lr": Float(1e-4, 0.3, log=True),
            "decay": Float(1e-6, 1e-2, log=True),
            "width": Int(16, 128, log=True),
            "batch": Discrete(64, 128, 256),
            "optimizer": Choice("sgd", "adam"),
        }
    )
)
Run = tuple[Params, list[float]]


def record_runs(folder: Path) -> list[Run]:
    """Random settings of a perceptron, each with its validation error after each epoch."""
    pixels, labels = (each[: TRAINING + VALIDATION] for each in fashion_mnist.read(folder, "train"))
    images = nn.functional.avg_pool2d(pixels / 128 - 0.5, 2).flatten(1)
    torch.manual_seed(0)
    settings = make_policy("random").suggest(SPEC, [], RUNS, np.random.default_rng(0))
    return [(params, _train(images, labels, **params)) for params in settings]


def _train(
    images: torch.Tensor, labels: torch.Tensor, lr: float, decay: float, width: int, batch: int, optimizer: str
) -> list[float]:
    model = nn.Sequential(nn.Linear(images.shape[1], width), nn.ReLU(), nn.Linear(width, 10))
    update = (
        torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=decay, fused=True)
        if optimizer == "sgd"
        else torch.optim.Adam(model.parameters(), lr, weight_decay=decay, fused=True)
    )
    errors = []
    for _ in range(EPOCHS):
        for rows in torch.randperm(TRAINING).split(batch):
            update.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            update.step()
        with torch.no_grad():
            errors.append((model(images[TRAINING:]).argmax(1) != labels[TRAINING:]).float().mean().item())
    return errors


def replay(rule: StoppingRule | None, runs: list[Run]) -> list[list[float]]:
    """Each run's curve, as far as the rule lets it go."""
    trials: list[TrialRecord] = []
    for number, (params, errors) in enumerate(runs):
        for epochs in range(1, len(errors) + 1):
            trial = TrialRecord(number, State.RUNNING, params, errors[epochs - 1], dict(enumerate(errors[:epochs])))
            if rule and epochs < len(errors) and rule.stop(SPEC, [*trials, trial]):
                break
        trials.append(dataclasses.replace(trial, state=State.STOPPED if epochs < len(errors) else State.COMPLETED))
    return [errors[: len(trial.curve)] for trial, (_, errors) in zip(trials, runs)]


def replay_in_optuna(runs: list[Run]) -> list[list[float]]:
    """Under its default pruner, MedianPruner."""
    optuna = import_optuna()
    study, curves = optuna.create_study(), []
    for _, errors in runs:
        trial = study.ask()
        for epochs, error in enumerate(errors, 1):
            trial.report(error, epochs - 1)
            if epochs == len(errors):
                study.tell(trial, error)
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        curves.append(errors[:epochs])
    return curves


def race_stopping(runs: list[Run], tuners: Sequence[str], seeds: int) -> Rows:
    """A seed is one draw of the runs, in one order."""
    yield [f"{TRIALS} trials of {EPOCHS} epochs", "epochs saved, %", "best error, %", "its deviation over seeds"]
    orders = [np.random.default_rng(seed).permutation(len(runs))[:TRIALS] for seed in range(seeds)]
    rules: dict[str, Callable[[list[Run]], list[list[float]]]] = {
        name or "none": functools.partial(replay, make_stopping(name)) for name in (None, "median", "curve")
    }
    if OPTUNA in tuners:
        rules["optuna-median"] = replay_in_optuna
    for name, under_rule in rules.items():
        studies = [under_rule([runs[index] for index in order]) for order in orders]
        epochs = statistics.mean(len(curve) for study in studies for curve in study)
        bests = [100 * min(curve[-1] for curve in study) for study in studies]
        yield [name, 100 * (1 - epochs / EPOCHS), statistics.mean(bests), statistics.pstdev(bests)]
