"""Each contestant's sweep. All have the example's model, ranges, optimizer and data, and load with one worker.

Where the example uses each image some number of times by echoing it, its peers run that many epochs.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from examples import tune_to_serve as example
from examples.fashion_mnist import accuracy, read_split
from torchkiln.tuning import Discrete, Float, Tunable

from ..echoing.experiments import SLOWNESS
from ..echoing.task import BATCH, Batch, Storage


class Finish(NamedTuple):
    """Of a trial."""

    seconds: float  # Since the sweep began.
    accuracy: float


Record = Callable[[float], float]


class _Reached(Exception):
    """Ends a peer's sweep early."""


def sweep(
    contestant: str, folder: Path, images: int, delay: float, trials: int, seed: int, goal: float
) -> list[Finish]:
    """Ends early at an accuracy of `goal`. Needs a process, a working folder and caches of its own."""
    x, y = read_split(folder, "train")
    loader = Storage(x[:images], y[:images], delay, is_augmented=False).loader(workers=1)
    held_out = x[-example.HELD_OUT :], y[-example.HELD_OUT :]
    finishes: list[Finish] = []
    torch.manual_seed(seed)
    started = time.perf_counter()

    def record(value: float) -> float:
        finishes.append(Finish(time.perf_counter() - started, value))
        if value >= goal:
            raise _Reached
        return value

    with contextlib.suppress(_Reached):
        SWEEPS[contestant](loader, held_out, trials, seed, record)
        if len(finishes) != trials:
            raise RuntimeError(f"Only {len(finishes)} of {contestant}'s {trials} trials finished.")
    return finishes


def _with_kiln(loader: DataLoader[Batch], held_out: Batch, trials: int, seed: int, record: Record) -> None:
    train = Tunable(lambda **params: record(example.train(**params)), example.train.space)
    train.optimize(
        trials, "maximize", name="race", seed=seed, fixed={"loader": loader, "held_out": held_out}, progress=False
    )


def _with_optuna(
    loader: DataLoader[Batch], held_out: Batch, trials: int, seed: int, record: Record, is_compiled: bool
) -> None:
    import optuna

    ranges = {name: each for name, each in example.train.space.items() if isinstance(each, Float)}
    [uses] = (each.values for each in example.train.space.values() if isinstance(each, Discrete))

    def objective(trial: optuna.Trial) -> float:
        params = {name: trial.suggest_float(name, each.low, each.high, log=each.log) for name, each in ranges.items()}
        epochs = uses[trial.suggest_int("uses", 0, len(uses) - 1)]
        if is_compiled:
            torch.compiler.reset()  # Or it would run in eager from the ninth trial on.
        return record(accuracy(_train(loader, epochs, is_compiled, **params), *held_out))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed)).optimize(objective, trials)


def _train(
    loader: "DataLoader[Batch] | list[Batch]",
    epochs: int,
    is_compiled: bool,
    lr: float,
    dropout: float,
    weight_decay: float,
) -> torch.nn.Module:
    model = example.make_model(dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(loader))

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(images), labels)

    step = torch.compile(loss) if is_compiled else loss
    for images, labels in itertools.chain.from_iterable([loader] * epochs):
        optimizer.zero_grad()
        step(images, labels).backward()
        optimizer.step()
        schedule.step()
    return model


def slow_storage_delay() -> float:
    """SLOWNESS times an eager step."""
    batches, seconds = [(torch.rand(BATCH, 1, 28, 28), torch.randint(10, (BATCH,)))] * 50, []
    for _ in range(5):
        started = time.perf_counter()
        _train(batches, 1, False, lr=1e-3, dropout=0.2, weight_decay=1e-2)
        seconds.append((time.perf_counter() - started) / len(batches))
    return SLOWNESS * statistics.median(seconds)


SWEEPS: dict[str, Callable[[DataLoader[Batch], Batch, int, int, Record], None]] = {
    "kiln": _with_kiln,
    "eager": functools.partial(_with_optuna, is_compiled=False),
    "inductor": functools.partial(_with_optuna, is_compiled=True),
}
