"""Real sentences from Debian's `fortunes`, and what is measured on them for each text model."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..workloads import MINILM, SST2

Batch = tuple[Tensor, Tensor]
CALIBRATION, TEST = 256, 1000


def read_sentences(folder: Path) -> list[str]:
    """Those of one short paragraph, in a fixed random order."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.suffix and "art" not in path.name)
    entries = (entry for path in files for entry in path.read_text(errors="replace").split("\n%\n"))
    sentences = sorted({" ".join(entry.split()) for entry in entries if 30 <= len(entry) <= 160 and "--" not in entry})
    return random.Random(0).sample(sentences, CALIBRATION + TEST)


def batches_of(tokenizer: str, sentences: Sequence[str]) -> list[Batch]:
    """Sentences of one length go together, so nothing is padded."""
    import transformers

    tokens = sorted(transformers.AutoTokenizer.from_pretrained(tokenizer)(list(sentences))["input_ids"], key=len)
    groups = (torch.tensor(list(alike)) for _, alike in itertools.groupby(tokens, key=len))
    return [(ids, torch.ones_like(ids)) for group in groups for ids in group.split(16)]


class Task(NamedTuple):
    tokenizer: str
    measure: str
    reduce: Callable[[Tensor, Tensor], Tensor]  # From a batch's output and its tokens.
    compare: Callable[[Tensor, Tensor], str]  # With the float model's.


def _losses(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="none")


TASKS = {
    "minilm-b8-s128": Task(
        MINILM,
        "mean cosine of embeddings",
        lambda states, ids: states.mean(1),
        lambda ours, theirs: f"{F.cosine_similarity(ours, theirs).mean():.4f}",
    ),
    "distilbert-b1-s128": Task(
        SST2,
        "labels that agree",
        lambda logits, ids: logits.argmax(1),
        lambda ours, theirs: f"{(ours == theirs).float().mean():.1%}",
    ),
    "distilgpt2-b1-s64": Task(
        "distilbert/distilgpt2",
        "change of perplexity",
        _losses,
        lambda ours, theirs: f"{math.expm1(ours.mean() - theirs.mean()):+.1%}",
    ),
}
