"""Embeddings over HTTP, beside sentence-transformers and ONNX Runtime, each in a process of its own with no server."""

import argparse
import base64
import functools
import json
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns_apart
from . import servers
from .openai_client import posted, words

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_TEXTS, _PEERS_BATCH = 256, 32  # The batch is sentence-transformers' default.
_CLIENTS = {"one request": 1, "8 requests at once": 8}

Encode = Callable[[list[str]], np.ndarray]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.embeddings", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each (default: %(default)s)")
    options = parser.parse_args(arguments)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder, servers.kiln(Path(folder), "--hf", MODEL, "--dt") as server:
        print_markdown(_rows(server, options.rounds))
    print(f"\n{describe_machine()}")


def _rows(server: servers.Server, rounds: int) -> Rows:
    from sentence_transformers import SentenceTransformer

    generator, model = random.Random(0), SentenceTransformer(MODEL)
    # From a query to a passage: half have under 25 words, and the longest fill the model's 256 tokens.
    texts = [words(min(round(generator.lognormvariate(3.2, 0.9)) + 1, 250), generator) for _ in range(_TEXTS)]
    encoders: dict[str, Encode] = {"sentence-transformers": model.encode, "onnxruntime": _onnx_runtime(model.tokenizer)}
    encoders |= {title: _over_http(server, clients) for title, clients in _CLIENTS.items()}
    expected = model.encode(texts)
    for encode in encoders.values():
        np.testing.assert_allclose(encode(texts), expected, atol=1e-4)
    times = take_turns_apart({name: functools.partial(each, texts) for name, each in encoders.items()}, rounds)
    yield ["", "texts/s", "over sentence-transformers", "over ONNX Runtime"]
    for name, own in times.items():
        ratios = (paired_speedup(times[peer], own) for peer in ("sentence-transformers", "onnxruntime"))
        yield [name, _TEXTS / statistics.median(own), *ratios]


def _over_http(server: servers.Server, clients: int) -> Encode:
    def ask(texts: list[str]) -> list[np.ndarray]:
        body = {"model": MODEL, "input": texts, "encoding_format": "base64"}  # As OpenAI's client asks.
        with posted(server, "/v1/embeddings", body) as response:
            return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in json.load(response)["data"]]

    def encode(texts: list[str]) -> np.ndarray:
        size = len(texts) // clients
        with ThreadPoolExecutor(clients) as pool:
            return np.concatenate(list(pool.map(ask, [texts[at : at + size] for at in range(0, len(texts), size)])))

    return encode


def _onnx_runtime(tokenizer: Any) -> Encode:
    """In batches that are sorted by length, as sentence-transformers' are."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), settings)

    def encode(texts: list[str]) -> np.ndarray:
        order, sums = np.argsort([-len(each) for each in texts]), []
        for at in range(0, len(texts), _PEERS_BATCH):
            batch = [texts[index] for index in order[at : at + _PEERS_BATCH]]
            inputs = dict(tokenizer(batch, padding=True, return_tensors="np", return_token_type_ids=True))
            sums.append(np.einsum("btd,bt->bd", session.run(None, inputs)[0], inputs["attention_mask"].astype("f4")))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


if __name__ == "__main__":
    main()
