"""Embeddings and reranking. sentence-transformers reads the checkpoint, so the pooling is the model's own."""

import base64
import copy
import secrets
import threading
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from torchkiln.torch_ext import compile_module

from ..context import Context
from .batching import LengthBatcher
from .parameters import Embedding, Refusal, Reranking

_MAX_CHARACTERS = 1 << 20  # Of one text. A longer one is refused without being read.
_COUNTED_AT_ONCE = 32
_WARM_UPS = (3, 20), (5, 30), (1, 20)  # Texts and words. After these, no other size is compiled.


class _Encoder:
    def __init__(self, model: Any, name: str, options: dict[str, Any]) -> None:
        self._model, self._name = compile_module(model.eval(), {"freeze": True} | options), name
        # A tokenizer holds the settings of its last call, so counting has one of its own.
        self._tokenizer, self._counting = copy.deepcopy(model.tokenizer), threading.Lock()
        self._batcher = LengthBatcher(self._run)
        for count, words in _WARM_UPS:
            self._batcher.map([self._sample("word " * (words - n)) for n in range(count)], [words] * count)

    def _sample(self, text: str) -> Any:
        return text

    def _run(self, inputs: list[Any]) -> Any:
        raise NotImplementedError

    def _map(
        self, inputs: list[Any], param: str, truncates: bool, context: Context
    ) -> tuple[list[Any], dict[str, int]]:
        """The results, and the usage."""
        limit, read, lengths = self._model.max_seq_length, list[Any](), list[int]()
        for start in range(0, len(inputs), _COUNTED_AT_ONCE):
            read += (some := [self._shortened(each, param) for each in inputs[start : start + _COUNTED_AT_ONCE]])
            lengths += self._count(some)
            if not truncates and max(lengths) > limit:
                raise Refusal(
                    f"{param}[{lengths.index(max(lengths))}] is longer than the {limit:,} tokens that {self._name} "
                    'reads. Split it, or pass "truncate": true to have the rest left out.',
                    param,
                    "context_length_exceeded",
                )
        lengths = [min(each, limit) for each in lengths]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(lengths))
        return self._batcher.map(read, lengths, context), usage

    def _count(self, inputs: list[Any]) -> list[int]:
        with self._counting:
            return [len(ids) or 1 for ids in self._tokenizer(inputs, verbose=False)["input_ids"]]

    def _shortened(self, text: Any, param: str) -> Any:
        """Without what lies far past the model's reach, which would take seconds to split into tokens."""
        if not isinstance(text, str):
            return tuple(self._shortened(each, param) for each in text)
        if len(text) > _MAX_CHARACTERS:
            raise Refusal(f"A text has at most {_MAX_CHARACTERS:,} characters.", param, "context_length_exceeded")
        size = 16 * (limit := self._model.max_seq_length)
        part = text[-size:] if self._tokenizer.truncation_side == "left" else text[:size]
        return part if len(text) > size and self._count([part])[0] > 2 * limit else text


class Embedder(_Encoder):
    def __init__(self, source: str, name: str, options: dict[str, Any], device: str) -> None:
        super().__init__(SentenceTransformer(source, device=device), name, options)
        self._dimensions = len(self._batcher.map(["word"], [1])[0])

    def embed(self, body: Any, context: Context) -> dict[str, Any]:
        given = Embedding.read(body)
        if given.dimensions not in (None, self._dimensions):
            raise Refusal(f"The embeddings of {self._name} have {self._dimensions} dimensions.", "dimensions")
        vectors, usage = self._map(given.input, "input", given.truncate, context)
        is_packed = given.encoding_format == "base64"
        encoded = (base64.b64encode(each.tobytes()).decode() if is_packed else each.tolist() for each in vectors)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        return {"object": "list", "data": data, "model": self._name, "usage": usage}

    def _run(self, inputs: list[Any]) -> Any:
        return np.asarray(self._model.encode(inputs, batch_size=len(inputs), show_progress_bar=False), "<f4")


class Reranker(_Encoder):
    def __init__(self, source: str, name: str, options: dict[str, Any], device: str) -> None:
        if (model := CrossEncoder(source, device=device)).num_labels != 1:
            raise ValueError(f"{name} has several labels, so it is no reranker. The handler text_classifier serves it.")
        super().__init__(model, name, options)

    def rerank(self, body: Any, context: Context) -> dict[str, Any]:
        given = Reranking.read(body)
        pairs = [(given.query, document) for document in given.documents]
        scores, usage = self._map(pairs, "documents", given.truncate, context)
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": given.documents[index]}} if given.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: given.top_n]
        ]
        return {"id": f"rerank-{secrets.token_hex(12)}", "model": self._name, "results": results, "usage": usage}

    def _sample(self, text: str) -> Any:
        return "word", text

    def _run(self, inputs: list[Any]) -> Any:
        return self._model.predict(inputs, batch_size=len(inputs), show_progress_bar=False).tolist()
