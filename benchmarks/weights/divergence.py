"""How far quantized language models are from float32, beside llama.cpp, and the memory that quantizing takes."""

import argparse
import copy
import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from torchkiln.torch_ext import Engine, calibrate, export, load

from ..quantized.sentences import CALIBRATION, read_sentences
from ..tables import Rows, print_markdown
from ..workloads import FirstOutput

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
KINDS = "Q8_0", "int8", "Q4_0", "int4", "int4, calibrated"
_TOKENS, _CALIBRATION_BATCHES = 768, 4


def _checkpoint(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return FirstOutput(copy.deepcopy(model), use_cache=False).eval()  # The copy is resident, and no mapped file.


def _batches(name: str, text: str, count: int) -> list[tuple[Tensor, Tensor]]:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    return [(ids, torch.ones_like(ids)) for ids in tokens[:, : count * _TOKENS].split(_TOKENS, 1)]


def _resident_kib(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


@torch.no_grad()
def run(name: str, kind: str, fortunes: Path, folder: Path, by_engine: bool = False) -> tuple[Any, int, float | None]:
    """The logits as an array, the file's bytes, and the further memory that quantizing took, over the checkpoint's."""
    passages = (fortunes / "literature").read_text().split("\n%\n")  # The long ones, which calibration never gets.
    [batch] = _batches(name, "\n\n".join(" ".join(each.split()) for each in passages if len(each) > 300), 1)
    model, path = _checkpoint(name), folder / "model.kiln"
    if kind == "float32":
        return model.float()(*batch)[0].numpy(), 0, None
    if kind.startswith("Q"):
        from . import llama_peer
        from .gguf_file import write_gguf

        if not (source := folder / "model.gguf").exists():
            write_gguf(model.model, source)
        path = llama_peer.quantized(source, kind)
        return llama_peer.logits(path, batch[0][0]).numpy(), path.stat().st_size, None
    option: Any = kind
    Path("/proc/self/clear_refs").write_text("5")  # It resets the high-water mark.
    before = _resident_kib("VmRSS")
    if kind.endswith("calibrated"):
        text = "\n".join(read_sentences(fortunes)[:CALIBRATION])
        option = calibrate(model, _batches(name, text, _CALIBRATION_BATCHES), quantize="int4")
    if by_engine:
        Engine(model.model, {"quantize": option}).save(path)
    else:
        export(model, batch, path, options={"quantize": option})
    further = (_resident_kib("VmHWM") - before) * 1024 / sum(each.nbytes for each in model.parameters())
    logits = Engine.load(path).logits(batch[0][0]) if by_engine else load(path)(*batch)[0].float()
    return logits.numpy(), path.stat().st_size, further


def rows(names: Sequence[str], kinds: Sequence[str], fortunes: Path, by_engine: bool) -> Rows:
    yield ["model", "format", "KL", "MiB", "further memory"]
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as worker,
        ):
            exact = worker.submit(run, name, "float32", fortunes, Path(folder)).result()[0]
            for kind in kinds:
                logits, size, further = worker.submit(run, name, kind, fortunes, Path(folder), by_engine).result()
                found, expected = (torch.from_numpy(each).log_softmax(1) for each in (logits, exact))
                kl = F.kl_div(found, expected, reduction="batchmean", log_target=True)
                yield [name.partition("/")[2], kind, kl.item(), size / 2**20, f"{further:.2f}x" if further else ""]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights.divergence", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="of Llama's architecture, for the peer's sake")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"), metavar="FOLDER")
    parser.add_argument("--engine", action="store_true", help="through Engine.logits, and not an exported program")
    options = parser.parse_args(arguments)
    print_markdown(rows(options.models, options.kinds, options.fortunes, options.engine))


if __name__ == "__main__":
    main()
