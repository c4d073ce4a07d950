"""Small networks on real data, which report their validation loss after each epoch. NumPy trains one in 0.2 s."""

import functools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from torchkiln.tuning import Choice, Discrete, Float, Int
from torchkiln.tuning.parameters import Parameter

from .problems import hpolib_table

EPOCHS, _TRAINING, _VALIDATION = 27, 1536, 1536
_RATE, _DECAY, _WIDTH = Float(1e-4, 1, log=True), Float(1e-6, 1e-1, log=True), Int(8, 96, log=True)
_BATCH, _DROPOUT, _OPTIMIZER = Discrete(32, 64, 128, 256), Float(0, 0.7), Choice("sgd", "adam")


class Task(NamedTuple):
    data: str
    space: dict[str, Parameter]
    counts_errors: bool = False  # In place of the loss.


TASKS = {
    "images, error": Task(
        "images", {"lr": _RATE, "decay": _DECAY, "width": _WIDTH, "batch": _BATCH, "optimizer": _OPTIMIZER}, True
    ),
    "images, loss": Task(
        "images",
        {"lr": _RATE, "decay": _DECAY, "width": _WIDTH, "dropout": _DROPOUT, "momentum": Float(0, 0.99)}
        | {"schedule": Choice("constant", "cosine")},
    ),
    "characters": Task(
        "characters", {"lr": _RATE, "decay": _DECAY, "width": _WIDTH, "dropout": _DROPOUT, "optimizer": _OPTIMIZER}
    ),
    "regression": Task(
        "table",
        {"lr": _RATE, "decay": _DECAY, "width": _WIDTH, "batch": _BATCH, "optimizer": _OPTIMIZER}
        | {"layers": Int(1, 2), "activation": Choice("relu", "tanh"), "schedule": Choice("constant", "cosine")},
    ),
}
_USUAL: dict[str, Any] = {"batch": 64, "optimizer": "sgd", "momentum": 0.9, "dropout": 0, "layers": 1}
_USUAL |= {"activation": "relu", "schedule": "constant"}


@functools.cache
def _data(name: str, fashion_mnist: Path) -> tuple[np.ndarray, np.ndarray]:
    """Inputs, and labels or a column of targets."""
    count, rng = _TRAINING + _VALIDATION, np.random.default_rng(0)
    if name == "images":
        from ..fashion_mnist import read

        pixels, labels = (each[:count].numpy() for each in read(fashion_mnist, "train"))
        return pixels.reshape(count, 14, 2, 14, 2).mean((2, 4), np.float32).reshape(count, -1) / 128 - 0.5, labels
    if name == "characters":  # The next letter of Python's reference, from the three before it.
        text = " ".join("".join(each if each.isalpha() else " " for each in topics["specialnames"].lower()).split())
        codes = np.maximum(np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(int) - 96, 0)
        windows = codes[rng.permutation(len(codes) - 4)[:count, None] + np.arange(4)]
        return np.eye(27, dtype=np.float32)[windows[:, :3]].reshape(count, -1), windows[:, 3]
    space, table = hpolib_table("protein_structure")  # A network's loss, from its settings.
    rows = list(table.items())
    chosen = [rows[index] for index in rng.permutation(len(rows))[:count]]
    inputs = np.array([space.to_unit(dict(zip(space, settings))) for settings, _ in chosen], np.float32)
    targets = np.log([[np.mean(losses)] for _, losses in chosen]).astype(np.float32)
    return (inputs - 0.5) * 3, (targets - targets.mean()) / targets.std()


def train(task: str, fashion_mnist: Path, seed: int, **params: Any) -> Iterator[float]:
    """A function of its arguments, so both tuners would get the same curve for the same parameters."""
    (inputs, targets), given = _data(TASKS[task].data, fashion_mnist), _USUAL | params
    rng = np.random.default_rng([seed, zlib.crc32(repr(sorted(params.items())).encode())])
    outputs = 1 if targets.ndim == 2 else int(targets.max()) + 1
    network = _Network([inputs.shape[1], *[given["width"]] * given["layers"], outputs], given, rng)
    for epoch in range(EPOCHS):
        rate = given["lr"] * ((1 + math.cos(math.pi * epoch / EPOCHS)) / 2 if given["schedule"] == "cosine" else 1)
        with np.errstate(all="ignore"):
            for rows in rng.permutation(_TRAINING).reshape(-1, given["batch"]):
                network.step(inputs[rows], targets[rows], rate)
            loss = _loss(network.forward(inputs[_TRAINING:], 0)[-1], targets[_TRAINING:], TASKS[task].counts_errors)
        yield loss


def _loss(outputs: np.ndarray, targets: np.ndarray, counts_errors: bool) -> float:
    if targets.ndim == 2:
        return float(np.mean((outputs - targets) ** 2))
    if counts_errors:
        return float(np.mean(outputs.argmax(1) != targets))
    return float(-np.log(_softmax(outputs)[np.arange(len(targets)), targets] + 1e-9).mean())


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


class _Network:
    """Its weights are views of one vector. A layer's last row is its bias."""

    def __init__(self, sizes: list[int], given: dict[str, Any], rng: np.random.Generator) -> None:
        self._given, self._rng, self._steps = given, rng, 0
        shapes = [(inputs + 1, outputs) for inputs, outputs in zip(sizes, sizes[1:])]  # noqa: RUF007
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        self._weights, self._gradient, self._mean, self._square = np.zeros((4, ends[-1]), np.float32)
        self._layers, self._slopes = (
            [part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), shapes)]
            for vector in (self._weights, self._gradient)
        )
        for layer in self._layers:
            layer[:] = rng.uniform(-1, 1, layer.shape) / math.sqrt(len(layer))

    def forward(self, inputs: np.ndarray, dropout: float) -> list[np.ndarray]:
        values = [inputs]
        for layer in self._layers[:-1]:
            hidden = values[-1] @ layer[:-1] + layer[-1]
            hidden = np.maximum(hidden, 0) if self._given["activation"] == "relu" else np.tanh(hidden)
            values.append(
                hidden * (self._rng.random(hidden.shape, np.float32) >= dropout) / (1 - dropout) if dropout else hidden
            )
        return [*values, values[-1] @ self._layers[-1][:-1] + self._layers[-1][-1]]

    def step(self, inputs: np.ndarray, targets: np.ndarray, rate: float) -> None:
        given = self._given
        *values, outputs = self.forward(inputs, given["dropout"])
        if targets.ndim == 2:
            error = 2 * (outputs - targets)
        else:
            (error := _softmax(outputs))[np.arange(len(targets)), targets] -= 1
        error /= len(inputs)
        for layer, slope, value in reversed(list(zip(self._layers, self._slopes, values))):
            slope[:-1], slope[-1] = value.T @ error, error.sum(0)
            if value is not inputs:  # No task has dropout with tanh.
                gate = (value > 0) / np.float32(1 - given["dropout"]) if given["activation"] == "relu" else 1 - value**2
                error = error @ layer[:-1].T * gate
        gradient, self._steps = self._gradient + given["decay"] * self._weights, self._steps + 1
        self._mean *= given["momentum"]
        self._mean += gradient
        if given["optimizer"] == "sgd":
            self._weights -= rate * self._mean
        else:
            self._square += 0.001 * (gradient**2 - self._square)
            correction = 0.1 * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps)
            self._weights -= rate * correction * self._mean / (np.sqrt(self._square) + 1e-8)
