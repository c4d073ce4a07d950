"""llama.cpp on a Llama model of transformers. Needs the package `llama-cpp-python`."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from torch import Tensor


def quantized(source: Path, kind: str) -> Path:
    settings, target = llama_cpp.llama_model_quantize_default_params(), source.with_suffix(f".{kind}.gguf")
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not make {kind}.")
    return target


class Session:
    """One sequence, with llama.cpp's default settings and torch's number of threads."""

    def __init__(self, path: Path, context: int) -> None:
        started = time.perf_counter()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.batch, self.started = llama_cpp.llama_batch_init(context, 0, 1), started

    def decode(self, tokens: Sequence[int], position: int, all_logits: bool = False) -> float:
        """Drops what follows `position`, and gives the seconds that these tokens then take."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, position, -1)
        batch = self.batch
        batch.n_tokens = len(tokens)
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place] = token, position + place
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            batch.logits[place] = all_logits or place == len(tokens) - 1
        started = time.perf_counter()
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode.")
        return time.perf_counter() - started

    def steps(self, tokens: Sequence[int], position: int) -> float:
        """It is spared the choice of each token."""
        return sum(self.decode([token], at) for at, token in enumerate(tokens, position))

    def logits(self, rows: int = 1) -> Any:
        count = rows * llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), [count]).reshape(rows, -1).copy()

    def seconds_to_first_token(self, tokens: Sequence[int]) -> float:
        self.decode(tokens, 0)
        return time.perf_counter() - self.started

    def fill(self, tokens: Sequence[int], state: Path) -> None:
        """The keys and values are kept in a file for the model's other formats, whose speed they do not change."""
        ids, count = (llama_cpp.llama_token * len(tokens))(*tokens), ctypes.c_size_t()
        if not state.exists():
            self.decode(tokens, 0)
            llama_cpp.llama_state_seq_save_file(self.context, bytes(state), 0, ids, len(ids))
        if not llama_cpp.llama_state_seq_load_file(self.context, bytes(state), 0, ids, len(ids), ctypes.byref(count)):
            raise RuntimeError(f"llama.cpp could not read {state}.")


def logits(path: Path, tokens: Tensor) -> Tensor:
    session = Session(path, len(tokens))
    session.decode(tokens.tolist(), 0, all_logits=True)
    return torch.from_numpy(session.logits(len(tokens)))
