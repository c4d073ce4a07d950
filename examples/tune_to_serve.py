"""Tunes a compiled network on echoed Fashion-MNIST, then serves the best in int8: python -m examples.tune_to_serve"""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchkiln.data import EchoLoader
from torchkiln.torch_ext import calibrate, export
from torchkiln.tuning import Discrete, Float, current_trial, tune

from .fashion_mnist import FOLDER, accuracy, read_split

Batch = tuple[Tensor, Tensor]
TRIALS, IMAGES, HELD_OUT = 8, 19_200, 5000


def make_model(dropout: float) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.Flatten(), nn.Dropout(dropout), nn.Linear(64 * 49, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


@tune(
    lr=Float(3e-4, 3e-2, log=True),
    dropout=Float(0.05, 0.5),
    weight_decay=Float(1e-4, 1e-1, log=True),
    echo=Discrete(1, 2, 4, 8),
)
def train(lr: float, dropout: float, weight_decay: float, echo: int, loader: DataLoader, held_out: Batch) -> float:
    model = make_model(dropout)
    batches = EchoLoader(loader, factor=echo, buffer=8192 * echo)  # It mixes the copies of 8,192 images.
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    loss = torch.compile(lambda images, labels: F.cross_entropy(model(images), labels), backend="kiln")
    for images, labels in batches:  # Each image is loaded once, and used `echo` times.
        optimizer.zero_grad()
        loss(images, labels).backward()
        optimizer.step()
        schedule.step()
    if trial := current_trial():
        torch.save(model.state_dict(), trial.directory / "weights.pt")
    return accuracy(model, *held_out)


def served_accuracy(file: str, images: Tensor, labels: Tensor) -> float:
    command = [sys.executable, "-m", "torchkiln.cli", "serve", "base_handler", "--serialized-file", file]
    with subprocess.Popen([*command, "--name", "fashion", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[1] for line in server.stdout or () if line.startswith("  inference"))
            key = json.loads(Path("key_file.json").read_text())["inference"]["key"]
            with httpx.Client(base_url=address, headers={"Authorization": f"Bearer {key}"}, trust_env=False) as client:
                answers = [client.post("/predictions/fashion", json=image.tolist()).json() for image in images]
        finally:
            server.terminate()
    return (torch.tensor(answers).argmax(1) == labels).float().mean().item()


def main(data: Path = FOLDER, trials: int = TRIALS, images: int = IMAGES) -> None:
    x, y = read_split(data, "train")
    training, held_out = (x[:-HELD_OUT][:images], y[:-HELD_OUT][:images]), (x[-HELD_OUT:], y[-HELD_OUT:])
    loader = DataLoader(TensorDataset(*training), 64, shuffle=True, drop_last=True)
    best = train.optimize(trials, "maximize", fixed={"loader": loader, "held_out": held_out}).best

    model = make_model(best.params["dropout"]).eval()
    model.load_state_dict(torch.load(best.directory / "weights.pt"))
    options = {"quantize": calibrate(model, x[:512].split(128), tolerance=0.02)}
    export(model, (x[:8],), "fashion.kiln", options=options, dynamic_shapes=({0: torch.export.Dim("batch")},))

    test = [each[:1000] for each in read_split(data, "t10k")]
    print(f"Test accuracy: {accuracy(model, *test):.1%} in eager, {served_accuracy('fashion.kiln', *test):.1%} served")


if __name__ == "__main__":
    typer.run(main)
