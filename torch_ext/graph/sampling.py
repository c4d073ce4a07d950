"""The operator that chooses each row's next token. The function defines it, and runs it where no routine does."""

import struct
from collections.abc import Sequence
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
    words = table.numpy()
    places = (4 * int(words[1]) + row * REQUEST.size for row in range(len(logits)))
    requests = [Request(*REQUEST.unpack_from(words.data, place)) for place in places]
    scores = logits
    if any(map(_is_adjusted, requests)):
        scores = torch.stack(
            [_adjusted(x, each, table) if _is_adjusted(each) else x for x, each in zip(logits, requests)]
        )
    best, tokens = scores.max(1)
    if any(each.temperature for each in requests):
        tokens = _drawn(scores - best[:, None], requests, tokens)
    result, is_valid = logits.new_zeros(len(logits), RESULT_COLUMNS), best.abs() < torch.inf
    result[:, 0] = tokens.where(is_valid, NO_TOKEN)
    for row, request in enumerate(requests):
        if request.logprobs >= 0:
            logprobs = logits[row].log_softmax(0)
            values, ids = (each[: request.logprobs] for each in logprobs.sort(descending=True, stable=True))
            listed = torch.cat([logprobs[tokens[row, None]], torch.stack([ids.float(), values], 1).flatten()])
            result[row, 1 : 1 + len(listed)] = listed.where(is_valid[row], 0)
    return result


def _is_adjusted(request: Request) -> bool:
    return bool(request.history_length or request.bias_count or request.mask_at)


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


def _drawn(scores: Tensor, requests: Sequence[Request], greedy: Tensor) -> Tensor:
    """Top-k, top-p and min-p apply in that order, as in transformers. Each keeps the tokens that tie with its last."""
    count = scores.shape[1]
    settings = [(x.temperature, min(x.top_k or count, count), x.top_p, x.min_p, x.draw) for x in requests]
    temperature, top_k, top_p, min_p, draw = torch.tensor(settings, dtype=torch.float64).to(scores.device).split(1, 1)
    weights = (scores / temperature.float()).exp()
    ranked = weights.sort(descending=True).values.double()
    least = ranked.gather(1, top_k.long() - 1)
    sums = ranked.where(ranked >= least, 0).cumsum(1)
    last = ranked.gather(1, (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=count - 1))
    sums = weights.double().where(weights >= least.where(top_p == 1, last).maximum(min_p), 0).cumsum(1)
    return (sums <= draw * sums[:, -1:]).sum(1).clamp(max=count - 1).where(temperature[:, 0] > 0, greedy)
