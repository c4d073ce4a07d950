"""Measures int8 for speed, size and accuracy. Each model has one profile, from `calibrate` with its defaults."""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

from torchkiln.torch_ext import Profile, calibrate, export, load
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from .. import fashion_mnist, workloads
from ..frozen.peers import CONTESTANTS, Args, onnx_file, onnx_runtime_on
from ..tables import print_markdown
from ..timing import paired_speedup, take_turns_apart
from .rival import as_function, quantized_file
from .sentences import CALIBRATION, TASKS, batches_of, read_sentences

FASHION = "fashion-cnn"
NAMES = [*TASKS, "resnet18-b1", "resnet50-b1", FASHION]
_FLOAT_PEERS = ("inductor", "onnxruntime", "openvino")
_MAX_ERROR = 0.2  # On the workload's random input. It catches a broken kernel; the other table is about accuracy.


class Outcome(NamedTuple):
    speed: list[Any] | None
    accuracy: list[Any] | None


def run(name: str, options: argparse.Namespace) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        (folder := (options.keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
        if name == FASHION:
            return Outcome(None, _fashion(options.fashion_mnist, folder))
        torch.set_grad_enabled(False)
        model, args = workloads.build(name)
        if task := TASKS.get(name):
            sentences = read_sentences(options.fortunes)
            profile = calibrate(model, batches_of(task.tokenizer, sentences[:CALIBRATION]))
            accuracy = _on_sentences(name, model, profile, sentences[CALIBRATION:], folder)
            return Outcome(_speed(model, args, profile, None, folder, options.rounds), accuracy)
        images = [(torch.randn_like(args[0]),) for _ in range(8)]
        return Outcome(_speed(model, args, calibrate(model, images), images, folder, options.rounds), None)


def _speed(
    model: nn.Module, args: Args, profile: Profile, images: Sequence[Args] | None, folder: Path, rounds: int
) -> list[Any]:
    export(model, args, path := folder / "int8.kiln", options={"quantize": profile})
    steps: dict[str, Callable[[], Any]] = {"kiln": functools.partial(load(path), *args)}
    if (error := relative_error(steps["kiln"](), model(*args))) > _MAX_ERROR:
        raise RuntimeError(f"The quantized program is wrong: its relative error is {error:.2f}.")
    steps["int8"] = onnx_runtime_on(quantized_file(onnx_file(model, args, folder), images), args)
    times = take_turns_apart(steps | {who: CONTESTANTS[who](model, args, folder) for who in _FLOAT_PEERS}, rounds)
    best = min(_FLOAT_PEERS, key=lambda who: paired_speedup(times[who], times["kiln"]))
    size = path.stat().st_size / sum(weight.nbytes for weight in model.parameters())
    medians = (statistics.median(times[who]) * 1e3 for who in ("kiln", best, "int8"))
    return [*medians, *(paired_speedup(times[who], times["kiln"]) for who in (best, "int8")), f"{size:.1%}"]


def _both_quantized(
    model: nn.Module, example: Args, dims: Any, profile: Profile, batches: Sequence[Args] | None, folder: Path
) -> list[Callable[..., Tensor]]:
    """Ours and ONNX Runtime's, for any shape."""
    export(model, example, folder / "any.kiln", options={"quantize": profile}, dynamic_shapes=dims)
    if not (path := folder / "any.onnx").exists() or batches:
        torch.onnx.export(model, example, path, dynamic_shapes=dims, external_data=False, verbose=False)
    return [load(folder / "any.kiln"), as_function(quantized_file(path, batches))]


def _on_sentences(name: str, model: nn.Module, profile: Profile, sentences: Sequence[str], folder: Path) -> list[Any]:
    task, dims = TASKS[name], {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    batches = batches_of(task.tokenizer, sentences)
    example = max(batches, key=lambda batch: batch[0].numel())
    contestants: list[Callable[..., Tensor]] = [model]
    contestants += _both_quantized(model, example, (dims, dims), profile, None, folder)
    expected, *others = (torch.cat([task.reduce(run(*batch), batch[0]) for batch in batches]) for run in contestants)
    return [task.measure, *(task.compare(each, expected) for each in others)]


def _fashion(data: Path, folder: Path) -> list[Any]:
    torch.manual_seed(0)
    (images, labels), (tests, answers) = (fashion_mnist.read(data, split) for split in ("train", "t10k"))
    images, tests = images / 255, tests / 255
    model: Any = workloads.train_cnn()[0].model
    trained, optimizer = torch.compile(model, backend="kiln"), torch.optim.Adam(model.parameters())
    for rows in torch.randperm(len(images)).split(60):
        optimizer.zero_grad()
        F.cross_entropy(trained(images[rows]), labels[rows]).backward()
        optimizer.step()
    torch.set_grad_enabled(False)
    batches = [(each,) for each in images[:512].split(64)]
    quantized = _both_quantized(
        model.eval(), batches[0], ({0: Dim.DYNAMIC},), calibrate(model, batches), batches, folder
    )
    right = (torch.cat([run(x) for x in tests.split(250)]).argmax(1) == answers for run in (model, *quantized))
    whole, *others = (100 * each.float().mean() for each in right)
    return [f"points of test accuracy, from {whole:.2f}%", *(f"{each - whole:+.2f}" for each in others)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized.race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=20, help="paired ratios a workload (default: %(default)s)")
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"), metavar="FOLDER")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the ONNX files there, for later runs")
    fashion_mnist.add_option(parser)
    options, outcomes = parser.parse_args(arguments), {}
    for name in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            outcomes[name] = worker.submit(run, name, options).result()
        print(name, outcomes[name], file=sys.stderr, flush=True)
    if speeds := [[name, *each.speed] for name, each in outcomes.items() if each.speed]:
        heading = ["workload", "kiln int8 ms", "best float32 peer ms", "ONNX Runtime int8 ms"]
        means = (statistics.geometric_mean(row[column] for row in speeds) for column in (4, 5))
        last: list[Any] = ["geometric mean", "", "", "", *means, ""]
        print_markdown(iter([[*heading, "over float32", "over int8", "file size"], *speeds, last]))
    accuracies = [[name, *each.accuracy] for name, each in outcomes.items() if each.accuracy]
    print()
    print_markdown(iter([["model", "measure", "kiln", "ONNX Runtime"], *accuracies]))


if __name__ == "__main__":
    main()
