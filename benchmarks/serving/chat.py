"""Chat over HTTP beside llama-server, format for format. Needs llama.cpp's programs and the package `gguf`."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from ..weights.gguf_file import write_gguf
from . import servers
from .openai_client import chat_body, posted, stream, words

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = {"BF16": [], "Q8_0": ["--quantize", "int8"], "Q4_0": ["--quantize", "int4"]}
CLIENTS, _CONTEXT, _ANSWER_TOKENS = 8, 1024, 128
_PAUSE_SECONDS = 0.1  # For the last server's threads to stop spinning.

Measure = Callable[[servers.Server, random.Random], float]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.chat", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/chat"), help="for llama.cpp's files")
    parser.add_argument("--models", nargs="+", default=MODELS, help="of SmolLM's kind, for the peer's sake")
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each server (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not shutil.which("llama-server"):
        parser.error("llama-server is not installed. Build llama.cpp for this processor")
    options.folder.mkdir(parents=True, exist_ok=True)
    print_markdown(_rows(options.folder.absolute(), options.models, options.formats, options.rounds))
    print(f"\n{describe_machine()}")


def _rows(folder: Path, models: Sequence[str], formats: Sequence[str], rounds: int) -> Rows:
    measures: dict[str, Measure] = {
        "tokens/s, 1 client": lambda server, generator: _rate(server, generator, 1),
        f"tokens/s, {CLIENTS} clients": lambda server, generator: _rate(server, generator, CLIENTS),
        "ms to first token": lambda server, generator: 1000 * stream(server, words(230, generator), 1).first_token,
        "ms after a cached prefix": _after_a_prefix,
    }
    yield ["model", *(cell for title in measures for cell in (title, "over llama-server")), f"{CLIENTS} clients over 1"]
    for name in models:
        for kind in formats:
            with (
                servers.llama_server(_peers_file(folder, name, kind), CLIENTS, _CONTEXT) as peer,
                servers.kiln(folder, "--hf", name, *FORMATS[kind], "--disable-token-auth") as own,
            ):
                _check_answers(own, peer)
                turns = [_take_turns(own, peer, measure, rounds) for measure in measures.values()]
            cells = [cell for ours, theirs in turns for cell in (statistics.median(ours), paired_speedup(ours, theirs))]
            yield [f"{name.rpartition('/')[2]} {kind}", *cells, cells[2] / cells[0]]


def _peers_file(folder: Path, name: str, kind: str) -> Path:
    if not (target := folder / f"{name.rpartition('/')[2]}.{kind}.gguf").exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
        write_gguf(model, source := folder / "source.gguf", transformers.AutoTokenizer.from_pretrained(name))
        subprocess.run(["llama-quantize", source, target, kind], check=True, capture_output=True)
        source.unlink()
    return target


def _check_answers(*both: servers.Server) -> None:
    lengths = set()
    for server in both:
        with posted(server, "/v1/chat/completions", chat_body("Hello", 1)) as response:
            lengths.add(json.load(response)["usage"]["prompt_tokens"])
        body = {"prompt": "The capital of Italy is Rome. The capital of France is", "max_tokens": 4, "temperature": 0}
        with posted(server, "/v1/completions", body) as response:
            answer = json.load(response)
        if not answer["choices"][0]["text"].startswith(" Paris") or len(lengths) > 1:
            raise RuntimeError(f"A server's answer is wrong, or its prompt differs: {answer}")


def _take_turns(
    own: servers.Server, peer: servers.Server, measure: Measure, rounds: int
) -> tuple[list[float], list[float]]:
    figures: tuple[list[float], list[float]] = [], []
    for turn in range(rounds):
        seed = random.random()  # Both get the same prompts, which neither has seen.
        for side in (0, 1) if turn % 2 else (1, 0):
            time.sleep(_PAUSE_SECONDS)
            figures[side].append(measure(peer if side else own, random.Random(seed)))
    return figures


def _rate(server: servers.Server, generator: random.Random, clients: int) -> float:
    """From the first request to the last token."""
    prompts = [f"Write a story with these words: {words(12, generator)}" for _ in range(clients)]
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(lambda prompt: stream(server, prompt, _ANSWER_TOKENS).tokens, prompts))
    return tokens / (time.perf_counter() - started)


def _after_a_prefix(server: servers.Server, generator: random.Random) -> float:
    stream(server, (prefix := words(500, generator)) + " " + words(30, generator), 1)
    return 1000 * stream(server, prefix + " " + words(30, generator), 1).first_token


if __name__ == "__main__":
    main()
