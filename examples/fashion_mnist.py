"""Trains one CNN on Fashion-MNIST (Xiao et al. 2017) twice from the same start: in eager PyTorch, and compiled."""

import argparse
import copy
import gzip
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH = 64
FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Of Debian's dataset-fashion-mnist.


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    if not folder.is_dir():
        raise SystemExit(f"There is no folder {folder}. Install Debian's dataset-fashion-mnist, or pass --data.")

    def read(kind: str, header_bytes: int) -> Tensor:
        content = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 32), *block(32, 64), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64 * 49, 10))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, compiled: bool) -> None:
    steps = len(images) // BATCH
    # A rate that is a tensor changes without recompiling.
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(2e-3))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, epochs * steps)

    @torch.compile(backend="kiln", disable=not compiled)
    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    @torch.compile(backend="kiln", disable=not compiled)
    def update() -> None:
        optimizer.step()

    shuffler = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(len(images), generator=shuffler).split(BATCH)[:steps]:
            optimizer.zero_grad()
            loss(images[batch], labels[batch]).backward()
            update()
            schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(500)])
    return (guesses == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FOLDER)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    training, test = read_split(options.data, "train"), read_split(options.data, "t10k")

    torch.manual_seed(0)
    start = make_model()
    for name in "eager", "kiln":
        model, started = copy.deepcopy(start), time.perf_counter()
        train(model, *training, options.epochs, compiled=name == "kiln")
        seconds = time.perf_counter() - started
        print(f"{name:>5}: {accuracy(model, *test):.2%} of the test images, after {seconds:.0f} s")


if __name__ == "__main__":
    main()
