"""Whisper-base and flan-t5-small beside CTranslate2: one request at a time, greedy, with the same number of tokens.

Needs the package `ctranslate2`. Both sides start from the same spectrogram or token ids.
"""

import contextlib
import functools
import itertools
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.managers import BaseManager
from typing import Any

import ctranslate2
import torch
import transformers

from torchkiln.torch_ext import Engine

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup

WHISPER, T5 = "openai/whisper-base", "google/flan-t5-small"
_ROUNDS, _NEW_TOKENS = 9, 48
_START = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
_TEXT = (
    "Translate to German: The kiln was fired on the first cold morning of the year. By noon the chimney glowed. The "
    "potter sat down to wait, because nothing that she did now could change what was inside. Forty bowls stood on the "
    "upper shelf, and twelve tall jars on the lower one."
)


class Rival:
    def __init__(self, name: str, folder: str, kind: str) -> None:
        ctranslate2.converters.TransformersConverter(name).convert(folder, quantization=kind, force=True)
        model = ctranslate2.models.Whisper if name == WHISPER else ctranslate2.Translator
        self.model = model(folder, compute_type=kind, intra_threads=torch.get_num_threads())
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def generate(self, prompt: Any) -> tuple[float, list[int]]:
        convert, started = self.tokenizer.convert_tokens_to_ids, time.perf_counter()
        if isinstance(prompt, list):
            lengths = {"min_decoding_length": _NEW_TOKENS, "max_decoding_length": _NEW_TOKENS}
            [result] = self.model.translate_batch(
                [self.tokenizer.convert_ids_to_tokens(prompt)], beam_size=1, **lengths
            )
            return time.perf_counter() - started, convert(result.hypotheses[0])
        features, never = ctranslate2.StorageView.from_array(prompt[None]), [-1, self.tokenizer.eos_token_id]
        # It generates up to half of `max_length`.
        [result] = self.model.generate(
            features, [convert(_START)], beam_size=1, max_length=2 * _NEW_TOKENS, suppress_tokens=never
        )
        return time.perf_counter() - started, result.sequences_ids[0]


class _Process(BaseManager):
    Rival: Any


_Process.register("Rival", Rival)


def _prompt(name: str) -> Any:
    if name == T5:
        return transformers.AutoTokenizer.from_pretrained(name)(_TEXT).input_ids
    sweep = (torch.linspace(0, 300, 160_000) ** 2).sin().numpy()  # The time does not depend on what is heard.
    return transformers.AutoFeatureExtractor.from_pretrained(name)(sweep, sampling_rate=16_000).input_features[0]


def heat(name: str, kind: str) -> list[Any]:
    engine, prompt = Engine.from_pretrained(name, {"quantize": None if kind == "float32" else kind}), _prompt(name)
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(_Process(ctx=multiprocessing.get_context("spawn")))
        rival = process.Rival(name, stack.enter_context(tempfile.TemporaryDirectory()), kind)
        expected, end = rival.generate(prompt)[1], transformers.AutoTokenizer.from_pretrained(name).eos_token_id
        settings: dict[str, Any] = {
            "draft": None,
            "logit_bias": {end: -torch.inf},
            "language": "en" if name == WHISPER else None,
        }
        run = functools.partial(engine.generate, prompt, len(expected), **settings)
        alike = len(
            [
                *itertools.takewhile(
                    lambda pair: pair[0] == pair[1], zip([each.id for each in run(logprobs=0).tokens], expected)
                )
            ]
        )
        if kind == "float32" and alike < len(expected):
            raise RuntimeError(f"{name} gives other tokens than CTranslate2 from token {alike} on.")
        ours, theirs = [], []
        for _ in range(_ROUNDS):
            time.sleep(0.05)  # The other one's threads stop spinning.
            started = time.perf_counter()
            run()
            ours.append(time.perf_counter() - started)
            time.sleep(0.05)
            theirs.append(rival.generate(prompt)[0])
    return [
        len(expected),
        statistics.median(ours) * 1e3,
        statistics.median(theirs) * 1e3,
        f"{paired_speedup(theirs, ours):.2f}x",
    ]


def rows() -> Rows:
    yield ["model", "type", "tokens", "kiln, ms", "CTranslate2, ms", "speed-up"]
    for name, kind in itertools.product((WHISPER, T5), ("float32", "int8")):
        yield [name.partition("/")[2], kind, *heat(name, kind)]


if __name__ == "__main__":
    print_markdown(rows())
    print(f"\n{describe_machine()}")
