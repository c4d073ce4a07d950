"""The models of the races, each as an engine and as llama.cpp's file. They are kept in a folder between runs."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import torch
import transformers

from torchkiln.torch_ext import Engine

from ..weights import llama_peer
from ..weights.gguf_file import write_gguf

RANDOM = "random-1.2B"  # In the shape of Llama 3.2 1B.
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", RANDOM
FORMATS = {"BF16": None, "Q8_0": "int8", "Q4_0": "int4"}


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.generation.{module}", description=description)
    parser.add_argument("--folder", type=Path, default=Path("build/generation"), help="for some 15 GB of model files")
    parser.add_argument("--models", nargs="+", default=MODELS, help="of Llama's architecture, for the peer's sake")
    return parser


class Peer(BaseManager):
    """llama.cpp gets a process of its own, so that the two never share a pool of threads."""

    Session: Any

    def __init__(self) -> None:
        super().__init__(ctx=multiprocessing.get_context("spawn"))


Peer.register("Session", llama_peer.Session)


def in_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(function, *args).result()


def path_of(folder: Path, name: str, kind: str, suffix: str) -> Path:
    return folder / f"{name.rpartition('/')[2]}.{kind}.{suffix}"


def prepare(folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not all(path_of(folder, name, kind, suffix).exists() for kind in FORMATS for suffix in ("kiln", "gguf")):
        in_new_process(_write_files, folder, name)


@torch.no_grad()
def _write_files(folder: Path, name: str) -> None:
    model, tokenizer = _model(name), None if name == RANDOM else transformers.AutoTokenizer.from_pretrained(name)
    if not path_of(folder, name, "Q4_0", "gguf").exists():
        write_gguf(model, source := folder / f"{name.rpartition('/')[2]}.gguf")
        for kind in *["Q4_K_M"] * (model.config.hidden_size % 256 == 0), *FORMATS:
            llama_peer.quantized(source, kind)
        source.unlink()
    for kind, option in FORMATS.items():
        if not (path := path_of(folder, name, kind, "kiln")).exists():
            Engine(model, {"quantize": option}, tokenizer=tokenizer).save(path)


def _model(name: str) -> Any:
    if name != RANDOM:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    torch.manual_seed(0)
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model("llama", **sizes, **heads, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
