"""The operator that chooses each row's next token. The function defines it, and runs it where no routine does."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ..library import define

MAX_LOGPROBS = 20
RESULT_COLUMNS = 2 + 2 * MAX_LOGPROBS
NO_TOKEN = -1  # The logits hold NaN or infinity, or no token is allowed.


class Request(NamedTuple):
    """One row's settings, as words of the step's table. Those that end in `_at` are places in it."""

    temperature: float
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    draw: float  # Uniform in [0, 1).
    top_k: int  # 0 for all.
    logprobs: int  # How many of the likeliest tokens to list. With -1, not even the chosen one's is computed.
    bias_count: int
    bias_at: int  # Their ids, and then their values.
    prompt_length: int
    history_length: int  # The prompt and what has followed it. Without penalties, 0.
    history_at: int
    mask_at: int  # A bit for each allowed token, or 0 for no mask.


REQUEST = struct.Struct("7f8i")


@define(
    "(Tensor logits, Tensor table) -> Tensor", lambda logits, table: logits.new_empty(logits.shape[0], RESULT_COLUMNS)
)
def sample_tokens(logits: Tensor, table: Tensor) -> Tensor:
    """For each row of float32: the token, its log-probability, and then the likeliest tokens, each beside its own.

    Log-probabilities are the model's, before any setting.
    """
    result, words = logits.new_zeros(len(logits), RESULT_COLUMNS), table.numpy()
    for row, (raw, out) in enumerate(zip(logits, result)):
        request = Request(*REQUEST.unpack_from(words.data, 4 * int(words[1]) + row * REQUEST.size))
        scores = _adjusted(raw, request, table)
        out[0] = token = _chosen(scores, request) if scores.max().isfinite() else NO_TOKEN
        if request.logprobs >= 0 and token != NO_TOKEN:
            logprobs = raw.log_softmax(0)
            values, ids = (each[: request.logprobs] for each in logprobs.sort(descending=True, stable=True))
            out[1], out[2 : 2 + 2 * len(ids)] = logprobs[token], torch.stack([ids.float(), values], 1).flatten()
    return result


def _adjusted(logits: Tensor, request: Request, table: Tensor) -> Tensor:
    def words(start: int, count: int) -> Tensor:
        return table[start : start + count].to(logits.device)

    scores, history = logits.clone(), words(request.history_at, request.history_length).long()
    seen = logits[history]
    scores[history] = torch.where(seen < 0, seen * request.repetition_penalty, seen / request.repetition_penalty)
    counts = history[request.prompt_length :].bincount(minlength=len(scores))
    scores -= counts * request.frequency_penalty + (counts > 0) * request.presence_penalty
    ids, values = words(request.bias_at, 2 * request.bias_count).view(2, request.bias_count)
    scores[ids.long()] += values.view(torch.float32)
    if request.mask_at:
        bits = words(request.mask_at, -(-len(scores) // 32))[:, None] >> torch.arange(32, device=logits.device)
        scores[bits.flatten()[: len(scores)] & 1 == 0] = -torch.inf
    return scores


def _chosen(scores: Tensor, request: Request) -> int:
    """Top-k, top-p and min-p apply in that order, as in transformers. Each keeps the tokens that tie with its last."""
    if request.temperature == 0:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / request.temperature).exp().double()
    ranked = weights.sort(descending=True).values
    if 0 < request.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[request.top_k - 1]]
    last = ranked[-1] if request.top_p == 1 else ranked[(ranked.cumsum(0) < request.top_p * ranked.sum()).sum()]
    sums = weights.where(weights >= last.clamp(min=request.min_p), 0).cumsum(0)
    return int((sums <= request.draw * sums[-1]).sum())
