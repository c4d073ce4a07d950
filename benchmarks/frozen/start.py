"""From a file to MiniLM's first result, after the imports: `load` beside ONNX Runtime, each in fresh processes."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from torchkiln.torch_ext import export, load

from .. import workloads
from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from .peers import Args, onnx_file, onnx_runtime_on

ROUNDS = 7


def first_result_seconds(path: Path, lists: list[list[list[int]]]) -> float:
    import onnxruntime  # noqa: F401

    args: Args = tuple(map(torch.tensor, lists))
    started = time.perf_counter()
    load(path)(*args) if path.suffix == ".kiln" else onnx_runtime_on(path, args)()
    return time.perf_counter() - started


def table() -> Rows:
    model, args = workloads.build("minilm-b1-s16")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        export(model, args, ours := Path(folder, "model.kiln"))
        times: dict[Path, list[float]] = {ours: [], onnx_file(model, args, Path(folder)): []}
        for path in [*times] * ROUNDS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                times[path].append(worker.submit(first_result_seconds, path, [x.tolist() for x in args]).result())
    mine, theirs = times.values()
    yield ["model", "kiln, s", "ONNX Runtime, s", "ratio"]
    yield ["MiniLM", statistics.median(mine), statistics.median(theirs), f"{paired_speedup(mine, theirs):.2f}x"]


if __name__ == "__main__":
    print_markdown(table())
