"""In new processes, after the imports: the seconds from a file to a first token, beside llama.cpp, and the memory."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from torchkiln.torch_ext import Engine

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from ..weights import llama_peer
from .files import FORMATS, MODELS, in_new_process, parser_for, path_of, prepare
from .race import seconds, tokens

_PROMPT, _CONTEXT, _ROUNDS = list(range(1000, 1008)), 512, 3


def _cache(path: Path) -> None:
    """Just before the clock starts, since a virtual machine may drop idle pages during a process's imports."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def _start(path: Path) -> tuple[float, float]:
    """The seconds, and once the cache has been filled, the memory gained over that of the file and the cache."""
    _cache(path)
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    engine = Engine.load(path, cache_bytes=(cache_bytes := 1 << 24))
    engine.generate(_PROMPT, 1)
    taken = time.perf_counter() - started
    engine.generate(tokens(engine.cache_tokens - 8), 8)
    return taken, (psutil.Process().memory_info().rss - before) / (path.stat().st_size + cache_bytes)


def _start_peer(path: Path) -> float:
    _cache(path)
    return llama_peer.Session(path, _CONTEXT).seconds_to_first_token(_PROMPT)


def _turn(ours: Path, theirs: Path) -> tuple[float, float, float]:
    return *in_new_process(_start, ours), in_new_process(_start_peer, theirs)


def rows(folder: Path, names: Sequence[str]) -> Rows:
    yield ["model", "format", "kiln, s", "llama.cpp, s", "ratio", "memory"]
    for name in names:
        prepare(folder, name)
        for kind in FORMATS:
            turns = (_turn(*(path_of(folder, name, kind, each) for each in ("kiln", "gguf"))) for _ in range(_ROUNDS))
            ours, memory, theirs = zip(*turns)
            times, ratio = map(statistics.median, (ours, theirs)), paired_speedup(ours, theirs)
            yield [name.rpartition("/")[2], kind, *times, f"{ratio:.2f}x", f"{max(memory):.2f}x"]


def _by_engine(option: str | None) -> None:
    Engine.from_pretrained(MODELS[1], {"quantize": option}).generate(_PROMPT, 4, stop_ids=[])


@torch.no_grad()
def _by_compile(option: str | None) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[1])
    options: dict[str, Any] = {"freeze": True, "quantize": option}
    model.forward = torch.compile(model.forward, backend="kiln", options=options)
    model.generate(torch.tensor([_PROMPT]), min_new_tokens=4, max_new_tokens=4)


def _from_empty_cache(function: Any, option: str | None) -> float:
    with tempfile.TemporaryDirectory() as os.environ["KILN_CACHE_DIR"]:
        return seconds(function, option)


def first_builds() -> Rows:
    yield ["quantize", "from_pretrained, s", "torch.compile, s"]
    for option in None, "int8":
        yield [
            option or "none",
            *(in_new_process(_from_empty_cache, each, option) for each in (_by_engine, _by_compile)),
        ]


if __name__ == "__main__":
    parser = parser_for("start", __doc__)
    parser.add_argument("--builds", action="store_true", help="time a first build of SmolLM2-360M instead")
    options = parser.parse_args()
    print_markdown(first_builds() if options.builds else rows(options.folder, options.models))
    print(f"\n{describe_machine()}")
